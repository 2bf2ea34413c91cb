"""The cells round a computed one share their gathers, and need no division."""

from __future__ import annotations

import itertools
import re

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store

from relalg import (
    Field,
    Float32,
    Grid3,
    Int32,
    Relation,
    Row,
    Vec3i,
    grid_size,
    index,
    kernel,
    locate,
    minimum,
)


class Box(Grid3):
    value: Field[Box, Float32]


class Torus(Grid3, periodic=True):
    value: Field[Torus, Float32]


class Points(Relation):
    at: Field[Points, Vec3i]
    cell: Field[Points, Row[Box]]
    total: Field[Points, Float32]


def by_coordinates(grid, at, steps):
    return locate(grid, at + Vec3i(*steps))


def by_offsets(grid, at, steps):
    return locate(grid, at)(*steps)


def clamped_by_hand(grid, at, steps):
    return locate(grid, minimum(at + Vec3i(*steps), grid_size(grid) - 1))


@kernel
def sample(p: Row[Points], grid: type, find) -> None:
    p.total = sum(find(grid, p.at, k).value for k in itertools.product(range(3), repeat=3))


@kernel
def recover(p: Row[Points]) -> None:
    p.at = index(p.cell)


@pytest.mark.parametrize(
    ("grid", "find"), [(Box, by_coordinates), (Torus, by_offsets), (Box, clamped_by_hand)]
)
def test_a_line_of_cells_takes_one_gather(grid, find):
    store = cpu_store(4)
    store.add(grid, (5, 5, 5))
    text = sample.explain(store.add(Points, 9), grid, find, code="llvm")
    assert text.count("store volatile") == 9
    assert text.count("load volatile i64") == 9 * 2  # each has two lanes' positions
    assert len(re.findall(r"= mul <4 x i32>", text)) < 27  # not one for each cell


@pytest.mark.parametrize("width", WIDTHS)
def test_coordinates_are_found_from_a_key_with_no_division(width):
    for shape in (1, 1, 1), (7, 64, 3), (1290, 1290, 1277):
        store, count = cpu_store(width), np.prod(shape)
        store.add(Box, shape)
        points = store.add(Points, 99)
        ids = np.r_[np.random.default_rng(0).integers(0, count, 97), 0, count - 1]
        store[Points.cell] = ids
        recover(points)
        assert (store[Points.at] == np.transpose(np.unravel_index(ids, shape))).all()
    assert not re.search(r"div <", recover.explain(points, code="llvm"))


@kernel
def both_ways(p: Row[Points]) -> None:
    p.total = sum(k * locate(Torus, p.at + k).value for k in (1, 2, -3, 2047))


@pytest.mark.parametrize("width", WIDTHS)
def test_a_coordinate_that_overflows_wraps_as_32_bits_do(width):
    store, rng, shape = cpu_store(width), np.random.default_rng(0), (3, 7, 11)
    store.add(Torus, shape)
    points = store.add(Points, 99)
    store[Torus.value] = values = rng.integers(0, 99, shape)
    store[Points.at] = at = (rng.integers(-4, 4, (99, 3)) + 2**31).astype(np.int32)
    both_ways(points)
    expected = sum(k * values[tuple(((at + np.int32(k)) % shape).T)] for k in (1, 2, -3, 2047))
    assert (store[Points.total] == expected).all()


class Image(Grid3):
    value: Field[Image, Float32]


@kernel
def stretch(c: Row[Image], scale: Float32, shears: str) -> None:
    x, y, z = index(c)
    along = Float32(z) * scale + 40
    near = locate(Box, Vec3i(x, y + Int32(along) if shears else y, Int32(along)))
    c.value = near.value + 2 * near(0, 0, 1).value


@pytest.mark.parametrize("width", WIDTHS)
def test_cells_that_cluster_in_one_line_are_permuted(width):
    store, shape = cpu_store(width), (2, 3, 150)
    cells, _ = store.add(Image, shape), store.add(Box, shape)
    store[Box.value] = values = np.random.default_rng(0).integers(0, 999, shape)
    for scale in 0, 0.25, 1, 1.125, -0.25, 3:
        stretch(cells, scale, "")
        at = (np.arange(150) * scale + 40).astype(int)
        near, far = (values.take(at + k, 2, mode="clip") for k in (0, 1))
        assert (store[Image.value] == near + 2 * far).all()
    for shears in "", "shears":
        text = stretch.explain(cells, 1, shears, code="llvm")
        assert bool(re.search(r"extractelement .*, i32 %", text)) == (width > 4 and not shears)


@kernel
def look_up(c: Row[Image], far: Int32) -> None:
    at = Vec3i(0, 0, Int32(c.value) * far)
    c.value = locate(Box, at).value + locate(Torus, at).value + index(c).x


def test_the_first_lines_of_two_grids_share_no_gather():
    store = cpu_store()
    cells, *_ = (
        store.add(Image, (1, 1, 130)),
        store.add(Box, (1, 1, 2**28)),
        store.add(Torus, (1, 1, 3)),
    )
    store[Image.value], store[Torus.value] = np.arange(130)[None, None], [[[0, 1, 2]]]
    look_up(cells, 2**20)
    assert (store[Image.value] == np.arange(130) % 3).all()
