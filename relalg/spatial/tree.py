"""`Tree`: a BVH of one set, and the searches through it that are written into a kernel."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import numpy as np

from relalg.algebra.sets import Set, lasting_data_of
from relalg.runtime.context import on_host
from relalg.spatial.box_trees import POSITIONS, Bound, BoxTree, entry_time, paths_from, squared_gap
from relalg.spatial.indexes import IndexSpecialiser, Volume
from relalg.spatial.tree_data import LEAF_POSITIONS, NODE_COUNT, SIZES, OverlapTree
from relalg.spatial.tree_walks import UNBOUNDED
from relalg.spatial.trees import TreeState
from relalg.staging import ir
from relalg.staging.capture import runtime
from relalg.staging.capture.calls import reports_reads
from relalg.staging.errors import EffectError, SchemaError, StagingError
from relalg.staging.ir.array_values import StoreSlot
from relalg.staging.ir.builder import Expr, Local
from relalg.staging.ir.dialects import Emit
from relalg.staging.ir.types import NO_ROW, Scalar
from relalg.staging.passes.substitute import substituted
from relalg.staging.source import here
from relalg.staging.tracing.library_code import TraceBuilder
from relalg.staging.tracing.promotion import meet
from relalg.staging.tracing.rows import unknown_length
from relalg.staging.tracing.symbols import Key, describe, typed
from relalg.staging.tracing.trace import Trace, current, fail_if
from relalg.typed import kinds
from relalg.typed.relations import Relation
from relalg.typed.rows import Rows
from relalg.typed.scalars import Bool, Real
from relalg.typed.vectors import Vec
from relalg.typed.volumes import Box2, Box3, Dop, Sphere

_R = TypeVar("_R", bound=Relation)
_N = TypeVar("_N", bound=int)
_F = TypeVar("_F", bound=Real)

_BUILT_IN = Box2, Box3, Dop, Sphere
_EFFECTS = ir.StoreField, ir.StoreGlobal, ir.Print, StoreSlot, Emit
_TOO_NEAR = (
    "nearest was given a distance of ",
    ("g", float),
    " to a row whose volume is ",
    ("g", float),
    " away. It must not be less, so give the distance itself, and not its square",
)


class _Shape(Protocol):
    """A `Volume`, or any other struct that can be tested against one."""

    @property
    def overlaps(self) -> Callable[[Any], Bool]: ...


class Tree(Generic[_R]):
    """A BVH of one set, for kernels to search. It follows all that `volume` reads."""

    __searches__ = True  # so that no kernel's cache keeps it, and its store, alive

    def __init__(self, rows: Set[_R], volume: Callable[[_R], Volume]) -> None:
        on_host("making a Tree")
        if not isinstance(rows, Set):
            raise SchemaError(f"a Tree needs a set of rows, not {describe(rows)}")
        self._rows, self._index = lasting_data_of(rows), IndexSpecialiser("Tree", volume, TreeState)
        self._rows.context.executor.check_alone(self._index.name)
        self._table = self._rows.rows.table
        self._overlaps: OverlapTree | None = None
        self._boxes: BoxTree | None = None

    def __repr__(self) -> str:
        return f"<{self._index.name} of {self._table}>"

    def __relation__(self) -> type[Any]:
        return self._table.relation

    @reports_reads
    def overlapping(self, volume: _Shape) -> Rows[_R]:
        """The rows whose volumes overlap this one, in an order that is fixed but not promised."""
        trace, state = current(), self._state()
        if not hasattr(type(volume), "overlaps"):
            raise StagingError(
                f"overlapping needs a volume, such as a Box3, not {describe(volume)}"
            )
        if self._overlaps is None or self._overlaps.state is not state:
            self._overlaps = OverlapTree(state)
        self._overlaps.declare(trace)
        return _Overlapping(self._overlaps, volume)

    @reports_reads
    def nearest(
        self, point: Vec[_N, _F], distance: Callable[[_R], _F], within: _F | float = math.inf
    ) -> tuple[_R | None, _F]:
        """The row of least `distance`, and that distance; or None and `within`, if none is less.

        A distance is never less than that from `point` to the row's volume, and is negative only
        inside it. The lower `row_id` wins a tie.
        """
        search = _Search(self._box_tree(), "nearest", within)
        at = search.vector(point, "point")
        gap = squared_gap(at)
        search.run(at, gap, distance, "distance", lambda x: x * x)
        search.check(gap)
        return search.result()

    @reports_reads
    def first_hit(
        self,
        origin: Vec[_N, _F],
        direction: Vec[_N, _F],
        reach: Callable[[_R], _F],
        within: _F | float = math.inf,
    ) -> tuple[_R | None, _F]:
        """The row of least `reach`, and that reach; or None and `within`, if none is less.

        A reach is the multiple of `direction` at which the ray hits a row, inside its volume. One
        that is infinite, NaN or negative is a miss. The lower `row_id` wins a tie.
        """
        search = _Search(self._box_tree(), "first_hit", within)
        start, way = search.vector(origin, "origin"), search.vector(direction, "direction")
        most = float(np.finfo(start[0].type.dtype).max)  # which a box that is missed lies beyond
        search.run(start + way, entry_time(start, way), reach, "reach", lambda x: x.min(most), 0)
        return search.result()

    def _state(self) -> TreeState:
        state = self._index.state(self._rows, TreeState)
        assert isinstance(state, TreeState)
        return state

    def _box_tree(self) -> BoxTree:
        trace, state = current(), self._state()
        boxes = self._boxes
        if boxes is None or boxes.state is not state or boxes.box.staged.guards.broken():
            boxes = self._boxes = BoxTree(state, self._rows.context.storage.resolve)
        boxes.declare(trace)
        return boxes


def _called(trace: Trace, function: Callable[..., Any], *args: Any) -> Any:
    """Stage a call in a loop, after which nothing that it has tested is known."""
    facts = trace.facts
    result = runtime.callee(function)(*args)
    trace.facts &= facts
    return result


class _Overlapping(Rows[Any]):
    """The stackless walk of `tree_walks`, with the user's loop body at the leaves."""

    __slots__ = ("_query", "_tree")

    def __init__(self, tree: OverlapTree, query: _Shape) -> None:
        self._tree, self._query, self.__terms__ = tree, query, ()

    def _found(self) -> NoReturn:
        raise unknown_length()

    def __repr__(self) -> str:
        return f"<rows of {self._tree.name}>"

    def _meets(self, trace: Trace, parts: Sequence[Expr]) -> ir.Value:
        """A volume of the user's own is the one to ask, since it may know the library's."""
        held = kinds.assemble(self._tree.state.staged.kind, (typed(x.node) for x in parts))
        pair = (held, self._query) if isinstance(self._query, _BUILT_IN) else (self._query, held)
        test = _called(trace, runtime.attribute(pair[0], "overlaps"), pair[1])
        return meet(test, Scalar.BOOL, f"the result of {describe(pair[0])}.overlaps")

    @contextlib.contextmanager
    def __visit__(self, trace: Trace) -> Iterator[Any]:
        c, tree = TraceBuilder(trace), self._tree
        end, node, leaf = c.load(tree.published(NODE_COUNT), 0), c.var(0), c.var(0)
        with c.loop() as done:
            # Rows that run side by side each find a leaf, and then do the costly part together.
            with c.loop() as found:
                at = node.get()
                c.leave_if(at >= end, done)
                *volume, after, what = c.loads(tree.published(tree.state.staged.nodes), at)
                meets = Expr(c, self._meets(trace, volume)) | what.eq(UNBOUNDED)
                node.set(meets.pick(at + 1, after))
                leaf.set(what)
                c.leave_if(meets & (what >= 0), found)
            position = c.load(tree.published(LEAF_POSITIONS), leaf.get())
            yield Key(position.to(tree.state.members.rows.table).node).row()


