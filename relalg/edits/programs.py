"""Generates the programs that edit a store.

Each is one native loop over the work list, `WORK`, with a transaction for each row. It stops when a
log or a table is full, with that transaction undone, and goes on there when it is run again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from relalg.constraints.staged_operation import StagedOperation
from relalg.edits.affected_rows import Roots
from relalg.edits.conflicts import check_conflicts
from relalg.edits.counts import Counts
from relalg.edits.inliners import OperationInliner, evaluate
from relalg.edits.metadata import STATE, WORK, ControlWord, Metadata
from relalg.edits.needs import EditNeeds, keys_into
from relalg.edits.prefetch import Prefetcher
from relalg.edits.transaction import Problem, Transaction
from relalg.edits.writes import Writes
from relalg.staging import ir
from relalg.staging.errors import DataError, KernelError, RelalgError, VerificationError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar, Table
from relalg.staging.stage import Staged
from relalg.typed.schemas import is_view

Columns = Mapping[Table, Sequence[Column]]


class Routine(NamedTuple):
    """An edit program, with the logs that it needs and the errors that it may report.

    The program takes the length of the work list, the room in each log, and then its own numbers.
    """

    program: ir.Program
    logs: list[Column]
    problems: list[Problem]


@contextlib.contextmanager
def _transactions(
    c: Builder,
    metadata: Metadata,
    needs: EditNeeds,
    table: Table,
    columns: Columns,
    count: Expr,
    room: Expr,
) -> Iterator[tuple[Transaction, Expr, ir.Label]]:
    """Generate the loop over the work list, skipping rows that have been deleted. Its body gets the
    transaction, the row, and the label that ends the transaction."""
    prefetcher = Prefetcher(c, metadata, needs, table)
    with c.loop() as finish:
        cursor = c.load(STATE, 0, ControlWord.CURSOR)
        c.leave_if(cursor >= count, finish)
        c.emit(ir.Pause())
        prefetcher.look_ahead(cursor, count)
        (row, stable_id), tx = c.loads(WORK, cursor), Transaction(c, metadata, room, columns)
        with c.scope() as tx.escape:
            c.leave_if(tx.lists.stable_id(table, row).ne(stable_id), tx.escape)
            yield tx, row, tx.escape
        c.leave_if(c.load(STATE, 0, ControlWord.STATUS).ne(0), finish)
        c.store(STATE, 0, cursor + 1, first=ControlWord.CURSOR)
        c.store(STATE, 0, 0, first=ControlWord.PRINTED)


def _routine(c: Builder, name: str, tx: Transaction) -> Routine:
    return Routine(c.program(name), [log.array for log in tx.logs.values()], tx.problems)


def count_view(metadata: Metadata, viewdef: Staged, needs: EditNeeds, columns: Columns) -> Routine:
    """Make the program that adds each row's emits to the one view that `columns` has."""
    c, table = Builder("task"), viewdef.program.table
    sizes = c.named_parameters("count", "room")
    with _transactions(c, metadata, needs, table, columns, *sizes) as (tx, row, _):
        counts = Counts(tx)
        evaluate(tx, viewdef, row, DataError, counts.gain)
        counts.reserve()
        counts.apply()
        tx.commit()
    return _routine(c, viewdef.program.name, tx)


