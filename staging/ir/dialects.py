"""The dialect nodes that joins, operations and definitions add to the IR. No device sees them."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.staging import ir
from relalg.staging.ir.types import Column, Table
from relalg.staging.source import Position

# Joins


@dataclass(frozen=True, eq=False)
class Site:
    """One call of `emit` or `merge`, or the row that `keep_if` is given."""

    table: Table
    is_merge: bool
    position: Position

    @property
    def verb(self) -> str:
        return "merge" if self.is_merge else "emit"

    def __str__(self) -> str:
        return f"{self.verb}({self.table})"


@dataclass(frozen=True, eq=False)
class Emit(ir.Node):
    """Makes a row at a site."""

    site: Site


@dataclass(frozen=True, eq=False)
class Fresh(ir.Value):
    """The row of a site. Its loads and stores become `ReadBack` and `Write`."""

    site: Site


@dataclass(frozen=True, eq=False)
class IsNew(ir.Value):
    """Whether the row of a site is new."""

    site: Site


@dataclass(frozen=True, eq=False)
class ReadBack(ir.Value):
    """A load from the row of a site."""

    site: Site
    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class Write(ir.Node):
    """A store to the row of a site. `args = (value,)`."""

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
class ArgminStore(ir.Node):
    """A write by the pair that `Wins` on `key`. `args = (row, value)`."""

    key: Column
    column: Column
    slot: int


@dataclass(frozen=True, eq=False)
class Result(ir.Node):
    """What a function returns, as its `args`."""


# Operations and definitions


@dataclass(frozen=True, eq=False)
class Create(ir.Node):
    """Makes a row: of zeros and unset keys, or a copy of the row in `args` as that now reads."""

    table: Table
    call: ir.Label


@dataclass(frozen=True, eq=False)
class Created(ir.Value):
    """The row that the `Create` with this `call` has just made."""

    call: ir.Label


@dataclass(frozen=True, eq=False)
class Delete(ir.Node):
    """`args = (row,)`. It may be new, and may be deleted twice. Writes to it are dropped."""


@dataclass(frozen=True, eq=False)
class Abort(ir.Node):
    """Ends the operation with no effect. So does a `Fail`, or a `Require` of no row."""


@dataclass(frozen=True, eq=False)
class Before(ir.Value):
    """Whether the first row in `args` has a lower id than the second. No edit changes that.

    New rows come after the old ones, in the order of their making.
    """


@dataclass(frozen=True, eq=False)
class Yield(ir.Node):
    """A view has the row with the keys in `args`, which are in the order of its fields' slots."""

    view: Table
