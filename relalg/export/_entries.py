"""Records a module's entries, which are its functions, as the tasks and commands that they run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import override

from relalg.backends.commands import Commands, Task
from relalg.constraints.staged_operation import StagedOperation
from relalg.edits.operation import OperationSpecialiser
from relalg.frontend.static_arguments import ArgumentKey, Constant, Shape
from relalg.graphs.segments import Segment
from relalg.joins import argmin
from relalg.joins.join import StagedJoin
from relalg.joins.outputs import OutputTable
from relalg.primitives.workspace import Workspace
from relalg.runtime import steps
from relalg.runtime.context import Context
from relalg.runtime.host import Handle
from relalg.runtime.specialise import specialise
from relalg.spatial import reads
from relalg.staging import ir
from relalg.staging.errors import DeviceError, SchemaError
from relalg.staging.ir.types import Column, Scalar, Table, Type
from relalg.staging.stage import Staged
from relalg.storage.storage import Storage
from relalg.storage.versions import Snapshot, TableVersion
from relalg.typed import kinds
from relalg.typed.fields import column_of, fields_of


class Parameter(NamedTuple):
    name: str
    type: Type
    is_nullable: bool = False


@dataclass(eq=False)
class Edit:
    """An operation, for each row of a set or for one."""

    operation: OperationSpecialiser
    variant: StagedOperation
    subset: Snapshot | None
    is_for_one: bool
    shape: ArgumentKey  # of its arguments


@dataclass(eq=False)
class Entry:
    """One function of a library: a kernel, a join, an operation or a graph."""

    name: str
    about: str
    steps: list[steps.Step]
    parameters: Sequence[Parameter] | None = None  # a graph's numbers are frozen
    edit: Edit | None = None  # in place of steps


def parameters_of(names: Sequence[str], shape: ArgumentKey) -> Iterator[Parameter]:
    """Yield a C parameter for each number in a launch's arguments."""
    for name, each in zip(names, shape.shapes, strict=True):
        found = list(_numbers(each))
        for i, (kind, is_nullable) in enumerate(found):
            yield Parameter(f"{name}_{i}" if len(found) > 1 else name, kind, is_nullable)


def _numbers(shape: Shape) -> Iterator[tuple[Type, bool]]:
    if isinstance(shape, ArgumentKey):
        for part in shape.shapes:
            yield from _numbers(part)
    elif isinstance(shape, type):
        yield Scalar.F64 if shape is float else Scalar.I64, False
    elif not isinstance(shape, Constant):
        yield from ((leaf.type, getattr(leaf, "nullable", False)) for leaf in kinds.leaves(shape))


def search_of(step: steps.JoinStep) -> StagedJoin:
    search = step.stage()
    assert isinstance(search, StagedJoin)
    return search


def parts_of(step: steps.Launch | steps.JoinStep) -> Sequence[Staged]:
    return [step.stage()] if isinstance(step, steps.Launch) else step.stage().parts


def check_steps(entry: Entry) -> None:
    """Refuse an entry that has a step which a library cannot run."""
    for step in steps.leaves(entry.steps):
        if isinstance(step, steps.OnHost):
            advice = ". Set keys in a kernel" if step.target else ", so it cannot be exported"
            raise DeviceError(
                f"{entry.name} has the step '{step.name}', which needs Python{advice}"
            )
        if isinstance(step, steps.Swap):
            continue
        if isinstance(step, steps.JoinStep) and search_of(step).verify:
            raise DeviceError(
                f"{entry.name} has {step.name} with verify=True, which needs Python. Export it "
                "without"
            )
        if isinstance(step, steps.Launch) and step.has_box:
            raise DeviceError(
                f"{entry.name} holds a gradient whose code is made for one subset of "
                f"{step.stage().program.table}, but an exported store has its own rows. Export the "
                "gradient by itself"
            )
        has_rows = entry.parameters is None and any(isinstance(x, Handle) for x in step.numbers)
        if has_rows or any(isinstance(version, TableVersion) for version in step.versions):
            raise SchemaError(
                f"{entry.name} has a row or an array frozen in '{parts_of(step)[0].program.name}', "
                "but an exported store has its own rows. Keep it in a field, and load that from C"
            )
        if isinstance(step, steps.Launch) and step.stage().effects.resized:
            raise DeviceError(
                f"the kernel {step.stage().program.name} emits, so it cannot be exported"
            )
        for part in parts_of(step):
            check_silent(part)
            if part.program.is_sweep:
                raise DeviceError(f"{part.program.name} is a sweep, so it cannot be exported")
            for auxiliary in part.auxiliaries:
                raise DeviceError(
                    f"{part.program.name} uses {auxiliary.name}, so it cannot be exported"
                )


