"""What the lanes of an inner loop keep on the stack between their turns: values and partials.

Each class has one array, so that a turn needs one address register however many values there are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, Type, constant
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import stored_as

_Values = dict[ir.Variable, LlvmValue]


class Spills:
    """Some vectors, of which any lane is one load away."""

    def __init__(self, lanes: Lanes, vectors: Iterable[LlvmValue]) -> None:
        self._lanes, self._fn, fn = lanes, lanes.fn, lanes.fn
        self._offsets = {x: 8 * lanes.width * i for i, x in enumerate(dict.fromkeys(vectors))}
        self._array = fn.variable(I64.times(lanes.width), len(self._offsets) or 1)
        for vector, offset in self._offsets.items():
            fn.store(to_memory(fn, vector), fn.offset(self._array, offset))

    def address(self, vector: LlvmValue, lane: LlvmValue) -> LlvmValue:
        element = self._fn.offset(self._array, lane, in_memory(vector.type).bits // 8)
        return self._fn.offset(element, self._offsets[vector])

    def at(self, vector: LlvmValue, lane: LlvmValue) -> LlvmValue:
        return self._load(vector.type.times(0), self.address(vector, lane))

    def whole(self, vector: LlvmValue) -> LlvmValue:
        """A vector, with whatever has since been stored in its lanes."""
        return self._load(vector.type, self._fn.offset(self._array, self._offsets[vector]))

    def splats(self, lane: LlvmValue) -> dict[LlvmValue, LlvmValue]:
        """For each vector, one of its lanes in every lane."""
        return {x: self._lanes.splat(self.at(x, lane)) for x in self._offsets}

    def _load(self, kind: Type, address: LlvmValue) -> LlvmValue:
        return from_memory(self._fn, self._fn.load(in_memory(kind), address), kind)


class LaneSums:
    """The variables that a `Spread` reduces into. During a lane's turn they hold its partials."""

    def __init__(
        self, lanes: Lanes, spread: ir.Spread, places: Mapping[ir.Variable, LlvmValue]
    ) -> None:
        fn, width = lanes.fn, lanes.width
        self._fn, self._width, self._spread, self._places = fn, width, spread, places
        self._types = {x: element(x.type).times(width) for x in places}
        # A lane's partials come first, and then the nodes of the tree that reduces them.
        sizes = [max(in_memory(kind).bits // 8, 4) * width for kind in self._types.values()]
        self._offsets = dict(zip(places, itertools.accumulate([0, *sizes]), strict=False))
        self._size = sum(sizes)
        self._tree = fn.variable(I32.times(width), max(self._size // 2, 1))
        self._earlier = self._held()
        reductions = dict(spread.sums)
        neutral = {
            x: constant(kind, identity(reductions.get(x, "minimum"), stored_as(x.type)))
            for x, kind in self._types.items()
        }
        for lane in range(width if places else 0):
            self._put(constant(I64, lane), neutral)

    def begin_turn(self, lane: LlvmValue) -> None:
        self._hold(self._get(lane))

    def end_turn(self, lane: LlvmValue) -> None:
        self._put(lane, self._held())

    def finish(self) -> None:
        """Leave each lane's result in that lane. It takes one step a lane, like a transposition."""
        fn, width = self._fn, self._width
        if not self._places:
            return
        with fn.count(constant(I64, 0), constant(I64, width - 1)) as node:
            left = fn.binary("shl", node, 1)
            a, b = self._get(left), self._get(fn.binary("add", left, 1))
            evens, odds = (
                {x: fn.shuffle(a[x], b[x], range(first, 2 * width, 2)) for x in a}
                for first in (0, 1)
            )
            self._put(fn.binary("add", node, width), self._combined(evens, odds))
        self._hold(self._combined(self._earlier, self._get(constant(I64, 2 * width - 2))))

    def _combined(self, a: _Values, b: _Values) -> _Values:
        fn = self._fn
        found = {x: operate(fn, how, stored_as(x.type), a[x], b[x]) for x, how in self._spread.sums}
        for pair in self._spread.argmins:
            is_less, is_first = (operate(fn, "lt", stored_as(x.type), b[x], a[x]) for x in pair)
            ties = operate(fn, "eq", stored_as(pair[0].type), b[pair[0]], a[pair[0]])
            wins = fn.binary("or", is_less, fn.binary("and", ties, is_first))
            found |= {x: fn.select(wins, b[x], a[x]) for x in pair}
        return found

    def _held(self) -> _Values:
        return {x: self._fn.load(self._types[x], place) for x, place in self._places.items()}

    def _hold(self, values: _Values) -> None:
        for x, value in values.items():
            self._fn.store(value, self._places[x])

    def _address(self, variable: ir.Variable, node: LlvmValue) -> LlvmValue:
        record = self._fn.offset(self._tree, node, self._size)
        return self._fn.offset(record, self._offsets[variable])

    def _get(self, node: LlvmValue) -> _Values:
        fn = self._fn
        return {
            x: from_memory(fn, fn.load(in_memory(kind), self._address(x, node)), kind)
            for x, kind in self._types.items()
        }

    def _put(self, node: LlvmValue, values: _Values) -> None:
        for x, value in values.items():
            # Unless it is volatile, LLVM makes a masked store of it, which is very slow with AVX2.
            stored, address = to_memory(self._fn, value), self._address(x, node)
            self._fn.do(f"store volatile {stored}, {address}, align 4")
