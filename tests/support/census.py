"""`--require-gpus` fails a run in which tests for a GPU were skipped, or in which none passed."""

from collections import Counter, defaultdict

import pytest

from support.devices import GPUS

NO_MESHES = "the real meshes are not in ../shared/meshes"


class Census:
    def __init__(self):
        self._passed, self._skipped, self._faults = Counter(), defaultdict(set), []

    def pytest_runtest_logreport(self, report):
        for gpu in [value for name, value in report.user_properties if name == "gpu"] or [None]:
            if (
                report.skipped
                and not hasattr(report, "wasxfail")
                and NO_MESHES not in report.longrepr[2]
            ):
                self._skipped[gpu].add(report.longrepr)
            self._passed[gpu] += report.passed and report.when == "call"

    def pytest_sessionfinish(self, session):
        for gpu in GPUS:
            # A test that is skipped on the CPU too, as for Python's version, hides nothing.
            for path, line, reason in sorted(self._skipped[gpu] - self._skipped[None]):
                self._faults.append(f"a {gpu} test did not run ({path}:{line}). {reason}")
            if not self._passed[gpu]:
                self._faults.append(f"no {gpu} test passed")
        if self._faults:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for gpu in GPUS:
            terminalreporter.line(f"{self._passed[gpu]} tests passed on {gpu}")
        for fault in self._faults:
            terminalreporter.line(f"FAILED --require-gpus: {fault}", red=True)
