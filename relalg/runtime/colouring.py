"""Colours the rows of a sweep, so that no two of one colour conflict (Liszt's colouring).

It works on row ids, so neither the device nor storage's order can show in the result.
"""

from __future__ import annotations

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.runtime import greedy
from relalg.backends.grid import GridAddressing, stepped
from relalg.runtime.executor import Ids
from relalg.staging import ir, messages
from relalg.staging.analysis.conflicts import Conflict, conflicts_of, keys_of
from relalg.staging.analysis.stencils import Affine, Follow, Path
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.stage import Staged
from relalg.storage.indices import referrers
from relalg.storage.reach import target_of
from relalg.storage.storage import Storage
from relalg.storage.tables import MAX_POSITIONS, ColumnData, TableData
from relalg.typed import kinds

Colours: TypeAlias = NDArray[np.signedinteger[Any]]
_Reached: TypeAlias = tuple[NDArray[Any], NDArray[Any]]  # rows, and a place that each reaches
_Keys: TypeAlias = dict[tuple[Column, int], NDArray[Any]]
_ByProgram: TypeAlias = weakref.WeakKeyDictionary[ir.Program, tuple[bytes, Colours]]

_MOST_APART = 16  # colours that are divided each by itself, which takes so many times the memory
_known = weakref.WeakKeyDictionary[TableData, _ByProgram]()  # with the digest of their keys


def keys_followed(storage: Storage, staged: Staged) -> list[ColumnData]:
    """The keys that a sweep's colours depend on. A kernel has none."""
    conflicts = conflicts_of(staged.effects) if staged.program.is_sweep else []
    return [storage.column(column) for column, _ in keys_of(conflicts)]


def colours_of(storage: Storage, staged: Staged, ids: Ids | None) -> Colours:
    """The colour of each of these rows. They are found again only if the keys or sizes differ.

    A subset takes the colours of its table, so that one order in storage serves every subset.
    """
    rows, conflicts = storage.rows(staged.program.table), conflicts_of(staged.effects)
    keys = {key: _loaded(storage, *key) for key in keys_of(conflicts)}
    hasher = hashlib.sha256(repr([storage.rows(x).shape for x in staged.effects.tables]).encode())
    for array in keys.values():
        hasher.update(array.data)
    digest = hasher.digest()
    known = _known.setdefault(rows, weakref.WeakKeyDictionary())
    last, colours = known.get(staged.program, (None, None))
    if colours is None or last != digest:
        if staged.reverses:
            walk = _walker(storage, rows, keys)
            colours = _backwards(storage, staged.reverses, conflicts, walk)
        elif rows.grid and rows.count and _are_offsets(conflicts, rows.table):
            colours = _of_tiles(storage, rows, conflicts)
        else:
            colours = _greedy(rows.count, conflicts, _walker(storage, rows, keys))
        known[staged.program] = digest, colours
    return colours if ids is None else colours[ids]


def _loaded(storage: Storage, column: Column, slot: int) -> NDArray[Any]:
    """A key's ids. From now on, a change to it unbinds the plans that use its table."""
    found = storage.keys(column, slot)
    if not getattr(kinds.leaves(column.kind)[slot], "nullable", True) and found.min(initial=0) < 0:
        raise DataError(messages.UNSET_KEY.format(field=column, row=found.argmin()))
    storage.column(column).is_coloured_by = True
    return np.ascontiguousarray(found, np.int32)


def _greedy(count: int, conflicts: list[Conflict], walk: Callable[[Path], _Reached]) -> Colours:
    """Colour the rows in turn, each with the lowest colour that it can have."""
    owners, accesses, places = list[NDArray[Any]](), list[NDArray[np.int64]](), 0
    for conflict in conflicts:
        first = places
        for path in conflict.writes | conflict.reads:
            own, at = walk(path)
            owners.append(own)
            accesses.append(np.multiply(at, 2, dtype=np.int64))
            accesses[-1] += 2 * first + (path in conflict.writes)
            places = max(places, first + int(at.max(initial=0)) + 1)
    if not owners:
        return np.zeros(count, np.int8)
    each = np.arange(count, dtype=np.int32)
    if all(np.array_equal(own, each) for own in owners):  # as along keys, which need no sort
        _check_size(count * len(owners))
        starts = np.arange(count + 1, dtype=np.int32) * np.int32(len(owners))
        colours = greedy.colour(starts, np.stack(accesses, axis=1).ravel())
    else:
        starts, entries = referrers([np.concatenate(owners, dtype=np.int32)], count)
        colours = greedy.colour(starts, np.concatenate(accesses)[entries])
    return colours.astype(np.int8) if colours.max(initial=0) < 127 else colours


def _backwards(
    storage: Storage, sweep: Staged, conflicts: list[Conflict], walk: Callable[[Path], _Reached]
) -> Colours:
    """Another sweep's colours in reverse. Each is divided, if its rows now conflict."""
    theirs = colours_of(storage, sweep, None)
    count = int(theirs.max(initial=0)) + 1
    colours = count - 1 - theirs.astype(np.int64)

    def apart(path: Path) -> _Reached:
        own, at = walk(path)
        return own, at * np.int64(count) + colours[own] if count <= _MOST_APART else at

    if not set(conflicts) <= set(conflicts_of(sweep.effects)):
        within = _greedy(len(colours), conflicts, apart)
        pairs = colours * (int(within.max(initial=0)) + 1) + within
        colours = np.unique(pairs, return_inverse=True)[1]
    return colours.astype(np.int8 if colours.max(initial=0) < 127 else np.int32)


