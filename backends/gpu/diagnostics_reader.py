"""Reads a store's status buffer on the host: it raises what failed, and prints what was printed."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import failure
from relalg.backends.gpu import status
from relalg.backends.gpu.diagnostics import Site, Sites, logged_as, shown
from relalg.backends.gpu.driver import Driver, Memory
from relalg.staging import ir
from relalg.staging.errors import DeviceError, KernelError
from relalg.staging.ir.shaders import CUT_SHORT
from relalg.staging.ir.types import stored_as
from relalg.staging.tracing.text import render


class _Record(NamedTuple):
    sites: Sites
    site: Site
    row_id: int
    values: list[Any]


class DiagnosticsReader:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.memory = driver, driver.allocate(status.SIZE)
        self._prints: Memory | None = None
        self._numbered = 1  # a zero ends a log
        # What has been launched since the last check and may have written, by its first number.
        self.pending: dict[int, Sites] = {}

    @property
    def prints(self) -> Memory:
        self._prints = self._prints or self._driver.allocate(status.UNIT * status.PRINT_UNITS)
        return self._prints

    def register(self, sites: Sites) -> int:
        """Give the sites numbers that no others have, and return the first."""
        first, self._numbered = self._numbered, self._numbered + len(sites.nodes) + 1
        return first

    def head(self) -> NDArray[np.int32]:
        return _read(self.memory, 4 * status.HEAD).view(np.int32)

    def check(self, head: NDArray[np.int32] | None = None) -> None:
        if not self.pending:
            return
        if head is None:
            self._driver.wait()
            head = self.head()
        error = self._error(head)
        if head[status.PRINTED]:
            self._print(int(head[status.PRINTED]))
        if error or head[status.PRINTED]:
            self.memory.upload(np.zeros(status.SIZE, np.uint8))
        self.pending.clear()
        try:
            if error:
                raise error
        finally:
            del error  # in a cycle with its traceback, it would hold the callers' stores

    def _error(self, head: NDArray[np.int32]) -> Exception | None:
        names = " or ".join({sites.name: None for sites in self.pending.values()})
        if head[CUT_SHORT // 4]:
            return DeviceError(
                f"{self._driver.capabilities.adapter} ends a thread's loops after 65,535 turns in "
                f"all, and did so in {names}, whose results are now unspecified. Use a hardware "
                "adapter or the CPU, or spread the loop over several launches"
            )
        if not head[status.FAILED]:
            return None
        records = list(self._records(_read(self.memory, status.SIZE)[status.LOG_START :]))
        if not records:
            return KernelError(f"{names} failed, with a message too long to bring back")
        # Later launches ran on what the first failure left, so theirs mean little.
        record = min((n for n in records if n.sites is records[0].sites), key=lambda n: n.row_id)
        assert not isinstance(record.site, ir.Print)
        name, kind, table, _ = record.sites
        return failure(name, kind, table, record.row_id, record.site, record.values)

    def _print(self, units: int) -> None:
        log = _read(self.prints, status.UNIT * min(units, status.PRINT_UNITS))
        records = sorted(self._records(log), key=lambda record: record.row_id)
        self.prints.upload(np.zeros_like(log))
        lines = (render(n.site.template, n.values) for n in records if isinstance(n.site, ir.Print))
        sys.stdout.write("".join(lines))
        if units > status.PRINT_UNITS:
            name = next(sites.name for sites in self.pending.values() if sites.prints)
            sys.stdout.write(f"[{name} printed more than one launch can hold]\n")

    def _records(self, log: NDArray[np.uint8]) -> Iterator[_Record]:
        known = {
            first + i: (sites, node)
            for first, sites in self.pending.items()
            for i, node in enumerate(sites.nodes)
        }
        units, at = log.reshape(-1, status.UNIT), 0
        while at < len(units):
            number, row_id = map(int, units[at].view(np.int32))
            if not number:
                return
            sites, site = known[number]
            values = [
                unit.view(logged_as(arg).dtype)[0].astype(stored_as(arg.type).dtype)
                for arg, unit in zip(shown(site), units[at + 1 :], strict=False)
            ]
            yield _Record(sites, site, row_id, values)
            at += 1 + len(values)


def _read(memory: Memory, size: int) -> NDArray[np.uint8]:
    data = np.empty(size, np.uint8)
    memory.download(data)
    return data
