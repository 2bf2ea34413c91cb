"""The functions of a module, and the tasks and commands that each of them runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from relalg.backends.commands import Commands, Task
from relalg.context import Context
from relalg.graphs import steps
from relalg.graphs.segments import Segment
from relalg.host import Handle
from relalg.shapes import Constant, Group, Shape
from relalg.staging import ir
from relalg.staging.errors import DeviceError, SchemaError
from relalg.staging.types import Column, Scalar, Type
from relalg.storage.stamps import Snapshot, Stamp
from relalg.tailor import tailor
from relalg.typed import kinds


class Parameter(NamedTuple):
    name: str
    type: Type
    is_nullable: bool = False


@dataclass(eq=False)
class Entry:
    name: str
    about: str
    steps: list[steps.Step]
    parameters: Sequence[Parameter] | None = None  # of a kernel. A graph's numbers are frozen


def parameters_of(names: Sequence[str], shape: Group) -> Iterator[Parameter]:
    """One for each number in a launch's arguments."""
    for name, each in zip(names, shape.shapes, strict=True):
        found = list(_numbers(each))
        for i, (kind, is_nullable) in enumerate(found):
            yield Parameter(f"{name}_{i}" if len(found) > 1 else name, kind, is_nullable)


def _numbers(shape: Shape) -> Iterator[tuple[Type, bool]]:
    if isinstance(shape, Group):
        for part in shape.shapes:
            yield from _numbers(part)
    elif isinstance(shape, type):
        yield Scalar.F64 if shape is float else Scalar.I64, False
    elif not isinstance(shape, Constant):
        yield from ((leaf.type, getattr(leaf, "nullable", False)) for leaf in kinds.leaves(shape))


def check_steps(entry: Entry) -> None:
    for step in steps.leaves(entry.steps):
        if isinstance(step, steps.Pairing):
            raise DeviceError(
                f"{entry.name} has the join {step.name}. Joins cannot be exported yet"
            )
        if isinstance(step, steps.OnHost):
            raise DeviceError(
                f"{entry.name} has the step '{step.name}', which needs Python. Set keys in a kernel"
            )
        if not isinstance(step, steps.Launch):
            continue
        program = step.stage().program
        has_rows = entry.parameters is None and any(isinstance(x, Handle) for x in step.numbers)
        if has_rows or any(isinstance(stamp, Stamp) for stamp in step.stamps):
            raise SchemaError(
                f"{entry.name} has a row or an array frozen in '{program.name}', but an exported "
                "store has rows of its own. Keep it in a field, and load that from C"
            )
        for node in ir.walk(program.body):
            if isinstance(node, ir.Print):
                raise DeviceError(
                    f"{program.name} prints, so it cannot be exported\n{node.position.quote()}"
                )


class Recording(Segment):
    """An entry's commands, for tables of any size and subsets of any rows."""

    def __init__(self, context: Context, entry: Entry) -> None:
        super().__init__(context, entry.steps)
        self.entry = entry
        self.subsets: dict[Task, Snapshot | None] = {}
        self.required: dict[Task, set[Column]] = {}  # the keys whose checks it may have dropped

    def _tailored(self, step: steps.Launch, passed: frozenset[ir.Node]) -> Task:
        staged = step.stage()
        passed = passed if self.entry.parameters is None else frozenset()
        task = tailor(self._context, staged, step.ids, passed, for_any_rows=True)
        self.subsets[task], self.required[task] = step.subset, set(staged.effects.required)
        return task

    def _fusion(self, a: Task, b: Task) -> Task | None:
        task = super()._fusion(a, b) if self.subsets[a] is self.subsets[b] else None
        if task is not None:
            self.subsets[task] = self.subsets[a]
            self.required[task] = self.required[a] | self.required[b]
        return task

    def commands(self) -> Commands:
        return self._commands(self._body)


def record(context: Context, entries: Sequence[Entry]) -> list[Recording]:
    """Settle the layouts for all of them."""
    recordings, epoch = [Recording(context, entry) for entry in entries], None
    while epoch != context.storage.epoch:
        epoch = context.storage.epoch
        for recording in recordings:
            recording._arrange()
    return recordings


def about(thing: Any, otherwise: str) -> str:
    """The first paragraph of a docstring."""
    return str(getattr(thing, "__doc__", None) or otherwise).strip().partition("\n\n")[0]
