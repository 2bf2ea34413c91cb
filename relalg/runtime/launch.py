"""A launch: arrange the data, bind the code to it, bring indices up to date, and run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import Device, Launch
from relalg.runtime.context import Context
from relalg.runtime.host import Handle
from relalg.runtime.size_classes import SizeClassCache
from relalg.runtime.specialise import specialise
from relalg.staging.analysis.effects import Effects
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.stage import Staged
from relalg.storage.copies import numbers_read, refresh
from relalg.storage.hysteresis import Amortiser, TableUse
from relalg.storage.storage import Storage
from relalg.storage.versions import Snapshot, TableVersion


def positions(numbers: Sequence[Any]) -> tuple[Any, ...]:
    """A launch's numbers, with each row as the position that it has now."""
    return tuple(x.position if isinstance(x, Handle) else x for x in numbers)


def versions_among(numbers: Sequence[Any]) -> tuple[Snapshot, ...]:
    rows = (x for x in numbers if isinstance(x, Handle))
    return tuple(Snapshot(TableVersion(x.rows), np.array([x.row_id], np.int64)) for x in rows)


def use_of(
    storage: Storage, staged: Staged, ids: NDArray[np.int64] | None, times: int = 1
) -> TableUse:
    rows = storage.rows(staged.program.table)
    share = 0 if staged.listing else 1 if ids is None else len(ids) / max(rows.count, 1)
    return TableUse(rows, staged.effects, times * share)


class LaunchHooks:
    """The host's work before and after some tasks run: rebuilding stale inverses, noting changed
    fields and keys, and keeping a backup while a key is unset."""

    def __init__(
        self, storage: Storage, every: Sequence[Effects], swapped: Iterable[Column] = ()
    ) -> None:
        self._storage = storage
        self._changed = {storage.column(c): None for effects in every for c in effects.changed}
        targets = (a.target for effects in every for a in effects.accesses if a.changes)
        self._registers = {target for target in targets if isinstance(target, Register)}
        self._watched = [c for c in (*self._changed, *map(storage.column, swapped)) if c.is_watched]
        self._keys = [column for column in self._changed if column.key_slots]
        required = {storage.column(c): None for effects in every for c in effects.required}
        self.unsure = [column for column in required if not column.check_complete()]
        self._indices = {
            storage.index(inverse): None
            for effects in every
            for inverse in effects.inverses
            if inverse in effects.far_inverses
            or not (storage.slices(inverse) or storage.sliced_index(inverse))
        }
        self._copies = numbers_read(storage, every)

    def around(self, run: Callable[..., None]) -> Callable[..., None]:
        def with_hooks(*numbers: Any) -> None:
            for index in self._indices:
                index.csr()
            if self._copies:
                refresh(self._storage, self._copies)
            for column in self._watched:
                column.version += 1
            try:
                self._with_backup(run, numbers) if self.unsure else run(*numbers)
            finally:
                for column in self._keys:
                    self._storage.keys_changed(column)

        has_work = self._keys or self.unsure or self._indices or self._watched or self._copies
        return with_hooks if has_work else run

    def _with_backup(self, run: Callable[..., None], numbers: Sequence[Any]) -> None:
        """Run while some key is unset. If the kernel uses that key, the store is left as it was."""
        buffers = [buffer for column in self._changed for buffer in column.buffers]
        buffers += map(self._storage.register, self._registers)
        saved = [(buffer, buffer.read().copy()) for buffer in buffers]
        try:
            run(*numbers)
        except DataError:
            for buffer, data in saved:
                buffer.data[:] = data
            raise
        self.unsure = [column for column in self.unsure if not column.check_complete()]
        if not self.unsure:  # the checks can go
            self._storage.invalidate()


def _in_order(launches: Sequence[Launch]) -> Launch:
    def run(*numbers: Any) -> None:
        for launch in launches:
            launch(*numbers)

    return run if len(launches) > 1 else launches[0]


def _checked(device: Device, launch: Launch) -> Launch:
    def run(*numbers: Any) -> None:
        launch(*numbers)
        device.check()

    return run


class Plan:
    """A staged kernel on some rows of a store. It may run while its epoch is the storage's."""

    run: Callable[..., None]

    def __init__(
        self,
        context: Context,
        staged: Staged,
        ids: NDArray[np.int64] | None,
        *,
        is_once: bool = False,
    ) -> None:
        self._is_once = is_once
        self._context, self._staged, self.guards = context, staged, staged.guards
        self._sizes = SizeClassCache[Callable[..., None]](context, has_subsets=ids is not None)
        self.epoch = -1
        self.run = self._bind(ids)
        self._sizes.depend(self)

    def renew(self, ids: NDArray[np.int64] | None) -> bool:
        """Follow the tables whose rows were replaced. False if more than that has changed."""
        if self.epoch != self._context.storage.epoch:
            if not self._sizes.is_current:
                return False
            self.run = self._sizes.find() or self._bind(ids)
            self._sizes.depend(self)
        return True

    def _bind(self, ids: NDArray[np.int64] | None) -> Callable[..., None]:
        context, staged = self._context, self._staged
        storage, task = context.storage, specialise(context, staged, ids, is_once=self._is_once)
        hooks = LaunchHooks(storage, [task.effects])
        bound = _in_order([context.device.bind(x, storage) for x in task.colours or [task]])
        launch = hooks.around(_checked(context.device, bound) if hooks.unsure else bound)
        launch = Amortiser(storage, [use_of(storage, staged, ids)]).around(launch)
        if any(isinstance(parameter.type, Table) for parameter in staged.program.parameters):
            return self._sizes.keep(lambda *numbers: launch(*positions(numbers)), [staged])
        return self._sizes.keep(launch, [staged])
