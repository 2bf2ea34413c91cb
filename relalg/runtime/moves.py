"""Builds programs that copy and fill fields and globals, so that a graph needs no call to the host
for those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.runtime.steps import Launch
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.ir.types import Column, Register, stored_as
from relalg.staging.ir.unit import UNIT
from relalg.staging.source import here
from relalg.staging.stage import Staged
from relalg.staging.tracing.guards import Guards


def _launch(program: ir.Program, numbers: tuple[Any, ...] = ()) -> Launch:
    staged = Staged(program, effects_of(program), Guards(), {})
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
    return _launch(ir.Program(name, row, (), (*(load for _, load in loads), *stores), "rows"))


def fill(target: Column | Register, values: Sequence[NDArray[Any]]) -> Launch:
    row, position = ir.Input(target.table if isinstance(target, Column) else UNIT), here()
    parameters = tuple(ir.Input(kind) for kind in target.slots)
    stores = tuple(
        ir.StoreField(target, slot, args=(row, value), position=position)
        if isinstance(target, Column)
        else ir.StoreGlobal(target, slot, args=(value,), position=position)
        for slot, value in enumerate(parameters)
    )
    pairs = zip(values, target.slots, strict=True)
    numbers = tuple(np.asarray(x.flat[0]).astype(stored_as(kind).dtype).item() for x, kind in pairs)
    over: ir.ProgramKind = "rows" if isinstance(target, Column) else "scalar"
    return _launch(ir.Program(f"fill {target}", row, parameters, stores, over), numbers)
