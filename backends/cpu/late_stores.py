"""Stores the own cells of a sweep over a grid one vector late (software pipelining).

The next vector's windows overlap this one, so each would wait for the whole of the one before,
though no cell of a colour reads another. Loads that come before the store do not wait.
"""

from __future__ import annotations

from collections.abc import Mapping

from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.staging import ir
from relalg.staging.ir.types import Column

_MOST_SLOTS = 8  # that wait in registers. With more, a vector has enough other work


class LateStores:
    def __init__(self, lanes: Lanes, program: ir.Program) -> None:
        self._lanes = lanes
        self._applies = program.is_sweep and program.table.is_grid and not lanes.layout.in_turn
        self._places: dict[tuple[Column, int], LlvmValue] = {}
        self._head: tuple[LlvmValue, LlvmValue] | None = None  # the first position, and the mask

    def take(
        self, values: Mapping[tuple[Column, int], LlvmValue], start: LlvmValue, mask: LlvmValue
    ) -> bool:
        """Store the last vector's values and keep these, unless they are to be stored at once."""
        if not self._applies or len(values) > _MOST_SLOTS:
            return False
        lanes, fn = self._lanes, self._lanes.fn
        if self._head is None:
            self._head = lanes.variable(constant(I64, -1)), lanes.variable(lanes.no_lanes)
            self._places = {x: lanes.variable(constant(v.type, 0)) for x, v in values.items()}
        self.flush()
        for value, place in zip((start, mask), self._head, strict=True):
            fn.store(value, place)
        for slot, value in values.items():
            fn.store(value, self._places[slot])
        return True

    def flush(self) -> None:
        if self._head is None:
            return
        lanes, fn = self._lanes, self._lanes.fn
        start, mask = map(fn.load, (I64, lanes.bit), self._head)
        with fn.when(fn.compare("sge", start, 0)), lanes.memory.scope(afresh=True):
            rows, values = lanes.consecutive(start), {}
            for (column, slot), place in self._places.items():
                new = fn.load(element(column.slots[slot]).times(lanes.width), place)
                old = lanes.memory.load(lanes.arguments.slot(column, slot), rows, None)
                values[column, slot] = fn.select(mask, new, old)
            lanes.store(values, rows)
