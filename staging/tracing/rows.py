"""Loops over rows that are known only when a kernel runs, as staged code sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import RowBase
from relalg.staging.source import here
from relalg.staging.tracing.symbols import Key
from relalg.staging.tracing.trace import Draft, Trace, op


class RowLoop:
    """What `for`, `sum`, `any` and the like stage as one real loop, which may make no turn."""

    __slots__ = ()

    def __visit__(self, trace: Trace) -> AbstractContextManager[Any]:
        """Emit the loop, and give a turn's item. Its body is what the `with` block emits."""
        raise NotImplementedError

    def __count__(self, trace: Trace) -> Any:
        """How many items there are, or None if only the loop can tell."""

    def __has__(self, trace: Trace, item: object) -> Any:
        """Whether this is among the items, or None if only the loop can tell."""


class QueryRows(RowLoop):
    """The rows that are in every one of some inverses, each taken at a row."""

    __slots__ = ("__terms__",)
    __terms__: tuple[tuple[Any, RowBase], ...]

    def __visit__(self, trace: Trace) -> AbstractContextManager[Any]:
        return _referrers(trace, self)


def unknown_length() -> StagingError:
    return StagingError(
        "how many items there are depends on the row, so Python cannot collect or step through "
        "them. Use them in a `for` loop, or directly in sum, min, max, any, all or len"
    )


@contextmanager
def _referrers(trace: Trace, rows: QueryRows) -> Iterator[Any]:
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
