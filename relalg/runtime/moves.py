"""Builds programs that copy and fill fields and globals, so that a graph needs no call to the host
for those."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.runtime.steps import Launch
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column, Register, Scalar, stored_as
from relalg.staging.ir.unit import UNIT
from relalg.staging.source import here
from relalg.staging.stage import Staged
from relalg.staging.tracing.guards import Guards
from relalg.staging.tracing.trace import Auxiliary
from relalg.typed.kinds import Kind
from relalg.typed.words import Words, as_type, groups

_MOST_PARAMETERS = 16


def library_code(program: ir.Program, *auxiliaries: Auxiliary) -> Staged:
    """One of the library's programs, to launch as a kernel is."""
    effects = effects_of(program, as_kernel=True)
    return Staged(program, effects, Guards(), {}, (), auxiliaries)


def launch(program: ir.Program, numbers: tuple[Any, ...] = ()) -> Launch:
    return launch_of(library_code(program), numbers)


def launch_of(staged: Staged, numbers: tuple[Any, ...] = ()) -> Launch:
    return Launch(lambda: staged, numbers=numbers)


def copy(name: str, *pairs: tuple[Column, Column]) -> Launch:
    """Copy each source to its target. All are read before any is written."""
    row, position = ir.Input(pairs[0][0].table), here()
    loads = [
        (target, ir.LoadField(kind, source, slot, args=(row,), position=position))
        for source, target in pairs
        for slot, kind in enumerate(source.slots)
    ]
    stores = [
        ir.StoreField(to, load.slot, args=(row, load), position=position) for to, load in loads
    ]
    return launch(ir.Program(name, row, (), (*(load for _, load in loads), *stores), "rows"))


def fill(target: Column, values: Sequence[NDArray[Any]]) -> Launch:
    row, position = ir.Input(target.table), here()
    parameters = tuple(ir.Input(kind) for kind in target.slots)
    stores = tuple(
        ir.StoreField(target, slot, args=(row, value), position=position)
        for slot, value in enumerate(parameters)
    )
    pairs = zip(values, target.slots, strict=True)
    numbers = tuple(np.asarray(x.flat[0]).astype(stored_as(kind).dtype).item() for x, kind in pairs)
    return launch(ir.Program(f"fill {target}", row, parameters, stores, "rows"), numbers)


def fill_global(target: Register, kind: Kind, words: Words) -> Launch:
    """A few numbers are passed as parameters. A long array is filled by a loop."""
    c, position, numbers = Builder(), here(), dict[ir.Input, Any]()

    def parameter(scalar: Scalar, value: Any) -> ir.Value:
        numbers[node := ir.Input(scalar)] = value.item()
        return node

    for _, slots in groups(kind, np.arange(len(words))):
        first, scalar = int(slots.flat[0]), target.slots[slots.flat[0]]
        given = words[slots.ravel()]
        values = as_type(given, scalar.dtype)
        if slots.size <= _MOST_PARAMETERS:
            for slot, value in zip(slots.ravel().tolist(), values, strict=True):
                c.emit(
                    ir.StoreGlobal(
                        target, slot, args=(parameter(scalar, value),), position=position
                    )
                )
            continue
        axes = tuple(zip(slots.shape, (x // slots.itemsize for x in slots.strides), strict=True))
        with contextlib.ExitStack() as loops:
            indices, flat = [], c.op("add", c.const(0), 0)
            for length in slots.shape:
                indices.append(loops.enter_context(c.counted(c.const(0), c.const(length))))
                flat = c.op("add", c.op("mul", flat, length), indices[-1])
            if (given == given[0]).all():
                node = parameter(scalar, values[0])
            else:
                node = c.emit(ir.Lookup(scalar, tuple(values), args=(flat,)))
            c.emit(
                ir.StoreGlobal(target, first, None, axes, args=(*indices, node), position=position)
            )
    program = ir.Program(f"fill {target}", ir.Input(UNIT), tuple(numbers), c.body, "scalar")
    return launch(program, tuple(numbers.values()))


def clear(target: Column | Register) -> Launch:
    """Set every slot to zero."""
    c = Builder()
    if isinstance(target, Register):
        for kind, slot, axes, indices in each_slot(c, target):
            c.emit(ir.StoreGlobal(target, slot, None, axes, args=(*indices, c.const(0, kind))))
        return launch(ir.Program(f"clear {target}", ir.Input(UNIT), (), c.body, "scalar"))
    row = ir.Input(target.table)
    for slot, of_slot in enumerate(target.slots):
        c.emit(ir.StoreField(target, slot, args=(row, c.const(0, of_slot))))
    return launch(ir.Program(f"clear {target}", row, (), c.body, "rows"))


def each_slot(
    c: Builder, register: Register
) -> Iterator[tuple[Scalar, int, ir.Axes, tuple[ir.Value, ...]]]:
    """Each slot of a global. A long run of one type comes once, in a loop."""
    first = 0
    for kind, run in itertools.groupby(register.slots):
        length = len(list(run))
        if length <= _MOST_PARAMETERS:
            yield from ((kind, slot, (), ()) for slot in range(first, first + length))
        else:
            with c.counted(c.const(0), c.const(length)) as index:
                yield kind, first, ((length, 1),), (index,)
        first += length
