"""Finds the stretches of a graph that are plain sweeps of one grid, and so may be tiled in time."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from relalg.backends.commands import Commands, Exchange, Repeat, Run, Task, When, While
from relalg.staging.analysis.stencils import Affine, Path
from relalg.staging.ir.types import Column, Table
from relalg.staging.passes.elide_key_checks import can_stop

_SHORT = 8  # sweeps: a loop of no more may share a tile with the sweeps beside it
_C = TypeVar("_C")


@dataclass(frozen=True, eq=False)
class Chain(Repeat):
    """Consecutive sweeps, as a loop of one turn."""


class Reach(NamedTuple):
    """How many cells away some sweeps read, along their grid's first two axes."""

    table: Table
    first: int
    second: int | None  # None if they may read anywhere along it


def moves_along(path: Path, axis: int) -> list[int] | None:
    """How far each step of a path moves along an axis; None unless each moves a fixed way."""
    steps = [step for step in path if isinstance(step, Affine) and axis < len(step.offset)]
    rows = (step.matrix[axis] for step in steps)
    if len(steps) < len(path) or any(k != (i == axis) for row in rows for i, k in enumerate(row)):
        return None
    return [step.offset[axis] for step in steps]


def _reach(task: Task, axis: int) -> int | None:
    table, reach = task.program.table, 0
    for access in task.effects.accesses:
        if isinstance(access.target, Column) and access.target.table is table:
            if access.stencil is None:
                return None
            for path in access.stencil:
                moves = moves_along(path, axis)
                if moves is None or any(getattr(step, "table", None) is not table for step in path):
                    return None
                reach = max(reach, sum(map(abs, moves)))
    return reach


_reaches = weakref.WeakKeyDictionary[Task, Reach | None]()


def _reach_of_task(task: Task) -> Reach | None:
    if task not in _reaches:
        table, effects = task.program.table, task.effects
        writes = all(a.own and a.mode == "write" for a in effects.accesses if a.changes)
        is_local = not (effects.inverses or effects.scratch or task.in_turn)
        is_plain = table.is_grid and writes and is_local and not can_stop(task.program)
        first = _reach(task, 0) if is_plain else None
        _reaches[task] = None if first is None else Reach(table, first, _reach(task, 1))
    return _reaches[task]


def flattened(body: Commands) -> Iterator[Run | Exchange]:
    """One turn of a body that has a `reach_of`, with its short loops unrolled."""
    for command in body:
        if isinstance(command, Repeat):
            yield from list(flattened(command.body)) * command.times
        elif isinstance(command, Run | Exchange):
            yield command


def _tasks(command: object) -> list[Task] | None:
    """The tasks that a launch, a swap or a short loop of those runs; None for anything else."""
    if isinstance(command, Run | Exchange):
        return [command.task] if isinstance(command, Run) else []
    if not isinstance(command, Repeat):
        return None
    inner = list(map(_tasks, command.body))
    tasks = [task for each in inner for task in each or ()]
    is_short = None not in inner and max(len(tasks), 1) * command.times <= _SHORT
    return tasks * command.times if is_short else None


def reach_of(body: Sequence[object]) -> Reach | None:
    """The reach of some commands; None unless they are swaps and plain sweeps of one grid."""
    tasks = list(map(_tasks, body))
    every = [_reach_of_task(task) for each in tasks for task in each or ()]
    found = [reach for reach in every if reach is not None]
    if None in tasks or None in every or len({reach.table for reach in found}) != 1:
        return None
    tables, firsts, seconds = zip(*found, strict=True)
    return Reach(tables[0], max(firsts), None if None in seconds else max(seconds))


def chained(commands: Sequence[_C]) -> list[_C | Chain]:
    """The same commands, with each longest stretch of sweeps that is not a loop's body as one."""
    result: list[_C | Chain] = []
    stretch: list[_C] = []
    table: Table | None = None
    for command in commands:
        reach = reach_of([command])
        if _tasks(command) != [] and (reach is None or reach.table is not table):
            result += _linked(stretch)
            stretch, table = [], reach.table if reach else None
        if table is None:
            result.append(_chained_inside(command))
        else:
            stretch.append(command)
    return result + _linked(stretch)


def _linked(stretch: Sequence[_C]) -> list[_C | Chain]:
    body = [command for command in stretch if isinstance(command, Run | Exchange | Repeat)]
    is_several = sum(bool(_tasks(command)) for command in body) > 1
    return [Chain(1, body)] if is_several else list(stretch)


def _chained_inside(command: _C) -> _C:
    match command:
        case Repeat() if reach_of(command.body) is None:
            return dataclasses.replace(command, body=chained(command.body))
        case When():
            body, otherwise = chained(command.body), chained(command.otherwise)
            return dataclasses.replace(command, body=body, otherwise=otherwise)
        case While():
            test, body = chained(command.test), chained(command.body)
            return dataclasses.replace(command, test=test, body=body)
    return command
