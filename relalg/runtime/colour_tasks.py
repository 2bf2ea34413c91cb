"""Runs a sweep as a task for each colour, with the rows of each side by side to fill the vectors.

The table is stored by colour. If it cannot be, the tasks go over a list of its rows in that order.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from relalg.backends.commands import Task
from relalg.backends.device import Device
from relalg.backends.memory import BLOCK, Buffer, Packing, Place, Selection
from relalg.runtime.colouring import Colours, colours_of, keys_followed
from relalg.runtime.executor import Ids
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects, effects_of
from relalg.staging.ir.types import Column, Scalar
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.elide_key_checks import can_stop
from relalg.staging.passes.fma import contract
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.substitute import substitute
from relalg.staging.stage import Staged
from relalg.storage.renumber import reorder
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

_FEW = 32  # the first so many colours have a launch each, however small, if the keys are steady
_MOST_SORTS = 8  # of one table, so that sweeps which want different orders come to rest
_SMALL_SHARE = 16  # no table is sorted to save under one in so many of its blocks
_SORTS_ABOVE, _LISTS_ABOVE = 1.25, 2.5  # blocks, for each that the rows would fill
_LIST = "the rows by colour"


def store_by_colour(storage: Storage, staged: Staged) -> None:
    """Sort a table by colour, if that pays. The sort is stable, so the rows of an earlier sweep's
    colours stay side by side within each of these."""
    rows = storage.rows(staged.program.table)
    if _why_unsorted(storage, staged):
        return
    for key in keys_followed(storage, staged):
        key.is_relied_on = True
    by_position = _by_position(rows, None, colours_of(storage, staged, None))
    count, fewest = _blocks(by_position)
    if count > _SORTS_ABOVE * fewest and (count - fewest) * _SMALL_SHARE * BLOCK > rows.capacity:
        sorts, present = rows.colour_sorts, rows.occupied()
        reorder(storage, rows, present[np.argsort(by_position[present], kind="stable")])
        rows.colour_sorts = sorts + 1


def _why_unsorted(storage: Storage, staged: Staged) -> str | None:
    rows = storage.rows(staged.program.table)
    if rows.pinned:
        return "it is a grid, has its rows emitted, or has been borrowed in storage order"
    for key in keys_followed(storage, staged):
        if not key.is_steady:
            return f"{key.name} keeps changing"
    return "other sweeps have chosen its order" if rows.colour_sorts >= _MOST_SORTS else None


def _by_position(rows: TableData, ids: Ids | None, colours: Colours) -> Colours:
    """The colour at each position, and -1 where the sweep has no row."""
    found = np.full(rows.capacity, -1, colours.dtype)
    if ids is None:
        rows.put(found.reshape(-1, BLOCK), colours.reshape(rows.shape))
    else:
        found[rows.positions_of(ids)] = colours
    return found


def _blocks(by_position: Colours) -> tuple[int, int]:
    """How many blocks the colours visit in all, and about how many they would if sorted."""
    in_blocks = np.sort(by_position.reshape(-1, BLOCK).astype(np.int32))
    sizes = np.bincount(by_position[by_position >= 0])
    fewest = sizes.sum() // BLOCK + np.count_nonzero(sizes)
    return int(np.count_nonzero(np.diff(in_blocks, prepend=-1))), int(fewest)


def coloured(storage: Storage, device: Device, staged: Staged, ids: Ids | None, task: Task) -> Task:
    """A sweep's task, with the tasks of its colours."""
    rows, colours = storage.rows(staged.program.table), colours_of(storage, staged, ids)
    by_position = _by_position(rows, ids, colours)
    if device.optimises and ids is None and not rows.grid:
        count, fewest = _blocks(by_position)
        if count > _LISTS_ABOVE * fewest and (listed := staged.derive(_listed, task.program)):
            task = dataclasses.replace(task, program=listed[0], effects=listed[1])
            by_position = _fill_list(storage, listed[2], by_position)

    def part(chosen: Selection, in_turn: bool) -> Task:
        traffic = task.traffic * _count(chosen) // len(colours)
        return Task(task.program, task.effects, chosen, False, traffic, in_turn=in_turn)

    # Each task is bound again whenever the keys change, so changing keys get as few as possible.
    few = _FEW if all(key.is_steady for key in keys_followed(storage, staged)) else 0
    count = int(colours.max(initial=-1)) + 1
    first = (Selection.where(by_position == colour) for colour in range(min(count, few)))
    parts = [part(chosen, False) for chosen in first if len(chosen.blocks)]
    if count > few:
        least = 0 if staged.derive(_prints) else device.least_colour
        parts += itertools.starmap(part, _later(by_position, few, least, device.most_in_turn))
    return dataclasses.replace(task, colours=tuple(parts))


