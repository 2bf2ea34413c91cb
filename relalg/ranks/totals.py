"""Closes a launch: adds up its globals over the ranks, and finds out whether any has failed."""

from __future__ import annotations

import numpy as np

from relalg.ranks.holdings import Holdings
from relalg.ranks.packing import COMBINE, neutral
from relalg.staging import ir
from relalg.staging.types import Register, Scalar

_WORD = 8  # bytes, as a register has for each slot


class Totals:
    """Every rank combines all the parts in the order of the ranks, so all get the same bits."""

    def __init__(self, holdings: Holdings, program: ir.Program) -> None:
        self._storage, self._channel = holdings.storage, holdings.channel
        self._slots: dict[tuple[Register, int], ir.Reduction] = {
            (node.register, node.slot): node.reduction
            for node in ir.walk(program.body)
            if isinstance(node, ir.StoreGlobal) and node.reduction
        }
        self._ours = np.zeros(1 + len(self._slots), np.uint64)
        self._all = np.zeros((self._channel.size, len(self._ours)), np.uint64)

    def __bool__(self) -> bool:
        return bool(self._slots)

    def start(self) -> None:
        """The earlier value counts once, on the first rank."""
        for (register, slot), reduction in self._slots.items() if self._channel.rank else ():
            kind, data = register.slots[slot], self._storage.register(register).data
            data[_WORD * slot :].view(kind.dtype)[0] = neutral(reduction, kind)

    def finish(self, *, has_failed: bool) -> bool:
        """Say whether any rank has."""
        self._ours[0] = has_failed
        for i, (register, slot) in enumerate(self._slots, 1):
            self._ours[i] = self._storage.register(register).read().view(np.uint64)[slot]
        self._channel.comm.Allgather(self._ours, self._all)
        for i, ((register, slot), reduction) in enumerate(self._slots.items(), 1):
            kind = register.slots[slot]
            parts = self._all.view(kind.dtype)[:, i * _WORD // kind.dtype.itemsize]
            wide = np.float64 if kind is Scalar.F32 and reduction == "add" else kind.dtype
            with np.errstate(all="ignore"):
                total = COMBINE[reduction].accumulate(parts, dtype=wide)[-1]
                self._storage.register(register).data[_WORD * slot :].view(kind.dtype)[0] = total
        return bool(self._all[:, 0].any())
