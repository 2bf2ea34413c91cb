"""Local arrays, counted loops and computed slots stay what they are in a shader."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.devices import GPUS, eager_store

from relalg import Array, Field, Float32, Grid2, Int8, Int32, Relation, kernel
from relalg.backends.gpu.unrolling import save_turns
from relalg.kernels.kernel import derived_kernel
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Scalar, stored_as
from relalg.typed.fields import column_of

pytestmark = pytest.mark.devices(*GPUS)
I32, ROWS, LENGTH = Scalar.I32, 37, 40


class Lines(Relation):
    at: Field[Lines, Int32]
    wide: Field[Lines, Array[Literal[40], Float32]]
    narrow: Field[Lines, Array[Literal[40], Int8]]
    flags: Field[Lines, Array[Literal[40], bool]]


@kernel
def nothing(line) -> None:
    pass


def program_of(write, row):
    c = Builder()
    write(c, row)
    return ir.Program("written", row, (), c.body, "rows")


def kernel_of(write):
    return derived_kernel(nothing, "written", lambda program, _: program_of(write, program.row))


@pytest.mark.parametrize("field", [Lines.wide, Lines.narrow, Lines.flags], ids=str)
@pytest.mark.parametrize("slots", [range(40), range(1, 40, 3), range(39, 4, -2), (7, 2, 30, 3)])
def test_slots_are_rotated_through_a_local_array(device, field, slots):
    column = column_of(field)
    kind, count = stored_as(column.slots[0]), len(slots)

    def rotate(c, row):
        array = ir.LocalArray(kind, count)
        by = c.emit(ir.LoadField(I32, column_of(Lines.at), 0, args=(row,)))
        with c.counted(c.const(0), c.const(count)) as k:
            value = c.emit(ir.LoadFieldAt(kind, column, slots, args=(row, k)))
            c.set_element(array, c.op("mod", c.op("add", k, by), count), value)
        with c.counted(c.const(count - 1), c.const(-1), -1) as k:
            c.emit(ir.StoreFieldAt(column, slots, args=(row, k, c.element(array, k))))

    store, rng = eager_store(device), np.random.default_rng(0)
    lines = store.add(Lines, ROWS)
    store[Lines.at] = by = rng.integers(0, 50, ROWS)
    store[field] = expected = rng.integers(-99, 99, (ROWS, LENGTH)).astype(kind.dtype)
    kernel_of(rotate)(lines)
    for row, step in zip(expected, by, strict=True):
        row[list(slots)] = np.roll(row[list(slots)], step)
    np.testing.assert_array_equal(store[field], expected)


class Cells(Grid2):
    at: Field[Cells, Int32]
    wide: Field[Cells, Array[Literal[40], Float32]]
    narrow: Field[Cells, Array[Literal[40], Int8]]


@pytest.mark.parametrize("field", [Cells.wide, Cells.narrow], ids=str)
def test_a_computed_slot_is_found_among_planes(device, field):
    column, at = column_of(field), column_of(Cells.at)

    def pick(c, row):
        k = c.emit(ir.LoadField(I32, at, 0, args=(row,)))
        value = c.emit(ir.LoadFieldAt(column.slots[0], column, range(1, 40, 3), args=(row, k)))
        c.emit(ir.StoreField(at, 0, args=(row, c.cast(value, I32))))

    store, rng = eager_store(device), np.random.default_rng(0)
    cells = store.add(Cells, (3, ROWS))
    store[Cells.at] = k = rng.integers(0, 13, (3, ROWS))
    store[field] = values = rng.integers(-99, 99, (3, ROWS, LENGTH))
    kernel_of(pick)(cells)
    assert (store[Cells.at] == np.take_along_axis(values, 1 + 3 * k[..., None], 2)[..., 0]).all()


def triple_sum(size):
    def write(c, row):
        total, ends = c.variable(c.const(0)), (c.const(0), c.const(size))
        with c.counted(*ends) as i, c.counted(*ends) as j, c.counted(*ends) as k:
            with c.scope() as skip:
                c.leave_if(c.op("eq", j, k), skip)
                c.assign(total, c.op("add", c.read(total), c.op("xor", i, k)))
            c.assign(total, c.op("add", c.read(total), 1))
        c.emit(ir.StoreField(column_of(Lines.at), 0, args=(row, c.read(total))))

    return write


def test_nested_loops_may_have_more_turns_than_lavapipe_allows(device):
    store = eager_store(device)
    kernel_of(triple_sum(48))(store.add(Lines, 3))
    i, j, k = np.indices((48, 48, 48))
    assert (store[Lines.at] == ((i ^ k) * (j != k) + 1).sum()).all()


@pytest.mark.parametrize(("size", "loops"), [(30, 3), (48, 2)])
def test_loops_are_unrolled_only_to_save_turns(size, loops):
    program = save_turns(program_of(triple_sum(size), ir.Input(column_of(Lines.at).table)))
    assert sum(isinstance(node, ir.For) for node in ir.walk(program.body)) == loops
