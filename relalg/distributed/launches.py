"""A launch on all ranks: exchange the stale halos, run, send reductions to the owners, and combine
the globals."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import parameter_struct
from relalg.distributed.analysis import checksum
from relalg.distributed.channel import ConsistencyCheck, forget_frames
from relalg.distributed.global_reductions import RankReductions
from relalg.distributed.halo_exchange import FieldHalo
from relalg.distributed.inspector import Inspector
from relalg.distributed.rank_state import RankState
from relalg.distributed.schedules import Part, Schedule
from relalg.kernels.explain import explain
from relalg.runtime.host import Handle
from relalg.runtime.launch import Plan
from relalg.runtime.specialise import check_cells, tables_of
from relalg.staging import ir
from relalg.staging.errors import DataError, RelalgError
from relalg.staging.ir.types import Column, Table
from relalg.staging.passes.elide_key_checks import trust_keys
from relalg.staging.stage import Staged
from relalg.storage.versions import TableVersion

_CHANGES = 4  # after so many, a key into a grid is taken to change at every step
_MARGIN = 4  # cells round those that were located, so that a window lasts for many steps


class ScalarPlan:
    """A graph's scalar step, which every rank runs for itself."""

    epoch = -1

    def __init__(self, rank_state: RankState, staged: Staged) -> None:
        self._rank_state, self._plan, self.guards = (
            rank_state,
            Plan(rank_state.context, staged, None),
            staged.guards,
        )
        self._digest = checksum(staged.program)
        self._pack = parameter_struct(staged.program).pack

    def renew(self, ids: NDArray[np.int64] | None) -> bool:
        return self._plan.renew(ids)

    def run(self, *numbers: Any) -> None:
        self._rank_state.record(zlib.crc32(self._pack(*numbers), self._digest))
        self._plan.run(*numbers)


