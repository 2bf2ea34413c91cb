"""How many of the forty planted mistakes are caught before any data exists."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from installing import run

from relalg.cli import main

FOLDER = Path(__file__).with_name("typing")
LINES = enumerate((FOLDER / "mistakes.py").read_text().splitlines(), 1)
NUMBERS = {
    ("mistakes.py", i): int(x[1]) for i, line in LINES if (x := re.search(r"# E: (\d+)", line))
}
# Checkers reject the class of mistake 2, and again the call that is given it, which would raise.
SWAPPED_IN_USE = "mistakes.py", 29


def numbers(found):
    """The mistakes at these places, all of which must be marked."""
    places = {(Path(file).name, int(line)) for file, line in found}
    assert places <= NUMBERS.keys()
    return {NUMBERS[place] for place in places}


def by_relalg(capsys, file):
    assert main(["check", str(FOLDER / file), "--format", "json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["summary"]["not checked"] == 0
    return [(found["file"], found["line"]) for found in report["diagnostics"]]


def by_mypy(check):
    output = check("mypy", "--strict", "--cache-dir", os.devnull, ".")
    return re.findall(r"^(\S+?):(\d+): error", output, re.MULTILINE)


def by_pyright(check):
    output = check("pyright", "--outputjson", "--pythonpath", sys.executable)
    errors = [d for d in json.loads(output)["generalDiagnostics"] if d["severity"] == "error"]
    return [(d["file"], d["range"]["start"]["line"] + 1) for d in errors]


def test_relalg_check_catches_all_that_staging_can_show(capsys):
    # 8 depends on how a mesh is loaded, 23 and 24 are of units, and those after 27 are on the host.
    assert numbers(by_relalg(capsys, "mistakes.py")) == {*range(1, 28), 31} - {8, 23, 24}


def test_relalg_check_refuses_the_bad_schema(capsys):
    assert by_relalg(capsys, "bad_schema.py") == [(str(FOLDER / "bad_schema.py"), 6)]


@pytest.mark.slow
@pytest.mark.parametrize("checker", [by_mypy, by_pyright])
def test_a_checker_catches_20_alone_and_32_with_relalg_check(checker, site, tmp_path, capsys):
    for name in ("world.py", "mistakes.py"):
        shutil.copy(FOLDER / name, tmp_path)
    settings = {"typeCheckingMode": "standard", "extraPaths": [str(site)]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))

    def check(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return run(sys.executable, "-m", *command, status=1, cwd=tmp_path, env=environment)

    found = {(Path(file).name, int(line)) for file, line in checker(check)}
    alone = numbers(found - {SWAPPED_IN_USE})
    together = alone | numbers(by_relalg(capsys, "mistakes.py"))
    assert (len(alone) >= 20, len(together) >= 32) == (True, True), (alone, together)
