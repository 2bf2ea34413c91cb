"""Chooses and runs the loop nests that visit each candidate pair of a join exactly once.

The rows of one side are the queries, and search the other side's index. Rows that an index cannot
hold (they "escape") get a brute-force loop nest of their own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from relalg.joins import filtering, loop_nests
from relalg.joins.body import JoinBody
from relalg.joins.loop_nests import LoopNest
from relalg.primitives.arrays import Form, twin
from relalg.primitives.workspace import Workspace
from relalg.spatial import ordering, reads
from relalg.spatial.grids import HashGrid
from relalg.spatial.index_state import ESCAPED, IndexState, Walk
from relalg.spatial.sides import Members
from relalg.staging import ir
from relalg.staging.ir.types import Column

FEW_QUERIES = 256  # too few to fill the lanes of several threads
TILE = 2048  # entries


class NestLaunch(NamedTuple):
    """A loop nest, with its number of queries and the run-time arguments of its walk."""

    nest: LoopNest
    queries: int
    numbers: Sequence[int]

    def program(
        self, make: Callable[[JoinBody, LoopNest], ir.Program], body: JoinBody
    ) -> ir.Program:
        def made() -> ir.Program:
            contracts = body.staged.program.contracts
            return dataclasses.replace(make(body, self.nest), contracts=contracts)

        return body.once((make, self.nest), made)


def scan_of(body: JoinBody, counts: Sequence[int], *, is_self: bool) -> tuple[int, Walk]:
    """Choose the side that queries in a scan, and its walk.

    Sums into a query cost least, and the larger side has more queries to share among threads.
    """
    if is_self:
        return 0, loop_nests.later_entries
    small = int(counts[1] <= counts[0])
    if body.is_listed or small not in body.changed_roles:
        return 1 - small, loop_nests.every_entry
    if counts[small] < FEW_QUERIES and counts[1 - small] > TILE:
        return small, loop_nests.tile_of_entries
    if body.argmin_role is not None:
        return body.argmin_role, loop_nests.every_entry
    return 1 - small if len(body.changed_roles) > 1 else small, loop_nests.every_entry


def query_role(
    body: JoinBody,
    states: Sequence[IndexState],
    may_build: Sequence[bool],
    *,
    is_self: bool,
    is_right_cheap: bool = False,
) -> int:
    """Choose the side that searches the other's index: 0 for the left, and 1 for the right."""
    left, right = states
    if not all(may_build):
        return may_build.index(False)
    if body.argmin_role is not None and not is_self:
        return body.argmin_role
    if isinstance(left, HashGrid) and isinstance(right, HashGrid):
        # Pairs sort faster if the left side queries, but an index of points is searched faster.
        return int(right.staged.is_range and not left.staged.is_range and not is_right_cheap)
    return int(left.members.count > 2 * right.members.count)


