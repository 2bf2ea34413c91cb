"""Launches that use auxiliary structures, such as a search's index, which must be kept current."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relalg.runtime.context import Context
from relalg.runtime.executor import Ids
from relalg.runtime.launch import Plan
from relalg.staging import ir
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Table
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.stage import Staged
from relalg.storage.versions import Versioned


class Auxiliary(ABC):
    """A structure that the library keeps beside one store's fields.

    Staged code declares it with `Trace.use`, and reaches its arrays by `Workspace.published`.
    """

    needs_host = True  # else one `prepare` and one `finish` serve all the launches of a native call
    tables: Sequence[Table] = ()  # whose rows it lists, though a kernel may touch no field of them
    versions: Sequence[Versioned] = ()  # the subsets that it needs

    def __init__(self, context: Context, name: str) -> None:
        self.context, self.name = context, name

    @ir_pass
    def adapt(self, program: ir.Program) -> ir.Program:
        """The program to run, given the one that was traced and has passed the race check."""
        return program

    def for_few_rows(self) -> Auxiliary:
        """What to `adapt` a kernel with, if a launch cannot repay a pass over a table."""
        return self

    @abstractmethod
    def prepare(self) -> None:
        """Bring it up to date before a launch. This may move rows, and so begin an epoch."""

    def finish(self) -> None:
        """Take in what a launch has left in it."""
        return

    def count_rows(self, count: int) -> None:
        """Learn how many rows a launch has run for, to tell when a better structure would pay."""
        return

    def abandon(self) -> None:
        """Called in place of `finish`, if a launch has failed or was interrupted."""
        return

    @abstractmethod
    def summary(self) -> str:
        """What has been built, in a few words."""

    def slow_paths(self) -> Iterator[str]:
        return iter(())


def auxiliaries_of(context: Context, staged: Staged) -> list[Auxiliary]:
    found = [
        x
        for x in staged.auxiliaries
        if isinstance(x, Auxiliary) and x.context.storage is context.storage
    ]
    for other in (x for x in staged.auxiliaries if x not in found):
        raise DataError(f"{staged.program.name} uses {other.name}, which is of another store")
    return found


def prepare_auxiliaries(context: Context, staged: Staged) -> list[Auxiliary]:
    return prepare_all(context, auxiliaries_of(context, staged))


def prepare_all(context: Context, found: list[Auxiliary]) -> list[Auxiliary]:
    """Bring them all up to date. One may move the rows that another has just indexed."""
    epoch = None
    context.storage.flush()  # a kernel's fast path leaves that to a plan whose epoch has passed
    while epoch != context.storage.epoch:
        epoch = context.storage.epoch
        for auxiliary in found:
            auxiliary.prepare()
    return found


def run_with(auxiliaries: list[Auxiliary], run: Callable[..., None], *numbers: Any) -> None:
    try:
        run(*numbers)
    except BaseException:
        for auxiliary in auxiliaries:
            auxiliary.abandon()
        raise
    for auxiliary in auxiliaries:
        auxiliary.finish()


class AuxiliaryPlan:
    """A `Runnable` that binds its kernel only once the structures are current."""

    epoch = -1

    def __init__(self, context: Context, staged: Staged, ids: Ids | None) -> None:
        self._context, self._staged, self._ids, self.guards = context, staged, ids, staged.guards
        self._plan: Plan | None = None

    def renew(self, ids: Ids | None) -> bool:
        self._ids = ids
        return True

    def run(self, *numbers: Any) -> None:
        while True:  # binding may move rows too
            auxiliaries = prepare_auxiliaries(self._context, self._staged)
            if self._plan is not None and self._plan.renew(self._ids):
                break
            self._plan = Plan(self._context, self._staged, self._ids)
        run_with(auxiliaries, self._plan.run, *numbers)
        rows = self._context.storage.rows(self._staged.program.table)
        for auxiliary in () if self._staged.listing else auxiliaries:
            auxiliary.count_rows(rows.count if self._ids is None else len(self._ids))
