"""An argmin's scratch: for each row, the least value, and then the first pair that has it."""

from __future__ import annotations

import dataclasses

from relalg.joins.body import JoinBody
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, stored_as
from relalg.typed.kinds import kind_of
from relalg.typed.scalars import UInt32


def scratch(body: JoinBody, column: Column) -> tuple[Column, Column]:
    if column not in body.scratch:
        tie = Column(f"the tie for {column}", column.table, (Scalar.U32,), kind_of(UInt32))
        least = dataclasses.replace(column, name=f"the least {column}")
        body.scratch.setdefault(column, (least, tie))  # another thread's may be in use by now
    return body.scratch[column]


def reset(space: Workspace, body: JoinBody) -> None:
    for column in body.argmins:
        program = body.once(("reset", column), lambda: resetting(body, column))  # noqa: B023
        space.run(program, space.rows(column.table).capacity)


def resetting(body: JoinBody, column: Column) -> ir.Program:
    c = Builder()
    for each in scratch(body, column):
        c.store(each, c.item, identity("minimum", stored_as(each.slots[0])))
    return c.program("argmin")
