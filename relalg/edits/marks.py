"""What operations and definitions may do beyond kernels, as nodes that never reach a device."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.staging import ir
from relalg.staging.types import Table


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