def operate(
    metadata: Metadata,
    variant: StagedOperation,
    needs: EditNeeds,
    columns: Columns,
    is_checked: bool,
) -> Routine:
    """Make the program that runs an operation, maintains the views, and does any checks.

    Its own numbers are the operation's arguments, and then the stable id of each row among them.
    """
    c, program = Builder("task"), variant.program
    sizes = c.named_parameters("count", "room")
    given = {x: c.parameter(x.type) for x in program.parameters}
    rows = [x for x in given if isinstance(x.type, Table)]
    stable_ids = dict(zip(rows, c.parameters(len(rows), Scalar.I64, "stable_ids"), strict=True))
    with _transactions(c, metadata, needs, program.table, columns, *sizes) as (tx, row, end):
        for x, stable_id in stable_ids.items():
            with (
                c.when(given[x] >= 0),
                c.when(tx.lists.stable_id(ir.table_of(x), given[x]).ne(stable_id)),
            ):
                message = f"its argument {variant.names.get(x, '')} is a row that has been deleted"
                tx.refuse(DataError, message, variant.position)
        writes, counts = Writes(tx, is_checked=is_checked), Counts(tx)
        values = {program.row: row.to(program.table), **given}
        nodes: dict[ir.Value, ir.Value] = {x: value.node for x, value in values.items()}
        OperationInliner(tx, writes, nodes).block(program.body)
        if is_checked:
            check_conflicts(tx, writes, program)
            _check_set(tx, variant)
        roots = Roots(tx, writes, 0)
        roots.find(needs.viewdefs)
        _evaluate(tx, roots, needs.viewdefs, tx.is_new, KernelError, counts.lose)
        _apply(tx, writes)
        with tx.undoable():
            if is_checked:
                _check_dangling(tx, variant)
            _evaluate(tx, roots, needs.viewdefs, tx.is_gone, KernelError, counts.gain)
            counts.reserve()
            counts.apply()
            with tx.undoable():
                roots = Roots(tx, writes, 1)
                roots.find(needs.invariants)
                _evaluate(tx, roots, needs.invariants, tx.is_gone, VerificationError)
                tx.commit()
                c.leave(end)
            if needs.invariants:
                counts.undo()
        if is_checked or needs.viewdefs:
            _undo(tx, writes)
    return _routine(c, program.name, tx)


def _evaluate(
    tx: Transaction,
    roots: Roots,
    definitions: Sequence[Staged],
    is_absent: Callable[[Table, Expr], Expr],
    error: type[RelalgError],
    take: Callable[[Table, list[Expr]], None] | None = None,
) -> None:
    for definition in definitions:
        table = definition.program.table
        with roots.log(table).each() as (_, (row,)), tx.c.when(~is_absent(table, row)):
            evaluate(tx, definition, row, error, take)


def _edited(tx: Transaction) -> list[Table]:
    return [table for table in tx.columns if not is_view(table)]


def _apply(tx: Transaction, writes: Writes) -> None:
    for table in _edited(tx):
        with tx.deleted(table).each() as (_, (row,)):
            tx.unlink(table, row)
    writes.exchange(backwards=False)
    for table in _edited(tx):
        with tx.each_new(table) as row, tx.c.when(~tx.is_gone(table, row)):
            tx.link(table, row, is_fresh=True)


def _undo(tx: Transaction, writes: Writes) -> None:
    for table in _edited(tx):
        with tx.each_new(table) as row:
            tx.unlink(table, row)
    writes.exchange(backwards=True)
    for table in _edited(tx):
        with tx.deleted(table).each() as (_, (row,)), tx.c.when(~tx.is_new(table, row)):
            tx.link(table, row)


def _check_set(tx: Transaction, variant: StagedOperation) -> None:
    """Fail the transaction if a new row lacks a key that may not be None."""
    for key in tx.metadata.schema.keys:
        if not key.nullable and key.column.table in _edited(tx):
            c, table = tx.c, key.column.table
            with tx.each_new(table) as row:
                is_unset = c.load(key.column, row, key.slot) < 0
                with c.when(is_unset & ~tx.is_gone(table, row)):
                    message = f"it leaves {key.column} unset on a new row"
                    tx.refuse(VerificationError, message, variant.position)


def _check_dangling(tx: Transaction, variant: StagedOperation) -> None:
    """Fail the transaction if a key still leads to a deleted row."""
    for table in _edited(tx):
        for inverse in keys_into(tx.metadata.schema, table):
            message = f"it deletes a row of {table} to which {inverse.keys[0][0]} still leads"
            with (
                tx.deleted(table).each() as (_, (row,)),
                tx.lists.each(tx.metadata.listing(inverse), row),
            ):
                tx.refuse(VerificationError, message, variant.position)
