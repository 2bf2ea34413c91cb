"""A set as a kernel sees it: a loop over its rows, their number, and a test of membership."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from typing_extensions import override

from relalg.primitives.arrays import array, integers
from relalg.primitives.workspace import Workspace
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.context import Context
from relalg.staging import ir
from relalg.staging.ir.types import Column, Scalar, Table, stored_as
from relalg.staging.source import here
from relalg.staging.tracing.symbols import Key, Truth, Weak
from relalg.staging.tracing.trace import Trace, cast, const, op
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot
from relalg.typed.relations import handle_of

_COUNT = integers("the size of a set")
_POSITIONS = integers("the rows of a set")  # in ascending id
_IS_MEMBER = array("whether a row is in a set", Scalar.BOOL)  # by position plus one, for None
_USUAL_TURNS = 512  # enough for the CPU to share out few rows, and to unroll


def key_in(table: Table, row: object) -> Key | None:
    """The key of the row on the left of `in`, unless it is None or of another table."""
    key = None if row is None else handle_of(row, "`in`")
    return key if isinstance(key, Key) and key.table is table else None


class SetRows(Auxiliary):
    """The arrays that describe one set to kernels. Each is filled only if some kernel reads it.
    A new size or storage order fills them again, and compiles nothing."""

    needs_host = False

    def __init__(self, context: Context, rows: TableData, subset: Snapshot | None) -> None:
        super().__init__(context, f"a set of {rows.table}")
        self.rows, self.subset, self.space = rows, subset, Workspace(context, self.name)
        self.tables, self.versions = (rows.table,), () if subset is None else (subset,)
        self._filled_for: dict[Column, Hashable] = {}

    def stand_in_for(self, other: SetRows) -> None:
        """Serve the kernels that were staged for another, as on an MPI rank's own tables."""
        self.space.stand_in_for(other.space)
        self._filled_for = dict.fromkeys(other._filled_for)

    @override
    def prepare(self) -> None:
        rows = self.rows
        rows.refresh()
        version = self.context.storage.epoch, rows.generation, rows.orders
        for column, filled_for in self._filled_for.items():
            if filled_for != version:
                self.space.write(column, self._values(column))
                self._filled_for[column] = version

    def _values(self, column: Column) -> np.ndarray[Any, Any]:
        rows, ids = self.rows, None if self.subset is None else self.subset.ids()
        if column is _COUNT:
            return np.array([rows.count if ids is None else len(ids)])
        positions = rows.positions_of(np.arange(rows.count) if ids is None else ids)
        if column is _POSITIONS:
            return positions
        flags = np.zeros(rows.capacity + 1, bool)
        flags[positions[positions >= 0] + 1] = True  # a rank may not hold them all
        return flags

    def positions(self) -> Column:
        """The array of its rows' positions, in ascending id."""
        self._filled_for.setdefault(_POSITIONS, None)
        return self.space.published(_POSITIONS)

    def is_looped_over_in(self, program: ir.Program) -> bool:
        loaded = (node.column for node in ir.walk(program.body) if isinstance(node, ir.LoadField))
        return _POSITIONS in self._filled_for and self.space.published(_POSITIONS) in loaded

    @override
    def summary(self) -> str:
        return f"{self._values(_COUNT)[0]:,} rows"

    def _load(self, trace: Trace, column: Column, at: ir.Value) -> ir.Value:
        trace.use(self)
        self._filled_for.setdefault(column, None)
        kind, name = stored_as(column.slots[0]), self.space.published(column)
        return trace.emit(ir.LoadField(kind, name, 0, args=(at,), position=here()))

    def count(self, trace: Trace) -> Weak:
        return Weak(cast(self._load(trace, _COUNT, const(Scalar.I32, 0)), Scalar.I64))

    def has(self, trace: Trace, row: object) -> Truth | bool:
        if (key := key_in(self.rows.table, row)) is None:
            return False
        at = op("add", cast(key.node, Scalar.I32), const(Scalar.I32, 1))
        return Truth(self._load(trace, _IS_MEMBER, at))

    @contextlib.contextmanager
    def each(self, trace: Trace) -> Iterator[Any]:
        """A loop whose bounds and rows are the same for all the kernel's rows."""
        position, first = here(), const(Scalar.I32, 0)
        number, ends = ir.Input(Scalar.I32), (first, self._load(trace, _COUNT, first))
        trace.open(repeats=True)
        at = self._load(trace, _POSITIONS, number)
        yield Key(trace.emit(ir.Op(self.rows.table, "cast", args=(at,), position=position))).row()
        loop = ir.For(number, usual_turns=_USUAL_TURNS, args=ends, position=position)
        trace.emit(loop, trace.close())
        trace.alive = True
