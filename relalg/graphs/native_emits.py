"""Runs kernels that emit inside a native call, which writes the new rows in place.

The device then holds each output's size, and the host takes it in when the call has ended. In
between, the host is called only to give an output more room.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Reserve
from relalg.backends.memory import BLOCK, Buffer
from relalg.joins.emit import MadeSlot, NextRows
from relalg.joins.emitting_kernels import body_of
from relalg.joins.outputs import OutputTable, clear_keys
from relalg.joins.pairs import Phase
from relalg.primitives import scan
from relalg.primitives.workspace import Workspace
from relalg.runtime import steps
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.context import Context
from relalg.runtime.moves import library_code
from relalg.runtime.specialise import tables_of
from relalg.runtime.steps import Launch, Step, Swap
from relalg.spatial.log import most_items
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.dialects import Emit, Write
from relalg.staging.ir.types import Column, Register, Scalar, Table
from relalg.staging.stage import Staged
from relalg.storage.atomic import complete
from relalg.storage.tables import whole_blocks


class _Size(IntEnum):
    """The slots of an output's register."""

    NOW = 0  # the rows that it has. A `Reserve` expects them in this slot
    WANTED = 1  # those that the last count found
    ROOM = 2  # those that its buffers can hold
    STATE = 3


class _State(IntEnum):
    OLD = 0  # no launch has replaced its rows in this call
    NEW = 1
    INCOMPLETE = 2  # some of its new rows' keys are unset


def can_emit_natively(context: Context, staged: Staged, graph: list[Step]) -> bool:
    """Whether no step of a graph needs the host to know the rows that a kernel emits."""
    leaves, outputs = list(steps.leaves(graph)), staged.effects.resized
    swapped = {step.a.table for step in leaves if isinstance(step, Swap)}
    launches = [step for step in leaves if isinstance(step, Launch)]
    used = {key for step in launches for key in step.stage().effects.required}
    return (
        context.device.follows_sizes
        and _sets_keys(staged.program, used)
        and swapped.isdisjoint(outputs)
        and not any(follower.rows.table in outputs for follower in context.storage.followers)
        and all(_keeps_to_own_rows(step, table) for step in launches for table in outputs)
    )


def _keeps_to_own_rows(step: Launch, table: Table) -> bool:
    staged = step.stage()
    program, effects = staged.program, staged.effects
    if table not in tables_of(staged):
        return True
    touched = (a for a in effects.accesses if getattr(a.target, "table", None) is table)
    return (
        program.table is table
        and not (step.versions or staged.auxiliaries or effects.resized or program.is_sweep)
        and all(access.own for access in touched)
        and not any(isinstance(x, ir.Extent) and x.table is table for x in ir.walk(program.body))
    )


def _sets_keys(program: ir.Program, keys: set[Column]) -> bool:
    """Whether each new row is sure to get those of these keys that are its table's."""
    for block in (program.body, *(x for node in ir.walk(program.body) for x in node.blocks)):
        for i, emit in enumerate(block):
            if isinstance(emit, Emit):
                unset = {
                    (key, slot)
                    for key in keys
                    for slot, kind in enumerate(key.slots)
                    if key.table is emit.site.table and isinstance(kind, Table)
                }
                for node in block[i + 1 :]:
                    if isinstance(node, Write) and node.site is emit.site:
                        unset.discard((node.column, node.slot))
                    inside = list(ir.walk((node,)))
                    labels = {x.label for x in inside if isinstance(x, ir.Scope)}
                    if any(isinstance(x, ir.Leave) and x.label not in labels for x in inside):
                        break
                if unset:
                    return False
    return True


