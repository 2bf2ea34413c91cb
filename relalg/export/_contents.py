"""Numbers everything that a library has, and lowers its tasks."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from relalg.algebra import keys
from relalg.algebra.sets import Set, data_of
from relalg.backends import commands
from relalg.backends.commands import Commands, Task
from relalg.backends.cpu.lowering import LoweredModule, lower
from relalg.backends.cpu.runtime.target import Target
from relalg.backends.layout import Layout
from relalg.backends.memory import Buffer, Data, Packing, SliceForm
from relalg.export._edits import Edits
from relalg.export._entries import Entry, EntryCommands, Joining
from relalg.export._initialisers import NONE
from relalg.joins.join import StagedJoin
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.ir.unit import UNIT
from relalg.storage.storage import Storage
from relalg.storage.versions import Snapshot
from relalg.typed import arrays
from relalg.typed.fields import Field, column_of, fields_of
from relalg.typed.globals import Global, register_of

_T = TypeVar("_T")


class Enumerator(dict[_T, int], Generic[_T]):
    """A dictionary that gives each key the next number when it is first asked for."""

    def __missing__(self, thing: _T) -> int:
        return self.setdefault(thing, len(self))


class ExportedTask(NamedTuple):
    lowered: LoweredModule
    subset: Snapshot | None
    needed_keys: list[Column]  # it does not check for itself that they are set


def needed_keys(every: Sequence[Effects]) -> list[Column]:
    """List the key fields that must be set on every row before code with these effects runs."""
    inverted = (c for effects in every for inverse in effects.inverses for c, _ in inverse.keys)
    return [*(column for effects in every for column in effects.required), *inverted]


class LibraryContents:
    """All that a library has, with the number by which the C data refers to each thing."""

    def __init__(
        self,
        name: str,
        storage: Storage,
        recordings: Sequence[EntryCommands],
        named: Mapping[str, Any],
        edits: Edits | None,
        target: Target,
        grain: int,
    ) -> None:
        self.name, self.storage, self.target, self.grain = name, storage, target, grain
        self.tables = {table: i for i, table in enumerate([*storage.tables, UNIT])}
        self.fields, self.globals = Enumerator[Column](), Enumerator[Register]()
        self.inverses = Enumerator[Inverse]()
        # The slots that its code reads in the order of an inverse's CSR, or else of its index.
        self.copies = defaultdict[tuple[Inverse, bool], Enumerator[tuple[Column, int]]](Enumerator)
        self.sets: dict[Snapshot, tuple[str, Table]] = {}
        self.field_names: dict[Column, str] = {}
        self.global_names: dict[str, Global[Any]] = {}
        for table in storage.tables:
            self.field_names |= {column_of(x): column_of(x).name for x in fields_of(table.relation)}
        for given, thing in named.items():
            if isinstance(thing, Field):
                self.field_names[keys.declared(storage, thing)] = given
            elif isinstance(thing, Set):
                rows = data_of(thing)
                assert rows.subset is not None
                self.sets[rows.subset] = given, rows.rows.table
            else:
                self.global_names[given] = thing
        self.tasks: dict[Task, ExportedTask] = {}
        self.entries: dict[Entry, Commands] = {}
        self.swapped: set[Buffer] = set()
        self.searches, self.edits = Enumerator[StagedJoin](), edits
        self.checks: list[Task] = []  # of the invariants
        for recording in recordings:
            self._take(recording)
        self.outputs = {table: None for search in self.searches for _, table in search.outputs}
        # Kernels over these were made for rows side by side, even if only the example has the join.
        self.dense = {table for table, rows in storage.tables.items() if rows.is_output}
        self.resized = self.outputs | (edits.resized if edits else {})
        self._number()

    def _take(self, recording: EntryCommands) -> None:
        entry, found = recording.entry, recording.commands()
        for command in _leaves(found):
            if isinstance(command, commands.Exchange):
                self.swapped.update(buffer for pair in command.pairs for buffer in pair)
            elif isinstance(command, Joining):
                _, session = self.searches[command.search], command.search.session
                for side in session.members:
                    self._check_named(entry, session.body.name, side.rows.table, side.subset)
            elif command.task not in self.tasks:
                self.tasks[command.task] = self._compiled(recording, command.task)
        if entry.edit:
            program = entry.edit.variant.program
            self._check_named(entry, program.name, program.table, entry.edit.subset)
        if self.edits and entry in self.edits.checks:
            self.checks += [command.task for command in found if isinstance(command, commands.Run)]
        else:
            self.entries[entry] = found

    def _check_named(self, entry: Entry, name: str, table: Table, subset: Snapshot | None) -> None:
        if subset is not None and subset not in self.sets:
            raise SchemaError(
                f"{entry.name} runs {name} over a subset of {table}, whose rows the C program must "
                "choose. Name it: module.name(some=that_set)"
            )

    def _compiled(self, recording: EntryCommands, task: Task) -> ExportedTask:
        program, effects, subset = task.program, task.effects, recording.subsets[task]
        self._check_named(recording.entry, program.name, program.table, subset)
        trusted = recording.required[task].difference(effects.required)
        needed = trusted | {column for inverse in effects.inverses for column, _ in inverse.keys}
        return ExportedTask(self.lower(program, self.storage), subset, sorted(needed, key=str))

    def lower(self, program: ir.Program, data: Data) -> LoweredModule:
        """Lower a program for the CPU, assuming nothing about the rows' order or degrees."""
        nodes = ir.walk(program.body)
        numbered = frozenset(ir.table_of(n.args[0]) for n in nodes if isinstance(n, ir.RowId))
        layout = Layout.of(program, data)
        sliced = frozenset((x, max(form, SliceForm.TAILED)) for x, form in layout.sliced)
        layout = dataclasses.replace(layout, renumbered=numbered, sliced=sliced)
        return lower(program, layout, self.target.width)

    def set_of(self, subset: Snapshot | None) -> int:
        return NONE if subset is None else list(self.sets).index(subset)

    def keys_for(self, search: StagedJoin) -> list[Column]:
        merged = search.session.body.merged
        return [
            *needed_keys([x.effects for x in search.parts]),
            *(merged.primary if merged else ()),
        ]

    def _launched(self) -> list[Effects]:
        joined = (part.effects for search in self.searches for part in search.parts)
        return [*(task.effects for task in self.tasks), *joined]

    def _number(self) -> None:
        """Number the fields and globals. Refuse one that is read but that nothing in the library
        can set, since it would be zero where the example has data."""
        edited = [part.effects for part in self.edits.parts] if self.edits else []
        accesses = [access for effects in self._launched() + edited for access in effects.accesses]
        settable: set[object] = {access.target for access in accesses if access.changes}
        settable |= {*self.field_names, *(register_of(x) for x in self.global_names.values())}
        settable.update(self._columns_of(self.outputs))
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
        for target in (*self.field_names, *touched, *in_swaps, *self._columns_of(self.resized)):
            _ = self.fields[target] if isinstance(target, Column) else self.globals[target]

    def _columns_of(self, tables: Iterable[Table]) -> list[Column]:
        return [column for table in tables for column in self.storage.rows(table).columns]

    def _is_blank(self, target: Column | Register) -> bool:
        if isinstance(target, Column):
            return False
        return self.storage.register(target).read().tobytes() == target.blank

    def places(self, column: Column) -> list[tuple[object, Packing]]:
        """Give each slot's buffer and packing. A field that no task uses has no buffer in the
        example, so its column stands for one, of plain records."""
        if column in self.storage.rows(column.table).columns:
            return [(place.buffer, place.packing) for place in self.storage.places(column)]
        stride = arrays.dtype_of(column.kind).itemsize
        return [(column, Packing(offset, stride, 1)) for offset in arrays.slot_offsets(column.kind)]

    def target_of(self, declared: Table) -> int:
        return self.tables.get(self.storage.resolve(declared), NONE)

    def key_target(self, column: Column, slot: int) -> int:
        declared = column.slots[slot]
        assert isinstance(declared, Table)
        return self.target_of(declared)

    def changing_keys(self) -> set[Column]:
        """Give the fields that kernels, joins or swaps may change. Those that only edits change are
        left out, since every task is bound again after an edit."""
        changed = {column for effects in self._launched() for column in effects.changed}
        changed.update(self._columns_of(self.outputs))
        return changed | {
            c for c in self.fields if any(b in self.swapped for b, _ in self.places(c))
        }


def _leaves(
    found: Sequence[commands.Command | Joining],
) -> Iterator[commands.Run | commands.Exchange | Joining]:
    for command in found:
        if isinstance(command, commands.Run | commands.Exchange | Joining):
            yield command
        else:
            assert not isinstance(command, commands.Reserve)  # no kernel that emits is exported
            for body in bodies(command):
                yield from _leaves(body)


def bodies(command: commands.Repeat | commands.When | commands.While) -> tuple[Commands, Commands]:
    if isinstance(command, commands.While):
        return command.test, command.body
    return command.body, command.otherwise if isinstance(command, commands.When) else ()