class Traversal:
    """Plans the loop nests of one join on two sets, and keeps their payloads up to date.

    A payload is a copy, in the index's order, of the fields that the body loads.
    """

    def __init__(
        self, space: Workspace, body: JoinBody, members: Sequence[Members], *, is_self: bool
    ) -> None:
        self._space, self._body, self._members, self._is_self = space, body, members, is_self
        self._wants_both_ends = is_self and bool(body.argmins) and not body.is_listed
        self._versions: dict[Column, list[Hashable]] = {}

    def run(
        self,
        make: Callable[[JoinBody, LoopNest], ir.Program],
        launches: Sequence[NestLaunch],
        *numbers: Any,
    ) -> None:
        """Run, for each launch, the program that `make` builds from its loop nest."""
        for each in launches:
            self._space.run(each.program(make, self._body), each.queries, *numbers, *each.numbers)

    def is_filtered(self, launch: NestLaunch, numbers: Sequence[Any]) -> bool:
        """Whether a filter would pay on this launch, to judge by a sample of its queries."""
        body, space, (nest, queries, _) = self._body, self._space, launch
        if queries < space.context.device.tuning.crowded_queries or not body.once(
            (filtering.may_pay, nest), lambda: filtering.may_pay(body, nest)
        ):
            return False
        space.reset(filtering.GAIN)
        self.run(filtering.probe, [launch], *numbers, filtering.sample_shift(queries))
        return bool(space.read_counter(filtering.GAIN)[0] > 0)

    def scan(self) -> list[NestLaunch]:
        """Plan a nested loop over all pairs."""
        role, walk = scan_of(self._body, [x.count for x in self._members], is_self=self._is_self)
        queries, count = self._members[role].count, self._members[1 - role].count
        nest, numbers = self._nest("a scan", role, walk), [count]
        if self._wants_both_ends:
            nest = dataclasses.replace(nest, walk=loop_nests.every_entry, is_mutual=True)
        if nest.is_tiled:
            queries, numbers = queries * -(-count // TILE), [queries, count, TILE]
        return self._launch(nest, queries, numbers, count)

    def indexed(self, states: Sequence[IndexState], may_build: Sequence[bool]) -> list[NestLaunch]:
        """Bring both indexes up to date, and plan the launches that search one of them."""
        if not all(members.count for members in self._members):
            return []
        for state in states:
            state.refresh()
        left, right = states
        is_cheap = isinstance(right, HashGrid) and right.plan.is_corner
        is_cheap &= left.members.count <= right.members.count
        role = query_role(
            self._body, states, may_build, is_self=self._is_self, is_right_cheap=is_cheap
        )
        query, target = states[role], states[1 - role]
        is_mirrored = self._is_self and target.mirrors(query)
        is_half = is_mirrored and not self._wants_both_ends
        search = target.search(query, role, is_half=is_half)
        self._share(target, search.arrays)
        self._alias(query, query.staged.described, "the query's")
        order, queries = None, query.members.count
        # Queries in cell order share their walks, but would have to be sorted back for a list.
        device = self._space.context.device
        is_crowded = min(queries, search.count) >= device.tuning.crowded_queries
        insists = is_crowded and device.spreads and not (self._body.is_listed or self._is_self)
        if not is_mirrored and may_build[role] and (order := query.order(insists=insists)):
            order, queries = self._alias(query, order, "the query's"), queries - query.escaped
        elif (is_mirrored or (self._is_self and not target.escaped)) and (order := target.order()):
            order, queries = self._alias(target, order, "the query's"), search.count
        entries = self._alias(target, search.entries, "the index's")
        rest = search.walk, entries, query.staged if search.is_described else None, order, is_half
        make = functools.partial(self._nest, by_position=target.by_position)
        held = search.held and self._alias(target, search.held, "the index's")
        is_mutual = is_mirrored and not is_half
        nest = make("an index", role, *rest, is_mutual, held, spreads=search.spreads)
        launches = self._launch(nest, queries, search.numbers, search.count, states)
        if count := target.escaped:
            escaped = self._alias(target, ESCAPED, "the index's")
            nest = make("escapes", role, loop_nests.every_entry, escaped, query.staged, order)
            launches += self._launch(nest, queries, [count], count, states)
        if count := query.escaped:
            escaped = self._alias(query, ESCAPED, "the query's")
            nest = make("the query's escapes", 1 - role, loop_nests.every_entry, escaped)
            launches += self._launch(nest, target.members.count, [count], count, states)
        return launches

    def follow(self, states: Sequence[IndexState], launches: Sequence[NestLaunch]) -> bool:
        """Renumber the tables that these launches read in a hash's order, if that is due."""
        nest = next((x.nest for x in launches if x.nest.name == "an index"), None)
        if nest is None or self._body.is_listed:  # a list goes through the rows by id
            return False
        roles = [nest.other.role, *[nest.query.role] * (nest.order is not None)]
        grids = {states[role].members.rows: states[role] for role in reversed(roles)}
        moved = False
        for grid in (grid for grid in grids.values() if isinstance(grid, HashGrid)):
            ordering.count_search(grid)
            moved |= ordering.follow(grid)
        return moved

    def _share(self, state: IndexState, names: Mapping[Column, Column]) -> None:
        for ours, theirs in names.items():
            self._space.share(ours, state.space.places(theirs))

    def _alias(self, state: IndexState, column: Column, role: str) -> Column:
        """Make an array of an index visible to the join's programs, and return its alias."""
        self._share(state, {twin(column, role): column})
        return twin(column, role)

    def _nest(
        self, name: str, role: int, *rest: Any, spreads: bool = True, by_position: bool = False
    ) -> LoopNest:
        query, other = (self._members[x].side(by_position=by_position) for x in (role, 1 - role))
        form: Form = "planes" if spreads and self._space.context.device.spreads else "records"
        return LoopNest(name, query, other, self._is_self, form, *rest)

    def _launch(
        self,
        nest: LoopNest,
        queries: int,
        numbers: Sequence[int],
        entries: int,
        sources: Sequence[IndexState] = (),
    ) -> list[NestLaunch]:
        """Gather a nest's payloads if they are stale, and return its launch unless it is empty."""
        if not (queries and entries):
            return []
        storage = self._space.context.storage
        since = [nest, storage.epoch, *(members.rows.generation for members in self._members)]
        since += [(state, state.version) for state in sources]
        for payload, count in (
            (nest.payload(self._body), entries),
            (nest.query_payload(self._body), queries),
        ):
            if payload is not None:
                version = [*reads.versions(storage, payload.columns), *since]
                if self._versions.pop(payload.array, None) != version:
                    self._space.reserve(payload.array, count)
                    self._space.run(payload.program, count, count)
                self._versions[payload.array] = version
        return [NestLaunch(nest, queries, numbers)]
