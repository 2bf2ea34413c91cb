"""Generates a join's loop nest, which is called a sweep.

The outer loop is parallel, over the rows of one side: the queries. The inner loop is a walk over
entries, each of which names a row of the other side. Whatever the join's body computes from the
query alone is hoisted out of the walk.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from relalg.joins.body import JoinBody
from relalg.joins.pairs import PairCode
from relalg.joins.payload import Payload, Values
from relalg.primitives.arrays import Form, twin
from relalg.spatial.functions import UserCode
from relalg.spatial.index_state import StagedIndex, Walk
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column

_FIXED = ir.LoadField, ir.Op, ir.LoadGlobal, ir.Extent, ir.Coordinate, ir.Cell


@contextlib.contextmanager
def every_entry(c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
    """The walk that visits all entries."""
    with c.spread(0, c.parameter(name="entries")) as entry:
        yield entry


@contextlib.contextmanager
def later_entries(c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
    """The walk that starts at the query's own entry, for a scan of a set against itself."""
    with c.spread(c.item, c.parameter(name="entries")) as entry:
        yield entry


@dataclass(frozen=True)
class Sweep:
    """Everything that a sweep's code depends on. It is the key under which that code is cached."""

    name: str
    query: Side
    other: Side
    is_self: bool
    form: Form  # of the payload
    walk: Walk
    entries: Column | None = None  # or else the other side's members
    staged: StagedIndex | None = None  # the query's index, whose escaped rows are skipped
    order: Column | None = None  # of the queries, or else as members
    is_half: bool = False  # each pair is met once, with either of its rows as the query

    @property
    def _roles(self) -> tuple[int, ...]:
        """The sides of the join, 0 or 1, on which an entry's row may stand."""
        return (0, 1) if self.is_half else (self.other.role,)

    def payload(self, body: JoinBody) -> Payload:
        """The payload of the entries' rows."""
        name, roles = f"the payload of {self.name}", self._roles
        return body.once(
            (self, name),
            lambda: Payload(name, body, self.other, roles, self.entries, None, self.form),
        )

    def query_payload(self, body: JoinBody) -> Payload | None:
        """The payload of the queries, with their descriptions, if they run in an index's order."""
        name, roles = f"the queries of {self.name}", () if self.is_half else (self.query.role,)
        described, order = self._described, self.order
        if order is None or (self.is_half and not described):
            return None
        return body.once(
            (self, name), lambda: Payload(name, body, self.query, roles, order, described, "planes")
        )

    @property
    def _described(self) -> Column | None:
        return twin(self.staged.described, "the query's") if self.staged else None

    @contextlib.contextmanager
    def pairs(
        self,
        c: Builder,
        body: JoinBody,
        given: Mapping[ir.Value, ir.Value],
        *,
        either_way: bool = False,
    ) -> Iterator[PairCode]:
        """Emit the loops, and yield the pair for which the caller emits the innermost body.

        With `either_way`, the left row of a half sweep's pair may have the higher id.
        """
        query, other, payload, query_payload = (
            self.query,
            self.other,
            self.payload(body),
            self.query_payload(body),
        )
        known = dict(given)
        if query_payload:
            own, *item = query_payload.head(c, c.item)
            known |= query_payload.values(c, c.item)
        elif self.is_half:
            own, *item = payload.head(c, c.item)
        else:
            own = query.member(c.item)
            item = c.loads(self._described, own) if self._described else []
        with c.scope() as end:
            if self.staged:
                c.leave_if(self.staged.is_escaped(item), end)
            key = query.key(own)
            known |= {} if self.is_half else {body.rows[query.role]: key.node}
            once = UserCode(c, known, ())
            once.block(tuple(body.derived({*known} & {*body.rows, *body.parameters}, _FIXED)))
            sums, mine = _Sums(c, key), payload.values(c, c.item) if self.is_half else {}
            with self.walk(c, item, payload.array) as entry:
                sides, ids = [query, other], [own, c.load(payload.array, entry)]
                values = payload.values(c, entry)
                if query.role:
                    sides, ids = sides[::-1], ids[::-1]
                if either_way:
                    values |= {
                        x: mine[x] for x, role in payload.roles.items() if role == query.role
                    }
                elif self.is_half:
                    values = _in_order(payload, c.load(payload.array, entry) < own, mine, values)
                    ids = [ids[0].min(ids[1]), ids[0].max(ids[1])]
                for role in self._roles:
                    values[body.rows[role]] = sides[role].key(ids[role]).node
                is_sorted = self.is_half or self.walk is later_entries or not self.is_self
                with contextlib.nullcontext() if is_sorted else c.when(ids[0] <= ids[1]):
                    yield PairCode(c, body, sides, ids, once.values | values, sums.add)
            sums.finish()


def _in_order(payload: Payload, is_lower: Expr, mine: Values, theirs: Values) -> Values:
    """Order a half sweep's loads: the entry is the left row if it `is_lower`, else the query is."""
    found: Values = {}
    for load, role in payload.roles.items():
        a, b = (Expr(is_lower.code, each[load]) for each in (theirs, mine))
        found[load] = (is_lower.pick(b, a) if role else is_lower.pick(a, b)).to(load.type).node
    return found


class _Sums:
    """Emits reductions. Those into the query's row accumulate in variables until its walk ends."""

    def __init__(self, c: Builder, key: Expr) -> None:
        self._c, self._key, self._before = c, key, c.spot()
        self._kept: dict[tuple[Column, int, ir.Reduction], Local] = {}

    def add(
        self, column: Column, slot: int, reduction: ir.Reduction, row: Expr, value: Expr
    ) -> None:
        c, kind = self._c, value.type
        if row.node is not self._key.node:
            c.reduce(column, slot, reduction, row, value)
            return
        if (column, slot, reduction) not in self._kept:
            total = self._kept[column, slot, reduction] = Local(c, ir.Variable(kind))
            c.sums[total.variable] = reduction
            start = c.value(identity(reduction, kind), kind)
            self._before(ir.Assign(total.variable, args=(start.node,)))
        total = self._kept[column, slot, reduction]
        total.set(c.apply(reduction, total.get(), value))

    def finish(self) -> None:
        for place, total in self._kept.items():
            self._c.reduce(*place, self._key, total.get())
