"""The base classes of indexes: `StagedIndex` for the code, and `IndexState` for the data.

Every index stores a description of each row, which is its cells or its volume. A row that the index
cannot hold, such as a huge one, escapes: it is tested against every row of the other side.
"""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relalg.frontend.specialiser import Resolve
from relalg.primitives import grouping
from relalg.primitives.arrays import integers
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.spatial import history, log, reads
from relalg.spatial.functions import PureFunction
from relalg.spatial.sides import Members, Side
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.fingerprint import fingerprint
from relalg.staging.ir.types import Column
from relalg.staging.stage import Staged
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot
from relalg.support.memo import Memo

ESCAPED = integers("escaped")
"""The handles of the rows that are tested against every row of the other side, ascending."""


def entries(width: int) -> Column:
    """What an index holds, in its own order. The first integer is a row's handle."""
    return integers("entries", width)


Walk: TypeAlias = Callable[[Builder, Sequence[Expr], Column], AbstractContextManager[Expr]]
"""Loops over the numbers of the entries that a query meets. It takes the query's description
(or else its own entry, after the handle), and an array whose items start with the entries."""


class SearchableIndex(NamedTuple):
    """A built index, with all that a loop nest needs to walk it."""

    walk: Walk
    numbers: Sequence[int]  # the walk's parameters
    entries: Column
    count: int  # type: ignore[assignment]
    arrays: Mapping[Column, Column]  # the walk's name for each of the index's arrays
    spreads: bool  # the walk meets entries in runs
    is_described: bool = True  # it needs the query's description
    held: Column | None = None  # by handle: what must follow each entry in the walk's array


class StagedRows(Memo, ABC):
    """An index's functions, staged for one table."""

    described: Column  # by handle

    def __init__(self, name: str, functions: Sequence[PureFunction | None]) -> None:
        super().__init__()
        self.name = name
        self.parts: list[Staged] = [function.staged for function in functions if function]
        self.fingerprint = fingerprint(*(part.program for part in self.parts))

    @abstractmethod
    def describe(self, c: Builder, side: Side, handle: Expr) -> list[Expr]:
        """Emit a row's description, which is its item of `described`."""

    def describe_rows(self, side: Side) -> ir.Program:
        """Build the program that stores the description of every row."""
        c = Builder()
        handle = side.member(c.item)
        c.store(self.described, handle, *self.describe(c, side, handle))
        return c.program(self.name)


class StagedIndex(StagedRows):
    """Those of an index that joins search."""

    @abstractmethod
    def meet(self, right: StagedIndex, resolve: Resolve) -> None:
        """Check that this index can be joined with `right`, and stage the overlap test if
        needed."""

    @abstractmethod
    def is_escaped(self, item: Sequence[Expr]) -> Expr: ...

    def list_escaped(self, side: Side) -> ir.Program:
        c = Builder()
        append, handle = log.appender(c, 1), side.member(c.item)
        with c.when(self.is_escaped(c.loads(self.described, handle))):
            append(handle)
        return c.program("escapes")


class RowIndex(ABC):
    """An index's data for one set. `version` advances whenever that is recomputed."""

    by_position = False  # see `Side`
    _why_escaped: str

    def __init__(
        self, context: Context, staged: StagedRows, rows: TableData, subset: Snapshot | None
    ) -> None:
        self.staged, self.space = staged, Workspace(context, staged.name)
        self.members = Members(self.space, 0, rows, subset)
        self.version = self.escaped = 0
        self._built_for: list[Hashable] | None = None
        self._key = -1, ""  # with the generation that it is for
        self._read = {a.target: None for part in staged.parts for a in part.effects.accesses}

    def side(self) -> Side:
        return self.members.side(by_position=self.by_position)

    def run(self, name: str, count: int, *numbers: Any, about: tuple[Hashable, ...] = ()) -> None:
        """Run the program that a method of the staged index makes."""
        make = functools.partial(getattr(self.staged, name), *about)
        self.space.run(self.staged.once((name, *about), make), count, *numbers)

    def _history_key(self) -> str:
        """A digest of the index's code and of the set's ids."""
        rows, subset = self.members.rows, self.members.subset
        if self._key[0] != rows.generation:
            digest = hashlib.sha256(self.staged.fingerprint.encode())
            digest.update(b"" if subset is None else subset.ids().astype("<i4").tobytes())
            self._key = rows.generation, digest.hexdigest()
        return self._key[1]

    def last_build(self) -> history.Build | None:
        """The latest build by any index with this code and these rows, even before a checkpoint."""
        return history.builds_of(self.members.rows).get(self._history_key())

    def record(self, build: history.Build) -> history.Build:
        history.record(self.members.rows, self._history_key(), build)
        return build

    def refresh(self) -> None:
        """Describe the rows again and list those that escape, if anything that was read changed."""
        storage, members = self.space.context.storage, self.members
        version: list[Hashable] = [members.rows.generation, members.rows.orders * self.by_position]
        version += [*reads.versions(storage, self._read)]
        if version == self._built_for:
            return
        self._built_for, side = None, self.side()
        self.version += 1
        handles = members.rows.capacity if side.by_position else members.rows.count
        self.space.reserve(self.staged.described, handles)
        self.escaped = self._describe_rows(side)
        if self.escaped:

            def search(*bounds: int) -> None:
                self.run("list_escaped", members.count, *bounds, about=(side,))

            length = log.PairLog(self.space, 1).fill(search, self.escaped, 2**31 - 1) or 0
            (ids,) = self.space.read(grouping.ungrouped(1), length)
            self.space.write(ESCAPED, np.sort(ids[ids >= 0]))
        self._built_for = version

    def slow_paths(self) -> Iterator[str]:
        """Why searches cost more than they might, with the rows as they were last described."""
        if self.escaped:
            yield (
                f"{self.staged.name} cannot hold {self.escaped:,} of its rows, which "
                f"{self._why_escaped}, so each is tried against every row"
            )

    @abstractmethod
    def summary(self) -> str:
        """What has been built, in a few words."""

    @abstractmethod
    def _describe_rows(self, side: Side) -> int:
        """Describe every row, and count those that escape."""


class IndexState(RowIndex):
    """The data of an index that joins search."""

    staged: StagedIndex

    @abstractmethod
    def mirrors(self, query: IndexState) -> bool:
        """Whether this has an `order`, and the same pairs would meet with their rows exchanged."""

    @abstractmethod
    def search(self, query: IndexState, query_role: int, *, is_half: bool) -> SearchableIndex:
        """Build what is still missing, for the rows of another index to look through.

        If it `is_half`, each query is an entry, and skips all but a few of those before its own.
        """

    @abstractmethod
    def order(self, *, insists: bool = False) -> Column | None:
        """Return entries with each row that has not escaped, once, in a spatially coherent order.

        Unless the caller `insists`, an index that nothing searches need not build one.
        """
