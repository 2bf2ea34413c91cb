"""An exclusive prefix sum, which turns counts into offsets by an up-sweep and a down-sweep."""

from __future__ import annotations

import functools

from relalg.primitives.arrays import integers, new_counter
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar

COUNTS = integers("counts")
MOST = 2**31 - 1  # a sum stops here
_FAN = 32  # the counts that one item adds up
_ABOVE = tuple(integers(f"sums {level}") for level in range(1, 7))
_FOUND = new_counter("the sum and the largest count", (Scalar.I32, 0), (Scalar.I32, 0))


def clear(space: Workspace, count: int) -> None:
    """Make room for some `COUNTS`, all zero."""
    space.reserve(COUNTS, count)
    space.run(_clear(), count)


def accumulate(space: Workspace, count: int) -> None:
    """Replace each of the `COUNTS` by the sum of those before it."""
    levels, sizes = (COUNTS, *_ABOVE), [count]
    space.reset(_FOUND)
    while sizes[-1] > _FAN:
        below, above = levels[len(sizes) - 1 : len(sizes) + 1]
        sizes.append(-(-sizes[-1] // _FAN))
        space.reserve(above, sizes[-1])
        space.run(_up(below, above), sizes[-1], sizes[-2])
    for level, size in reversed(list(enumerate(sizes))):
        is_top = level == len(sizes) - 1
        program = _down(levels[level], None if is_top else levels[level + 1])
        space.run(program, -(-size // _FAN), size)


def accumulated(space: Workspace) -> tuple[int, int]:
    """The sum of all the counts that were accumulated, and the largest of them."""
    total, largest = space.read_counter(_FOUND)
    return total, largest


@functools.cache
def _clear() -> ir.Program:
    c = Builder()
    c.store(COUNTS, c.item, 0)
    return c.program("sum")


def _plus(a: Expr, b: Expr) -> Expr:
    """Add, saturating at `MOST`."""
    return (a.to(Scalar.U32) + b.to(Scalar.U32)).min(MOST).to(Scalar.I32)


def _share(c: Builder) -> tuple[Expr, Expr]:
    """The range of counts that one item handles."""
    first = c.item * _FAN
    return first, (first + _FAN).min(c.parameter())


@functools.cache
def _up(below: Column, above: Column) -> ir.Program:
    c = Builder()
    total = c.var(0)
    with c.range(*_share(c)) as i:
        total.set(_plus(total.get(), c.load(below, i)))
    c.store(above, c.item, total.get())
    return c.program("sum")


@functools.cache
def _down(below: Column, above: Column | None) -> ir.Program:
    c = Builder()
    total, largest = c.var(c.load(above, c.item) if above else 0), c.var(0)
    with c.range(*_share(c)) as i:
        count = c.load(below, i)
        c.store(below, i, total.get())
        total.set(_plus(total.get(), count))
        largest.set(largest.get().max(count))
    if below is COUNTS:
        c.total(_FOUND, 0, "maximum", total.get())
        c.total(_FOUND, 1, "maximum", largest.get())
    return c.program("sum")
