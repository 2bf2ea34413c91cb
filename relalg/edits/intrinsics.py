"""The functions that only an operation may call."""

from __future__ import annotations

from typing import Any, Never, TypeVar

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.dialects import Abort, Create, Created, Delete
from relalg.staging.ir.types import Table
from relalg.staging.source import here
from relalg.staging.tracing.symbols import Key
from relalg.staging.tracing.trace import Trace, active
from relalg.typed.relations import Relation, View, handle_of, table_of

_R = TypeVar("_R", bound=Relation)


def _in_operation(verb: str) -> Trace:
    if active.trace is None or active.trace.role != "operation":
        raise StagingError(f"{verb} works only in the body of an @operation\n{here().quote()}")
    return active.trace


def check_editable(verb: str, table: Table) -> None:
    if table.axes:
        raise StagingError(f"{verb} cannot change the cells of the grid {table}")
    if issubclass(table.relation, View):
        raise StagingError(
            f"{verb} cannot change the view {table}, which follows its definition. Edit the rows "
            "that it is made of"
        )


def _row(verb: str, row: object) -> ir.Value:
    key = handle_of(row, verb)
    assert isinstance(key, Key)
    check_editable(verb, key.table)
    return key.followed()


def _create(trace: Trace, table: Table, *source: ir.Value) -> Any:
    if table.relation.__primary_key__:
        raise StagingError(f"{table} has a primary key, so only a join may add rows to it")
    call, position = ir.Label(), here()
    trace.emit(Create(table, call, args=source, position=position))
    return Key(trace.emit(Created(table, call, position=position))).row()


def new(relation: type[_R]) -> _R:
    """A new row. Its fields start at zero, and each key that cannot be None must be set."""
    trace = _in_operation("new")
    table = trace.resolve(table_of(relation))
    check_editable("new", table)
    row: _R = _create(trace, table)
    return row


def clone(row: _R) -> _R:
    """A new row with every field of this one, a subclass's and outside ones included."""
    trace, source = _in_operation("clone"), _row("clone", row)
    copy: _R = _create(trace, ir.table_of(source), source)
    return copy


def delete(row: Relation) -> None:
    """Delete a row when the operation ends. Until then it can still be read."""
    trace = _in_operation("delete")
    trace.emit(Delete(args=(_row("delete", row),), position=here()))


def abort() -> Never:  # type: ignore[misc]
    """End the operation, changing nothing. Its call then returns False."""
    trace = _in_operation("abort")
    trace.last_stop = trace.emit(Abort(position=here()))
