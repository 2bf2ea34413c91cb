"""Tiles repeated stencil sweeps in time (wavefront temporal blocking), on the user's own arrays.

The grid is cut along its first axis into chunks no thinner than the stencil's reach. Sweep `s + 1`
may then do a chunk as soon as sweep `s` has done the next one, so a wavefront of many sweeps passes
over data that is still in the cache. Each thread does this in its own band, one chunk short of its
neighbours for every sweep; after a barrier, the triangles at the seams are filled in.

Where the planes of a 3D grid are too large for that, they are cut along the second axis into
columns, likewise no thinner than the reach. The wavefront then passes over a strip of columns at a
time, and each sweep's strip lies one column behind the last's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Commands, Run, Task
from relalg.backends.cpu.runtime.stencil_chains import Reach, flattened, reach_of
from relalg.backends.cpu.schedule import Division
from relalg.backends.grid import GridAddressing
from relalg.backends.memory import BLOCK, Buffer, Data, Selection

CHUNK_BYTES = 16 << 10
NEAR_CACHE = 640 << 10  # what one core is taken to have to itself, with room to spare
FAR_CACHE = 6 << 20  # and its share of the last level
LEAST_NEAR_DEPTH = 8  # with fewer sweeps in the near cache, a large grid is tiled for the far one
# A smaller grid stays in the last level, from which few threads stream as fast as they compute.
LARGE_GRID, FEW_THREADS = 20 << 20, 4
COLUMN_POSITIONS = 2048
DEEPEST = 64  # sweeps in a tile
STRIP_DEPTH = 8  # sweeps in a tile that has strips
COVER = 0.75  # the least share of the grid that some sweep must have, for the bands to be even


class Cuts(NamedTuple):
    """Part `chunk * columns + column` of a sweep has the rows in that chunk and column."""

    chunks: int
    columns: int

    def divide(self, rows: Selection, grid: GridAddressing) -> Division:
        positions, lines = rows.blocks.astype(np.int64) * BLOCK, grid.shape[0]
        parts = _piece(positions // _plane(grid), lines, self.chunks) * self.columns
        if self.columns > 1:
            parts += _piece(positions // grid.pitch % grid.shape[1], grid.shape[1], self.columns)
        order = np.argsort(parts, kind="stable")
        shares = np.searchsorted(parts[order], np.arange(self.chunks * self.columns + 1))
        return Division(Selection(rows.blocks[order], rows.masks[order]), shares)


def _piece(x: NDArray[np.int64], size: int, pieces: int) -> NDArray[np.int64]:
    """Which piece holds each coordinate, if piece `k` starts at `k * size // pieces`."""
    return ((x + 1) * pieces - 1) // size


class Stream(NamedTuple):
    """Bytes of a buffer that follow the order of positions: all of them, or one plane."""

    buffer: Buffer
    start: int
    size: int


@dataclass(frozen=True)
class Tiling:
    cuts: Cuts
    strip: int  # columns
    wraps: tuple[bool, bool]  # whether the last chunk is beside the first, and likewise columns
    bands: int
    turns: int  # of the loop's body, in one tile
    sweeps: int  # in one tile. A body that has more takes several
    prefetched: list[Stream]  # a chunk ahead of the wavefront, a little before each sweep


def plan(body: Commands, times: int, data: Data, threads: int, *, always: bool) -> Tiling | None:
    """Choose a tiling, if one pays. `always` tiles wherever it is possible."""
    if (reach := reach_of(body)) is None or (grid := data.rows(reach.table).grid) is None:
        return None
    tasks = [command.task for command in flattened(body) if isinstance(command, Run)]
    streams, total = _streams(tasks, data), times * len(tasks)
    footprint, blocks = sum(x.size for x in streams), max(len(x.rows.blocks) for x in tasks)
    is_large = footprint > LARGE_GRID
    pays = is_large or (threads > FEW_THREADS and footprint > threads * NEAR_CACHE)
    if not (blocks and streams and (always or (pays and blocks * BLOCK >= COVER * grid.capacity))):
        return None
    chunks = _chunks(grid, reach, 0 if always else CHUNK_BYTES * grid.shape[0] // footprint)
    depth, columns, strip = NEAR_CACHE * chunks // footprint, 1, 1
    if always:
        columns, strip = _columns(grid, reach, 0), 2
    elif is_large and depth < min(LEAST_NEAR_DEPTH, total):
        depth, streams = FAR_CACHE * chunks // footprint, []
        if depth < min(STRIP_DEPTH, total):
            columns = _columns(grid, reach, COLUMN_POSITIONS // grid.pitch)
            room = FAR_CACHE * chunks * columns // footprint  # parts
            depth = max(depth, min(STRIP_DEPTH, total, math.isqrt(room // 2)))
            strip = max(room // max(depth, 1), 1)
    bands = max(1, min(threads, chunks // (2 * min(max(2, len(tasks)), STRIP_DEPTH))))
    most = min(depth, chunks // bands // 2, DEEPEST)  # no two seams may meet
    if min(most, total) < 2:
        return None
    turns = _evenly(times, max(most // len(tasks), 1))
    sweeps = _evenly(turns * len(tasks), most)
    # A block may reach from the end of one plane into the start of the next.
    wraps = grid.periodic[0], any(grid.periodic[1:2]) or _plane(grid) % BLOCK != 0
    return Tiling(Cuts(chunks, columns), strip, wraps, bands, turns, sweeps, streams)


def _chunks(grid: GridAddressing, reach: Reach, thickness: int) -> int:
    return max(grid.shape[0] // max(_thinnest(reach.first, _plane(grid)), thickness), 1)


def _columns(grid: GridAddressing, reach: Reach, thickness: int) -> int:
    if len(grid.shape) < 3 or reach.second is None:
        return 1
    return max(grid.shape[1] // max(_thinnest(reach.second, grid.pitch), thickness), 1)


def _plane(grid: GridAddressing) -> int:
    return grid.capacity // grid.shape[0]


def _thinnest(reach: int, step: int) -> int:
    """The least planes or lines, of `step` positions, in a piece. Its blocks may run beyond it."""
    return max(reach, 1) + (-(-BLOCK // step) if step % BLOCK else 0)


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal shares of `total` that are no more than `most`."""
    return -(-total // -(-total // most))


def _streams(tasks: Sequence[Task], data: Data) -> list[Stream]:
    table = tasks[0].program.table
    columns = (c for task in dict.fromkeys(tasks) for c in task.effects.columns if c.table is table)
    places = (place for column in columns for place in data.places(column))
    return list({Stream(x.buffer, x.start, x.positions * x.resolved.stride): None for x in places})
