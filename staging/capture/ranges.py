"""A `range` with a symbolic bound. Its arithmetic gives Python's numbers, though 64 bits wrap."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar, stored_as
from relalg.staging.tracing import bounds
from relalg.staging.tracing.promotion import explicit, operand, scalar_of, weak
from relalg.staging.tracing.symbols import Weak, describe, is_symbolic, needs_source
from relalg.staging.tracing.trace import cast, const, fail_if, may_raise, op

_LOWEST, _HIGHEST = Scalar.I64.lowest, Scalar.I64.highest


class Progression(NamedTuple):
    """The numbers of a loop. With no `is_nonempty`, `test` tells whether a number is one of them.

    Where the number after the last may wrap, it tells instead whether another follows.
    """

    first: ir.Value
    step: ir.Value
    test: Callable[[ir.Value], ir.Value]
    is_nonempty: ir.Value | None = None
    stop: ir.Value | None = None  # where the numbers are simply `range(first, stop, step)`


def _int(number: int) -> ir.Value:
    return const(Scalar.I64, number)


def _limits(value: ir.Value) -> tuple[int, int]:
    """The least and the most that an Int64 may be, given the type that it was widened from."""
    if isinstance(value, ir.Const):
        return int(value.value), int(value.value)
    if isinstance(value, ir.Op) and value.name == "cast":
        source = stored_as(value.args[0].type)
        if source.is_integer and source.bits < 64:
            return source.lowest, source.highest
    return _LOWEST, _HIGHEST


def _precedes(step: ir.Value, bound: ir.Value) -> Callable[[ir.Value], ir.Value]:
    rises = op("lt", _int(0), step)
    return lambda number: op("select", rises, op("lt", number, bound), op("lt", bound, number))


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    start: Any
    stop: Any
    step: Any
    is_reversed: bool = dataclasses.field(default=False, kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        raise StagingError("a range whose length depends on the row can only be looped over")

    def __eq__(self, other: object) -> bool:
        raise StagingError("a range whose length depends on the row cannot be compared")

    def __len__(self) -> int:
        raise needs_source("the length of a range")

    def __reversed__(self) -> Range:
        return dataclasses.replace(self, is_reversed=not self.is_reversed)

    def _bounds(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        start, stop, step = (explicit(x, Scalar.I64) for x in (self.start, self.stop, self.step))
        fail_if(op("eq", step, _int(0)), ("range() has a step of zero",))
        return start, stop, step

    def length(self) -> Any:
        start, stop, step = self._bounds()
        count = _count(start, stop, step)
        (a, b), (c, d), (least, most) = map(_limits, (start, stop, step))
        if (most > 0 and d - a > _HIGHEST) or (least < 0 and b - c > _HIGHEST):
            may_raise(OverflowError)
            fail_if(op("lt", count, _int(0)), ("the length of this range does not fit in Int64",))
        return weak(count)

    @property
    def is_exact(self) -> bool:
        """Whether this would be a plain range, if the ranges round it were unrolled."""
        return all(map(bounds.is_exact, (self.start, self.stop, self.step)))

    def number(self, node: ir.Value) -> Weak:
        """One of the numbers, with what is known of it."""
        start, stop = bounds.of(self.start), bounds.of(self.stop)
        if not self.is_exact or start is None or stop is None or not isinstance(self.step, int):
            return Weak(node, exact=self.is_exact)
        low, high = (start[0], stop[1] - 1) if self.step > 0 else (stop[0] + 1, start[1])
        return Weak(node, exact=True, bounds=(low, max(low, high)))

    def progression(self) -> Progression:
        start, stop, step = self._bounds()
        least, most = _limits(step)
        if self.is_reversed:
            before, back = op("sub", start, step), op("neg", step)
            last = op("add", before, op("mul", _count(start, stop, step), step))
            low, high = _limits(start)
            if least > _LOWEST and low - most >= _LOWEST and high - least <= _HIGHEST:
                return Progression(last, back, _precedes(back, before), stop=before)
            is_nonempty = _precedes(step, stop)(start)
            return Progression(last, back, lambda number: op("ne", number, start), is_nonempty)
        low, high = _limits(stop)
        if low + 1 + least >= _LOWEST and high - 1 + most <= _HIGHEST:
            return Progression(start, step, _precedes(step, stop), stop=stop)
        # One step short of `stop`, or the end of Int64 if that lies beyond it.
        clamped = op(
            "select",
            op("lt", _int(0), step),
            op("max", stop, op("add", _int(_LOWEST), step)),
            op("min", stop, op("add", _int(_HIGHEST), step)),
        )
        has_next = _precedes(step, op("sub", clamped, step))
        return Progression(start, step, has_next, _precedes(step, stop)(start))


def _count(start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
    """The length, which comes out negative from 2**63 on."""
    rises = op("lt", _int(0), step)
    count = op("select", rises, op("sub", stop, start), op("sub", start, stop))
    if _limits(step) not in ((1, 1), (-1, -1)):
        distance, stride = (
            cast(x, Scalar.U64) for x in (op("sub", count, _int(1)), op("abs", step))
        )
        count = op("add", cast(op("floordiv", distance, stride), Scalar.I64), _int(1))
    return op("select", _precedes(step, stop)(start), count, _int(0))


def _widened(bound: Any) -> Weak:
    if isinstance(bound, Weak):
        return bound
    wide = explicit(bound, Scalar.I64)
    if scalar_of(bound) is Scalar.U64:
        message = ("range() takes Int64 bounds, and ", ("", int), " is too large")
        fail_if(op("lt", wide, _int(0)), message, explicit(bound, Scalar.U64))
    return Weak(wide)


def make_range(*ends: Any) -> range | Range:
    if not any(map(is_symbolic, ends)):
        return range(*ends)
    for end in ends:
        number = operand(end)
        if number is None or scalar_of(number).is_float:
            raise StagingError(f"range() needs integers, not {describe(end)}")
    wide = [_widened(end) if is_symbolic(end) else operator.index(end) for end in ends]
    return Range(*([0, *wide, 1] if len(wide) == 1 else [*wide, 1][:3]))