def _check_size(accesses: int) -> None:
    if accesses > MAX_POSITIONS:
        raise DataError(
            f"a sweep's rows make {accesses:,} accesses to what it writes, which are too many to "
            "colour. Sum a hub's rows once, in a kernel before it"
        )


def _walker(storage: Storage, rows: TableData, keys: _Keys) -> Callable[[Path], _Reached]:
    """A function that pairs each row's id with the ids at the end of a path."""
    ids = np.arange(rows.count)
    known: dict[Path, tuple[TableData, _Reached]] = {(): (rows, (ids.astype(np.int32), ids))}

    @functools.cache
    def inverted(inverse: Inverse, count: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        return referrers([keys[key] for key in inverse.keys], count)

    def take(
        source: TableData, own: NDArray[Any], at: NDArray[Any], step: Follow | Inverse | Affine
    ) -> tuple[TableData, _Reached]:
        if isinstance(step, Follow):
            at, target = keys[step.column, step.slot][at], step.column.slots[step.slot]
            assert isinstance(target, Table)
            if at.min(initial=0) < 0:
                own, at = own[at >= 0], at[at >= 0]
            return storage.rows(target), (own, at)
        if isinstance(step, Inverse):
            starts, entries = inverted(step, source.count)
            counts = starts[at + 1] - starts[at]
            _check_size(int(counts.sum()))
            ends = np.cumsum(counts)
            found = np.repeat(starts[at] + counts - ends, counts) + np.arange(counts.sum())
            return storage.rows(step.table), (np.repeat(own, counts), entries[found])
        cells = target_of(storage, source, step)
        assert source.grid is not None
        assert cells.grid is not None
        if len(at):  # a constant step gives only one id
            at = np.full(
                len(at), cells.grid.id_of_cell(stepped(step, source.grid.cell_with_id(at)))
            )
        return cells, (own, at)

    def walk(path: Path) -> _Reached:
        for length in range(len(path)):
            if path[: length + 1] not in known:
                source, reached = known[path[:length]]
                known[path[: length + 1]] = take(source, *reached, path[length])
        return known[path][1]

    return walk


def _steps(paths: frozenset[Path]) -> Iterator[Follow | Inverse | Affine]:
    return (step for path in paths for step in path)


def _are_offsets(conflicts: list[Conflict], grid: Table) -> bool:
    identity = tuple(tuple(int(i == j) for j in range(grid.axes)) for i in range(grid.axes))
    return all(
        isinstance(step, Affine) and step.table is grid and step.matrix == identity
        for conflict in conflicts
        for step in _steps(conflict.writes | conflict.reads)
    )


def _of_tiles(storage: Storage, rows: TableData, conflicts: list[Conflict]) -> Colours:
    """Colour one tile, which is too long for a cell to conflict with its own place in the next,
    and repeat it. The cells after the last whole tile of a periodic axis are coloured apart.

    A grid of a few tiles shows all the ways in which they meet, and are clamped or wrapped.
    """
    assert rows.grid is not None
    periodic, axes = rows.grid.periodic, range(len(rows.shape))
    lengths = [min(_span(conflicts, axis) + 1, rows.shape[axis]) for axis in axes]

    def classes(axis: int, size: int) -> NDArray[Any]:
        x, length = np.arange(size), lengths[axis]
        return x % length + length * (periodic[axis] & (x >= size - size % length))

    shape = tuple(min(n, 3 * k + n % k) for n, k in zip(rows.shape, lengths, strict=True))
    model, along = GridAddressing(shape, periodic, 1), [classes(i, shape[i]) for i in axes]
    tile = [int(x.max()) + 1 for x in along]
    numbers = np.ravel_multi_index(np.ix_(*along), tile).ravel()

    def walk(path: Path) -> _Reached:
        cells = model.cell_with_id(np.arange(len(numbers)))
        for step in path:
            assert isinstance(step, Affine)
            target_of(storage, rows, step)  # which refuses an index that may overflow
            cells = model.inside(stepped(step, cells))
        return numbers, numbers[model.id_of_cell(cells)]

    colours = _greedy(math.prod(tile), conflicts, walk).reshape(tile)
    for axis in reversed(axes):
        colours = colours.take(classes(axis, rows.shape[axis]), axis)
    return colours.ravel()


def _span(conflicts: list[Conflict], axis: int) -> int:
    """How far apart two cells that conflict can be along an axis. Clamping shortens any step."""

    def farthest(paths: frozenset[Path], sign: int) -> int:
        moves = ([x.offset[axis] for x in path if isinstance(x, Affine)] for path in paths)
        return max(sum(max(sign * move, 0) for move in each) for each in moves)

    spans = (
        farthest(x.writes, sign) + farthest(x.writes | x.reads, -sign)
        for x in conflicts
        for sign in (1, -1)
    )
    return max(spans, default=0)
