"""Control flow with results, in place of variables and jumps. Only reverse mode holds these nodes.

`derivatives/structured.py` makes them, and the verifier refuses them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from relalg.staging import ir


@dataclass(frozen=True, eq=False)
class Branch(ir.Node):
    """An `If`, after which the `results` are the `yields` of the side that ran."""

    results: tuple[ir.Input, ...]
    yields: tuple[tuple[ir.Value, ...], ...]


class Carried(NamedTuple):
    """A value before a loop, at the start of a turn, at its end, and after the loop."""

    initial: ir.Value
    start: ir.Input
    end: ir.Value
    result: ir.Input


@dataclass(frozen=True, eq=False)
class Repeat(ir.Node):
    """A loop like `head`, which also ends after a turn in which `stop` holds."""

    head: ir.Loop | ir.ForEach
    carried: tuple[Carried, ...]
    stop: ir.Value | None

    @property
    def item(self) -> ir.Input | None:
        return item_of(self.head)

    @property
    def count(self) -> int | None:
        """How many turns it makes, if that is always the same."""
        numbers = self.head.numbers if isinstance(self.head, ir.For) else None
        return None if numbers is None or self.stop else len(numbers)


def item_of(loop: ir.Node) -> ir.Input | None:
    """The number or the row of a turn."""
    if isinstance(loop, ir.ForEach):
        return loop.row
    return loop.number if isinstance(loop, ir.For) else None


@dataclass(frozen=True, eq=False)
class Restore(ir.Node):
    """Lets a value be used again after its scope, from the variable that holds it."""

    value: ir.Value
    variable: ir.Variable


@dataclass(frozen=True, eq=False)
class Hits(ir.ForEach):
    """Runs its block for each number of `loop` that passes the test.

    `loop` has that test, and an empty `If`. `args` stand for the values that it takes from outside.
    """

    loop: ir.For
    outer: tuple[ir.Value, ...]
