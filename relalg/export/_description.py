"""Writes a library's contents as the constant C data that runtime/description.h declares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from relalg.backends import commands
from relalg.backends.commands import Commands
from relalg.backends.cpu.runtime import stencil_chains
from relalg.backends.device import word_struct
from relalg.backends.memory import Buffer
from relalg.export import _joins
from relalg.export._contents import LibraryContents, bodies
from relalg.export._edit_description import EditDescription
from relalg.export._entries import Entry, Joining
from relalg.export._initialisers import NONE, array, as_word, listed, named, words
from relalg.export._spelling import literal
from relalg.export._tasks import Tasks
from relalg.staging import ir
from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.ir.unit import UNIT
from relalg.typed import arrays, kinds
from relalg.typed.globals import global_kind, register_of
from relalg.typed.grids import MAX_EXTENT


class Description:
    def __init__(self, contents: LibraryContents) -> None:
        self._c, self._storage, self.tasks = contents, contents.storage, Tasks(contents)

    def text(self) -> str:
        """Write the C that defines `module`. Things are numbered at their first mention, so the
        parts that mention others are written before those are listed."""
        c, tasks, lines = self._c, self.tasks, "\n        "
        joins, states = _joins.describe(c, tasks)
        edits = EditDescription(c, tasks, c.edits).record() if c.edits else 0
        entries = [self._entry(entry, found) for entry, found in c.entries.items()]
        for thing in c.global_names.values():
            _ = c.globals[register_of(thing)]
        fields = list(map(self._field, c.fields))
        parts = {
            "tables": ("table_info", map(self._table, c.tables)),
            "buffers": ("buffer_info", (tasks.buffer_records[i] for i in tasks.buffers.values())),
            "fields": ("field_info", fields),
            "globals": ("global_info", map(self._global, c.globals)),
            "sets": (
                "set_info",
                (named(name=literal(n), table=c.tables[t]) for n, t in c.sets.values()),
            ),
            "inverses": ("link_info", map(self._inverse, c.inverses)),
            "slicings": (
                "link_info",
                (self._link(x.keys, form=int(f)) for x, f in tasks.slicings.items()),
            ),
            "links": ("link_info", map(self._link, tasks.links.values())),
            "tasks": ("task_info", tasks.records),
            "entries": ("entry_info", entries),
            "joins": ("join_info", joins),
            "indexes": ("index_info", states),
        }
        functions = "".join(f"function rows{i}, merge{i};\n" for i in tasks.texts.values())
        functions += "".join(
            f"static void _pack{i}(uint64_t *words, const arguments *given) {{ {body} }}\n"
            for body, i in tasks.packers.items()
        )
        tuning = self._storage.tuning
        module = named(
            width=c.target.width,
            grain=c.grain,
            large=tuning.large_table,
            grouping_chunk=tuning.grouping_chunk,
            always_reorders=tuning.always_reorders,
            always_tiles=tuning.always_tiles,
            edits=edits,
            **{name: listed(*part, lines) for name, part in parts.items()},
        )
        return f"{functions}\nstatic const module_info module = {module};\n"

    def _table(self, table: Table) -> str:
        axes = 0 if table is UNIT else table.axes or 1
        views = list(self._c.edits.views) if self._c.edits else []
        view, is_output = views.index(table) if table in views else NONE, table in self._c.dense
        return named(
            name=literal(table.name),
            axes=axes,
            is_grid=table.is_grid,
            wraps=any(table.periodic[:1]),
            columns_wrap=any(table.periodic[1:2]),
            is_output=is_output,
            view=view,
        )

    def _slot(self, buffer: int, offset: int, leaf: Any, host_offset: int) -> str:
        dtype, is_key = arrays.dtype_of(leaf), isinstance(leaf, kinds.KeyKind)
        target = self._c.target_of(leaf.type) if is_key else NONE
        return named(
            buffer=buffer,
            offset=offset,
            size=dtype.itemsize,
            host_offset=host_offset,
            is_key=is_key,
            is_nullable=is_key and leaf.nullable,
            is_bool=dtype.kind == "b",
            target=target,
        )

    def _field(self, column: Column) -> str:
        table, dtype, slots = self._c.tables[column.table], arrays.dtype_of(column.kind), []
        leaves, offsets = kinds.leaves(column.kind), arrays.slot_offsets(column.kind)
        for (owner, packing), leaf, at in zip(self._c.places(column), leaves, offsets, strict=True):
            buffer = self.tasks.buffers[owner]
            self.tasks.buffer_records[buffer] = named(
                table=table, stride=packing.stride, lanes=packing.lanes
            )
            slots.append(self._slot(buffer, packing.offset, leaf, at))
        name, items = self._c.field_names.get(column, column.name), int(np.prod(dtype.shape))
        return named(
            name=literal(name),
            table=table,
            host_size=dtype.itemsize,
            items=items,
            slots=listed("slot_info", slots),
        )

    def _global(self, register: Register) -> str:
        slots: list[str] = []
        for thing in self._c.global_names.values():
            if register_of(thing) is register:
                pairs = zip(
                    kinds.leaves(global_kind(thing)),
                    arrays.slot_offsets(global_kind(thing)),
                    strict=True,
                )
                slots = [self._slot(NONE, 8 * i, leaf, at) for i, (leaf, at) in enumerate(pairs)]
        return named(
            initial=listed("uint64_t", map(as_word, register.initial)),
            slots=listed("slot_info", slots),
        )

    def _keys(self, keys: Iterable[tuple[Column, int]]) -> str:
        return listed("key_info", (named(field=self._c.fields[c], slot=i) for c, i in keys))

    def _link(self, keys: Iterable[tuple[Column, int]], **more: object) -> str:
        (column, slot), *_ = keys = list(keys)
        source, target = self._c.tables[column.table], self._c.key_target(column, slot)
        return named(source=source, target=target, keys=self._keys(keys), **more)

    def _inverse(self, inverse: Inverse) -> str:
        return self._link(
            inverse.keys,
            has_index=self._storage.sliced_index(inverse) is not None,
            index_copies=self._keys(self._c.copies[inverse, False]),
            csr_copies=self._keys(self._c.copies[inverse, True]),
        )

    def _entry(self, entry: Entry, found: Commands) -> str:
        rows = [
            named(
                parameter=i,
                table=self._c.target_of(parameter.type),
                is_nullable=parameter.is_nullable,
            )
            for i, parameter in enumerate(entry.parameters or ())
            if isinstance(parameter.type, Table)
        ]
        steps = list(
            self._commands(stencil_chains.chained(found), are_frozen=entry.parameters is None)
        )
        if entry.edit and self._c.edits:
            steps = [named(kind="OPERATE", a=list(self._c.edits.operations).index(entry.edit))]
        return named(
            commands=listed("command_info", steps, "\n            "), rows=listed("row_info", rows)
        )

    def _commands(
        self, found: Sequence[commands.Command | Joining], *, are_frozen: bool = True
    ) -> Iterator[str]:
        for command in found:
            if isinstance(command, commands.Run):
                numbers = _frozen(command.task.program.parameters, command.numbers, are_frozen)
                yield named(kind="RUN", a=self.tasks.kernels[command.task], numbers=numbers)
            elif isinstance(command, Joining):
                search = command.search
                numbers = _frozen(search.session.body.parameters, command.numbers, are_frozen)
                yield named(kind="JOIN", a=self._c.searches[search], numbers=numbers)
            elif isinstance(command, commands.Exchange):
                for a, b in command.pairs:
                    yield named(kind="SWAP", a=self.tasks.buffers[a], b=self.tasks.buffers[b])
                columns = list(map(self._owner, command.pairs[0]))
                if self.tasks.is_followed(columns[0]):
                    ours, theirs = (self._c.fields[column] for column in columns)
                    yield named(kind="SWAPPED_FIELDS", a=ours, b=theirs)
            else:
                assert not isinstance(command, commands.Reserve)
                first, second = (list(self._commands(body)) for body in bodies(command))
                yield self._block(command, first=len(first), second=len(second))
                yield from first + second

    def _owner(self, buffer: Buffer) -> Column:
        """Find the field in a swapped buffer. Such a field has its buffers to itself."""
        return next(c for c in self._c.fields if any(x is buffer for x, _ in self._c.places(c)))

    def _thinnest(self, body: Commands) -> dict[str, int]:
        """Give the least thickness of a chunk and of a column for time tiling, if the loop can be
        tiled. One that swaps keys cannot, since they must be checked again after each swap."""
        if (reach := stencil_chains.reach_of(body)) is None:
            return {}
        swaps = (x for x in stencil_chains.flattened(body) if isinstance(x, commands.Exchange))
        swapped = (self._owner(buffer) for swap in swaps for buffer in swap.pairs[0])
        if any(isinstance(kind, Table) for column in swapped for kind in column.slots):
            return {}
        reaches = {"a": reach.first, "b": reach.second}
        return {name: min(max(x, 1), MAX_EXTENT) for name, x in reaches.items() if x is not None}

    def _block(
        self, command: commands.Repeat | commands.When | commands.While, **sizes: int
    ) -> str:
        if isinstance(command, commands.Repeat):
            return named(
                kind="REPEAT", times=f"{command.times}u", **self._thinnest(command.body), **sizes
            )
        flag = self._c.globals[command.flag]
        if isinstance(command, commands.When):
            return named(kind="WHEN", a=flag, **sizes)
        return named(
            kind="WHILE",
            a=flag,
            times=f"{command.limit}u",
            message=literal(command.message),
            **sizes,
        )


def _frozen(parameters: Sequence[ir.Input], numbers: Sequence[Any], are_frozen: bool) -> str:
    data = word_struct(x.type for x in parameters).pack(*numbers) if are_frozen else b""
    return array("uint64_t", words(data))