class NativeEmits(Auxiliary):
    """The outputs of one segment's kernels. `steps` is the segment, with each launch that emits
    replaced by the steps that count its rows, make room for them and write them."""

    needs_host = False

    def __init__(self, context: Context, body: list[Step]) -> None:
        super().__init__(context, "emit")
        self._storage, self._spaces = context.storage, dict[Staged, Workspace]()
        self._outputs: dict[Staged, list[OutputTable]] = {}
        self._sizes: dict[Table, Register] = {}
        self._emitters: dict[Table, Register] = {}  # how many rows each table that emits has
        self._is_full = Register.zeros("an output is full", Scalar.BOOL)
        self.steps = self._with_phases(steps.copied(body))

    def summary(self) -> str:
        return "rows written in place"

    def _with_phases(self, body: list[Step]) -> list[Step]:
        result: list[Step] = []
        for step in body:
            if isinstance(step, steps.Repeat | steps.When | steps.While):
                step.body = self._with_phases(step.body)
            if isinstance(step, steps.When):
                step.otherwise = self._with_phases(step.otherwise)
            emits = isinstance(step, Launch) and step.stage().effects.resized
            result += self._phases(step) if isinstance(step, Launch) and emits else [step]
        return result

    def _phases(self, step: Launch) -> list[Step]:
        staged, is_full = step.stage(), self._is_full
        body, space = body_of(staged), self._spaces.setdefault(staged, Workspace(self.context, ""))
        outputs = self._outputs.setdefault(
            staged, [OutputTable(space, body, output) for output in body.outputs]
        )
        sizes = {
            table: self._sizes.setdefault(table, Register.zeros("size", Scalar.I32, len(_Size)))
            for table in staged.effects.resized
        }
        emitters = self._emitters.setdefault(
            staged.program.table, Register.zeros("rows", Scalar.I32)
        )

        def lowered() -> Staged:
            return body.lowered([output.draft for output in outputs])

        def task(verb: str, write: Callable[[Builder, NextRows, Register], None]) -> Launch:
            @functools.lru_cache(1)
            def code(_: Staged) -> Staged:
                c = Builder("task")
                for output in outputs:
                    write(c, output.draft, sizes[output.output.table])
                return library_code(c.program(f"{body.name}: {verb}"))

            return Launch(lambda: code(lowered()))

        def phase(number: Phase) -> Launch:
            return dataclasses.replace(step, stage=lowered, numbers=(*step.numbers, int(number)))

        emptying = task("empty", functools.partial(_seal, is_empty=True))
        emptying.reserve = Reserve(is_full, functools.partial(self._grow, outputs), sizes)
        return [
            task("clear", functools.partial(_clear, emitters=emitters)),
            phase(Phase.COUNT),
            task("sum", functools.partial(_accumulate, emitters=emitters, is_full=is_full)),
            emptying,  # so that Ctrl-C leaves no rows that are half written
            phase(Phase.FINAL),
            task("seal", _seal),
        ]

    def prepare(self) -> None:
        storage = self._storage
        self._words(self._is_full)[0] = 0
        for staged, outputs in self._outputs.items():
            space = self._spaces[staged]
            (rows := storage.rows(staged.program.table)).refresh()
            self._words(self._emitters[rows.table])[0] = rows.count
            for output in outputs:
                columns = output.columns
                output.prepare()
                if columns is not None and columns != output.columns:
                    storage.invalidate()  # a field has come into use, so the code must write it
                draft = output.draft
                space.reserve(draft.counts, rows.count + 1)
                space.expose(draft.counts)
                storage.scratch |= {alias: storage.places(x) for x, alias in draft.columns.items()}
                self._size(output)[:] = output.rows.count, 0, _room(output), _State.OLD

    def _words(self, register: Register) -> NDArray[np.int32]:
        return self._storage.register(register).data.view(np.int32)[::2]

    def _size(self, output: OutputTable) -> NDArray[np.int32]:
        return self._words(self._sizes[output.output.table])

    def _grow(self, outputs: list[OutputTable]) -> None:
        moves = []
        for output in outputs:
            output.check_count(count := int(self._size(output)[_Size.WANTED]))
            if count > _room(output):
                moves += _resized(output, count + count // 2)
        complete(*moves)
        for output in outputs:
            self._size(output)[_Size.ROOM] = _room(output)
        self._words(self._is_full)[0] = 0

    def finish(self) -> None:
        moves: list[Callable[[], None]] = []
        for output in {x.output.table: x for each in self._outputs.values() for x in each}.values():
            count, _, _, state = self._size(output).tolist()
            moves += _resized(output, count)
            if state != _State.OLD:
                is_complete = state == _State.NEW
                moves.append(functools.partial(output.replaced, count, is_complete=is_complete))
        complete(*moves)

    abandon = finish


def _strides(output: OutputTable) -> dict[Buffer, int]:
    return {p.buffer: p.packing.stride for x in output.rows.columns.values() for p in x.places}


def _room(output: OutputTable) -> int:
    """How many rows the table's buffers can take without moving."""
    rooms = (buffer.room // stride for buffer, stride in _strides(output).items())
    return min([*rooms, most_items(output.bytes_per_pair)]) // BLOCK * BLOCK


def _resized(output: OutputTable, count: int) -> list[Callable[[], None]]:
    sizes = ((buffer, whole_blocks(count) * stride) for buffer, stride in _strides(output).items())
    return [functools.partial(x.adopt, x.extended(size, 0)) for x, size in sizes if size != x.size]


def _clear(c: Builder, draft: NextRows, size: Register, *, emitters: Register) -> None:
    """Zero the counts, since a row that emits nothing stores none."""
    c.store_global(draft.made, MadeSlot.HAS_UNSET_KEYS, 0)
    with c.range(0, c.load_global(emitters)) as i:
        c.store(draft.counts, i, 0)


def _accumulate(
    c: Builder, draft: NextRows, size: Register, *, emitters: Register, is_full: Register
) -> None:
    """Turn the counts into where each row's emits start, and ask for room if they need more."""
    total, count = c.var(0, Scalar.I64), c.load_global(emitters)
    with c.range(0, count) as i:
        own = c.load(draft.counts, i)
        c.store(draft.counts, i, total.get().to(Scalar.I32))
        total.set(total.get() + own.to(Scalar.I64))
    wanted = total.get().min(scan.MOST).to(Scalar.I32)
    c.store(draft.counts, count, wanted)
    c.store_global(size, _Size.WANTED, wanted)
    with c.when(wanted > c.load_global(size, _Size.ROOM)):
        c.store_global(is_full, 0, True)


def _seal(c: Builder, draft: NextRows, size: Register, *, is_empty: bool = False) -> None:
    """Give the table its new size, and clear the keys in the holes after its last row."""
    count = c.value(0) if is_empty else c.load_global(size, _Size.WANTED)
    with c.range(count, (count.max(1) + (BLOCK - 1)) & -BLOCK) as hole:
        clear_keys(c, draft.columns, hole)
    has_unset = c.load_global(draft.made, MadeSlot.HAS_UNSET_KEYS).ne(0)
    c.store_global(size, _Size.STATE, has_unset.pick(_State.INCOMPLETE, _State.NEW))
    c.store_global(size, _Size.NOW, count)