class DistributedPlan:
    """The counterpart of `Plan` for ranks. It checks at each run whether owners, keys or ghosts
    have changed, so it need not follow the storage's epoch."""

    epoch = -1

    def __init__(
        self, rank_state: RankState, staged: Staged, ids: NDArray[np.int64] | None
    ) -> None:
        self._rank_state, self._staged, self.guards = rank_state, staged, staged.guards
        self._tables, self._channel = tables, _ = rank_state.tables, rank_state.channel
        program, effects = staged.unadapted or staged.program, staged.effects
        self._versions = [TableVersion(tables.whole.rows(table)) for table in tables_of(staged)]
        check_cells(tables.whole, staged, ids)
        self._plain = rank_state.analysis(staged)
        self._changing = self._changing_keys()
        self._analysis = analysis = self._plain.given_changing(self._changing)
        self._what, self._pack = f"launching {program.name}", parameter_struct(program).pack
        self._digest = zlib.crc32(b"" if ids is None else ids.tobytes() + b"some", analysis.digest)
        names = [*self._names(), *(rows.digest() for rows in analysis.found)]
        self._digest = zlib.crc32(bytes(repr(names), "ascii"), self._digest)
        self._windows = {
            grid: rank_state.window(program.table, grid) for grid in analysis.needs.windows
        }
        self.schedule = Schedule(tables, analysis.needs, ids, self._windows, analysis.visited)
        self._reductions = RankReductions(tables, program)
        self._changed = {column: tables.state(column) for column in effects.changed}
        self._keys = [column for column, state in self._changed.items() if state.key_slots]
        trusting = trust_keys(program, set(effects.required))
        checks = (isinstance(node, ir.Fail | ir.Require) for node in ir.walk(trusting.body))
        self._may_fail = bool(analysis.guarded or analysis.searches) or any(checks)
        self._seen, self._overlaps, self._is_new = -1, False, True
        self._unsure: list[Column] = []

    def _names(self) -> list[int]:
        return [self._tables.state(column).serial for column in self._staged.effects.columns]

    def renew(self, ids: NDArray[np.int64] | None) -> bool:
        if self._plain.cell_keys and self._changing != self._changing_keys():
            return False
        return not any(version.is_stale for version in self._versions)

    def _changing_keys(self) -> tuple[Column, ...]:
        keys = self._plain.cell_keys
        return tuple(key for key in keys if self._tables.state(key).version >= _CHANGES)

    def run(self, *numbers: Any) -> None:
        schedule = self.schedule
        if self._analysis.needs.given:
            numbers = tuple(x.row_id if isinstance(x, Handle) else x for x in numbers)
        digest = zlib.crc32(self._pack(*numbers), self._digest)
        try:
            self._update()
            if (
                self._analysis.needs.given and schedule.note_arguments(numbers)
            ) or self._seen != self._tables.epoch:
                self.prepare(digest)
            if self._analysis.inspector is not None:
                self._inspect(self._analysis.inspector, numbers, digest)
                for grid in self._analysis.guarded:
                    numbers = (*numbers, *self._windows[grid].limits())
            self._launch(numbers, digest)
        except BaseException as error:
            self._channel.raise_or_abort(error)

    def _update(self) -> None:
        for rows in self._analysis.found:
            rows.update(functools.partial(DistributedPlan, self._rank_state))

    def prepare(self, digest: int = 0) -> None:
        """Partition the tables, find the ghosts and rebuild the local tables, if any is out of
        date."""
        rank_state, tables, schedule = self._rank_state, self._tables, self.schedule
        if not schedule.is_ready or rank_state.partitioner.has_work:
            rank_state.agree(f"preparing to launch {self._staged.program.name}", digest)
            fields = tables.fields()
            rank_state.partitioner.place(fields)
            rank_state.builder.users.add(schedule)
            schedule.find_halos(rank_state.patterns)
            rank_state.builder.arrange(fields)
            schedule.refresh_ghost_keys()
            for rows in self._analysis.found:
                rows.bind()
            self._overlaps, self._is_new, schedule.is_bound = schedule.overlaps, True, False
            tables.check_inverted(self._analysis.needs.inverted)
            schedule.is_bound = True
        required = self._staged.effects.required
        self._unsure = [column for column in required if not tables.state(column).is_complete]
        self._seen = tables.epoch

    def explain(self, code: str | None) -> str:
        with self._channel.lockstep():
            self._update()
            self.prepare(self._digest)
        tables, schedule = self._tables, self.schedule
        text = explain(
            tables.context, self._analysis.code.fit(tables)[0], schedule.local_ids(), code
        )
        return text if code is not None else "\n".join([text, *schedule.describe()])

    def _stale(self, halos: Sequence[FieldHalo]) -> list[FieldHalo]:
        state = self._tables.state
        return [x for x in halos if state(x.column).fresh.isdisjoint(x.pattern.within)]

    def _fetch(
        self, halos: Sequence[FieldHalo], digest: int, meanwhile: Callable[[], None]
    ) -> None:
        """Exchange halos while `meanwhile` runs. The consistency check ends first, so that no rank
        waits for a message that will never come."""
        call = ConsistencyCheck(self._channel, self._what, digest, self._rank_state.history)
        exchange = self.schedule.exchange(halos) if halos else None
        if exchange:
            exchange.send()
        meanwhile()
        try:
            call.finish()
        except RelalgError:
            if exchange:
                exchange.abandon()
            self.schedule.unbind()
            self._seen = -1
            self._rank_state.mark_diverged()
            raise
        if exchange:
            exchange.receive()
        for halo in halos:
            self._tables.state(halo.column).fresh.add(halo.pattern)
            self._tables.storage.column(halo.column).version += 1

    def _launch(self, numbers: Sequence[Any], digest: int) -> None:
        tables, schedule, code = self._tables, self.schedule, self._analysis.code
        stale = self._stale(schedule.read_halos) if schedule.read_halos else []
        reverse = schedule.exchange(schedule.reduced_halos) if schedule.reduced_halos else None
        unset = [column for column in self._keys if not self._changed[column].is_complete]
        needs_allgather = bool(
            self._is_new or self._may_fail or self._reductions or self._unsure or unset
        )
        restore = self._backup() if self._unsure else None
        errors: list[Exception] = []

        def run(part: Part) -> None:
            try:
                schedule.run(code, part, numbers)
                if needs_allgather:
                    tables.context.device.check()
            except Exception as error:
                if not needs_allgather:
                    raise
                errors.append(error)

        self._reductions.start()
        if reverse:
            reverse.clear()
        if not (stale or reverse or needs_allgather):
            run("all")
        elif stale:
            self._fetch(stale, digest, lambda: run("inside") if self._overlaps else None)
            run("border" if self._overlaps else "all")
        else:
            self._fetch((), digest, lambda: run("border" if reverse and self._overlaps else "all"))
        if reverse:
            reverse.send()
            if self._overlaps and not stale:
                run("inside")
            reverse.receive()
        self._rank_state.record(digest)
        for state in self._changed.values():
            state.fresh = set()
        for column in self._keys:
            tables.keys_changed(column)
        if needs_allgather and self._reductions.finish(has_failed=bool(errors)):
            self._fail(errors, restore)
        self._is_new = False
        for column in unset:
            tables.recount(column)

    def _backup(self) -> Callable[[], None]:
        """Copy what the launch changes, while some key is unset. If any rank uses that key, all
        must be left as they were."""
        tables = self._tables
        columns = {column: tables.take(column) for column in self._changed}
        buffers = map(tables.storage.register, self._staged.effects.registers)
        registers = {buffer: buffer.read().copy() for buffer in buffers}

        def restore() -> None:
            for column, values in columns.items():
                tables.put(column, None, values)
            for buffer, data in registers.items():
                buffer.data[:] = data

        return restore

    def _fail(self, errors: list[Exception], restore: Callable[[], None] | None) -> None:
        """Raise on all ranks the error of the first row."""
        found = min(map(self._renumbered, errors), key=lambda x: x[1], default=(None, 0))
        try:
            self._channel.raise_on_all(*found)
        except DataError:
            if restore is not None:
                restore()
            raise

    def _renumbered(self, error: Exception) -> tuple[Exception, int]:
        """The error with its local row id replaced by the true one, and that id."""
        if isinstance(error, RelalgError):
            forget_frames(error)
        start = f"in {self._staged.program.name}, on row "
        found = re.match(re.escape(start) + r"(\d+)", str(error))
        if found is None:
            return error, -1
        row = int(self._tables.of(self._staged.program.table).ids()[int(found[1])])
        return type(error)(f"{start}{row}{str(error)[found.end() :]}"), row

    def _inspect(self, inspector: Inspector, numbers: Sequence[Any], digest: int) -> None:
        """Run the inspector, and move rows or widen windows, until every cell that the launch will
        locate, and every point that it will search round, is in a window."""
        rank_state, analysis, table = self._rank_state, self._analysis, self._staged.program.table
        search = None if rank_state.locates(table) else analysis.bounds.first
        follows = inspector.first_varying or (search and search.leads(table))
        may_move, growth = follows and rank_state.may_move(table, analysis.digest), 1
        while True:
            if stale := self._stale(
                [x for x in self.schedule.read_halos if x.column in analysis.inspected]
            ):
                self._fetch(stale, digest, lambda: None)
            given = [*numbers, *(x for window in self._windows.values() for x in window.numbers())]
            lows, highs, error = {}, {}, None
            try:
                lows, highs = self._bounds(inspector, given)
            except Exception as caught:
                error = caught
            has_missed = not all(self._windows[grid].has(lows[grid], highs[grid]) for grid in lows)
            has_missed |= any(x.window.has_missed for x in analysis.searches)
            if not rank_state.agree(
                f"scouting for {self._what}", digest, flag=has_missed or bool(error)
            ):
                return
            if self._channel.any([error is not None])[0]:
                self._channel.raise_on_all(error)
            if may_move:
                self._migrate(inspector, given)
            else:
                for grid, window in self._windows.items():
                    window.widen(lows[grid], highs[grid], growth * _MARGIN)
                for rows in analysis.searches:
                    rows.widen(growth)
                growth *= 2
            may_move = False
            self._tables.invalidate()
            self.prepare(digest)

    def _migrate(self, inspector: Inspector, numbers: Sequence[Any]) -> None:
        """Send each row to the first cell that it locates, or else to the first point that it
        searches round."""
        analysis, tables = self._analysis, self._tables
        search, column = analysis.bounds.first, analysis.bounds.points
        if column:
            nowhere = np.full(len(tables.of(column.table).ownership.owned), -np.inf)
            tables.put(column, None, [nowhere] * len(column.slots))
        self.schedule.run(analysis.recording, "all", numbers)
        points = np.array(tables.take(column) if column else (), np.float64)
        if column:
            tables.forget(column)
        if inspector.first_varying is not None:
            grid = ir.table_of(inspector.first_varying)
            self._rank_state.move_to_cells(inspector.cell_ids, grid, analysis.digest)
        elif search:
            search.move(self._staged.program.table, points)
            self._rank_state.note_move(self._staged.program.table, analysis.digest)

    def _bounds(self, inspector: Inspector, numbers: Sequence[Any]) -> list[dict[Table, list[int]]]:
        buffers = {x: self._tables.storage.register(x) for x in (inspector.lows, inspector.highs)}
        for register, buffer in buffers.items():
            buffer.discard()
            buffer.data.view(np.int32)[::2] = register.initial
        for rows in self._analysis.searches:
            rows.window.start_inspection()
        self.schedule.run(self._analysis.inspecting, "all", numbers)
        return [inspector.spans(buffer.read().view(np.int32)[::2]) for buffer in buffers.values()]
