"""Orders one sweep over a large grid in strips (spatial cache blocking).

A stencil reads each plane again from the planes beside it. If those have left the cache by then,
each thread passes along the first axis over a strip of every plane, and then over the next strip.
Where the last level holds whole planes, that costs more in short streams than it saves.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relalg.backends.commands import Task
from relalg.backends.cpu.runtime.stencil_chains import moves_along
from relalg.backends.cpu.runtime.tiling import FAR_CACHE, NEAR_CACHE
from relalg.backends.cpu.schedule import Division
from relalg.backends.memory import BLOCK, Data, Selection
from relalg.staging.ir.types import Column, stored_as
from relalg.staging.passes.elide_key_checks import can_stop

LEAST_WIDTH = 1 << 13  # positions: the processor prefetches shorter streams badly
FORCED = 3  # strips, for tests
LINES_PER_REACH = 8  # so that the lines beside a strip add little to it


class Window(NamedTuple):
    """What a sweep keeps in use as it passes along the first axis."""

    size: int  # bytes, for each position in a plane; 0 if it reads nothing again
    lines: int  # its reach along the second axis


def window_of(task: Task) -> Window:
    table, lines = task.program.table, 0
    # A failure names its first row, and query loops have a division of their own.
    if not table.is_grid or can_stop(task.program) or task.effects.inverses:
        return Window(0, 0)
    planes: dict[Column, set[int]] = {}
    for access in task.effects.accesses:
        if isinstance(access.target, Column) and access.target.table.is_grid:
            for path in access.stencil or ():
                planes.setdefault(access.target, set()).add(sum(moves_along(path, 0) or ()))
                lines = max(lines, abs(sum(moves_along(path, 1) or ())))
    if all(len(each) == 1 for each in planes.values()):
        return Window(0, 0)
    sizes = (
        len(each) * sum(stored_as(slot).dtype.itemsize for slot in column.slots)
        for column, each in planes.items()
    )
    return Window(sum(sizes), lines if table.axes == 3 else 0)


def count(task: Task, data: Data, threads: int, *, always: bool) -> int:
    """How many strips to cut each plane into. `always` cuts wherever it is possible."""
    window = window_of(task)
    if not window.size or not len(task.rows.blocks):
        return 1
    if always:
        return FORCED
    plane, pitch = _plane_and_pitch(task, data)
    if plane * window.size <= max(FAR_CACHE // max(threads, 2), NEAR_CACHE):
        return 1
    width = max(NEAR_CACHE // window.size, LINES_PER_REACH * window.lines * pitch, LEAST_WIDTH)
    return max(plane // width, 1)


def _plane_and_pitch(task: Task, data: Data) -> tuple[int, int]:
    grid = data.rows(task.program.table).grid
    assert grid is not None
    return grid.capacity // grid.shape[0], grid.pitch


def ordered(division: Division, task: Task, data: Data, strips: int) -> Division:
    """The same parts, with the blocks of each in the order of their strips."""
    if strips == 1:
        return division
    (blocks, masks), (plane, _) = division.rows, _plane_and_pitch(task, data)
    parts = np.repeat(np.arange(division.parts), np.diff(division.shares))
    order = np.lexsort((blocks.astype(np.int64) * BLOCK % plane * strips // plane, parts))
    return Division(Selection(blocks[order], masks[order]), division.shares)