def check_silent(part: Staged) -> None:
    for node in ir.walk(part.program.body):
        if isinstance(node, ir.Print):
            raise DeviceError(
                f"{part.program.name} prints, so it cannot be exported\n{node.position.quote()}"
            )


def allocate_table(storage: Storage, table: Table) -> None:
    """Allocate all of a resizable table's fields, since code that makes rows must know every field
    that the C program can reach."""
    for field in fields_of(table.relation):
        storage.column(column_of(field))
    storage.expect_changes(list(storage.rows(table).columns))


def prepare(context: Context, entry: Entry) -> None:
    """Stage an entry afresh, and allocate in the example all that it touches."""
    storage = context.storage
    check_steps(entry)  # as they are staged now
    if edit := entry.edit:
        edit.variant = edit.operation.variant(
            (edit.variant.program.table,), edit.shape, storage.resolve
        )
    for parameter in entry.parameters or ():
        if isinstance(parameter.type, Table):
            storage.rows(parameter.type)  # which refuses one that the store lacks
    for step in steps.leaves(entry.steps):
        if isinstance(step, steps.Swap):
            storage.column(step.a), storage.column(step.b)
    for step in steps.staged(entry.steps):
        for part in parts_of(step):
            for column in part.effects.columns:
                storage.column(column)
            storage.expect_changes(part.effects.changed)
        if isinstance(step, steps.JoinStep):
            body = search_of(step).session.body
            for column in (x for each in body.argmins for x in argmin.scratch(body, each)):
                storage.column(column)
            for output in body.outputs:
                OutputTable(Workspace(context, body.name), body, output).prepare()
                allocate_table(storage, output.table)


class Joining(NamedTuple):
    """The command to run a join, which only a library has."""

    search: StagedJoin
    numbers: tuple[Any, ...]


class EntryCommands(Segment):
    """An entry's commands, for tables of any size and subsets of any rows."""

    def __init__(self, context: Context, entry: Entry) -> None:
        super().__init__(context, entry.steps)
        self.entry = entry
        self.subsets: dict[Task, Snapshot | None] = {}
        self.required: dict[Task, set[Column]] = {}  # the keys whose checks it may have dropped

    @override
    def _specialised(self, step: steps.Launch, passed: frozenset[ir.Node]) -> Task:
        staged = step.stage()
        passed = passed if self.entry.parameters is None else frozenset()
        task = specialise(self._context, staged, step.ids, passed, for_any_rows=True)
        self.subsets[task], self.required[task] = step.subset, set(staged.effects.required)
        if step in self._by_value.values():  # a key that is known to be set must stay so
            changed = staged.effects.changed
            self.required[task].update(x for x in changed if self._storage.column(x).key_slots)
        return task

    @override
    def _fusion(self, a: Task, b: Task) -> Task | None:
        # The keys of a fused task are checked before it, when the first part has yet to set them.
        if self.subsets[a] is not self.subsets[b] or self.required[b] & set(a.effects.changed):
            return None
        task = super()._fusion(a, b)
        if task is not None:
            self.subsets[task] = self.subsets[a]
            self.required[task] = self.required[a] | self.required[b]
        return task

    @override
    def _arrange(self) -> None:
        for step in steps.leaves(self._body):
            if isinstance(step, steps.JoinStep):
                search = search_of(step)
                reads.prepare(
                    self._storage, search.session.checked_parts(search.states), packs=True
                )
        super()._arrange()

    @override
    def _commands(self, body: list[steps.Step]) -> Commands:
        found: list[Any] = []
        for are_joins, group in itertools.groupby(body, lambda x: isinstance(x, steps.JoinStep)):
            some = list[Any](group)
            if are_joins:
                found += [Joining(search_of(step), step.numbers) for step in some]
            else:
                found += super()._commands(some)
        return found

    def commands(self) -> Commands:
        return self._commands(self._body)


def record(context: Context, entries: Sequence[Entry]) -> list[EntryCommands]:
    """Record the entries, arranging the example's layouts until none of them changes."""
    recordings, epoch = [EntryCommands(context, entry) for entry in entries], None
    while epoch != context.storage.epoch:
        epoch = context.storage.epoch
        for recording in recordings:
            recording._arrange()
    return recordings


def about(thing: Any, otherwise: str) -> str:
    """The first paragraph of a docstring."""
    return str(getattr(thing, "__doc__", None) or otherwise).strip().partition("\n\n")[0]
