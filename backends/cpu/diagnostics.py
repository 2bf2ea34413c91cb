"""Emits and decodes what a running kernel reports to the host: a failure, and printed lines.

A record is three words (the site's number plus one, the lanes that it is about, and lane 0's
position), and then a vector for each value. A site is a node that can fail or print.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.arithmetic import to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, I64, LlvmValue, constant
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import stored_as

Site: TypeAlias = ir.Fail | ir.Require | ir.Print
LOG_SIZE = 64 << 20


class RecordWord(IntEnum):
    SITE = 0
    LANES = 1
    START = 2


_HEAD = 8 * len(RecordWord)


class Diagnostics:
    def __init__(self, program: ir.Program, width: int) -> None:
        self.sites = [node for node in ir.walk(program.body) if isinstance(node, Site)]
        self._numbers = {site: i + 1 for i, site in enumerate(self.sites)}
        self._vector = 8 * width
        self.prints = any(isinstance(site, ir.Print) for site in self.sites)
        self.size = max(map(self._size, self.sites), default=_HEAD)

    def __getstate__(self) -> dict[str, Any]:
        """Only `read` is used after pickling. It needs the types of operands, not their nodes."""
        sites = [
            changed(site, tuple(ir.Input(arg.type) for arg in site.args), ()) for site in self.sites
        ]
        return vars(self) | {"sites": sites, "_numbers": {}}

    def _size(self, site: Site) -> int:
        return _HEAD + self._vector * len(site.args)

    def _write(
        self,
        lanes: Lanes,
        record: LlvmValue,
        site: Site,
        mask: LlvmValue,
        start: LlvmValue,
        shown: Sequence[LlvmValue],
    ) -> None:
        fn = lanes.fn
        head = {
            RecordWord.SITE: constant(I64, self._numbers[site]),
            RecordWord.LANES: lanes.bits(mask),
            RecordWord.START: start,
        }
        for word, number in head.items():
            fn.store(number, fn.offset(record, 8 * word))
        for i, value in enumerate(shown):
            fn.store(to_memory(fn, value), fn.offset(record, _HEAD + i * self._vector))

    def fail(
        self,
        lanes: Lanes,
        site: Site,
        mask: LlvmValue,
        start: LlvmValue,
        shown: Sequence[LlvmValue],
        owner: LlvmValue | None = None,
    ) -> None:
        """Stop the part, if any lane is on. All lanes may be working for the row of one `owner`."""
        fn = lanes.fn
        with fn.when(fn.any(mask), rarely=True):
            if owner is not None:
                first = fn.intrinsic("cttz", lanes.bits(mask), constant(I1, 1))
                mask = fn.binary("and", mask, lanes.first(fn.binary("add", first, 1)))
                start = fn.binary("add", start, fn.binary("sub", owner, first))
            record = fn.offset(lanes.arguments.buffer(Word.FAILURES), lanes.part, self.size)
            self._write(lanes, record, site, mask, start, shown)
            fn.do("ret i32 1")
            fn.begin(fn.label())

    def print(
        self,
        lanes: Lanes,
        site: Site,
        mask: LlvmValue,
        start: LlvmValue,
        shown: Sequence[LlvmValue],
    ) -> None:
        """Add to the log, whose first word counts the bytes wanted. There is only one part."""
        fn, log = lanes.fn, lanes.arguments.buffer(Word.LOG)
        with fn.when(fn.any(mask)):
            used = fn.load(I64, log)
            wanted = fn.binary("add", used, self._size(site))
            fn.store(wanted, log)
            with fn.when(fn.compare("sle", wanted, LOG_SIZE)):
                self._write(lanes, fn.offset(fn.offset(log, 8), used), site, mask, start, shown)

    def read(self, data: NDArray[np.uint8], most: int = -1) -> Iterator[tuple[int, Any, list[Any]]]:
        """Yield the position, site and values for each lane of each record, up to an empty one."""
        while len(data) >= _HEAD and most:
            most -= 1
            head = data[:_HEAD].view(np.int64).tolist()
            number, mask, start = (
                head[RecordWord.SITE],
                head[RecordWord.LANES],
                head[RecordWord.START],
            )
            if not number:
                return
            site = self.sites[number - 1]
            vectors = [
                data[_HEAD + i * self._vector :][: self._vector].view(stored_as(arg.type).dtype)
                for i, arg in enumerate(site.args)
            ]
            for lane in range(mask.bit_length()):
                if mask >> lane & 1:
                    yield start + lane, site, [vector[lane] for vector in vectors]
            data = data[self._size(site) :]
