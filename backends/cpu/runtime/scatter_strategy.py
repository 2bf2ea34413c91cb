"""How threads share the rows that a kernel scatters into, with no atomics.

copies    Each thread has an accumulator for the window of rows that its blocks reach.
owners    Each thread owns a range of one accumulator, runs every block that reaches it, and drops
          what falls outside. Blocks on a border are computed more than once.
colours   Chunks of blocks are coloured so that those of one colour reach different rows, and the
          colours take turns on one accumulator.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Task
from relalg.backends.cpu.reductions.accumulators import Accumulator
from relalg.backends.cpu.reductions.scatter_lines import OVERREACH
from relalg.backends.cpu.schedule import Division
from relalg.backends.memory import BLOCK, Data, Reach, Selection
from relalg.staging.analysis.stencils import Path
from relalg.staging.ir.types import Column, Table
from relalg.staging.passes.elide_key_checks import can_stop

STRATEGIES = ("copies", "owners", "colours")
_MEMORY = 1.9  # times the fields' size, for all the accumulators of a large table
SMALL = 1 << 16  # rows: copies of such a table stay in the caches
MOST_SMALL_COPIES = 8  # of such a table, in all the accumulators
ALL_COPIES = 1 << 23  # rows, in the copies of a scatter about which nothing is known
_CHUNKS = 16  # for each thread, to colour
_BARRIER = 0.5  # what the wait after each colour is taken to cost, in chunks


@dataclass(frozen=True)
class ScatterPlan:
    """How one launch's parts are given to threads, and which rows each part may scatter into."""

    strategy: str
    division: Division
    phases: list[list[list[int]]]  # in turn; for each thread, the parts that it runs
    windows: Mapping[Table, NDArray[Any]]  # each part's first and last block, plus one
    remark: str = ""
    shortfall: str = ""  # why some threads have nothing to do
    hubs: int = 0  # the blocks that start every part: see `hubs`

    @property
    def is_shared(self) -> bool:
        return self.strategy != "copies"


def plain(division: Division, windows: Mapping[Table, NDArray[Any]] | None = None) -> ScatterPlan:
    phases = [[[part] for part in range(division.parts)]]
    return ScatterPlan("copies", division, phases, windows or {})


