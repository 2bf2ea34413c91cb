"""`Neighbours`: a kernel's loop over the rows near a point.

The loop is traced as a test of every entry. Once the kernel has passed the race check,
`Search.adapt` makes it a walk through the cells, in the form that suits the device and the body.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

from relalg.algebra.sets import Set, lasting_data_of
from relalg.frontend.specialiser import Resolve, Specialiser, Tables
from relalg.runtime.context import on_host
from relalg.spatial.cell_lists import CellList, Points, Reach, check_radius
from relalg.spatial.cell_search import Search
from relalg.spatial.cell_walks import Cells, Setting, wrapped
from relalg.staging import ir
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import Register, Scalar
from relalg.staging.source import here
from relalg.staging.tracing.library_code import TraceBuilder
from relalg.staging.tracing.rows import RowLoop, unknown_length
from relalg.staging.tracing.symbols import Key, describe, node_of, typed
from relalg.staging.tracing.trace import Trace, current
from relalg.typed import kinds
from relalg.typed.globals import Global, register_of
from relalg.typed.relations import Relation
from relalg.typed.scalars import Real
from relalg.typed.vectors import Vec

_R = TypeVar("_R", bound=Relation)
_N = TypeVar("_N", bound=int)
_F = TypeVar("_F", bound=Real)


class Neighbours(Generic[_R, _N, _F]):
    """The rows of a set that lie within a radius of a point.

    `period` is the box's length: one for all axes, or one for each, with None where it is open.
    """

    __searches__ = True  # so that no kernel's cache keeps it, and its store, alive

    def __init__(
        self,
        rows: Set[_R],
        position: Callable[[_R], Vec[_N, _F]],
        radius: float | Global[_F],
        *,
        period: float | Sequence[float | None] | None = None,
    ) -> None:
        on_host("making a Neighbours", ", or make it before the kernel is called")
        if not isinstance(rows, Set):
            raise StagingError(f"Neighbours needs a set of rows, not {describe(rows)}")
        if not callable(position):
            raise StagingError(f"Neighbours needs a function of a row, not {describe(position)}")
        self._over = lasting_data_of(rows)
        name, reach = f"Neighbours({self._over.rows.table})", _reach(radius, period)
        if not isinstance(reach.radius, Register):
            check_radius(name, reach, reach.radius, Scalar.F64)
        self._specialiser = _Specialiser(position, name, reach)
        self._cells: CellList | None = None

    def __repr__(self) -> str:
        return self._specialiser.name

    def __relation__(self) -> type[Any]:
        return self._over.rows.table.relation

    def around(self, point: Vec[_N, _F]) -> Iterator[tuple[_R, Vec[_N, _F]]]:
        """Each row nearer than the radius, with the way from `point` to its nearest image."""
        trace, over = current(), self._over
        staged = self._specialiser.variant((over.rows.table,), None, over.context.storage.resolve)
        if self._cells is None or self._cells.staged is not staged:
            self._cells = CellList(over.context, staged, over.rows, over.subset)
        trace.reads.guards.adopt(staged.parts[0].guards)
        parts = kinds.split(staged.kind, point, f"a point of {staged.name}")
        return cast("Iterator[Any]", _Around(self._cells, [*map(node_of, parts)]))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _reach(radius: Any, period: Any) -> Reach:
    if isinstance(radius, Global) and register_of(radius).slots in ((Scalar.F32,), (Scalar.F64,)):
        radius = register_of(radius)
    elif _is_number(radius):
        radius = float(radius)
    else:
        raise DataError(f"a radius is a number, or a Global of one float, not {radius!r}")
    is_each = hasattr(period, "__len__") and getattr(period, "ndim", 1) == 1
    given = [*period] if is_each else [period]
    if not all(x is None or (_is_number(x) and 0 < x < math.inf) for x in given):
        raise DataError(
            f"a period is a finite number above 0, or one or None for each axis, not {period!r}"
        )
    periods = tuple(None if x is None else float(x) for x in given)
    return Reach(radius, periods if is_each else periods[0], here())


class _Specialiser(Specialiser[None, Points]):
    row_messages = ("{} is for rows",)
    warns_of_restaging = False  # the kernel does

    def __init__(self, position: Callable[..., Any], name: str, reach: Reach) -> None:
        super().__init__(position, name)
        self._reach = reach

    def stage(self, tables: Tables, key: None, resolve: Resolve) -> Points:
        return Points(self.name, tables[0], resolve, self.function, self._reach)


class _Around(RowLoop):
    def __init__(self, cells: CellList, point: list[ir.Value]) -> None:
        self._cells, self._point = cells, point

    def __iter__(self) -> Iterator[Any]:
        raise unknown_length()

    __next__ = __iter__

    @contextlib.contextmanager
    def __visit__(self, trace: Trace) -> Iterator[Any]:
        c, staged, position = TraceBuilder(trace), self._cells.staged, here()
        known = (x for x in trace.auxiliaries or () if isinstance(x, Search))
        search = next((x for x in known if x.cells is self._cells), None) or Search(self._cells)
        trace.use(search, search.accesses(position))
        cells, number = Cells(c, staged.settings), ir.Input(Scalar.I32)
        start = wrapped(c, [Expr(c, x) for x in self._point], staged.periods)
        with cells.images(start, staged.periods) as point:
            ends, limit = (c.const(0), cells[Setting.COUNT].node), cells[Setting.LIMIT]
            with c.block() as body:
                *other, key = c.loads(search.entries, Expr(c, number))
                way = [*map(operator.sub, other, point)]
                square = way[1] * way[1]
                for x in way[::2]:  # fused here, so that every loop finds the same rows
                    square = c.apply("fma", x, x, square)
                with c.when(square < limit):
                    row = Key(key.to(self._cells.members.rows.table).node).row()
                    yield row, kinds.assemble(staged.kind, (typed(x.node) for x in way))
            blocks = (tuple(body),)
            c.emit(ir.For(number, is_filtered=True, args=ends, blocks=blocks, position=position))
