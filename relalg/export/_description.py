"""A library's contents as the constant C data that runtime/runtime.h declares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relalg.backends import commands
from relalg.backends.commands import Commands, Task
from relalg.backends.cpu.arguments import Need, Word
from relalg.backends.cpu.scatter import Accumulator
from relalg.backends.device import parameter_struct
from relalg.backends.memory import Buffer
from relalg.export._contents import Compiled, Contents, Numbering, bodies
from relalg.export._entries import Entry
from relalg.export._spelling import literal
from relalg.staging import ir
from relalg.staging.errors import DataError
from relalg.staging.operations import identity
from relalg.staging.stencils import Affine, Follow, Path
from relalg.staging.text import RowNumber
from relalg.staging.types import Column, Inverse, Register, Table, stored_as
from relalg.staging.unit import UNIT
from relalg.storage.locality import LARGE, keys_used
from relalg.typed import arrays, kinds

_LETTERS = {"l": "q", "L": "Q"}  # NumPy's for 64 bits depend on the system


def _record(*members: object) -> str:
    return "{" + ", ".join(str(int(x) if isinstance(x, bool) else x) for x in members) + "}"


def _array(kind: str, items: Iterable[object], between: str = " ") -> str:
    listed = f",{between}".join(map(str, items))
    return f"(const {kind}[]){{{between.strip(' ')}{listed}}}" if listed else "0"


def _list(kind: str, items: Iterable[object], between: str = " ") -> str:
    items = list(items)
    return _record(len(items), _array(kind, items, between))


def _words(data: bytes) -> list[str]:
    return [f"{number:#x}u" for number in np.frombuffer(data, np.uint64).tolist()]


def _as_word(value: Any) -> str:
    return _words(np.asarray(value).tobytes().ljust(8, b"\0"))[0]


class Description:
    def __init__(self, contents: Contents) -> None:
        self._c, self._storage = contents, contents.storage
        self._tasks = Numbering[Task]({task: i for i, task in enumerate(contents.tasks)})
        self._buffers = Numbering[object]()
        self._buffer_records: dict[int, str] = {}
        self._changing = contents.changing_keys()
        self._slicings = [
            slicing.inverse
            for slicing in self._storage.slicings.values()
            if any(slicing.inverse in task.effects.own_inverses for task in contents.tasks)
        ]

    def text(self) -> str:
        """It defines `module`. What numbers other things comes before those are listed."""
        c, lines = self._c, "\n        "
        tasks = [self._task(task, compiled) for task, compiled in c.tasks.items()]
        entries = [self._entry(entry, found) for entry, found in c.entries.items()]
        for thing in c.global_names.values():
            _ = c.globals[thing._register]
        fields = list(map(self._field, c.fields))
        parts = {
            "tables": ("table_info", map(self._table, c.tables)),
            "buffers": ("buffer_info", (x for _, x in sorted(self._buffer_records.items()))),
            "fields": ("field_info", fields),
            "globals": ("global_info", map(self._global, c.globals)),
            "sets": ("set_info", (_record(literal(n), c.tables[t]) for n, t in c.sets.values())),
            "inverses": ("link_info", (self._link(x.keys) for x in c.inverses)),
            "slicings": ("link_info", (self._link(x.keys) for x in self._slicings)),
            "links": ("link_info", map(self._link, self._links())),
            "tasks": ("task_info", tasks),
            "entries": ("entry_info", entries),
        }
        functions = "".join(f"function rows{i}, merge{i};\n" for i in self._tasks.values())
        members = "".join(f"    .{name} = {_list(*part, lines)},\n" for name, part in parts.items())
        large = 2 if self._storage.is_eager else LARGE
        head = f"static const module_info module = {{\n    {c.target.width}, {c.grain}, {large},\n"
        return f"{functions}\n{head}{members}}};\n"

    def _table(self, table: Table) -> str:
        axes = 0 if table is UNIT else len(table.periodic) or 1
        return _record(literal(table.name), axes, bool(table.periodic))

    def _slot(self, buffer: int, offset: int, leaf: Any, host_offset: int) -> str:
        dtype, is_key = arrays.dtype_of(leaf), isinstance(leaf, kinds.KeyKind)
        target = self._c.target_of(leaf.type) if is_key else -1
        flags = is_key, is_key and leaf.nullable, dtype.kind == "b"
        return _record(buffer, offset, dtype.itemsize, host_offset, *flags, target)

    def _field(self, column: Column) -> str:
        table, dtype, slots = self._c.tables[column.table], arrays.dtype_of(column.kind), []
        leaves, offsets = kinds.leaves(column.kind), arrays.slot_offsets(column.kind)
        for (owner, packing), leaf, at in zip(self._c.places(column), leaves, offsets, strict=True):
            buffer = self._buffers[owner]
            self._buffer_records[buffer] = _record(table, packing.stride, packing.lanes)
            slots.append(self._slot(buffer, packing.offset, leaf, at))
        name, items = self._c.field_names.get(column, column.name), int(np.prod(dtype.shape))
        return _record(literal(name), table, dtype.itemsize, items, _list("slot_info", slots))

    def _global(self, register: Register) -> str:
        slots: list[str] = []
        for thing in self._c.global_names.values():
            if thing._register is register:
                pairs = zip(
                    kinds.leaves(thing._kind), arrays.slot_offsets(thing._kind), strict=True
                )
                slots = [self._slot(-1, 8 * i, leaf, at) for i, (leaf, at) in enumerate(pairs)]
        return _record(
            _list("uint64_t", map(_as_word, register.initial)), _list("slot_info", slots)
        )

    def _target(self, column: Column, slot: int) -> int:
        declared = column.slots[slot]
        assert isinstance(declared, Table)
        return self._c.target_of(declared)

    def _link(self, keys: Iterable[tuple[Column, int]]) -> str:
        (column, slot), *_ = keys = list(keys)
        listed = _list("key_info", (_record(self._c.fields[c], i) for c, i in keys))
        return _record(self._c.tables[column.table], self._target(column, slot), listed)

    def _links(self) -> list[list[tuple[Column, int]]]:
        """The steady keys that tasks go through, by their two tables."""
        found: dict[tuple[Table, int], dict[tuple[Column, int], None]] = {}
        for column, slot in (key for task in self._c.tasks for key in keys_used(task.effects)):
            if column not in self._changing and self._target(column, slot) >= 0:
                found.setdefault((column.table, self._target(column, slot)), {})[column, slot] = (
                    None
                )
        return [list(keys) for keys in found.values()]

    def _task(self, task: Task, compiled: Compiled) -> str:
        c, (lowered, subset, needed), effects = self._c, compiled, task.effects
        number, program = self._tasks[task], task.program
        listed = [
            x for x in effects.inverses if x in effects.far_inverses or x not in self._slicings
        ]
        changed = [x for x in effects.changed if any(isinstance(k, Table) for k in x.slots)]
        return _record(
            literal(program.name),
            f"rows{number}, merge{number}",
            c.tables[program.table],
            -1 if subset is None else list(c.sets).index(subset),
            len(program.parameters),
            lowered.cost,
            lowered.notes.size,
            lowered.totals_size,
            _list("word_info", (self._word(need, lowered.accumulators) for need in lowered.needs)),
            _list("sum_info", (self._sum(task, sums) for sums in lowered.accumulators)),
            _list("site_info", map(_site, lowered.notes.sites)),
            _list("int", (c.fields[column] for column in needed)),
            _list("int", (c.fields[column] for column in changed)),
            _list("int", (c.inverses[inverse] for inverse in listed)),
        )

    def _word(self, need: Need, sums: list[Accumulator]) -> str:
        c, about = self._c, list[Any](need[1:])
        word, index, axis = need[0], 0, 0
        assert isinstance(word, Word)
        match word:
            case Word.COLUMN:
                index = self._buffers[c.places(about[0])[about[1]][0]]
            case Word.REGISTER:
                index = c.globals[about[0]]
            case Word.ROW_IDS | Word.MASKS | Word.PITCH:
                index = c.tables[about[0]]
            case Word.EXTENT:
                index, axis = c.tables[about[0]], about[1]
            case Word.SLICES:
                index = c.tables[about[0].table]
            case Word.STARTS | Word.ENTRIES:
                index = c.inverses[about[0]]
            case Word.WINDOWS | Word.FOLDS:
                index = sums.index(about[0])
        return _record(f"W_{word.name}", index, axis)

    def _sum(self, task: Task, sums: Accumulator) -> str:
        columns = {column for column, _ in sums.slots}
        stencils = [a.stencil for a in task.effects.accesses if a.reduces and a.target in columns]
        paths = {self._path(path) for stencil in stencils for path in stencil or ()}
        is_known = None not in stencils and None not in paths
        return _record(
            self._c.tables[sums.table],
            sums.stride,
            sums.kind.dtype.itemsize,
            _as_word(identity(sums.reduction, sums.kind)),
            is_known,
            _list("path_info", sorted(filter(None, paths)) if is_known else ()),
        )

    def _path(self, path: Path) -> str | None:
        """None if where it leads is not worked out, or may change from one launch to the next."""
        steps = []
        for step in path:
            if isinstance(step, Affine):
                return None
            keys = step.keys if isinstance(step, Inverse) else [(step.column, step.slot)]
            if any(column in self._changing for column, _ in keys):
                return None
            if isinstance(step, Follow):
                steps.append(_record("FOLLOW", self._c.fields[step.column], step.slot))
            elif step in self._slicings:
                steps.append(_record("SLICES", self._c.tables[step.table], 0))
            else:
                steps.append(_record("LISTS", self._c.inverses[step], 0))
        return _record(_list("step_info", steps))

    def _entry(self, entry: Entry, found: Commands) -> str:
        rows = [
            _record(i, self._c.target_of(parameter.type), parameter.is_nullable)
            for i, parameter in enumerate(entry.parameters or ())
            if isinstance(parameter.type, Table)
        ]
        listed = self._commands(found, are_frozen=entry.parameters is None)
        return _record(_list("command_info", listed, "\n            "), _list("row_info", rows))

    def _commands(self, found: Commands, *, are_frozen: bool = True) -> Iterator[str]:
        for command in found:
            if isinstance(command, commands.Run):
                pack = parameter_struct(command.task.program).pack
                numbers = _array("uint64_t", _words(pack(*command.numbers)) if are_frozen else ())
                yield _record("RUN", self._tasks[command.task], f".numbers = {numbers}")
            elif isinstance(command, commands.Exchange):
                for a, b in command.pairs:
                    yield _record("SWAP", self._buffers[a], self._buffers[b])
                columns = list(map(self._owner, command.pairs[0]))
                if any(isinstance(kind, Table) for kind in columns[0].slots):
                    yield _record("SWAPPED_KEYS", *(self._c.fields[column] for column in columns))
            else:
                first, second = (list(self._commands(body)) for body in bodies(command))
                yield self._block(command, len(first), len(second))
                yield from first + second

    def _owner(self, buffer: Buffer) -> Column:
        """A field that is swapped has its buffers to itself."""
        return next(c for c in self._c.fields if any(x is buffer for x, _ in self._c.places(c)))

    def _block(self, command: commands.Repeat | commands.When | commands.While, *sizes: int) -> str:
        if isinstance(command, commands.Repeat):
            return _record("REPEAT", 0, 0, *sizes, f"{command.times}u")
        flag = self._c.globals[command.flag]
        if isinstance(command, commands.When):
            return _record("WHEN", flag, 0, *sizes)
        return _record("WHILE", flag, 0, *sizes, f"{command.limit}u", 0, literal(command.message))


def _site(node: ir.Fail | ir.Require | ir.Print) -> str:
    """Each piece is some text, and then the type of a value to show."""
    pieces, text, values = [], node.message if isinstance(node, ir.Require) else "", iter(node.args)
    for part in () if isinstance(node, ir.Require) else node.template:
        if isinstance(part, str):
            text += part
        else:
            char = stored_as(next(values).type).dtype.char
            letter = "r" if part[1] is RowNumber else _LETTERS.get(char, char)
            pieces.append(_record(literal(text), ord(letter)))
            text = ""
    pieces.append(_record(literal(f"{text}\n{node.position.quote()}"), 0))
    is_data = isinstance(node, ir.Require) and node.error is DataError
    return _record("DATA_ERROR" if is_data else "KERNEL_ERROR", _list("piece_info", pieces))
