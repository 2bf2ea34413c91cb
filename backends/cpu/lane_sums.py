"""Keeps a vector of partial results for each lane of a `Spread`, and reduces them all at once."""

from __future__ import annotations

from collections.abc import Mapping

from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import stored_as

_Values = dict[ir.Variable, LlvmValue]


class LaneSums:
    """The variables that a `Spread` reduces into. During a lane's turn they hold its partials."""

    def __init__(
        self, lanes: Lanes, spread: ir.Spread, places: Mapping[ir.Variable, LlvmValue]
    ) -> None:
        fn, width = lanes.fn, lanes.width
        self._fn, self._width, self._spread, self._places = fn, width, spread, places
        self._types = {x: element(x.type).times(width) for x in places}
        # A lane's partials come first, and then the nodes of the tree that reduces them.
        self._trees = {x: fn.variable(in_memory(t), 2 * width) for x, t in self._types.items()}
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
        size = in_memory(self._types[variable]).bits // 8 * self._width
        return self._fn.offset(self._trees[variable], node, size)

    def _get(self, node: LlvmValue) -> _Values:
        fn = self._fn
        return {
            x: from_memory(fn, fn.load(in_memory(kind), self._address(x, node)), kind)
            for x, kind in self._types.items()
        }

    def _put(self, node: LlvmValue, values: _Values) -> None:
        for x, value in values.items():
            self._fn.store(to_memory(self._fn, value), self._address(x, node))
