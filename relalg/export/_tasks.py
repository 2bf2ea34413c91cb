"""Writes the C data for compiled tasks: the user's kernels, and relalg's own programs with their
scratch arrays."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from relalg.backends.commands import Task
from relalg.backends.cpu.arguments import Need, Word
from relalg.backends.cpu.lowering import LoweredModule
from relalg.backends.cpu.reductions.accumulators import Accumulator
from relalg.backends.cpu.runtime.strips import window_of
from relalg.backends.memory import MOST_COPIES, Buffer, Data, Packing, Place
from relalg.export._contents import Enumerator, ExportedTask, LibraryContents, needed_keys
from relalg.export._initialisers import NONE, as_word, indices, listed, named
from relalg.export._spelling import literal
from relalg.export._statuses import Status, status_of
from relalg.primitives.arrays import Counter
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects
from relalg.staging.analysis.stencils import Affine, Follow, Path
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Inverse, Register, Table, stored_as
from relalg.staging.ir.unit import ITEMS
from relalg.staging.tracing.text import RowNumber
from relalg.storage.locality import keys_used
from relalg.typed.grids import MAX_EXTENT
from relalg.typed.schemas import is_view

_LETTERS = {"l": "q", "L": "Q"}  # NumPy's for 64 bits depend on the system
ROW_LETTER = ord("r")  # in place of NumPy's letter, for a value that is a row's id


class RuntimeWord(IntEnum):
    """The arrays that only a library keeps. Their numbers are apart from those of `Word`."""

    POSITIONS = -1  # of a table's rows, by id
    MEMBERS = -2  # the ids of a subset


class Tasks:
    """Collects a library's tasks. Each method gives a number or some C, and numbers whatever that
    mentions."""

    def __init__(self, contents: LibraryContents) -> None:
        self._c, self._storage = contents, contents.storage
        self.records: list[str] = []
        self.texts = Enumerator[str]()  # of LLVM modules, which tasks may share
        self.packers = Enumerator[str]()  # the bodies of C functions, likewise
        self.buffers = Enumerator[object]()
        self.buffer_records: dict[int, str] = {}
        self.changing = contents.changing_keys()
        self.slicings = {
            slicing.inverse: slicing.slices.form
            for slicing in self._storage.slicings.values()
            if any(slicing.inverse in task.effects.own_inverses for task in contents.tasks)
        }
        self.links = self._links()
        self._counters: dict[Buffer, Register] = {}
        self._supplied: dict[Buffer, str] = {}
        self.kernels = {task: self._kernel(task, each) for task, each in contents.tasks.items()}

    def _links(self) -> dict[tuple[int, int], dict[tuple[Column, int], None]]:
        """Find the unchanging keys that kernels follow, grouped by their source and target
        tables."""
        c, found = self._c, dict[tuple[int, int], dict[tuple[Column, int], None]]()
        for column, slot in (key for task in c.tasks for key in keys_used(task.effects)):
            if column not in self.changing and (target := c.key_target(column, slot)) != NONE:
                found.setdefault((c.tables[column.table], target), {})[column, slot] = None
        return found

    def is_moved(self, table: Table) -> bool:
        """Whether its rows' positions may differ from their ids."""
        c, sliced = self._c, (inverse.keys[0] for inverse in self.slicings)
        ends = [*self.links, *((c.tables[key[0].table], c.key_target(*key)) for key in sliced)]
        is_edited = c.edits is not None and table in c.edits.resized
        return table.is_grid or is_edited or any(c.tables[table] in pair for pair in ends)

    def _add(
        self,
        program: ir.Program,
        lowered: LoweredModule,
        data: Data,
        sums: list[str],
        **members: object,
    ) -> int:
        code, words = (
            self.texts[lowered.text],
            (self._word(data, x, lowered) for x in lowered.needs),
        )
        common = {
            "name": literal(program.name),
            "rows": f"rows{code}",
            "merge": f"merge{code}",
            "parameters": len(program.parameters),
            "cost": lowered.cost,
            "failure_size": lowered.diagnostics.size,
            "partials_size": lowered.partials_size,
            "words": listed("word_info", words),
            "sums": listed("sum_info", sums),
            "sites": listed("site_info", map(_site, lowered.diagnostics.sites)),
        }
        self.records.append(named(**common | members))
        return len(self.records) - 1

    def _kernel(self, task: Task, compiled: ExportedTask) -> int:
        (lowered, subset, needed), effects, window = compiled, task.effects, window_of(task)
        csrs = [x for x in effects.inverses if x in effects.far_inverses or x not in self.slicings]
        steady = (x for x in effects.own_inverses if all(c not in self.changing for c, _ in x.keys))
        return self._add(
            task.program,
            lowered,
            self._storage,
            [self._sum(sums, None if task.is_elastic else task) for sums in lowered.accumulators],
            table=self._c.tables[task.program.table],
            set=self._c.set_of(subset),
            is_elastic=task.is_elastic,
            window=window.size,
            window_lines=min(window.lines, MAX_EXTENT),
            queries=listed("step_info", map(self._inverse_step, steady)),
            piece_size=lowered.piece_size,
            is_uneven=lowered.is_uneven,
            use=self.use([effects], needed, csrs),
        )

    def routine(self, space: Workspace, program: ir.Program) -> int:
        """Add one of relalg's own programs, for `run_items`. It is bound to the arrays that its
        names stand for in `space` now."""
        lowered, is_tasks = self._c.lower(program, space), program.kind == "task"
        return self._add(
            program,
            lowered,
            space,
            [self._sum(sums, None) for sums in lowered.accumulators],
            table="TASKS" if is_tasks else "ITEMS",
            set=NONE,
            pack=f"_pack{self.packers[_packer(program)]}",
            cost=self._c.grain if is_tasks else lowered.cost,
            is_elastic=True,
            is_serial=not is_tasks and any(isinstance(n, ir.Claim) for n in ir.walk(program.body)),
        )

    def use(
        self,
        every: Sequence[Effects],
        keys: Iterable[Column] | None = None,
        csrs: Iterable[Inverse] = (),
        tables: Iterable[Table] = (),
    ) -> str:
        """Write a `use_info`: what must be made current before a step, and what the step
        changes."""
        c, accesses = self._c, [access for effects in every for access in effects.accesses]
        tables = [*tables, *(table for effects in every for table in effects.tables)]
        changed = [x.target for x in accesses if x.changes and self.is_followed(x.target)]
        return named(
            tables=indices(c.tables[t] for t in tables if is_view(t) or t in c.dense),
            needed_keys=indices(
                c.fields[x] for x in (needed_keys(every) if keys is None else keys)
            ),
            inverses=indices(c.inverses[inverse] for inverse in csrs),
            changed_fields=indices(c.fields[x] for x in changed if isinstance(x, Column)),
            changed_globals=indices(c.globals[x] for x in changed if isinstance(x, Register)),
        )

    def is_followed(self, target: Column | Register) -> bool:
        """Whether anything may be derived from a field or a global, so that its changes matter."""
        has_keys = any(isinstance(kind, Table) for kind in target.slots)
        return has_keys or bool(self._c.searches) or self._c.edits is not None

    def watch(
        self, targets: Iterable[Column | Register], tables: Iterable[Table], *sets: int
    ) -> str:
        """Write a `watch_info`: the data whose change makes something stale."""
        c, targets = self._c, list(targets)
        return named(
            tables=indices(c.tables[table] for table in tables if table is not ITEMS),
            fields=indices(c.fields[x] for x in targets if isinstance(x, Column)),
            globals=indices(c.globals[x] for x in targets if isinstance(x, Register)),
            sets=indices(number for number in sets if number != NONE),
        )

    def buffer(self, place: Place) -> int:
        """Give the number of a scratch buffer."""
        number = self.buffers[place.buffer]
        _, stride, lanes = place.packing
        self.buffer_records.setdefault(number, named(table=NONE, stride=stride, lanes=lanes))
        return number

    def array(self, space: Workspace, column: Column) -> str:
        return indices(map(self.buffer, space.places(column)))

    def counter(self, space: Workspace, counter: Counter) -> int:
        """Give the number of the global that holds a counter. Each workspace has its own."""
        own = self._counters.setdefault(space.register(counter), dataclasses.replace(counter))
        return self._c.globals[own]

    def supply(self, space: Workspace, column: Column, word: RuntimeWord, index: int) -> None:
        """Let a name stand for integers that the runtime keeps for itself."""
        place = Place(Buffer(), Packing(0, 4, 1), np.dtype(np.int32), 1)
        self._supplied[place.buffer] = named(kind=f"OWN_{word.name}", index=index)
        space.share(column, [place])

    def _word(self, data: Data, need: Need, lowered: LoweredModule) -> str:
        c, about = self._c, list[Any](need[1:])
        word, index, axis = need[0], 0, 0
        assert isinstance(word, Word)
        match word:
            case Word.COLUMN:
                place = data.places(about[0])[about[1]]
                if place.buffer in self._supplied:
                    return self._supplied[place.buffer]
                if about[0].table is ITEMS:
                    index = self.buffer(place)
                else:
                    index, _ = self.buffers[place.buffer], c.fields[about[0]]
            case Word.REGISTER if isinstance(data, Workspace) and isinstance(about[0], Counter):
                index = self.counter(data, about[0])
            case Word.REGISTER:
                index = c.globals[about[0]]
            case Word.ROW_IDS | Word.MASKS | Word.PITCH | Word.PLANE:
                index = c.tables[about[0]]
            case Word.EXTENT:
                index, axis = c.tables[about[0]], about[1]
            case Word.SLICES:
                index = c.tables[about[0].table]
            case Word.INDEX:
                index, axis = c.inverses[about[0]], about[1]
            case Word.COPY:
                inverse, in_csr, column, slot = about
                number = c.copies[inverse, in_csr][column, slot]
                index, axis = c.inverses[inverse], in_csr * MOST_COPIES + number
            case Word.STARTS | Word.ENTRIES:
                index = c.inverses[about[0]]
            case Word.WINDOWS | Word.FOLDS:
                index = lowered.accumulators.index(about[0])
        return named(kind=f"W_{word.name}", index=index, axis=axis)

    def _sum(self, sums: Accumulator, task: Task | None) -> str:
        """Write a `sum_info` for a scatter's accumulator. With no task, it may reach any row."""
        columns, accesses = {c for c, _ in sums.slots}, task.effects.accesses if task else ()
        stencils = [a.stencil for a in accesses if a.reduces and a.target in columns]
        paths = {self._path(path) for stencil in stencils for path in stencil or ()}
        is_known = task is not None and None not in stencils and None not in paths
        return named(
            table=self._c.tables[sums.table],
            stride=sums.stride,
            size=sums.kind.dtype.itemsize,
            neutral=as_word(identity(sums.reduction, sums.kind)),
            deposits=sums.deposits if task and sums.keeps_flags else 0,
            is_known=is_known,
            paths=listed("path_info", sorted(filter(None, paths)) if is_known else ()),
        )

    def _path(self, path: Path) -> str | None:
        """Write a `path_info`. Give None if where the path leads is not worked out, or may change
        from one launch to the next."""
        steps = []
        for step in path:
            if isinstance(step, Affine):
                return None
            keys = step.keys if isinstance(step, Inverse) else [(step.column, step.slot)]
            if any(column in self.changing for column, _ in keys):
                return None
            if isinstance(step, Follow):
                steps.append(
                    named(kind="FOLLOW", index=self._c.fields[step.column], slot=step.slot)
                )
            else:
                steps.append(self._inverse_step(step))
        return named(steps=listed("step_info", steps))

    def _inverse_step(self, inverse: Inverse) -> str:
        if inverse in self.slicings:
            return named(kind="SLICES", index=self._c.tables[inverse.table])
        return named(kind="CSR", index=self._c.inverses[inverse])


def _site(node: ir.Fail | ir.Require | ir.Print) -> str:
    """Write a failure's message as pieces. Each is some text, and then the type of a value to
    show."""
    pieces, text, values = [], node.message if isinstance(node, ir.Require) else "", iter(node.args)
    for part in () if isinstance(node, ir.Require) else node.template:
        if isinstance(part, str):
            text += part
        else:
            char = stored_as(next(values).type).dtype.char
            letter = ROW_LETTER if part[1] is RowNumber else ord(_LETTERS.get(char, char))
            pieces.append(named(text=literal(text), type=letter))
            text = ""
    pieces.append(named(text=literal(f"{text}\n{node.position.quote()}")))
    status = status_of(node.error) if isinstance(node, ir.Require) else Status.KERNEL_ERROR
    return named(status=status.name, pieces=listed("piece_info", pieces))


def _packer(program: ir.Program) -> str:
    """C statements that put a library program's parameters in order, from named `arguments`."""
    unnamed = (f"own[{i}]" for i in itertools.count())
    names = (parameter.name or next(unnamed) for parameter in program.parameters)
    return " ".join(f"words[{i}] = given->{name};" for i, name in enumerate(names))
