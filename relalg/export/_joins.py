"""Writes the C data for joins, as runtime/joins.h declares it.

In Python a join compiles the nest that suits its data at each call. A library has a few strategies
to choose from, the last of which suits any data.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from relalg.export._contents import LibraryContents
from relalg.export._indexes import ExportedIndex, log_record, side_of, side_record, sorter_record
from relalg.export._initialisers import NONE, listed, named, pointer, record
from relalg.export._spelling import literal
from relalg.export._tasks import Tasks
from relalg.joins import argmin, filtering, loop_nests, outputs, programs, traversal
from relalg.joins.join import StagedJoin
from relalg.joins.loop_nests import LoopNest
from relalg.joins.outputs import OutputTable
from relalg.joins.payload import Payload
from relalg.primitives import scan
from relalg.primitives.arrays import twin
from relalg.primitives.workspace import Workspace
from relalg.spatial import cells, grids, trees, walks
from relalg.spatial.cells import BinningPlan, CellCover
from relalg.spatial.index_state import ESCAPED, IndexState, Walk
from relalg.spatial.trees import Volumes
from relalg.staging.ir.types import Column

_LINES = {1: 1, 2: 2, 3: 5}  # of the cells around one, its own line and those after it
MOST_LINES = max(_LINES.values())
_OURS, _THEIRS = "the query's", "the index's"


def describe(contents: LibraryContents, tasks: Tasks) -> tuple[list[str], list[str]]:
    """The joins, and the index states that they share."""
    states: dict[IndexState, ExportedIndex] = {}
    for state in (state for search in contents.searches for state in search.states):
        if state not in states:
            states[state] = ExportedIndex(contents, tasks, state, len(states))
    joins = [_Join(contents, tasks, search, states).record() for search in contents.searches]
    return joins, [state.record() for state in states.values()]


class _Join:
    def __init__(
        self,
        contents: LibraryContents,
        tasks: Tasks,
        search: StagedJoin,
        known: Mapping[IndexState, ExportedIndex],
    ) -> None:
        self._c, self._tasks, self._search = contents, tasks, search
        self._body, self._members = search.session.body, search.session.members
        self._space = space = Workspace(search.session.context, self._body.name)
        self._sides = [side_of(contents, tasks, space, m, i) for i, m in enumerate(self._members)]
        self._states = [known[state] for state in search.states]
        self._is_self = search.session.is_self
        self._is_listed, counts = bool(self._body.outputs), [x.count for x in self._members]
        self._role, self._scan = traversal.scan_of(self._body, counts, is_self=self._is_self)
        if search.states:
            self._role = traversal.query_role(
                self._body, search.states, search.may_build, is_self=self._is_self
            )

    def record(self) -> str:
        c, tasks, body = self._c, self._tasks, self._body
        every = [part.effects for part in self._search.parts]
        tables = [*body.tables, *(output.table for output in body.outputs)]
        keys = self._c.keys_for(self._search)
        return named(
            name=literal(body.name),
            use=tasks.use(every, keys, (x for effects in every for x in effects.inverses), tables),
            sides=record(*(side_record(c, members) for members in self._members)),
            parameters=len(body.parameters),
            role=self._role,
            indexes=record(*[state.number for state in self._states] or [NONE, NONE]),
            strategies=listed("strategy_info", self._strategies()),
            escapes=record(*map(self._escapes, (1 - self._role, self._role))),
            has_phases=programs.has_phases(body),
            argmins=listed("argmin_info", map(self._argmin, body.argmins)),
            **(self._list() if self._is_listed else {"act": NONE}),
        )

    def _argmin(self, column: Column) -> str:
        tasks, body, space, finish = self._tasks, self._body, self._space, NONE
        if not self._is_listed:
            finish = tasks.routine(space, programs.act_on_winners(body, self._sides, column))
        reset = tasks.routine(space, argmin.resetting(body, column))
        return named(reset=reset, finish=finish, table=self._c.tables[column.table])

    def _share(self, state: ExportedIndex, column: Column, role: str) -> Column:
        """Make an index's array visible to the join's programs, and give its name there."""
        self._space.share(twin(column, role), state.space.places(column))
        return twin(column, role)

    def _nest(self, name: str, role: int, *rest: Any, filters: bool = False) -> str:
        body, sides = self._body, self._sides
        nest = LoopNest(name, sides[role], sides[1 - role], self._is_self, "planes", *rest)
        program = (programs.find if self._is_listed else programs.act_at_once)(body, nest)
        task = self._tasks.routine(self._space, program)
        payload, query_payload = map(self._payload, (nest.payload(body), nest.query_payload(body)))
        found = {"task": task, "payload": payload, "query_payload": query_payload}
        if filters and filtering.may_pay(body, nest):
            routine = functools.partial(self._tasks.routine, self._space)
            found["filter"] = pointer(
                "filter_info",
                probe=routine(filtering.probe(body, nest)),
                task=routine(filtering.act_on_hits(body, nest)),
                gain=self._tasks.counter(self._space, filtering.GAIN),
                least_queries=self._space.context.device.tuning.crowded_queries,
            )
        return named(**found)

    def _payload(self, payload: Payload | None) -> str:
        if payload is None:
            return named(task=NONE)
        tasks, sets = self._tasks, (self._c.set_of(members.subset) for members in self._members)
        return named(
            task=tasks.routine(self._space, payload.program),
            array=tasks.array(self._space, payload.array),
            watch=tasks.watch(payload.columns, self._body.tables, *sets),
        )

    def _strategies(self) -> Iterator[str]:
        if not self._states:
            is_tiled = self._scan is loop_nests.tile_of_entries
            yield named(nest=self._nest("a scan", self._role, self._scan), is_tiled=is_tiled)
            return
        query, target = self._states[self._role], self._states[1 - self._role]
        self._share(query, query.staged.described, _OURS)
        if isinstance(query.staged, CellCover) and isinstance(target.staged, CellCover):
            self._space.share(walks.STARTS, target.space.places(scan.COUNTS))
            yield from self._through_grid(query, target, query.staged, target.staged)
        else:
            yield self._through_tree(query, target)

    def _through_tree(self, query: ExportedIndex, target: ExportedIndex) -> str:
        ours, tree, is_half = query.staged, target.staged, query is target
        assert isinstance(ours, Volumes)
        assert isinstance(tree, Volumes)
        is_ordered = self._search.may_build[self._role]
        query.is_ordered |= is_ordered
        target.is_ordered = True
        self._space.share(tree.nodes, target.space.places(tree.nodes))
        walk = tree.walk(ours, self._role, is_half=is_half, spreads=True)
        order = self._share(query, trees.LEAVES, _OURS) if is_ordered else None
        rest = walk, self._share(target, trees.LEAVES, _THEIRS), ours, order, is_half
        held = self._share(target, tree.described, _THEIRS)
        nest = self._nest("an index", self._role, *rest, False, held)
        return named(nest=nest, order="IN_QUERY_ORDER" if is_ordered else "AS_MEMBERS")

    def _through_grid(
        self, query: ExportedIndex, target: ExportedIndex, ours: CellCover, grid: CellCover
    ) -> Iterator[str]:
        def strategy(plan: BinningPlan, *, is_packed: bool = False, compare: int = NONE) -> str:
            is_half = compare != NONE or (query is target and plan.is_corner)
            counts = [2 if is_half and plan.is_dense else 3, 3, 3][: grid.axes]
            lines = tuple(counts[:-1]) if is_packed else None
            walk: Walk = walks.GridWalk(grid, ours, plan, is_half, lines)
            entries, staged = grid.entries(plan), None
            if compare != NONE and plan.is_dense:
                walk = walks.LaterLines(_LINES[grid.axes])
            else:
                staged = ours
            is_ordered = is_half or (self._is_self and plan.is_corner and not target.can_escape)
            order = self._share(target, entries, _OURS) if is_ordered else None
            rest = walk, self._share(target, entries, _THEIRS), staged, order, is_half
            return named(
                nest=self._nest("an index", self._role, *rest, filters=is_packed),
                order="IN_TARGET_ORDER" if is_ordered else "AS_MEMBERS",
                plan=target.plans[plan],
                is_packed=is_packed,
                least_bins=grids.least_bins(counts) if is_packed and not plan.is_dense else 0,
                compare=compare,
                differs=self._tasks.counter(target.space, cells.DIFFERS),
            )

        can_be_dense, compare = not (grid.hash or grid.bins), NONE
        if self._is_self and can_be_dense and ours.is_range and not grid.is_range:
            target.space.share(twin(ours.described, "another"), query.space.places(ours.described))
            compare = self._tasks.routine(target.space, grid.compare(target.side, ours.described))
        for is_corner in (True, False)[: 1 + grid.is_range]:
            for is_dense in (True, False)[not can_be_dense :]:
                plan = BinningPlan(is_dense, is_corner, not grid.is_range)
                if is_corner and can_be_dense and (ours.is_range or grid.is_range):
                    yield strategy(plan, is_packed=True, compare=compare)
                yield strategy(plan)

    def _escapes(self, role: int) -> str:
        """Write the nest in which the other side's rows visit those that this side's index cannot
        hold."""
        if not self._states or not self._states[role].can_escape:
            return record(0)
        if role == self._role:
            escaped = self._share(self._states[role], ESCAPED, _OURS)
            return self._nest("the query's escapes", 1 - role, loop_nests.every_entry, escaped)
        escaped, query = self._share(self._states[role], ESCAPED, _THEIRS), self._states[1 - role]
        return self._nest("escapes", 1 - role, loop_nests.every_entry, escaped, query.staged)

    def _list(self) -> dict[str, object]:
        tasks, body, space = self._tasks, self._body, self._space
        width, tables = programs.width(body), [OutputTable(space, body, x) for x in body.outputs]
        records = list(map(self._output, tables))
        members: dict[str, object] = {
            "act": tasks.routine(space, programs.act(body, self._sides, [x.draft for x in tables])),
            "bytes_per_pair": outputs.bytes_per_pair(width, tables),
            "log": log_record(tasks, space, width),
            "sorter": sorter_record(tasks, space, width),
            "outputs": listed("output_info", records),
        }
        if body.merged:
            members["merge"] = pointer(
                "merge_info",
                table=self._c.tables[body.merged.table],
                list_old=tasks.routine(space, programs.list_old_rows(body, body.merged)),
                find_repeats=tasks.routine(space, programs.find_repeats()),
                repeated=tasks.counter(space, programs.REPEATED),
                primary=tasks.watch(body.merged.primary, ()),
            )
        return members

    def _output(self, output: OutputTable) -> str:
        c, tasks, space = self._c, self._tasks, self._space
        output.prepare()
        draft, shadows = output.draft, dict[int, str]()
        packed = outputs.aliases(tuple(draft.columns))
        for names in draft.columns, packed:
            outputs.Shadow(space, names)
        for column in draft.columns:
            _ = c.fields[column]
            places = map(space.places, (column, draft.columns[column], packed[column]))
            for real, drafted, closed in zip(*places, strict=True):
                number = tasks.buffers[real.buffer]
                shadows[number] = named(
                    real=number, draft=tasks.buffer(drafted), packed=tasks.buffer(closed)
                )
        is_single = output.output.is_single
        return named(
            table=c.tables[output.output.table],
            bytes_per_pair=output.bytes_per_pair,
            made=tasks.counter(space, draft.made),
            pack=tasks.routine(space, outputs.pack(draft, packed)) if is_single else NONE,
            is_single=is_single,
            counts=tasks.array(space, draft.counts),
            shadows=listed("shadow_info", shadows.values()),
        )
