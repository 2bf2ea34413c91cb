"""Runs a sweep as a task for each colour, and stores its table by colour to fill the vectors."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from relalg.backends.commands import Task
from relalg.backends.device import Device
from relalg.backends.memory import BLOCK, Selection
from relalg.runtime.colouring import Colours, colours_of
from relalg.runtime.executor import Ids
from relalg.staging import ir
from relalg.staging.analysis.conflicts import conflicts_of, keys_of
from relalg.staging.stage import Staged
from relalg.storage.renumber import reorder
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

_FEW = 32  # so many colours have a launch each, however small they are
_MOST_SORTS = 8  # of one table, so that sweeps which want different orders come to rest
_TOLERABLE = 1.25  # blocks, for each that the rows would fill
_SMALL_SHARE = 16  # no table is sorted to save under one in so many of its blocks


def store_by_colour(storage: Storage, staged: Staged, ids: Ids | None) -> None:
    """Sort a table by colour, if that pays. The sort is stable, so the rows of an earlier sweep's
    colours stay side by side within each of these."""
    rows = storage.rows(staged.program.table)
    if why_unsorted(storage, staged):
        return
    colours = colours_of(storage, staged, ids)
    by_position = _by_position(rows, ids, colours)
    sizes = np.bincount(colours)
    fewest = len(colours) // BLOCK + np.count_nonzero(sizes)
    blocks = np.sort(by_position.reshape(-1, BLOCK))
    count = np.count_nonzero(np.diff(blocks, prepend=-1))
    if count > _TOLERABLE * fewest and (count - fewest) * _SMALL_SHARE > len(blocks):
        sorts, present = rows.colour_sorts, rows.occupied()
        reorder(storage, rows, present[np.argsort(by_position[present], kind="stable")])
        rows.colour_sorts = sorts + 1


def why_unsorted(storage: Storage, staged: Staged) -> str | None:
    """What keeps a sweep's table from being stored by colour."""
    rows = storage.rows(staged.program.table)
    if rows.pinned:
        return "it is a grid or a join's output, or has been borrowed in storage order"
    for column, _ in keys_of(conflicts_of(staged.effects)):
        if not storage.column(column).is_steady:
            return f"{column} keeps changing"
    return "other sweeps have chosen its order" if rows.colour_sorts >= _MOST_SORTS else None


def _by_position(rows: TableData, ids: Ids | None, colours: Colours) -> Colours:
    """The colour at each position, and -1 where the sweep has no row."""
    found = np.full(rows.capacity, -1, colours.dtype)
    if ids is None:
        rows.put(found.reshape(-1, BLOCK), colours.reshape(rows.shape))
    else:
        found[rows.positions_of(ids)] = colours
    return found


def coloured(storage: Storage, device: Device, staged: Staged, ids: Ids | None, task: Task) -> Task:
    """A sweep's task, with the tasks of its colours."""
    colours = colours_of(storage, staged, ids)
    by_position = _by_position(storage.rows(staged.program.table), ids, colours)
    prints = any(isinstance(node, ir.Print) for node in ir.walk(task.program.body))
    # Devices sort the lines that one launch prints by row id.
    least = 0 if prints else device.least_colour

    def part(rows: Selection, in_turn: bool) -> Task:
        traffic = task.traffic * int(np.bitwise_count(rows.masks).sum()) // len(colours)
        return Task(task.program, task.effects, rows, False, traffic, in_turn=in_turn)

    count = int(colours.max(initial=-1)) + 1
    chosen = (Selection.where(by_position == colour) for colour in range(min(count, _FEW)))
    parts = [part(rows, False) for rows in chosen if len(rows.blocks)]
    if count > _FEW:
        parts += itertools.starmap(part, _later_colours(by_position, least, device.most_in_turn))
    return dataclasses.replace(task, colours=tuple(parts))


def _later_colours(by_position: Colours, least: int, most: int) -> Iterator[tuple[Selection, bool]]:
    """The rows of the colours after the first few, and whether they are to run in turn.

    A hub has a colour for each of its rows. So the colours with under `least` rows share launches,
    of about `most` rows.
    """
    positions = np.flatnonzero(by_position >= _FEW)
    positions = positions[np.argsort(by_position[positions], kind="stable")]
    colours, blocks = by_position[positions], (positions // BLOCK).astype(np.int32)
    starts_colour = np.diff(colours, prepend=-1) != 0
    entries = np.flatnonzero(starts_colour | (np.diff(blocks, prepend=-1) != 0))
    masks = np.bitwise_or.reduceat(1 << positions % BLOCK, entries).astype(np.uint16)
    firsts = np.flatnonzero(starts_colour)
    is_large = np.diff(firsts, append=len(positions)) >= least
    starts_task = is_large | np.roll(is_large, 1) | (np.diff(firsts // most, prepend=-1) != 0)
    edges = [*np.searchsorted(entries, firsts[starts_task]), len(entries)]
    for (first, stop), alone in zip(itertools.pairwise(edges), is_large[starts_task], strict=True):
        yield Selection(blocks[entries[first:stop]], masks[first:stop]), not alone
