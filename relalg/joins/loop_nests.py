"""Generates a join's loop nest.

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
from relalg.joins.sums import Either, QuerySums
from relalg.primitives.arrays import Form, twin
from relalg.spatial.functions import UserCode
from relalg.spatial.index_state import StagedIndex, Walk
from relalg.spatial.sides import Side
from relalg.spatial.walks import near_own
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Table

_FIXED = ir.LoadField, ir.Op, ir.LoadGlobal, ir.Extent, ir.Coordinate, ir.Cell


@contextlib.contextmanager
def every_entry(c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
    """The walk that visits all entries."""
    with c.spread(0, c.parameter(name="entries")) as entry:
        yield entry


@contextlib.contextmanager
def later_entries(c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
    """The walk that starts near the query's own entry, for a scan of a set against itself."""
    with c.spread(near_own(c), c.parameter(name="entries")) as entry:
        yield entry


@contextlib.contextmanager
def tile_of_entries(c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
    """The walk for a few queries, each of which has an item for each tile of the entries."""
    (tile,), (entries, size) = item, c.named_parameters("entries", "size")
    with c.spread(tile * size, tile * size + (entries - tile * size).min(size)) as entry:
        yield entry


@dataclass(frozen=True)
class LoopNest:
    """Everything that a nest's code depends on. It is the key under which that code is cached."""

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
    is_mutual: bool = False  # each pair is met twice, so that each row can settle its own argmins
    held: Column | None = None  # see `SearchableIndex`

    @property
    def _is_two_way(self) -> bool:
        """Whether the queries are the entries, and either may be the left row."""
        return self.is_half or self.is_mutual

    @property
    def _roles(self) -> tuple[int, ...]:
        """The sides of the join, 0 or 1, on which an entry's row may stand."""
        return (0, 1) if self._is_two_way else (self.other.role,)

    @property
    def is_tiled(self) -> bool:
        return self.walk is tile_of_entries

    def holds_argmins(self, body: JoinBody) -> bool:
        """Whether each argmin is on the query's row, and has all its pairs here in one walk."""
        is_own = body.argmin_role == self.query.role and not (self.is_half or self.is_tiled)
        return is_own or self.is_mutual

    def payload(self, body: JoinBody) -> Payload:
        """The payload of the entries' rows."""
        name, roles = f"the payload of {self.name}", self._roles
        return body.once(
            (self, name),
            lambda: Payload(name, body, self.other, roles, self.entries, self.held, self.form),
        )

    def query_payload(self, body: JoinBody) -> Payload | None:
        """The payload of the queries, with their descriptions, if they run in an index's order."""
        name, roles = f"the queries of {self.name}", () if self._is_two_way else (self.query.role,)
        described, order = self._described, self.order
        if order is None or (self._is_two_way and not described):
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

        With `either_way`, the left row of a half loop nest's pair may have the higher id.
        """
        query, payload, known = self.query, self.payload(body), dict(given)
        is_fixed = either_way or not self._is_two_way  # the query is always on its own side
        own, key, item, mine = self._query(c, body)
        with c.scope() as end:
            if self.staged:
                c.leave_if(self.staged.is_escaped(item), end)
            if is_fixed:
                known |= {body.rows[query.role]: key.node}
                roles = payload.roles if self.is_half else dict.fromkeys(mine, query.role)
                known |= {x: mine[x] for x, role in roles.items() if role == query.role}
            once = UserCode(c, known, ())
            once.block(tuple(body.derived({*known} & {*body.rows, *body.parameters}, _FIXED)))
            owned = c.item if key.node.args == (c.item.node,) else key
            fixed = [*once.values.values(), *mine.values()]
            sums = QuerySums(c, key, fixed, None if self.is_tiled else owned)
            with self.walk(c, item, payload.array) as entry:
                (its_id, its_key), theirs = payload.row(c, entry), payload.values(c, entry)
                sides, ids = [query, self.other], [own, its_id]
                if query.role:
                    sides, ids = sides[::-1], ids[::-1]
                if is_fixed:
                    values = theirs | {body.rows[self.other.role]: its_key.node} | once.values
                else:
                    roles = payload.roles | {row: role for role, row in enumerate(body.rows)}
                    mine = mine | dict.fromkeys(body.rows, key.node)
                    theirs |= dict.fromkeys(body.rows, its_key.node)
                    values = once.values | _in_order(roles, its_id < own, mine, theirs, sums)
                    ids = [own.min(its_id), own.max(its_id)]
                is_sorted = self.is_half or self.walk is later_entries
                is_new = c.item <= entry if is_sorted else ids[0] <= ids[1]
                is_tested = self.is_self and not self.is_mutual
                asker = own if self.is_mutual else None
                with c.when(is_new) if is_tested else contextlib.nullcontext():
                    yield PairCode(c, body, sides, ids, values, sums, either_way, asker)
            sums.finish()

    def _query(self, c: Builder, body: JoinBody) -> tuple[Expr, Expr, list[Expr], Values]:
        """Emit the query's id and key, what its walk takes, and the loads that are at hand."""
        payload, own_payload = self.payload(body), self.query_payload(body)
        if source := own_payload or (payload if self._is_two_way else None):
            loads = (payload if self._is_two_way else source).values(c, c.item)
            return *source.row(c, c.item), source.head(c, c.item)[1:], loads
        if self.is_tiled:
            count = c.parameter(name="count")
            own, item = self.query.member(c.item % count), [c.apply("floordiv", c.item, count)]
        else:
            own = self.query.member(c.item)
            item = c.loads(self._described, own) if self._described else []
        return self.query.row_id(own), self.query.key(own), item, {}


def _in_order(
    roles: Mapping[ir.Value, int], is_lower: Expr, mine: Values, theirs: Values, sums: QuerySums
) -> Values:
    """Order a half nest's loads: the entry is the left row if it `is_lower`, else the query is."""
    found: Values = {}
    for load, role in roles.items():
        a, b = (Expr(is_lower.code, each[load]) for each in (theirs, mine))
        found[load] = (is_lower.pick(b, a) if role else is_lower.pick(a, b)).to(load.type).node
        if isinstance(load.type, Table):
            sums.either[found[load]] = Either(~is_lower if role else is_lower, a, b)
    return found