class _Search:
    """Writes one `ir.Descent` into the kernel that is being staged."""

    def __init__(self, tree: BoxTree, name: str, within: object) -> None:
        self._tree, self._name, self._trace = tree, name, current()
        self._table = tree.state.members.rows.table
        self._code = c = TraceBuilder(self._trace)
        self._least, self._rank = c.var(Expr(c, meet(within, tree.real, "within"))), c.var(NO_ROW)

    def vector(self, value: object, role: str) -> list[Expr]:
        wanted = self._tree.point
        if not isinstance(value, Vec) or type(value) is not wanted.python:
            raise StagingError(
                f"{self._name} needs a {wanted} for its {role}, like the volumes of "
                f"{self._tree.name}, not {describe(value)}"
            )
        return [Expr(self._code, meet(x, self._tree.real, role)) for x in value]

    def run(
        self,
        query: Sequence[Expr],
        bound_of: Bound,
        measure: Callable[[Any], Any],
        role: str,
        limit_of: Callable[[Expr], Expr],
        lowest: float = -math.inf,
    ) -> None:
        """Find the least `measure` from `lowest` up, unless the query is not finite."""
        c, tree, least, rank = self._code, self._tree, self._least, self._rank
        if not callable(measure):
            raise StagingError(f"{self._name} needs a function for {role}, not {describe(measure)}")
        zero = c.value(0, tree.real)
        bound, limit = Local(c, ir.Variable(tree.real)), c.var(limit_of(zero.max(least.get())))
        is_entry, child, entry = (ir.Input(x) for x in (Scalar.BOOL, Scalar.I32, Scalar.I32))
        sizes = tuple(c.load(tree.published(SIZES), i).node for i in range(2))
        with c.when(c.every([c.apply("abs", x) < math.inf for x in query])):
            with c.block() as turn:
                with c.block() as for_entry:
                    held = c.loads(tree.published(tree.entries), Expr(c, entry))
                    position, row_id, *copies = held
                    value = self._measured(measure, role, position.to(self._table), copies)
                    ties = value.eq(least.get()) & (row_id < rank.get())
                    with c.when(((value < least.get()) | ties) & (value >= lowest)):
                        least.set(value)
                        rank.set(row_id)
                        limit.set(limit_of(zero.max(value)))
                with c.block() as for_child:
                    bound.set(bound_of(c.loads(tree.published(tree.boxes), Expr(c, child))))
                c.emit(ir.If(args=(is_entry,), blocks=(tuple(for_entry), tuple(for_child))))
            state = bound.variable, limit.variable, least.variable, rank.variable
            fields = tree.arity, is_entry, child, entry, *state
            c.emit(ir.Descent(*fields, args=sizes, blocks=(tuple(turn),), position=here()))

    def _measured(
        self, measure: Callable[[Any], Any], role: str, key: Expr, copies: Sequence[Expr]
    ) -> Expr:
        """Stage the user's function, and have it read the entry's copies in place of fields."""
        c, trace, real = self._code, self._trace, self._tree.real
        value = Local(c, ir.Variable(real))
        trace.open(repeats=True)
        exposed, trace.exposed = trace.exposed, []  # so that it cannot assign a `nonlocal`
        result = _called(trace, measure, Key(key.node).row())
        trace.exposed = exposed
        value.set(Expr(c, meet(result, real, f"the {role} that {self._name} compares")))
        block = trace.close().freeze()
        for node in ir.walk(block):
            if isinstance(node, _EFFECTS):
                raise EffectError(
                    f"the {role} of {self._name} may only read, since it is not called for every "
                    f"row\n{node.position.quote()}"
                )
        paths = paths_from(key.node, ir.walk(block))
        copied = {path: x.node for path, x in zip(self._tree.copied, copies, strict=True)}
        trace.draft.items += substituted(block, lambda x, _: copied.get(paths.get(x, ())), {})
        return value.get()

    def check(self, squared_gap: Bound) -> None:
        """Stop if the winner is far nearer than its volume, since others were then pruned."""
        c, tree, least, rank = self._code, self._tree, self._least.get(), self._rank.get()
        with c.when(rank >= 0):
            box = tree.widened(c, c.loads(tree.published(tree.state.staged.described), rank))
            gap = c.apply("sqrt", squared_gap(box))
            is_wrong = (gap > 0) & (gap < math.inf) & (least < gap * 0.875)
            fail_if(is_wrong.node, _TOO_NEAR, least.node, gap.node)

    def result(self) -> tuple[Any, Any]:
        c, rank = self._code, self._rank.get()
        position = c.var(NO_ROW)
        with c.when(rank >= 0):
            position.set(c.load(self._tree.published(POSITIONS), rank))
        key = Key(position.get().to(self._table).node, nullable=True)
        return key.row(), typed(self._least.get().node)
