"""The interface to whatever holds a store's rows and runs its launches: one process, or MPI ranks.

A method that takes a function calls it for its input, which may raise. Ranks call it together, so
that bad input on one of them is an error on all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.stage import Staged
from relalg.staging.tracing.guards import Guards
from relalg.storage.tables import ColumnData, Style, TableData
from relalg.typed.words import Words

_T = TypeVar("_T")
Ids = NDArray[np.int64]
Slots = list[NDArray[Any]]
"""An array for each scalar of a field. Keys are row ids."""


class Communicator(Protocol):
    """The processes that make the same calls. Without MPI there is one."""

    rank: int
    size: int

    def lockstep(self) -> AbstractContextManager[None]:
        """A block in which whatever may fail must be done `together`."""

    def agree(self, what: str) -> bool:
        """Raise unless every rank is making this call."""

    def together(self, attempt: Callable[[], _T]) -> _T:
        """Do something that may fail on some ranks, and then fails on all."""

    def gather(self, ours: _T) -> list[_T]: ...


class Runnable(Protocol):
    """A kernel that is bound to some rows. It may run while its epoch is the storage's."""

    guards: Guards
    epoch: int

    @property
    def run(self) -> Callable[..., None]: ...
    def renew(self, ids: Ids | None) -> bool: ...


class Lending(Protocol):
    """A field that the host has as an array."""

    array: Any

    @property
    def column(self) -> ColumnData | Column: ...
    def put_back(self) -> None: ...
    def refresh(self) -> None: ...
    def end(self) -> None: ...


class RowAddress(Protocol):
    """A row that the host has. Asking for its id ends an edit phase, and asking for its position
    does not."""

    @property
    def position(self) -> int: ...
    @property
    def row_id(self) -> int: ...


class KeyStatus(Protocol):
    is_complete: bool  # every key of the field that may not be None is set


class Executor(Protocol):
    """Holds a store's rows and runs its launches. The caller holds the context's lock. The context
    owns its executor, which refers back weakly, so that a dropped store is freed at once."""

    @property
    def comm(self) -> Any:
        """The communicator of mpi4py that the user gave, or None."""

    @property
    def ranks(self) -> Communicator: ...
    def check_alone(self, what: str) -> None:
        """Refuse a feature that works only in one process, unless this is such a store."""

    # Tables

    def add(self, table: Table, shape: Callable[[], tuple[int, ...]]) -> TableData: ...
    def append(self, rows: TableData, count: int, data: Callable[[], Mapping[Column, Any]]) -> Ids:
        """Give the new rows' ids."""

    def delete(self, rows: TableData, ids: Callable[[], Ids]) -> None: ...
    def owned(self, rows: TableData) -> Ids:
        """The rows that this rank has now. It is not collective."""

    def partition(self, table: Table, check: Callable[[], tuple[Ids | None, Ids]]) -> None:
        """Give rows to ranks. `check` gives some rows, or None for all, and their ranks."""

    def check_invariants(self) -> None: ...

    # Reading fields

    def read(self, column: Column) -> NDArray[Any]: ...
    def read_part(self, column: Column, check: Callable[[], Ids]) -> Slots:
        """The rows that `check` gives, which may differ from rank to rank."""

    def read_owned(self, column: Column, ids: Ids) -> Slots:
        """Some rows that this rank owns. It is not collective."""

    def read_row(self, column: Column, row: RowAddress) -> list[Any]:
        """A value for each slot, with keys as positions."""

    def referrers(self, inverse: Inverse, row: RowAddress) -> NDArray[Any]:
        """The positions of the rows whose keys lead to one."""

    def key_status(self, column: Column) -> KeyStatus:
        """Whether a field's keys are all set. The result stays current until the storage's epoch
        changes."""

    # Changing fields

    def load(self, column: Column, check: Callable[[], Slots]) -> None: ...
    def load_part(self, column: Column, check: Callable[[], tuple[Ids, Slots]]) -> None:
        """`check` gives some rows, whoever owns them, and their slots. It has checked the keys."""

    def load_global(self, register: Register, check: Callable[[], Words]) -> None: ...
    def copy(self, source: Column, target: Column) -> None: ...
    def swap(self, a: Column, b: Column) -> None: ...
    def forget(self, column: Column) -> None:
        """Free a scratch field."""

    def lend(self, column: Column, *, in_place: bool) -> Lending: ...
    def pin(self, group: Sequence[Column], style: Style, rows: TableData | None) -> None:
        """Fix the layout of a group of fields, and with `rows` of all others in that table."""

    def backup(
        self, changed: Iterable[Column | Register], outputs: Iterable[Table]
    ) -> Callable[[], None]:
        """Copy some data, and the rows of joins' outputs. Give the function that restores them."""

    # Launches

    def plan(self, staged: Staged, ids: Ids | None, *, is_once: bool = False) -> Runnable: ...
    def explain(self, staged: Staged, ids: Ids | None, code: str | None) -> str: ...
    def keeps_plan(self, *, is_cached: bool, is_reachable: bool) -> bool:
        """Whether a set keeps a plan, given whether the kernel still caches the plan's code, and
        whether a call could still have the plan's arguments."""

    @property
    def batches_launches(self) -> bool:
        """Whether a graph may hand several launches to the device as one call."""

    # Checkpoints

    def save_checkpoint(self, path: str | PathLike[str]) -> None: ...
    def load_checkpoint(self, path: str | PathLike[str], relations: Sequence[Any]) -> None: ...
