"""The record behind each `Set`, which the rest of the library works with."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from relalg.algebra.pairs import Ids
from relalg.algebra.set_loops import SetRows
from relalg.algebra.spaces import PairSpace, Space, snapshot
from relalg.runtime.context import Context, on_host
from relalg.runtime.executor import Runnable
from relalg.runtime.steps import Launch, Step
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.stage import Staged
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot


class SetData:
    """Some members of a space. With no `ids` it is all of them, and follows its table."""

    __slots__ = ("__weakref__", "_in_kernels", "context", "plans", "space", "subset")

    def __init__(self, context: Context, space: Space, ids: Ids | None = None) -> None:
        self.context, self.space = context, space
        self.subset = None if ids is None else snapshot(space, ids)
        self.plans: dict[object, dict[Any, Runnable]] = {}  # by kernel, then by arguments
        self._in_kernels: SetRows | None = None

    @property
    def ids(self) -> Ids | None:
        return None if self.subset is None else self.subset.ids()

    def listed(self) -> Ids:
        """The ids in a new array, even if it is a whole table."""
        return np.arange(self.count, dtype=np.int64) if self.ids is None else self.ids.copy()

    @property
    def versions(self) -> tuple[Snapshot, ...]:
        return () if self.subset is None else (self.subset,)

    @property
    def rows(self) -> TableData:
        """The whole table, brought up to date if it is a view."""
        if isinstance(self.space, PairSpace):
            raise SchemaError(
                f"this needs the rows of a table, not a set of {self.space.table}. Give the pairs "
                "a table: store.tabulate(pairs.unwrap(), first_key, second_key)"
            )
        self.space.refresh()
        return self.space

    @property
    def in_kernels(self) -> SetRows:
        if self._in_kernels is None:
            self._in_kernels = SetRows(self.context, self.rows, self.subset)
        return self._in_kernels

    @property
    def count(self) -> int:
        on_host("a set's length")
        if isinstance(self.space, TableData):
            self.space.refresh()
        return self.space.count if self.ids is None else len(self.ids)

    def frozen(self) -> SetData:
        """The set, for all but kernels. Only those follow a worklist from round to round."""
        return self

    def plan(self, staged: Staged) -> Runnable:
        return self.context.executor.plan(staged, self.ids)

    def renews(self, plan: Runnable) -> bool:
        """Whether one of its plans can still serve."""
        return plan.renew(self.ids)

    def launch(self, step: Launch) -> Step:
        """A graph's step for a launch over these rows, given that for the whole table."""
        return dataclasses.replace(step, subset=self.subset, versions=self.versions + step.versions)

    def explain(self, staged: Staged, code: str | None) -> str:
        return self.context.executor.explain(staged, self.ids, code)

    @property
    def size(self) -> str:
        """The count as text. It is "?" for a view whose keys are not loaded yet."""
        try:
            return str(self.count)
        except (DataError, SchemaError):
            return "?"
