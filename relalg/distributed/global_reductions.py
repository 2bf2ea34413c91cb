"""Ends a launch with one all-gather, which combines its reductions into globals over the ranks and
shows whether any rank has failed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from relalg.distributed.local_tables import LocalTables
from relalg.distributed.packing import COMBINE, neutral
from relalg.staging import ir
from relalg.staging.ir.types import Register, Scalar

_WORD = 8  # bytes, as a register has for each slot


class _Slots(NamedTuple):
    """The slots of a global that are reduced with one type and operator."""

    register: Register
    at: NDArray[np.intp]  # among values of their type
    dtype: np.dtype[Any]
    neutral: Any
    combine: np.ufunc
    wide: Any  # the type in which they are combined
    parts: NDArray[Any]  # a row from each rank


class RankReductions:
    """A program's global reductions. Every rank combines all the parts in the order of the ranks,
    so all get the same bits."""

    def __init__(self, tables: LocalTables, program: ir.Program) -> None:
        self._storage, self._channel = tables.storage, tables.channel
        groups: dict[tuple[Register, Scalar, ir.Reduction], set[int]] = {}
        for node in ir.walk(program.body):
            if isinstance(node, ir.StoreGlobal) and node.reduction:
                key = node.register, node.register.slots[node.slot], node.reduction
                groups.setdefault(key, set()).update(ir.slots_reached(node.slot, node.axes))
        self._all = np.zeros((self._channel.size, 1 + sum(map(len, groups.values()))), np.uint64)
        self._failures, self._slots, first = self._all[:, 0], list[_Slots](), 1
        for (register, kind, reduction), slots in groups.items():
            each, stop = _WORD // kind.dtype.itemsize, first + len(slots)
            wide = np.float64 if kind is Scalar.F32 and reduction == "add" else kind.dtype
            how = neutral(reduction, kind), COMBINE[reduction], wide
            parts = self._all.view(kind.dtype)[:, first * each : stop * each : each]
            at = np.array(sorted(slots)) * each
            self._slots.append(_Slots(register, at, kind.dtype, *how, parts))
            first = stop

    def __bool__(self) -> bool:
        return bool(self._slots)

    def start(self) -> None:
        """Reset the globals on all ranks but the first, so that their earlier values count once."""
        for slot in self._slots if self._channel.rank else ():
            self._storage.register(slot.register).data.view(slot.dtype)[slot.at] = slot.neutral

    def finish(self, *, has_failed: bool) -> bool:
        """Combine the ranks' parts, and say whether any rank has failed."""
        rank = self._channel.rank
        values = [self._storage.register(x.register).data.view(x.dtype) for x in self._slots]
        self._failures[rank] = has_failed
        for slot, held in zip(self._slots, values, strict=True):
            slot.parts[rank] = held[slot.at]
        self._channel.comm.Allgather(MPI.IN_PLACE, self._all)
        with np.errstate(all="ignore"):
            for slot, held in zip(self._slots, values, strict=True):
                held[slot.at] = slot.combine.accumulate(slot.parts, dtype=slot.wide)[-1]
        return bool(np.count_nonzero(self._failures))
