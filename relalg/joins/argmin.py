"""The scratch columns of an `argmin`: each row's least value, and the rank that breaks ties."""

from __future__ import annotations

import dataclasses

from relalg.joins.body import JoinBody
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, stored_as
from relalg.typed.kinds import kind_of
from relalg.typed.scalars import UInt32


def scratch(body: JoinBody, column: Column) -> tuple[Column, Column]:
    """Return the columns for the least value and for the tie-break, making them at first use."""
    if column not in body.scratch:
        tie = Column(f"the tie for {column}", column.table, (Scalar.U32,), kind_of(UInt32))
        least = dataclasses.replace(column, name=f"the least {column}")
        body.scratch.setdefault(column, (least, tie))  # another thread's may be in use by now
    return body.scratch[column]


def rank(other_id: Expr, role: int) -> Expr:
    """What breaks ties for the row on one side. It names the pair, given that row."""
    return (other_id.to(Scalar.U32) << 1) + role


def reset(space: Workspace, body: JoinBody) -> None:
    for column in body.argmins:
        program = body.once(("reset", column), lambda: resetting(body, column))  # noqa: B023
        space.run(program, space.rows(column.table).capacity)


def resetting(body: JoinBody, column: Column) -> ir.Program:
    """Build the program that sets both scratch columns to the identity of `minimum`."""
    c = Builder()
    for each in scratch(body, column):
        c.store(each, c.item, identity("minimum", stored_as(each.slots[0])))
    return c.program("argmin")
