"""Software pipelining for updates that lanes make one at a time, at addresses just computed.

A vector's updates wait on the stack, and are made a few at a time among the next vector's
arithmetic, which needs other units of the processor. Made at once, they would fill its queues while
they wait for their addresses, and nothing would overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from relalg.backends.cpu.arithmetic import from_memory, in_memory, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant

_STAGGER = 0.618  # the golden ratio, whose multiples spread evenly however many there are

Update: TypeAlias = Callable[[int, LlvmValue, LlvmValue | None], None]
"""Given a lane, its index in 64 bits and any value, writes the code of one update."""


class DeferredUpdates:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.drains: list[Callable[[], None]] = []

    def add(
        self,
        update: Update,
        indices: LlvmValue,
        spare: LlvmValue,
        values: LlvmValue | None,
    ) -> None:
        """Make the updates that this place in the code left last time, and leave these.

        The first time, those are at the `spare` indices, a loop invariant. Lane `i` has the `i`th
        share of `values`.
        """
        lanes, fn = self._lanes, self._lanes.fn
        if lanes.width == 1:  # scalar code has nothing to overlap them with
            own = fn.extract(values, 0) if values and values.type.lanes == 1 else values
            update(0, fn.cast("zext", fn.extract(indices, 0), I64), own)
            return
        kept = fn.variable(indices.type)
        held = fn.variable(in_memory(values.type)) if values else kept
        with fn.inserting(lanes.invariants):
            fn.store(spare, kept)
            if values:
                fn.store(constant(in_memory(values.type), 0), held)

        def value(lane: LlvmValue | int) -> LlvmValue | None:
            if values is None:
                return None
            count = values.type.lanes // lanes.width
            kind = values.type.times(count if count > 1 else 0)
            pointer = fn.offset(held, lane, count * in_memory(kind).bits // 8)
            return from_memory(fn, fn.load(in_memory(kind), pointer, volatile=True), kind)

        phase = len(self.drains) * _STAGGER % 1
        for i, spot in enumerate(fn.spots_among_products(lanes.width // 2, phase)):
            with fn.inserting(spot):  # loads are what limits the speed, so each brings two indices
                pair = fn.load(I64, fn.offset(kept, 8 * i), volatile=True)
                update(2 * i, fn.binary("and", pair, 2**32 - 1), value(2 * i))
                update(2 * i + 1, fn.binary("lshr", pair, 32), value(2 * i + 1))
        fn.do(f"store volatile {indices}, {kept}, align 64")
        if values:
            fn.do(f"store volatile {to_memory(fn, values)}, {held}, align 64")

        def drain() -> None:
            with fn.count(constant(I64, 0), constant(I64, lanes.width)) as lane:
                index = fn.load(I32, fn.offset(kept, lane, 4))
                update(0, fn.cast("zext", index, I64), value(lane))

        self.drains.append(drain)

    def finish(self) -> None:
        for drain in self.drains:
            drain()
