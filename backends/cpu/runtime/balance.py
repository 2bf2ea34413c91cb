"""Divides a launch whose rows differ in cost among threads.

One with query loops is divided by its referrers. Where only running a row tells what it costs, the
threads take stretches of rows in turn.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Task
from relalg.backends.cpu.lowering import LoweredModule
from relalg.backends.cpu.runtime import scatter_strategy
from relalg.backends.cpu.runtime.scatter_strategy import ScatterPlan
from relalg.backends.cpu.schedule import Division
from relalg.backends.memory import BLOCK, Data, Selection

USUAL_TURNS = 8  # what a program's cost takes a query loop to make
TOLERANCE = 1.05  # an even division stays if no part has more than this many times its share
HUB_SHARES = 8  # a block is a hub if so many of it would be more than a part's share
LEAST_HUB = 128  # turns
ROUNDS = 32  # the stretches that each part gets, where they are dealt in turn


def turns_of(task: Task, data: Data) -> NDArray[np.int64] | None:
    """About how many turns the query loops make for each block of a launch, if that will hold."""
    if task.is_elastic:
        return None
    found = (data.referrers(inverse) for inverse in task.effects.own_inverses)
    known = [counts[task.rows.blocks] // BLOCK for counts in found if counts is not None]
    return np.asarray(1 + np.sum(known, axis=0), np.int64) if known else None


def usual_blocks(task: Task, turns: NDArray[np.int64] | None) -> int:
    """How many blocks of usual degree would be as much work, or the task's own if that is more."""
    return max(len(task.rows.blocks), 0 if turns is None else int(turns.sum()) // USUAL_TURNS)


def balanced(
    plan: ScatterPlan,
    task: Task,
    turns: NDArray[np.int64] | None,
    lowered: LoweredModule,
    data: Data,
    grain: int,
) -> ScatterPlan:
    """Improve a plan whose parts have equal numbers of blocks."""
    parts = plan.division.parts
    if turns is None and lowered.is_uneven and parts > 1 and not task.is_elastic:
        return scatter_strategy.plain(_round_robin(task.rows, parts))
    if turns is None or not len(turns) or plan.is_shared or parts == 1:
        return plan
    ends = np.r_[0, np.cumsum(turns)]
    if np.diff(ends[plan.division.shares]).max() * parts <= TOLERANCE * ends[-1]:
        return plan
    is_hub = (turns * HUB_SHARES * parts > ends[-1]) & (turns >= min(LEAST_HUB, grain))
    is_hub &= lowered.piece_size > 0
    hubs, others = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    shares = np.split(others, _borders(turns[others], parts))
    if len(hubs):
        shares = [*(np.r_[hubs, share] for share in shares), hubs]
    division = _division(task.rows, shares)
    whole = dataclasses.replace(task, rows=division.rows)
    plan = scatter_strategy.copies_for(whole, division, lowered.accumulators, data)
    if not len(hubs):
        return plan
    phases = [[[part] for part in range(parts)], [[parts]]]
    return dataclasses.replace(plan, phases=phases, hubs=len(hubs))


def _round_robin(rows: Selection, parts: int) -> Division:
    count = len(rows.blocks)
    owners = np.arange(count) // max(count // (ROUNDS * parts), 1) % parts
    return _division(rows, [np.flatnonzero(owners == part) for part in range(parts)])


def _borders(turns: NDArray[np.int64], parts: int) -> NDArray[np.intp]:
    """A block goes to the part that its middle falls in."""
    middles = 2 * np.cumsum(turns) - turns
    return np.asarray(np.searchsorted(middles * parts, 2 * turns.sum() * np.arange(1, parts)))


def _division(rows: Selection, shares: Sequence[NDArray[np.intp]]) -> Division:
    every = np.concatenate(shares)
    chosen = Selection(rows.blocks[every], rows.masks[every])
    return Division(chosen, np.cumsum([0, *map(len, shares)]))
