"""Numbers everything that a library has, and lowers its tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from relalg.algebra import keys
from relalg.backends import commands
from relalg.backends.commands import Commands, Task
from relalg.backends.cpu.lowering import Lowered, lower
from relalg.backends.cpu.target import Target
from relalg.backends.layout import Layout
from relalg.backends.memory import Buffer, Packing
from relalg.export._entries import Entry, Recording
from relalg.sets import Set
from relalg.staging import ir
from relalg.staging.errors import SchemaError
from relalg.staging.types import Column, Inverse, Register, Table
from relalg.staging.unit import UNIT
from relalg.storage.stamps import Snapshot
from relalg.storage.storage import Storage
from relalg.storage.transfer import register_slots
from relalg.typed import arrays
from relalg.typed.fields import Field, fields_of
from relalg.typed.globals import Global

_T = TypeVar("_T")


class Numbering(dict[_T, int], Generic[_T]):
    """A thing gets the next number when it is first asked for."""

    def __missing__(self, thing: _T) -> int:
        return self.setdefault(thing, len(self))


class Compiled(NamedTuple):
    lowered: Lowered
    subset: Snapshot | None
    needed_keys: list[Column]  # it does not check for itself that they are set


class Contents:
    def __init__(
        self,
        name: str,
        storage: Storage,
        recordings: Sequence[Recording],
        named: Mapping[str, Any],
        target: Target,
        grain: int,
    ) -> None:
        self.name, self.storage, self.target, self.grain = name, storage, target, grain
        self.tables = Numbering[Table](
            {table: i for i, table in enumerate([*storage.tables, UNIT])}
        )
        self.fields, self.globals = Numbering[Column](), Numbering[Register]()
        self.inverses = Numbering[Inverse]()
        self.sets: dict[Snapshot, tuple[str, Table]] = {}
        self.field_names: dict[Column, str] = {}
        self.global_names: dict[str, Global[Any]] = {}
        for table in storage.tables:
            self.field_names |= {x._column: x._column.name for x in fields_of(table.relation)}
        for given, thing in named.items():
            if isinstance(thing, Field):
                self.field_names[keys.declared(storage, thing)] = given
            elif isinstance(thing, Set):
                assert thing._taken is not None
                self.sets[thing._taken] = given, thing._rows.table
            else:
                self.global_names[given] = thing
        self.tasks: dict[Task, Compiled] = {}
        self.entries: dict[Entry, Commands] = {}
        self.swapped: set[Buffer] = set()
        for recording in recordings:
            self.entries[recording.entry] = found = recording.commands()
            for command in _leaves(found):
                if isinstance(command, commands.Exchange):
                    self.swapped.update(buffer for pair in command.pairs for buffer in pair)
                elif command.task not in self.tasks:
                    self.tasks[command.task] = self._compiled(recording, command.task)
        self._number()

    def _compiled(self, recording: Recording, task: Task) -> Compiled:
        program, effects, subset = task.program, task.effects, recording.subsets[task]
        if subset is not None and subset not in self.sets:
            raise SchemaError(
                f"{recording.entry.name} runs {program.name} over a subset of {program.table}, "
                "whose rows the C program must choose. Name it: module.name(some=that_set)"
            )
        numbered = (
            ir.table_of(n.args[0]) for n in ir.walk(program.body) if isinstance(n, ir.RowId)
        )
        layout = dataclasses.replace(
            Layout.of(program, self.storage), renumbered=frozenset(numbered)
        )
        trusted = recording.required[task].difference(effects.required)
        needed = trusted | {column for inverse in effects.inverses for column, _ in inverse.keys}
        return Compiled(lower(program, layout, self.target.width), subset, sorted(needed, key=str))

    def _number(self) -> None:
        """What nothing can ever set would be a zero where the example has data."""
        accesses = [access for task in self.tasks for access in task.effects.accesses]
        settable: set[object] = {access.target for access in accesses if access.changes}
        settable |= {*self.field_names, *(x._register for x in self.global_names.values())}
        touched = [access.target for access in accesses]
        touched += [key for compiled in self.tasks.values() for key in compiled.needed_keys]
        in_swaps = [
            column
            for rows in self.storage.tables.values()
            for column, data in rows.columns.items()
            if not self.swapped.isdisjoint(data.buffers)
        ]
        for target in touched:
            if target not in settable and target not in in_swaps and not self._is_blank(target):
                raise SchemaError(
                    f"{target} is read, but nothing in the module can set it. Name it, so that the "
                    "C program can: module.name(something=it)"
                )
        for target in (*self.field_names, *touched, *in_swaps):
            _ = self.fields[target] if isinstance(target, Column) else self.globals[target]

    def _is_blank(self, target: Column | Register) -> bool:
        if isinstance(target, Column):
            return False
        values = register_slots(self.storage.register(target).read(), target)
        return all(map(np.array_equal, values, ([x] for x in target.initial)))

    def places(self, column: Column) -> list[tuple[object, Packing]]:
        """For each slot, what names its buffer. A field that no task uses is in plain records."""
        if column in self.storage.rows(column.table).columns:
            return [(place.buffer, place.packing) for place in self.storage.places(column)]
        stride = arrays.dtype_of(column.kind).itemsize
        return [(column, Packing(offset, stride, 1)) for offset in arrays.slot_offsets(column.kind)]

    def target_of(self, declared: Table) -> int:
        return self.tables.get(self.storage.resolve(declared), -1)

    def changing_keys(self) -> set[Column]:
        changed = {column for task in self.tasks for column in task.effects.changed}
        return changed | {
            c for c in self.fields if any(b in self.swapped for b, _ in self.places(c))
        }


def _leaves(found: Commands) -> Iterator[commands.Run | commands.Exchange]:
    for command in found:
        if isinstance(command, commands.Run | commands.Exchange):
            yield command
        else:
            for body in bodies(command):
                yield from _leaves(body)


def bodies(command: commands.Repeat | commands.When | commands.While) -> tuple[Commands, Commands]:
    if isinstance(command, commands.While):
        return command.test, command.body
    return command.body, command.otherwise if isinstance(command, commands.When) else ()
