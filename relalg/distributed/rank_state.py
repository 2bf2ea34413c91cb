"""What one rank keeps for a store that ranks share, and the checks that keep all ranks in step."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.algebra.set_loops import SetRows
from relalg.backends.memory import Buffer
from relalg.distributed.analysis import ProgramAnalysis
from relalg.distributed.channel import Channel
from relalg.distributed.digests import digest_of
from relalg.distributed.ghosting import GhostBuilder
from relalg.distributed.halo_pattern import HaloPatterns
from relalg.distributed.ids import Ids
from relalg.distributed.inspector import CellWindow
from relalg.distributed.local_tables import LocalTables, Slots
from relalg.distributed.ownership import Basis
from relalg.distributed.partition import Partitioner
from relalg.distributed.regions import Regions
from relalg.distributed.searches import FoundRows, NearRows, WholeSet
from relalg.runtime.auxiliaries import Auxiliary, auxiliaries_of
from relalg.runtime.context import Context
from relalg.spatial.cell_lists import CellList
from relalg.spatial.cell_search import Search
from relalg.staging.errors import DeviceError
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.stage import Staged
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData

_T = TypeVar("_T")
_LEAST_STAY = 8  # launches, before another kernel may move the rows that one has moved


def one_rank_only(what: str) -> DeviceError:
    return DeviceError(
        f"{what} runs on one rank for now, and not on a store that has `comm`. Use a store "
        "without it"
    )


class GlobalTables(Storage):
    """The store as its user knows it: tables of their whole size, which hold no fields."""

    def __init__(self, rank_state: RankState, local: Storage) -> None:
        super().__init__(optimises=False)
        self._rank_state, self._local = rank_state, local
        self.meters, self.meanings = local.meters, local.meanings

    def column(self, column: Column) -> ColumnData:
        raise one_rank_only(f"this use of {column}")

    def register(self, register: Register) -> Buffer:
        return self._local.register(register)

    def uses(self, target: Column | Register) -> bool:
        is_field = isinstance(target, Column) and self._rank_state.tables.is_used(target)
        return is_field or (isinstance(target, Register) and self._local.uses(target))

    def keys(self, column: Column, slot: int, ids: NDArray[Any] | None = None) -> NDArray[Any]:
        return self._rank_state.read_slots(column, ids, [slot])[0].reshape(-1)


class RankState:
    """One rank's tables, partitioner and caches for one store. The user's context owns it.
    References back are weak, so that a dropped store is freed."""

    def __init__(self, channel: Channel, context: Context) -> None:
        inner, rank_state = Context(context.device), weakref.proxy(self)
        inner.storage.counts_changes = False  # halo exchanges write to its fields directly
        self.channel, self.whole = channel, GlobalTables(rank_state, inner.storage)
        self.tables = LocalTables(channel, self.whole, inner)
        self.builder = GhostBuilder(self.tables)
        self.partitioner = Partitioner(self.tables, self.builder)
        self.patterns = HaloPatterns(channel)
        self.context: Context = weakref.proxy(context)
        context.storage = self.whole
        self._changes, self._store_bits = 0, channel.new_store_bits()
        # Each of these keeps its program alive.
        self._analyses = weakref.WeakValueDictionary[int, ProgramAnalysis]()
        self._windows: dict[tuple[Table, Table], CellWindow] = {}
        self._moves: dict[Table, tuple[int, int]] = {}  # by what kernel, and the launches since
        self.regions: dict[int, tuple[Table, Regions]] = {}  # by axes, with the table that chose
        self.searched: set[Table] = set()  # whose rows have gone to those regions
        self._found = weakref.WeakKeyDictionary[object, FoundRows]()

    @property
    def history(self) -> int:
        """A number that identifies the store, and has a checksum of every change that was made
        without a consistency check."""
        return self._changes | self.tables.uses % 2**16 << 32 | self._store_bits

    def agree(self, what: str, digest: int = 0, *, flag: bool = False) -> bool:
        return self.channel.agree(what, digest, self.history, flag=flag)

    def record(self, digest: int) -> None:
        """Add a change to the `history`, which the next consistency check compares."""
        self._changes = zlib.crc32(digest.to_bytes(4, "little"), self._changes)

    def mark_diverged(self) -> None:
        """Make every later consistency check fail, since this rank has changed its data alone."""
        self.record(self.channel.rank + 1)

    @contextlib.contextmanager
    def call(
        self, what: str, check: Callable[[], _T], digest: Callable[[_T], int] = lambda _: 0
    ) -> Iterator[_T]:
        """A collective call. It goes ahead only if its `check` passes on every rank, and all have
        the same `digest` of the result."""
        error: Exception | None = None
        with self.channel.lockstep():
            try:
                result = check()
                number = digest(result)
            except Exception as caught:
                error, number = caught, 0
            if self.agree(what, number, flag=error is not None):
                self.channel.raise_on_all(error)
            yield result

    def read_slots(
        self, column: Column, ids: Ids | None, slots: Sequence[int] | None = None
    ) -> Slots:
        """Read the same rows on every rank."""
        rows = self.whole.rows(column.table)
        wanted = np.arange(rows.count) if ids is None else ids.astype(np.int64)
        name, what = self.tables.name(column), f"reading rows of {column}"
        with self.call(what, lambda: None, lambda _: digest_of([wanted], name)):
            return self.tables.fetch(column, wanted, slots)

    def analysis(self, staged: Staged) -> ProgramAnalysis:
        program = staged.unadapted or staged.program
        found = self._analyses.get(id(program))
        if found is None:
            rows = [*map(self._found_by, auxiliaries_of(self.context, staged))]
            found = self._analyses[id(program)] = ProgramAnalysis(
                program, lambda t: self.whole.rows(t).shape, rows
            )
        return found

    def _found_by(self, auxiliary: Auxiliary) -> FoundRows:
        source = auxiliary.cells if isinstance(auxiliary, Search) else auxiliary
        if source not in self._found:
            if isinstance(source, CellList):
                self._found[source] = NearRows(weakref.proxy(self), source)
            elif isinstance(source, SetRows):
                self._found[source] = WholeSet(self.tables, source)
            else:
                raise one_rank_only(auxiliary.name)
        return self._found[source]

    def window(self, table: Table, grid: Table) -> CellWindow:
        if (table, grid) not in self._windows:
            self._windows[table, grid] = CellWindow(self.tables.of(grid).ownership)
        return self._windows[table, grid]

    def may_move(self, table: Table, kernel: int) -> bool:
        """Whether a kernel may migrate a table's rows to their cells. Ask once for each launch. Two
        kernels that disagree must not move rows to and fro."""
        mover, launches = self._moves.get(table, (kernel, 0))
        self._moves[table] = mover, launches + 1
        return self.is_free(table) and (mover == kernel or launches >= _LEAST_STAY)

    def is_free(self, table: Table) -> bool:
        """Whether a table's rows have somewhere to go, and neither keys nor the user hold them."""
        basis = self.tables.of(table).ownership.basis
        return self.channel.size > 1 and basis in (Basis.NONE, Basis.ARBITRARY, Basis.MIGRATING)

    def locates(self, table: Table) -> bool:
        """Whether some kernel over a table has located cells, which its rows then follow."""
        return any(rows is table for rows, _ in self._windows)

    def note_move(self, table: Table, kernel: int) -> None:
        self._moves[table] = kernel, 0

    def note_load(self, table: Table) -> None:
        """Let any kernel migrate a table's rows, since a load may have put them anywhere."""
        self._moves.pop(table, None)

    def move_to_cells(self, cell_ids: Column, grid: Table, kernel: int) -> None:
        """Send rows to the owners of their cells. `cell_ids` has each id plus one, or zero."""
        tables, local = self.tables, self.tables.of(cell_ids.table)
        (cells,) = tables.take(cell_ids)
        tables.forget(cell_ids)
        ranks = np.full(len(cells), self.channel.rank)
        ranks[cells > 0] = tables.of(grid).ownership.owners(cells[cells > 0] - 1)
        self.builder.move(local, ranks, tables.fields())
        local.ownership.basis = Basis.MIGRATING
        self.note_move(local.table, kernel)
        for (table, _), window in self._windows.items():
            if table is local.table:
                window.close()
