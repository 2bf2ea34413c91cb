"""What a join's body may do beyond a kernel's, as nodes that never reach a device."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.staging import ir
from relalg.staging.source import Position
from relalg.staging.types import Column, Table


@dataclass(frozen=True, eq=False)
class Site:
    """One call of `emit` or `merge`, or the row that `keep_if` is given."""

    table: Table
    is_merge: bool
    position: Position

    @property
    def verb(self) -> str:
        return "merge" if self.is_merge else "emit"


@dataclass(frozen=True, eq=False)
class Emit(ir.Node):
    site: Site


@dataclass(frozen=True, eq=False)
class Fresh(ir.Value):
    """The row of a site. Its loads and stores become `ReadBack` and `Write`."""

    site: Site


@dataclass(frozen=True, eq=False)
class IsNew(ir.Value):
    site: Site


@dataclass(frozen=True, eq=False)
class ReadBack(ir.Value):
    site: Site
    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class Write(ir.Node):
    """`args = (value,)`."""

    site: Site
    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class Wins(ir.Value):
    """Whether this pair has the least value for a row. `args = (row, value)`."""

    column: Column
    call: ir.Label  # so that no two count as one value


@dataclass(frozen=True, eq=False)
class Opened(ir.Node):
    """Keeps the `Wins` in `args` from being dropped, so that one with no block is noticed."""


@dataclass(frozen=True, eq=False)
class Settle(ir.Node):
    """A write by the pair that `Wins` on `key`. `args = (row, value)`."""

    key: Column
    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class Result(ir.Node):
    """What a function returns, as its `args`."""
