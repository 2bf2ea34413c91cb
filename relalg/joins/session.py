"""Runs a join on two sets: finds the pairs, sorts them if need be, and runs the body's phases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.joins import argmin, filtering, programs, rules
from relalg.joins.body import JoinBody
from relalg.joins.loop_nests import LoopNest
from relalg.joins.outputs import OutputTable, bytes_per_pair, commit
from relalg.joins.pairs import Phase
from relalg.joins.traversal import NestLaunch, Traversal
from relalg.primitives import sorting
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.runtime.launch import LaunchHooks, positions
from relalg.runtime.specialise import tables_of
from relalg.spatial import log, reads
from relalg.spatial.index_state import IndexState
from relalg.spatial.sides import Members
from relalg.staging import ir, messages
from relalg.staging.errors import DataError, VerificationError
from relalg.staging.ir.types import Column
from relalg.staging.stage import Staged
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot
from relalg.typed.schemas import is_view

PAIRS_PER_QUERY = 4  # a first guess at the length of the list of pairs
_find_repeats = functools.cache(programs.find_repeats)


class Session:
    """The state that a join keeps between calls, for two sets and one staged body."""

    def __init__(
        self,
        context: Context,
        body: JoinBody,
        sets: Sequence[tuple[TableData, Snapshot | None]],
        *,
        is_self: bool,
    ) -> None:
        self.body, self.context, self._storage = body, context, context.storage
        self.is_self = is_self
        self.space = space = Workspace(context, body.name)
        self.members = [Members(space, role, *each) for role, each in enumerate(sets)]
        self._traversal = Traversal(space, body, self.members, is_self=is_self)
        self._outputs = [OutputTable(space, body, output) for output in body.outputs]
        self._width, self._log = programs.width(body), log.PairLog(space, programs.width(body))
        self._packed: object = None
        self._checked: list[Staged] = []
        self._keys_made: list[Hashable] = []

    def with_body(self, body: JoinBody) -> Session:
        sets = [(members.rows, members.subset) for members in self.members]
        return Session(self.context, body, sets, is_self=self.is_self)

    def last_list(self) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """The slots of the last run's list of pairs, and the `starts` of each of its outputs."""
        starts = [output.starts() for output in self._outputs]
        return self.space.read(sorting.in_order(self._width), len(starts[0]) - 1), starts

    def checked_parts(self, states: Sequence[IndexState]) -> list[Staged]:
        """Return all the user's staged functions in a call, after checking them for races."""
        body = self.body
        if states:
            states[0].staged.meet(states[1].staged, self._storage.resolve)
        parts = [*body.parts, *(part for state in states for part in state.staged.parts)]
        if parts != self._checked:
            accesses = (access for part in parts for access in part.effects.accesses)
            rules.check_races(body.name, accesses, body.sites)
            self._checked = parts
        return parts

    def plan(self, states: Sequence[IndexState], may_build: Sequence[bool]) -> list[NestLaunch]:
        """Check and arrange the data, bring the indexes up to date, and choose the loop nests."""
        body, storage = self.body, self._storage
        parts = self.checked_parts(states)
        for table in (table for part in parts for table in tables_of(part) if is_view(table)):
            storage.rows(table).refresh()
        has_pairs = all(members.count for members in self.members)
        packs = self._packed != (storage.epoch, parts)
        reads.prepare(storage, parts if has_pairs else body.parts[1:], packs=packs)
        self._packed = (storage.epoch, parts) if has_pairs else None
        for output in self._outputs:
            output.prepare()
        return self._traversal.indexed(states, may_build) if states else self._traversal.scan()

    def run(
        self,
        numbers: Sequence[Any],
        states: Sequence[IndexState],
        may_build: Sequence[bool],
        *,
        verify: bool,
    ) -> None:
        body, storage, passes = self.body, self._storage, self.plan(states, may_build)
        if self._traversal.follow(states, passes):
            passes = self.plan(states, may_build)
        numbers = positions(numbers)
        if verify and states:
            self._verify(passes, numbers, " and ".join({s.staged.name: None for s in states}))
        hooks = LaunchHooks(storage, [part.effects for part in body.parts])
        hooks.unsure = []
        if body.is_listed:
            hooks.around(self._act_on_list)(self._list(passes, numbers), numbers)
        else:
            hooks.around(self._act_at_once)(passes, numbers)

    def _act_at_once(self, passes: Sequence[NestLaunch], numbers: Sequence[Any]) -> None:
        body, space = self.body, self.space
        argmin.reset(space, body)
        if body.argmins:
            phased = [each for each in passes if not each.nest.holds_argmins(body)]
            self._traversal.run(programs.act_at_once, phased, *numbers, Phase.COUNT)
        for each in passes:
            self._traversal.run(self.maker(each, numbers), [each], *numbers, Phase.TIE)
        for column in body.argmins if passes else ():
            space.run(self.winners_program(column), space.rows(column.table).capacity, *numbers)

    def maker(
        self, launch: NestLaunch, numbers: Sequence[Any]
    ) -> Callable[[JoinBody, LoopNest], ir.Program]:
        """Choose what builds the program of a loop nest."""
        if self.body.is_listed:
            return programs.find
        is_filtered = self._traversal.is_filtered(launch, numbers)
        return filtering.act_on_hits if is_filtered else programs.act_at_once

    def winners_program(self, column: Column) -> ir.Program:
        body, sides = self.body, tuple(members.side() for members in self.members)
        return body.once((sides, column), lambda: programs.act_on_winners(body, sides, column))

    def list_program(self) -> ir.Program:
        body, sides = self.body, tuple(members.side() for members in self.members)
        drafts = [output.draft for output in self._outputs]
        key = sides, *(draft.made for draft in drafts)
        return body.once(key, lambda: programs.act(body, sides, drafts))

    def _phases(self, run: Callable[[int], None]) -> None:
        argmin.reset(self.space, self.body)
        if programs.has_phases(self.body):
            run(Phase.COUNT)
        if self.body.argmins:
            run(Phase.TIE)
        for output in self._outputs:
            output.make_room()
        run(Phase.FINAL)

    def _act_on_list(self, count: int, numbers: Sequence[Any]) -> None:
        program = self.list_program()
        for output in self._outputs:
            output.begin(count)
        self._phases(lambda phase: self.space.run(program, count, *numbers, phase, count))
        commit(self._outputs)
        self._keys_made = self._primary_version()

    def _primary_version(self) -> list[Hashable]:
        primary = self.body.merged.primary if self.body.merged else ()
        return reads.versions(self._storage, primary)

    def _list(
        self, passes: Sequence[NestLaunch], numbers: Sequence[Any], *, old: bool = True
    ) -> int:
        """Sort the pairs on which the body acts, with a merge's `old` rows, and count them."""
        body, space, merged = self.body, self.space, self.body.merged if old else None
        kept = self._storage.rows(merged.table).count if merged else 0
        for column in merged.primary if merged else ():
            if not self._storage.column(column).check_complete():
                raise DataError(f"{column} is part of a primary key, but was never loaded")

        def search(*bounds: int) -> None:
            self._traversal.run(programs.find, passes, *numbers, *bounds)
            if merged and kept:
                program = body.once("old", lambda: programs.list_old_rows(body, merged))
                space.run(program, kept, *bounds)

        limit = log.most_items(bytes_per_pair(self._width, self._outputs))
        guess = kept + PAIRS_PER_QUERY * sum(each.queries for each in passes)
        length = self._log.fill(search, guess, limit)
        if length is None:
            raise DataError(messages.TOO_MANY_PAIRS.format(join=body.name, most=limit))
        count = sorting.sort(space, self._width, length, self.members[0].rows.count)
        if merged and kept and self._keys_made != self._primary_version():
            space.reset(programs.REPEATED)
            space.run(_find_repeats(), count - 1)
            if (row := space.read_counter(programs.REPEATED)[0]) != programs.FOUND:
                raise DataError(messages.REPEATED_PRIMARY_KEY.format(row=row, table=merged.table))
        return count

    def _verify(self, passes: Sequence[NestLaunch], numbers: Sequence[Any], indexes: str) -> None:
        """Compare the pairs that the indexes find with a full scan's, and raise if any is
        missed."""

        def pairs(passes: Sequence[NestLaunch]) -> NDArray[np.int64]:
            count = self._list(passes, numbers, old=False)
            left, right, *_ = self.space.read(sorting.in_order(self._width), count)
            return np.asarray(left.astype(np.int64) << 32 | right)

        missed = np.setdiff1d(pairs(self._traversal.scan()), pairs(passes), assume_unique=True)
        if len(missed):
            (left, right), (a, b) = self.body.tables, divmod(int(missed[0]), 1 << 32)
            others = f", and {len(missed) - 1:,} more" if len(missed) > 1 else ""
            raise VerificationError(
                f"{self.body.name} acts on {left}[{a}] and {right}[{b}], but a search by {indexes} "
                f"misses that pair{others}. The cells or the volumes of such a pair must overlap"
            )