def _count(rows: Selection) -> int:
    return int(np.bitwise_count(rows.masks).sum())


def _prints(staged: Staged) -> bool:
    """Devices sort the lines that one launch prints by row id, so its colours cannot share one."""
    return any(isinstance(node, ir.Print) for node in ir.walk(staged.program.body))


def _listed(_: Staged, program: ir.Program) -> tuple[ir.Program, Effects, Column] | None:
    """A program that runs for the row which a list has at its own position, and that list.

    There is none if it can fail or print, since a device would name the wrong row.
    """
    if can_stop(program):
        return None
    listing = Column(_LIST, ITEMS, (Scalar.I32,), "records")
    # Promotion would show more products to fuse, and so change the rounding.
    program = promote_own_fields(dataclasses.replace(contract(program), contracts=False))
    entry = ir.LoadField(Scalar.I32, listing, 0, args=(program.row,))
    row = ir.Op(program.table, "cast", args=(entry,))
    body = substitute(program, lambda *_: None, {program.row: row}).body
    program = dataclasses.replace(program, body=(entry, row, *body))
    return program, effects_of(program), listing


def _fill_list(storage: Storage, listing: Column, by_position: Colours) -> Colours:
    """List the positions by colour, and give the colour of each entry."""
    positions = np.argsort(by_position, kind="stable").astype(np.int32)
    place = Place(Buffer(), Packing(0, 4, 1), positions.dtype, 1)
    storage.scratch.setdefault(listing, [place])[0].buffer.fill(positions)
    return by_position[positions]


def _later(
    by_position: Colours, few: int, least: int, most: int
) -> Iterator[tuple[Selection, bool]]:
    """The rows of the colours after the first `few`, and whether they are to run in turn.

    A hub has a colour for each of its rows. So the colours with under `least` rows share launches,
    of about `most` rows.
    """
    positions = np.flatnonzero(by_position >= few)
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


def summary(storage: Storage, staged: Staged, ids: Ids | None, task: Task) -> tuple[str, list[str]]:
    """What `explain` says of a sweep's colours, and why they are slow."""
    rows, colours = storage.rows(staged.program.table), colours_of(storage, staged, ids)
    if not len(colours):
        return "none", []
    sizes, slow = np.unique(colours, return_counts=True)[1], []
    if len(sizes) > _FEW and (in_turn := sum(_count(x.rows) for x in task.colours if x.in_turn)):
        slow.append(
            f"{in_turn:,} rows run in turn on one thread, since their colours are small. A hub "
            "that is written needs as many colours as there are rows that reach it"
        )
    count, fewest = _blocks(_by_position(rows, ids, colours))
    if (
        storage.optimises
        and count > _LISTS_ABOVE * fewest
        and (why := _why_unsorted(storage, staged))
    ):
        share = f"a colour fills {len(colours) / (count * BLOCK):.0%} of its vectors"
        is_listed = any(access.target.name == _LIST for access in task.effects.scratch)
        how = "its own rows are gathered through a list" if is_listed else share
        slow.append(f"{how}. {rows.table} cannot be stored by colour, since {why}")
    launches = f", in {len(task.colours):,} launches" if len(task.colours) < len(sizes) else ""
    return f"{len(sizes):,}, of {sizes.min():,} to {sizes.max():,} rows{launches}", slow
