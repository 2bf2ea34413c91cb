"""Tiles repeated stencil sweeps in time (wavefront temporal blocking), on the user's own arrays.

The grid is cut along its first axis into chunks no thinner than the stencil's reach. Sweep `s + 1`
may then do a chunk as soon as sweep `s` has done the next one, so a wavefront of many sweeps passes
over data that is still in the cache. Each thread does this in its own band, one chunk short of its
neighbours for every sweep; after a barrier, the triangles at the seams are filled in.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from relalg.backends.commands import Commands, Exchange, Run, Task
from relalg.backends.cpu.schedule import Division
from relalg.backends.memory import BLOCK, Data
from relalg.staging.analysis.stencils import Affine
from relalg.staging.ir.types import Column
from relalg.staging.passes.elide_key_checks import can_stop

CHUNK_BYTES = 16 << 10
NEAR_CACHE = 640 << 10  # what one core is taken to have to itself, with room to spare
FAR_CACHE = 6 << 20  # and its share of the last level
LEAST_NEAR_DEPTH = 4  # with fewer sweeps in the near cache, a large grid is tiled for the far one
LARGE_GRID = 4 * FAR_CACHE  # bytes
DEEPEST = 64  # sweeps in a tile


@dataclass(frozen=True)
class Tiling:
    division: Division  # a part for each chunk
    turns: int  # of the loop's body, in one tile
    bands: list[int]
    wraps: bool

    def order(self, sweeps: int) -> list[list[list[tuple[int, int]]]]:
        """Two phases; in each, every thread's pairs of a sweep and a chunk."""
        count = self.division.parts
        inner = [0 < border < count or self.wraps for border in self.bands]
        bands = [
            list(_wavefront(sweeps, first, stop, inner[i], inner[i + 1]))
            for i, (first, stop) in enumerate(zip(self.bands, self.bands[1:], strict=False))
        ]
        seams = [
            [(sweep, chunk % count) for sweep, chunk in _wavefront(sweeps, border, border, -1, -1)]
            for border, is_inner in zip(self.bands[:-1], inner, strict=False)
            if is_inner
        ]
        return [phase for phase in (bands, seams) if phase]


def _wavefront(
    sweeps: int, first: int, stop: int, left: int, right: int
) -> Iterator[tuple[int, int]]:
    """A trapezoid whose sides move inward by `left` and `right` chunks a sweep."""
    for front in range(first - sweeps, stop + 2 * sweeps):
        for sweep in range(sweeps):
            if first + left * sweep <= front - sweep < stop - right * sweep:
                yield sweep, front - sweep


def _reach(task: Task) -> int | None:
    """How far a task looks along the first axis; None if it is no plain sweep of its grid."""
    table, reach = task.program.table, 0
    axes = range(table.axes)
    if not axes or not task.is_whole or can_stop(task.program) or task.effects.inverses:
        return None
    straight = tuple(int(axis == 0) for axis in axes)
    for access in task.effects.accesses:
        if access.changes and not (access.own and access.mode == "write"):
            return None
        if isinstance(access.target, Column) and access.target.table is table:
            if access.stencil is None:
                return None
            for path in access.stencil:
                steps = [step for step in path if isinstance(step, Affine) and step.table is table]
                if len(steps) < len(path) or any(s.matrix[0] != straight for s in steps):
                    return None
                reach = max(reach, sum(abs(step.offset[0]) for step in steps))
    return reach


def thinnest(body: Commands) -> int | None:
    """The lines that a chunk must have; None unless these are plain sweeps of one grid."""
    tasks = [command.task for command in body if isinstance(command, Run)]
    if not tasks or not all(isinstance(command, Run | Exchange) for command in body):
        return None
    reaches = [reach for task in tasks if (reach := _reach(task)) is not None]
    if len(reaches) < len(tasks) or len({task.program.table for task in tasks}) > 1:
        return None
    return max(*reaches, 1)


def plan(body: Commands, times: int, data: Data, threads: int, *, always: bool) -> Tiling | None:
    """Choose a tiling, if one pays. `always` tiles wherever it is possible."""
    if (least := thinnest(body)) is None:
        return None
    tasks = [command.task for command in body if isinstance(command, Run)]
    table = tasks[0].program.table
    lines, footprint = data.rows(table).shape[0], _footprint(tasks, data)
    if not len(tasks[0].rows.blocks) or (footprint <= threads * NEAR_CACHE and not always):
        return None
    grid = data.rows(table).grid
    assert grid is not None
    plane = grid.capacity // lines
    if plane % BLOCK:  # chunks are whole blocks, so their borders cut through planes
        least += 1 - -BLOCK // plane
    thickness = max(least, 0 if always else CHUNK_BYTES * lines // footprint)
    chunks = max(lines // thickness, 1)
    depth = NEAR_CACHE * chunks // footprint
    if depth < LEAST_NEAR_DEPTH and footprint > LARGE_GRID:
        depth = FAR_CACHE * chunks // footprint
    active = max(1, min(threads, chunks // (2 * max(2, len(tasks)))))
    most = min(depth, chunks // active // 2, DEEPEST) // len(tasks)  # no two seams may meet
    if min(most, times) * len(tasks) < 2:
        return None
    turns = -(-times // -(-times // most))
    shares = -(-(np.arange(chunks + 1) * lines // chunks * plane) // BLOCK)
    bands = [chunks * thread // active for thread in range(active + 1)]
    return Tiling(Division(tasks[0].rows, shares), turns, bands, table.periodic[0])


def _footprint(tasks: Sequence[Task], data: Data) -> int:
    columns = {c for task in tasks for c in task.effects.columns if c.table is task.program.table}
    return sum(b.size for b in {p.buffer for c in columns for p in data.places(c)}) or 1