def anywhere(rows: Selection, sums: Sequence[Accumulator], data: Data, threads: int) -> ScatterPlan:
    """The plan for a program that may scatter into any row."""
    blocks = {s.table: data.rows(s.table).capacity // BLOCK for s in sums}
    most = max(2, ALL_COPIES // (BLOCK * sum(blocks.values()))) if sums else threads
    return _copies(rows, min(threads, most), dict.fromkeys(blocks), blocks)


def choose(
    task: Task, sums: Sequence[Accumulator], data: Data, threads: int, wanted: str | None
) -> ScatterPlan:
    """Choose a strategy. `wanted` is taken wherever it is possible, whether it pays or not."""
    if not sums or not len(task.rows.blocks):
        windows = {s.table: np.zeros((threads, 2), int) for s in sums}
        return plain(Division.even(task.rows, threads), windows)
    blocks = {s.table: data.rows(s.table).capacity // BLOCK for s in sums}
    if (
        not wanted
        and threads <= 2
        and threads * sum(blocks.values()) <= min(len(task.rows.blocks), SMALL // BLOCK)
    ):
        return _copies(task.rows, threads, dict.fromkeys(blocks), blocks)  # too small to study
    found = {table: _reaches(task, table, data) for table in blocks}
    copies = _copies(task.rows, threads, found, blocks)
    if wanted == "copies" or (not wanted and _affordable(copies, sums, blocks)):
        return copies
    reaches = {table: reach for table, reach in found.items() if reach is not None}
    if len(reaches) == len(found):
        owners = _owners(task, threads, reaches, blocks) if wanted != "colours" else None
        repeated = len(owners.division.rows.blocks) / len(task.rows.blocks) if owners else np.inf
        if owners and (wanted or repeated <= 1.15):
            return owners
        for table in {s.table for s in sums if s.in_lines}:
            reaches[table] = [_widened(reach, blocks[table]) for reach in reaches[table]]
        colours = _colours(task.rows, threads, reaches, blocks)
        slowdown = _slowdown(colours, threads) if colours else np.inf
        if colours and (wanted or slowdown <= min(repeated, threads / 2)):
            return colours
        if owners and repeated <= threads / 2:
            return owners
    # Nothing keeps the threads apart, so there are only as many as can pay for their copies.
    scatters = len({a.stencil for a in task.effects.accesses if a.reduces}) * len(task.rows.blocks)
    most = max(2, 4 * scatters // sum(blocks.values())) if len(reaches) < len(found) else 2
    if len(reaches) < len(found):  # a row that deposits on many cells pays for more, within reason
        deposits = max(s.deposits for s in sums) * len(task.rows.blocks)
        most = max(most, min(4 * deposits, ALL_COPIES // BLOCK) // sum(blocks.values()))
    if most >= threads:
        return copies
    shortfall = (
        f"only {most} threads run, since each needs a copy of {' and '.join(map(str, blocks))}: "
        "the rows that it scatters into lie far apart, or are known only when it runs"
    )
    return replace(_copies(task.rows, most, found, blocks), shortfall=shortfall)


def _reaches(task: Task, table: Table, data: Data) -> list[Reach] | None:
    if task.is_elastic:
        return None
    paths: set[Path] = set()
    for access in task.effects.accesses:
        if access.reduces and isinstance(access.target, Column) and access.target.table is table:
            if access.stencil is None:
                return None
            paths |= access.stencil
    found = [data.reach(task.program.table, path, task.rows) for path in paths]
    known = [reach for reach in found if reach is not None]
    return known if known and len(known) == len(found) else None


def _widened(reach: Reach, blocks: int) -> Reach:
    margin = OVERREACH * (reach.first < reach.stop)
    return Reach(np.maximum(reach.first - margin, 0), np.minimum(reach.stop + margin, blocks))


def _copies(
    rows: Selection,
    parts: int,
    found: Mapping[Table, list[Reach] | None],
    blocks: Mapping[Table, int],
) -> ScatterPlan:
    return _with_windows(Division.even(rows, parts), found, blocks)


def copies_for(
    task: Task, division: Division, sums: Sequence[Accumulator], data: Data
) -> ScatterPlan:
    blocks = {s.table: data.rows(s.table).capacity // BLOCK for s in sums}
    return _with_windows(division, {x: _reaches(task, x, data) for x in blocks}, blocks)


def _with_windows(
    division: Division, found: Mapping[Table, list[Reach] | None], blocks: Mapping[Table, int]
) -> ScatterPlan:
    parts, windows = division.parts, {}
    for table, reaches in found.items():
        windows[table] = window = np.tile([0, blocks[table]], (parts, 1))
        if reaches is None:
            continue
        for part in range(parts):
            share = slice(*division.shares[part : part + 2])
            stop = max(reach.stop[share].max(initial=0) for reach in reaches)
            first = min(reach.first[share].min(initial=stop) for reach in reaches)
            window[part] = first, stop
    return plain(division, windows)


def _affordable(
    copies: ScatterPlan, sums: Sequence[Accumulator], blocks: Mapping[Table, int]
) -> bool:
    for s in sums:
        spread = np.diff(copies.windows[s.table]).sum() / blocks[s.table]
        roomy = blocks[s.table] * BLOCK <= SMALL and spread <= MOST_SMALL_COPIES
        if not roomy and spread * s.length > _MEMORY * len(s.slots):
            return copies.division.parts <= 2
    return True


def _owners(
    task: Task, threads: int, reaches: Mapping[Table, list[Reach]], blocks: Mapping[Table, int]
) -> ScatterPlan | None:
    repeatable = all(
        a.reduces and isinstance(a.target, Column) for a in task.effects.accesses if a.changes
    )
    if len(reaches) > 1 or not repeatable or can_stop(task.program):
        return None
    ((table, paths),) = reaches.items()
    firsts = np.sort(np.concatenate([np.minimum(reach.first, blocks[table]) for reach in paths]))
    borders = np.r_[0, firsts[np.arange(1, threads) * len(firsts) // threads], blocks[table]]
    windows = np.stack([borders[:-1], borders[1:]], axis=1, dtype=np.int64)
    chosen = [_reaching(paths, first, stop) for first, stop in windows]
    every, shares = np.concatenate(chosen), np.cumsum([0, *map(len, chosen)])
    division = Division(Selection(task.rows.blocks[every], task.rows.masks[every]), shares)
    remark = f"{len(every) / len(task.rows.blocks):.2f} times the work"
    return ScatterPlan("owners", division, plain(division).phases, {table: windows}, remark)


def _reaching(paths: Sequence[Reach], first: int, stop: int) -> NDArray[Any]:
    """Which of a launch's blocks may reach a window."""
    overlaps = [(reach.first < stop) & (reach.stop > first) for reach in paths]
    return np.flatnonzero(np.any(overlaps, axis=0) & (first < stop))


def _colours(
    rows: Selection, threads: int, reaches: Mapping[Table, list[Reach]], blocks: Mapping[Table, int]
) -> ScatterPlan | None:
    division = Division.even(rows, min(threads * _CHUNKS, len(rows.blocks)))
    taken = {table: np.zeros(count, np.uint64) for table, count in blocks.items()}  # a bit a colour
    members: dict[int, list[int]] = {}
    for part in range(division.parts):
        share = slice(*division.shares[part : part + 2])
        touched = {table: _covered(paths, share) for table, paths in reaches.items()}
        used = 0
        for table, cells in touched.items():
            used |= int(np.bitwise_or.reduce(taken[table][cells]))
        colour = (~used & (used + 1)).bit_length() - 1
        if colour >= 64:
            return None
        for table, cells in touched.items():
            taken[table][cells] |= np.uint64(1 << colour)
        members.setdefault(colour, []).append(part)
    phases = [
        [share.tolist() for share in np.array_split(parts, min(threads, len(parts)))]
        for _, parts in sorted(members.items())
    ]
    windows = {table: np.tile([0, count], (division.parts, 1)) for table, count in blocks.items()}
    return ScatterPlan("colours", division, phases, windows, f"{len(phases)} colours")


def _covered(paths: Sequence[Reach], share: slice) -> NDArray[Any]:
    """The blocks that lie in any of a share's intervals."""
    first = np.concatenate([reach.first[share] for reach in paths])
    stop = np.concatenate([reach.stop[share] for reach in paths])
    first, stop = first[first < stop], stop[first < stop]
    if not len(first):
        return first
    base, size = first.min(), stop.max() - first.min() + 1
    depth = np.bincount(first - base, minlength=size) - np.bincount(stop - base, minlength=size)
    return np.flatnonzero(np.cumsum(depth)) + int(base)


def _slowdown(colours: ScatterPlan, threads: int) -> float:
    """The chunks that the slowest threads run one after another, over an even share of them."""
    span = sum(max(map(len, phase)) + _BARRIER for phase in colours.phases)
    return span * threads / colours.division.parts
