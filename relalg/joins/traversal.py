"""Chooses the sweeps that meet every pair which two indexes allow, each pair once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from relalg.joins import sweeps
from relalg.joins.body import JoinBody
from relalg.joins.sweeps import Sweep
from relalg.primitives.arrays import Form, twin
from relalg.primitives.workspace import Workspace
from relalg.spatial import reads
from relalg.spatial.grids import HashGrid
from relalg.spatial.index_state import ESCAPED, IndexState
from relalg.spatial.sides import Members
from relalg.staging import ir
from relalg.staging.ir.types import Column


class Pass(NamedTuple):
    """A sweep, with its numbers."""

    sweep: Sweep
    queries: int
    numbers: Sequence[int]


class Traversal:
    def __init__(
        self, space: Workspace, body: JoinBody, members: Sequence[Members], *, is_self: bool
    ) -> None:
        self._space, self._body, self._members, self._is_self = space, body, members, is_self
        self._versions: dict[Column, list[Hashable]] = {}

    def run(
        self, make: Callable[[JoinBody, Sweep], ir.Program], passes: Sequence[Pass], *numbers: Any
    ) -> None:
        for sweep, queries, own in passes:
            program = self._body.once((make, sweep), functools.partial(make, self._body, sweep))
            self._space.run(program, queries, *numbers, *own)

    def scan(self) -> list[Pass]:
        role = int(self._members[1].count > self._members[0].count)
        walk = sweeps.later_entries if self._is_self else sweeps.every_entry
        count = self._members[1 - role].count
        return self._pass(
            self._sweep("a scan", role, walk), self._members[role].count, [count], count
        )

    def indexed(self, states: Sequence[IndexState], may_build: Sequence[bool]) -> list[Pass]:
        if not all(members.count for members in self._members):
            return []
        for state in states:
            state.refresh()
        role = self._query_role(states, may_build)
        query, target = states[role], states[1 - role]
        is_half = self._is_self and target.mirrors(query)
        search, queries = target.search(query, role, is_half=is_half), query.members.count
        self._share(target, search.arrays)
        self._lend(query, query.staged.described, "the query's")
        order = None
        if not is_half and may_build[role] and (order := query.order()):
            order, queries = self._lend(query, order, "the query's"), queries - query.escaped
        elif (is_half or (self._is_self and not target.escaped)) and (order := target.order()):
            order, queries = self._lend(target, order, "the query's"), search.count
        entries = self._lend(target, search.entries, "the index's")
        rest = search.walk, entries, query.staged if search.is_described else None, order, is_half
        sweep = self._sweep("an index", role, *rest, spreads=search.spreads)
        passes = self._pass(sweep, queries, search.numbers, search.count, states)
        if count := target.escaped:
            escaped = self._lend(target, ESCAPED, "the index's")
            sweep = self._sweep("escapes", role, sweeps.every_entry, escaped, query.staged, order)
            passes += self._pass(sweep, queries, [count], count, states)
        if count := query.escaped:
            escaped = self._lend(query, ESCAPED, "the query's")
            sweep = self._sweep("the query's escapes", 1 - role, sweeps.every_entry, escaped)
            passes += self._pass(sweep, target.members.count, [count], count, states)
        return passes

    def _query_role(self, states: Sequence[IndexState], may_build: Sequence[bool]) -> int:
        left, right = states
        if not all(may_build):
            return may_build.index(False)
        if isinstance(left, HashGrid) and isinstance(right, HashGrid):
            # Pairs are sorted sooner if the left asks, but points make the better index.
            is_costly = left.members.count > right.members.count or not right.plan.is_corner
            return int(right.staged.is_range and not left.staged.is_range and is_costly)
        return int(left.members.count > 2 * right.members.count)

    def _share(self, state: IndexState, names: Mapping[Column, Column]) -> None:
        for ours, theirs in names.items():
            self._space.share(ours, state.space.places(theirs))

    def _lend(self, state: IndexState, column: Column, role: str) -> Column:
        self._share(state, {twin(column, role): column})
        return twin(column, role)

    def _sweep(self, name: str, role: int, *rest: Any, spreads: bool = True) -> Sweep:
        query, other = self._members[role].side(), self._members[1 - role].side()
        form: Form = "planes" if spreads and self._space.context.device.spreads else "records"
        return Sweep(name, query, other, self._is_self, form, *rest)

    def _pass(
        self,
        sweep: Sweep,
        queries: int,
        numbers: Sequence[int],
        entries: int,
        sources: Sequence[IndexState] = (),
    ) -> list[Pass]:
        """It brings the payload up to date."""
        if not (queries and entries):
            return []
        storage = self._space.context.storage
        since = [sweep, storage.epoch, *(members.rows.generation for members in self._members)]
        since += [(state, state.version) for state in sources]
        for payload, count in (
            (sweep.payload(self._body), entries),
            (sweep.query_payload(self._body), queries),
        ):
            if payload is not None:
                version = [*reads.versions(storage, payload.columns), *since]
                if self._versions.pop(payload.array, None) != version:
                    self._space.reserve(payload.array, count)
                    self._space.run(payload.program, count, count)
                self._versions[payload.array] = version
        return [Pass(sweep, queries, numbers)]
