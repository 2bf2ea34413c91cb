"""Checks a graph before each run, so that a `DataError` does not leave it half run.

An error that the run is certain to raise is raised before its first step. If it may raise one,
depending on the branches that it takes and the keys that it sets, a backup is taken first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from relalg.runtime import steps
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.context import Context
from relalg.runtime.executor import KeyStatus
from relalg.runtime.specialise import tables_of
from relalg.runtime.steps import JoinStep, Launch, OnHost, Step, Swap
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.stage import Staged
from relalg.storage.tables import ColumnData
from relalg.storage.versions import Versioned
from relalg.typed.schemas import is_view

_Leaf = Launch | JoinStep | Swap | OnHost


class Preflight:
    def __init__(self, context: Context, body: list[Step]) -> None:
        self._context, self._storage = context, context.storage
        self._leaves, certain = list(steps.leaves(body)), list(steps.certain(body))
        self._certain = list(dict.fromkeys(certain))
        self._parts = list({part: None for step in self._leaves for part in _parts(step)})
        self._outputs = list({table: None for step in self._leaves for table in _outputs(step)})
        self._versions = list({x: None for step in self._leaves for x in _versions(step)})
        self._lost = next(_replaced_before_use(certain), None)
        self._may_lose_rows = any(x.needs(table) for x in self._versions for table in self._outputs)
        self._tables = list({table: None for part in self._parts for table in tables_of(part)})
        self._uncounted = [table for table in self._tables if is_view(table)]
        self._keys = list(dict.fromkeys(self._keys_used()))
        self._epoch = -1  # in which it last found nothing that could be refused
        self._found: list[KeyStatus] = []  # the keys then

    def check(self) -> Callable[[], None] | None:
        """Raise any error that a run is certain to. If it may raise one, return a rollback."""
        if self._lost is not None:
            raise DataError(
                f"{steps.FROZEN} needs rows of {self._lost} that a step before it replaces. "
                f"Record the graph again with store.all({self._lost}), which follows its table"
            )
        is_at_risk = self._may_lose_rows
        if self._context.loans or (self._versions and any(x.lost for x in self._versions)):
            for step in self._certain:
                self._check_step(step)
            is_at_risk = is_at_risk or not all(map(self._can_run, self._leaves))
        if is_at_risk or not self._is_loaded():
            self._context.device.check()
            return self._context.executor.backup(self._changed(), self._outputs)
        return None

    def _check_step(self, step: _Leaf) -> None:
        steps.check(_versions(step))
        if self._context.loans:
            moved = [step.a, step.b] if isinstance(step, Swap) else []
            for rows in filter(None, map(self._storage.tables.get, _outputs(step))):
                moved += rows.columns
            self._context.check_not_lent(*moved, *filter(None, map(self._in_use, moved)))

    def _can_run(self, step: _Leaf) -> bool:
        try:
            self._check_step(step)
        except DataError:
            return False
        return True

    def _is_loaded(self) -> bool:
        """Whether every key that the steps use is set, and every grid has cells."""
        storage = self._storage
        if self._epoch == storage.epoch:
            for key in self._found:  # a join may leave some unset, in the same epoch
                if not key.is_complete:
                    break
            else:
                return True
        tables = filter(None, map(storage.tables.get, self._tables))
        if any(rows.is_empty_grid for rows in tables) or not self._are_views_counted():
            return False
        keys = [key for key in self._keys if key.table in storage.tables]
        self._found = list(map(self._context.executor.key_status, keys))
        self._epoch = storage.epoch
        return all(key.is_complete for key in self._found)

    def _are_views_counted(self) -> bool:
        """Refresh the views in use, and say whether that worked. It fails if their keys
        are unset."""
        try:
            while self._uncounted:
                self._storage.rows(self._uncounted[-1]).refresh()
                self._uncounted.pop()
        except (DataError, SchemaError):
            return False
        return True

    def _in_use(self, column: Column) -> ColumnData | None:
        rows = self._storage.tables.get(column.table)
        return None if rows is None else rows.columns.get(column)

    def _keys_used(self) -> Iterator[Column]:
        """The keys that the steps use, and those whose values reach them by a swap or a copy."""
        used = [key for part in self._parts for key in part.effects.required]
        used += [key for x in self._parts for each in x.effects.inverses for key, _ in each.keys]
        sources: dict[Column, list[Column]] = {}
        for step in self._leaves:
            if isinstance(step, Swap):
                sources.setdefault(step.a, []).append(step.b)
                sources.setdefault(step.b, []).append(step.a)
            elif isinstance(step, OnHost) and step.source and step.target:
                sources.setdefault(step.target, []).append(step.source)
        while used:
            yield (key := used.pop())
            used += sources.pop(key, [])

    def _changed(self) -> Iterator[Column | Register]:
        for part in self._parts:
            yield from (access.target for access in part.effects.accesses if access.changes)
        for step in self._leaves:
            if isinstance(step, Swap):
                yield from (step.a, step.b)
            elif isinstance(step, steps.Deactivate):
                yield from list(self._storage.rows(step.table).columns)
            elif isinstance(step, OnHost) and step.target:
                yield step.target


def _parts(step: _Leaf) -> Sequence[Staged]:
    if isinstance(step, JoinStep):
        return step.stage().parts
    return [step.stage()] if isinstance(step, Launch) else []


def _outputs(step: _Leaf) -> list[Table]:
    if isinstance(step, Launch):
        return list(step.stage().effects.resized)
    return [table for _, table in step.stage().outputs] if isinstance(step, JoinStep) else []


def outputs_of(body: list[Step]) -> set[Table]:
    """The tables whose rows some steps replace."""
    return {table for step in steps.leaves(body) for table in _outputs(step)}


def _versions(step: _Leaf) -> Sequence[Versioned]:
    used = (x for part in _parts(step) for x in part.auxiliaries if isinstance(x, Auxiliary))
    return [
        *(() if isinstance(step, Swap) else step.versions),
        *(v for x in used for v in x.versions),
    ]


def _replaced_before_use(in_order: Sequence[_Leaf]) -> Iterator[Table]:
    """The tables that a join replaces before a later step needs their old rows."""
    replaced: dict[Table, None] = {}
    for step in in_order:
        yield from (
            table for table in replaced for version in _versions(step) if version.needs(table)
        )
        replaced |= dict.fromkeys(_outputs(step))
