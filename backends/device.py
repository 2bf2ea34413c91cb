"""The interface of a device, and the errors that a launch on any device reports alike."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from relalg.backends.commands import Commands, Task
from relalg.backends.memory import Buffer, Data
from relalg.backends.tuning import USUAL
from relalg.staging import ir, messages
from relalg.staging.errors import DeviceError, KernelError, RelalgError
from relalg.staging.ir.types import Table, Type, stored_as
from relalg.staging.source import Position
from relalg.staging.tracing.text import render

Launch: TypeAlias = Callable[..., None]
"""Runs a task, given its parameters. It is valid until the data's layout changes."""


class Recording(NamedTuple):
    """Commands, ready to run in one call, and how they were scheduled."""

    run: Callable[[], None]
    outline: list[str]


class SlowPath(NamedTuple):
    """Why a line of a kernel, or with `NOWHERE` the whole launch, cannot take the fast way."""

    position: Position
    reason: str


class Device(ABC):
    name: str
    optimises: bool  # whether rows may be reordered, fields repacked and commands recorded for it
    forms: tuple[str, ...] = ()  # the kinds of generated code that `explain` can show
    has_own_memory = False
    reads_indices = False  # whether its query loops can go through a `SlicedIndex`
    spreads = False  # whether the iterations of an `ir.Spread` run as one thread's SIMD lanes
    follows_sizes = False  # whether its commands may include a `Reserve`
    # In rows: the least of a sweep's colour that is worth a launch, and the most to run in turn.
    least_colour, most_in_turn = 1 << 10, 1 << 30
    tuning = USUAL
    scatter: str | None = None  # for tests: the scatter strategy to prefer

    @property
    def lanes(self) -> int:
        """How many consecutive rows one thread runs side by side."""
        return 1

    @abstractmethod
    def bind(self, task: Task, data: Data) -> Launch: ...

    @abstractmethod
    def bind_range(self, program: ir.Program, data: Data) -> Launch:
        """Like `bind`, for items 0 to n - 1. The launch takes n as its first argument."""

    @abstractmethod
    def describe(self) -> str: ...

    def record(self, commands: Commands, data: Data) -> Recording:
        raise DeviceError(f"the {self.name} device runs launches only one by one")

    def check(self) -> None:
        """Raise the error of an earlier launch. It waits only for launches that could have one."""
        return

    def wait(self) -> None:
        """Return when every launch has ended, and `check` them."""
        return

    def lend(self, buffer: Buffer, view: NDArray[Any]) -> Any:
        """The device's own kind of array, over the same bytes of a buffer as a NumPy view."""
        self.renew(buffer)
        return view

    def reclaim(self, buffer: Buffer) -> None:
        """Record that a lent array may have been written."""
        _ = buffer.data

    def renew(self, buffer: Buffer) -> None:
        """Bring a lent array up to date with its buffer."""
        buffer.read()

    def explain(self, task: Task, data: Data) -> dict[str, str]:
        """How a task would be run, by topic."""
        return {}

    def slow_paths(self, task: Task, data: Data) -> list[SlowPath]:
        return []

    def code(self, task: Task, data: Data, form: str) -> str:
        """The text of one of `forms`."""
        raise NotImplementedError


def parameter_struct(program: ir.Program) -> struct.Struct:
    """The format that packs each parameter into 8 bytes. A wrong type or range raises."""
    return word_struct(parameter.type for parameter in program.parameters)


def word_struct(types: Iterable[Type]) -> struct.Struct:
    """A value of each type, in eight bytes each."""
    dtypes = [stored_as(kind).dtype for kind in types]
    return struct.Struct("".join(f"{dtype.char}{8 - dtype.itemsize}x" for dtype in dtypes))


def failure(
    name: str,
    over: ir.ProgramKind,
    table: Table,
    row_id: int,
    node: ir.Fail | ir.Require,
    shown: Sequence[Any],
) -> RelalgError:
    """The error for a `Fail` or a `Require` that a row reached. `shown` are its values."""
    if isinstance(node, ir.Require):
        kind, message = node.error, node.message
    else:
        kind, message = KernelError, render(node.template, shown)
    template = messages.FAILURE_ON_ROW if over == "rows" else messages.FAILURE
    message = f"{message}\n{node.position.quote()}"
    return kind(template.format(name=name, row=row_id, table=table, message=message))
