"""A launch on all ranks: fetch the stale ghosts, run, send reductions home, and add up globals."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import parameter_struct
from relalg.distributed.analysis import checksum
from relalg.distributed.channel import RollCall, forget_frames
from relalg.distributed.global_reductions import RankReductions
from relalg.distributed.halo_exchange import Parcel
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

    def __init__(self, team: RankState, staged: Staged) -> None:
        self._team, self._plan, self.guards = team, Plan(team.context, staged, None), staged.guards
        self._digest = checksum(staged.program)
        self._pack = parameter_struct(staged.program).pack

    def renew(self, ids: NDArray[np.int64] | None) -> bool:
        return self._plan.renew(ids)

    def run(self, *numbers: Any) -> None:
        self._team.record(zlib.crc32(self._pack(*numbers), self._digest))
        self._plan.run(*numbers)


class TeamPlan:
    """Stands in for a `Plan`, and sees for itself to whatever has changed."""

    epoch = -1

    def __init__(self, team: RankState, staged: Staged, ids: NDArray[np.int64] | None) -> None:
        self._team, self._staged, self.guards = team, staged, staged.guards
        self._holdings, self._channel = holdings, _ = team.holdings, team.channel
        program, effects = staged.program, staged.effects
        self._versions = [TableVersion(holdings.outline.rows(table)) for table in tables_of(staged)]
        check_cells(holdings.outline, staged, ids)
        self._plain = team.study(program)
        self._changing = self._changing_keys()
        self._study = study = self._plain.given_changing(self._changing)
        self._what, self._pack = f"launching {program.name}", parameter_struct(program).pack
        self._digest = zlib.crc32(b"" if ids is None else ids.tobytes() + b"some", study.digest)
        self._digest = zlib.crc32(bytes(repr(self._names()), "ascii"), self._digest)
        self._windows = {grid: team.window(program.table, grid) for grid in study.needs.windows}
        self.schedule = Schedule(holdings, study.needs, ids, self._windows)
        self._totals = RankReductions(holdings, program)
        self._changed = {column: holdings.state(column) for column in effects.changed}
        self._keys = [column for column, state in self._changed.items() if state.key_slots]
        trusting = trust_keys(program, set(effects.required))
        checks = (isinstance(node, ir.Fail | ir.Require) for node in ir.walk(trusting.body))
        self._may_fail = bool(study.guarded) or any(checks)
        self._seen, self._overlaps, self._is_new = -1, False, True
        self._unsure: list[Column] = []

    def _names(self) -> list[int]:
        return [self._holdings.state(column).serial for column in self._staged.effects.columns]

    def renew(self, ids: NDArray[np.int64] | None) -> bool:
        if self._plain.cell_keys and self._changing != self._changing_keys():
            return False
        return not any(version.is_stale for version in self._versions)

    def _changing_keys(self) -> tuple[Column, ...]:
        keys = self._plain.cell_keys
        return tuple(key for key in keys if self._holdings.state(key).version >= _CHANGES)

    def run(self, *numbers: Any) -> None:
        schedule = self.schedule
        if self._study.needs.given:
            numbers = tuple(x.row_id if isinstance(x, Handle) else x for x in numbers)
        digest = zlib.crc32(self._pack(*numbers), self._digest)
        try:
            if (
                self._study.needs.given and schedule.admit(numbers)
            ) or self._seen != self._holdings.epoch:
                self.prepare(digest)
            if self._study.scout is not None:
                self._scout(self._study.scout, numbers, digest)
                for grid in self._study.guarded:
                    numbers = (*numbers, *self._windows[grid].limits())
            self._launch(numbers, digest)
        except BaseException as error:
            self._channel.give_up(error)

    def prepare(self, digest: int = 0) -> None:
        team, holdings, schedule = self._team, self._holdings, self.schedule
        if not schedule.is_ready or team.placer.has_work:
            team.agree(f"preparing to launch {self._staged.program.name}", digest)
            fields = holdings.fields()
            team.placer.place(fields)
            team.builder.tenants.add(schedule)
            schedule.walk(team.routes)
            team.builder.arrange(fields)
            schedule.settle()
            self._overlaps, self._is_new, schedule.is_bound = schedule.overlaps, True, False
            holdings.check_inverted(self._study.needs.inverted)
            schedule.is_bound = True
        required = self._staged.effects.required
        self._unsure = [column for column in required if not holdings.state(column).is_complete]
        self._seen = holdings.epoch

    def explain(self, code: str | None) -> str:
        with self._channel.lockstep():
            self.prepare(self._digest)
        holdings, schedule = self._holdings, self.schedule
        text = explain(
            holdings.local, self._study.code.fit(holdings)[0], schedule.local_ids(), code
        )
        return text if code is not None else "\n".join([text, *schedule.describe()])

    def _stale(self, parcels: Sequence[Parcel]) -> list[Parcel]:
        state = self._holdings.state
        return [x for x in parcels if state(x.column).fresh.isdisjoint(x.route.within)]

    def _fetch(self, parcels: Sequence[Parcel], digest: int, meanwhile: Callable[[], None]) -> None:
        """Take the roll call too, so that no message is waited for that will never come."""
        call = RollCall(self._channel, self._what, digest, self._team.history)
        mail = self.schedule.mail(parcels) if parcels else None
        if mail:
            mail.send()
        meanwhile()
        try:
            call.finish()
        except RelalgError:
            if mail:
                mail.abandon()
            self.schedule.unbind()
            self._seen = -1
            self._team.spoil()
            raise
        if mail:
            mail.receive()
        for parcel in parcels:
            self._holdings.state(parcel.column).fresh.add(parcel.route)

    def _launch(self, numbers: Sequence[Any], digest: int) -> None:
        holdings, schedule, code = self._holdings, self.schedule, self._study.code
        stale = self._stale(schedule.inbound) if schedule.inbound else []
        home = schedule.mail(schedule.homebound) if schedule.homebound else None
        unset = [column for column in self._keys if not self._changed[column].is_complete]
        closes = bool(self._is_new or self._may_fail or self._totals or self._unsure or unset)
        restore = self._backup() if self._unsure else None
        errors: list[Exception] = []

        def run(part: Part) -> None:
            try:
                schedule.run(code, part, numbers)
                if closes:
                    holdings.local.device.check()
            except Exception as error:
                if not closes:
                    raise
                errors.append(error)

        self._totals.start()
        if home:
            home.clear()
        if not (stale or home or closes):
            run("all")
        elif stale:
            self._fetch(stale, digest, lambda: run("inside") if self._overlaps else None)
            run("border" if self._overlaps else "all")
        else:
            self._fetch((), digest, lambda: run("border" if home and self._overlaps else "all"))
        if home:
            home.send()
            if self._overlaps and not stale:
                run("inside")
            home.receive()
        self._team.record(digest)
        for state in self._changed.values():
            state.fresh = set()
        for column in self._keys:
            holdings.keys_changed(column)
        if closes and self._totals.finish(has_failed=bool(errors)):
            self._fail(errors, restore)
        self._is_new = False
        for column in unset:
            holdings.recount(column)

    def _backup(self) -> Callable[[], None]:
        """Some key is unset. If any rank uses it, all must be left as they were."""
        holdings = self._holdings
        columns = {column: holdings.take(column) for column in self._changed}
        buffers = map(holdings.storage.register, self._staged.effects.registers)
        registers = {buffer: buffer.read().copy() for buffer in buffers}

        def restore() -> None:
            for column, values in columns.items():
                holdings.put(column, None, values)
            for buffer, data in registers.items():
                buffer.data[:] = data

        return restore

    def _fail(self, errors: list[Exception], restore: Callable[[], None] | None) -> None:
        """Raise on all ranks the error of the first row."""
        found = min(map(self._renumbered, errors), key=lambda x: x[1], default=(None, 0))
        try:
            self._channel.share(*found)
        except DataError:
            if restore is not None:
                restore()
            raise

    def _renumbered(self, error: Exception) -> tuple[Exception, int]:
        if isinstance(error, RelalgError):
            forget_frames(error)
        start = f"in {self._staged.program.name}, on row "
        found = re.match(re.escape(start) + r"(\d+)", str(error))
        if found is None:
            return error, -1
        row = int(self._holdings.of(self._staged.program.table).ids()[int(found[1])])
        return type(error)(f"{start}{row}{str(error)[found.end() :]}"), row

    def _scout(self, scout: Inspector, numbers: Sequence[Any], digest: int) -> None:
        """Until every cell that the launch will locate is in a window."""
        team, study, table = self._team, self._study, self._staged.program.table
        may_move, margin = scout.guide is not None and team.may_move(table, study.digest), _MARGIN
        while True:
            if stale := self._stale(
                [x for x in self.schedule.inbound if x.column in study.scouted]
            ):
                self._fetch(stale, digest, lambda: None)
            given = [*numbers, *(x for window in self._windows.values() for x in window.numbers())]
            lows, highs, error = {}, {}, None
            try:
                lows, highs = self._bounds(scout, given)
            except Exception as caught:
                error = caught
            has_missed = not all(self._windows[grid].has(lows[grid], highs[grid]) for grid in lows)
            if not team.agree(f"scouting for {self._what}", digest, flag=has_missed or bool(error)):
                return
            if self._channel.any([error is not None])[0]:
                self._channel.share(error)
            if may_move:
                assert scout.guide is not None
                self.schedule.run(study.homing, "all", given)
                team.move_to_cells(scout.home, ir.table_of(scout.guide), study.digest)
            else:
                for grid, window in self._windows.items():
                    window.widen(lows[grid], highs[grid], margin)
                margin *= 2
            may_move = False
            self._holdings.invalidate()
            self.prepare(digest)

    def _bounds(self, scout: Inspector, numbers: Sequence[Any]) -> list[dict[Table, list[int]]]:
        buffers = {x: self._holdings.storage.register(x) for x in (scout.lows, scout.highs)}
        for register, buffer in buffers.items():
            buffer.discard()
            buffer.data.view(np.int32)[::2] = register.initial
        self.schedule.run(self._study.scouting, "all", numbers)
        return [scout.spans(buffer.read().view(np.int32)[::2]) for buffer in buffers.values()]
