"""What a device is asked to run: one task, or a whole list of commands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from relalg.backends.memory import Buffer, Selection
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects
from relalg.staging.ir.types import Register, Table


@dataclass(frozen=True, eq=False)
class Task:
    """A program and the rows to run it for."""

    program: ir.Program
    effects: Effects
    rows: Selection
    is_whole: bool  # the rows are all of their table's
    traffic: int  # the bytes that it has to read and write
    # Each launch is for all the rows that the table then has, and `rows` is only about as many.
    is_elastic: bool = False
    colours: tuple[Task, ...] = ()  # a sweep's: the tasks that are run in its place, in this order
    in_turn: bool = False  # one thread runs the blocks of `rows` as listed, and they may repeat

    @classmethod
    def bare(cls, program: ir.Program, count: int = 0) -> Task:
        """A task that nothing will schedule, so that its effects do not matter."""
        return cls(program, Effects((), (), (), (), ()), Selection.first(count), False, 0)


@dataclass(frozen=True, eq=False)
class Run:
    """Launch a task, with `numbers` as its parameters."""

    task: Task
    numbers: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Exchange:
    """Swap the contents of each pair of buffers."""

    pairs: tuple[tuple[Buffer, Buffer], ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    times: int
    body: Commands


@dataclass(frozen=True, eq=False)
class When:
    flag: Register
    body: Commands
    otherwise: Commands


@dataclass(frozen=True, eq=False)
class While:
    """Run `body` while `flag`, which `test` sets, is true.

    If it is still true after `limit` turns, the run fails with `message`.
    """

    test: Commands
    flag: Register
    body: Commands
    limit: int
    message: str


@dataclass(frozen=True, eq=False)
class Reserve:
    """If `is_short` is set, call `grow` on the host, which clears it.

    All the elastic tasks over these tables, before it and after, take their size from the first
    slot of a register. Only a device that `follows_sizes` is given one.
    """

    is_short: Register
    grow: Callable[[], None]
    sizes: Mapping[Table, Register]


Command: TypeAlias = Run | Exchange | Reserve | Repeat | When | While
Commands: TypeAlias = Sequence[Command]
