"""`emit`, `merge` and `argmin`: the intrinsics that a join's body may call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from relalg.staging import ir
from relalg.staging.capture import builders
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.dialects import Emit, Fresh, IsNew, Opened, Site, Wins
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing.promotion import meet
from relalg.staging.tracing.symbols import Key, Truth, describe, key_of, typed
from relalg.staging.tracing.trace import Trace, active, current
from relalg.typed.fields import Field, column_for
from relalg.typed.kinds import ScalarKind
from relalg.typed.relations import Relation, View, table_of
from relalg.typed.scalars import Bool, Number

_R = TypeVar("_R", bound=Relation)
_S = TypeVar("_S", bound=Number)


def _in_join(verb: str) -> Trace:
    if active.trace is None or not active.trace.pair:
        places = "a @join, a @kernel or a @viewdef" if verb == "emit" else "a @join"
        raise StagingError(f"{verb} works only in the body of {places}\n{here().quote()}")
    return active.trace


def _site(relation: object, *, is_merge: bool) -> tuple[Trace, Site]:
    in_viewdef = active.trace is not None and active.trace.role == "viewdef" and not is_merge
    in_kernel = active.trace is not None and active.trace.may_emit and not is_merge
    trace = current() if in_viewdef or in_kernel else _in_join("merge" if is_merge else "emit")
    site = Site(trace.resolve(table_of(relation)), is_merge, here())
    maker = "kernel" if in_kernel else "join"
    if in_viewdef != issubclass(site.table.relation, View):
        kind = "no View" if in_viewdef else "a View"
        raise SchemaError(
            f"a viewdef fills views and a {maker} other tables, but {site.table} is {kind}"
        )
    if site.table.axes:
        raise SchemaError(f"{site.table} is a grid, so a {maker} cannot {site.verb} its rows")
    if is_merge and not site.table.relation.__primary_key__:
        raise SchemaError(
            f"merge finds a row by its pair, so {site.table} needs a primary key, as in: "
            f'class {site.table}(Relation, primary_key=("a", "b"))'
        )
    if in_kernel and site.table.relation.__primary_key__:
        raise SchemaError(
            f"the primary key of {site.table} holds a join's pair, so a kernel cannot emit its "
            f"rows\n{site.position.quote()}"
        )
    trace.emit(Emit(site, position=site.position))
    return trace, site


def row_of(trace: Trace, site: Site) -> Any:
    return Key(trace.emit(Fresh(site.table, site, position=site.position))).row()


def emit(relation: type[_R]) -> _R:
    """A new row of a join's or a kernel's output. Its fields start at zero, and a primary key at
    the join's pair."""
    row: _R = row_of(*_site(relation, is_merge=False))
    return row


def merge(relation: type[_R]) -> tuple[_R, Bool]:
    """The output's row for this pair, with the values that it had, and whether it is new."""
    trace, site = _site(relation, is_merge=True)
    return row_of(trace, site), typed(trace.emit(IsNew(Scalar.BOOL, site, position=site.position)))


def argmin(field: Field[_R, _S], row: _R, value: _S) -> AbstractContextManager[None]:
    """A block whose writes to `row` are kept only for the pair with the least `value`.

    That value replaces the one in `field`, which it must be below. Ties go to the pair whose other
    row has the lower id.
    """
    trace = _in_join("argmin")
    if not isinstance(field, Field):
        raise StagingError(f"argmin takes a field, such as Probes.distance, not {describe(field)}")
    column, key = column_for(field, row), key_of(row)
    if key is None or key.node not in trace.pair:
        raise StagingError("the row of an argmin must be one of the join's own two")
    if not isinstance(column.kind, ScalarKind) or column.kind.type is Scalar.BOOL:
        raise StagingError(f"argmin compares numbers, but {column} holds {column.kind}")
    args = key.node, meet(value, column.kind.type, column.name)
    wins = trace.emit(Wins(Scalar.BOOL, column, ir.Label(), args=args, position=here()))
    trace.emit(Opened(args=(wins,), position=wins.position))
    return _argmin_block(field, row, wins)


@contextlib.contextmanager
def _argmin_block(field: Field[Any, Any], row: Any, wins: Wins) -> Iterator[None]:
    with builders.when(Truth(wins)):
        field[row] = typed(wins.args[1])
        yield
