"""The rows that a query visits, as staged code sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import RowBase
from relalg.staging.source import here
from relalg.staging.tracing.symbols import Key
from relalg.staging.tracing.trace import Draft, Trace, op


class QueryRows:
    """The rows that are in every one of some inverses, each taken at a row."""

    __slots__ = ("__terms__",)
    __terms__: tuple[tuple[Any, RowBase], ...]


def unknown_length() -> StagingError:
    return StagingError(
        "how many items there are depends on the row, so Python cannot collect or step through "
        "them. Use them in a `for` loop, or directly in sum, min, max, any, all or len"
    )


@contextmanager
def visiting(trace: Trace, rows: QueryRows) -> Iterator[Any]:
    """Emit a loop over a selection, whose body is what the `with` block emits."""
    terms = [(inverse, row.__row__.followed()) for inverse, row in rows.__terms__]
    position = here()
    (inverse, target), *others = terms
    row = ir.Input(inverse.table, position=position)
    trace.open(repeats=True)
    wanted = None
    for other, key in others:
        holds = None
        for column, slot in other.keys:
            held = trace.emit(ir.LoadField(key.type, column, slot, args=(row,), position=position))
            match = op("eq", held, key)
            holds = match if holds is None else op("or", holds, match)
        assert holds is not None
        wanted = holds if wanted is None else op("and", wanted, holds)
    if wanted is not None:
        trace.open()
    yield Key(row).row()
    if wanted is not None:
        trace.emit(ir.If(args=(wanted,), position=position), trace.close(), Draft())
    trace.emit(ir.ForEach(inverse, row, args=(target,), position=position), trace.close())
    trace.alive = True
