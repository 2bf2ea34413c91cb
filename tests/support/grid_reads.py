"""Random reads of one grid from another, each of which runs in a kernel and on NumPy's arrays."""

import operator
from typing import NamedTuple

import numpy as np

import relalg
from relalg import (
    Field,
    Grid1,
    Grid2,
    Grid3,
    Int32,
    Int64,
    Row,
    Vec,
    affine,
    grid_size,
    index,
    kernel,
    locate,
)

GRIDS = {1: Grid1, 2: Grid2, 3: Grid3}
KINDS = [
    "Bool",
    "Int8",
    "UInt16",
    "Int32",
    "Float32",
    "Int64",
    "Float64",
    "Vec2f",
    "Vec3f",
    "Vec3d",
]
LENGTHS = [*range(1, 41), 48, 49, 64, 65, 100, 127, 128, 129, 143, 160, 300]
EXTREMES = [2**31 - 1, -(2**31), 2**31 - 20, 2**30, 2**29, -(2**29) - 1, 2**29 - 1]
FITS = ["wrap", "wrap", "seven", "mask", "clamp", "least"]
TURNS = [lambda n: (-8, 9), lambda n: (-(n & 3), 2), lambda n: (2 + (n & 3), -3, -2)]  # ranges


def shifted(array, offset, periodic):
    for axis, (step, wraps) in enumerate(zip(offset, periodic, strict=True)):
        cells = np.arange(array.shape[axis]) + step
        array = array.take(cells, axis, mode="wrap" if wraps else "clip")
    return array


class Step(NamedTuple):
    """To the cell `(scales * index[order] + offsets + moved * number) // divisors` of a grid."""

    spelling: str
    grid: int
    order: tuple
    scales: tuple
    offsets: tuple
    moved: tuple
    divisors: tuple
    fit: str = ""  # what the kernel itself does to the last coordinate

    def coordinates(self, old, number, shape, maths):
        axes = zip(self.order, self.scales, self.offsets, self.moved, self.divisors, strict=True)
        found = []
        for axis, scale, offset, moved, divisor in axes:
            x = offset - old[axis] if scale == -1 else old[axis] * scale + offset
            x = x + number if moved else x
            found.append(x // divisor if divisor > 1 else x)
        x, size = found[-1], shape[-1]
        fits = {
            "": lambda: x,
            "wrap": lambda: x % size,
            "seven": lambda: x % 7,
            "mask": lambda: x & 31,
            "clamp": lambda: maths.minimum(maths.maximum(x, 1), size - 3) + 1,
            "least": lambda: 20 - maths.minimum(number, x),
        }
        return [*found[:-1], fits[self.fit]()]

    def follow(self, cell, grids, number):
        if self.spelling == "choice":
            return cell(*self.offsets) if index(cell)[-1] % 3 == 0 else cell
        if self.spelling == "offset":
            return cell(*[x + number if m else x for x, m in zip(self.offsets, self.moved)])  # noqa: B905
        if self.spelling == "locate":
            grid = grids[self.grid]
            return locate(
                grid, Vec(*self.coordinates(index(cell), number, grid_size(grid), relalg))
            )
        axes = range(len(self.order))
        matrix = [[self.scales[i] * int(j == self.order[i]) for j in axes] for i in axes]
        return affine(grids[self.grid], matrix, self.offsets, cell)

    def expected(self, old, number, shape):
        """`locate` takes 32-bit arithmetic, which wraps."""
        if self.spelling == "locate":
            return self.coordinates([x.astype(np.int32) for x in old], np.int32(number), shape, np)
        if self.spelling == "choice":
            return [
                x + step * (old[-1] % 3 == 0) for x, step in zip(old, self.offsets, strict=True)
            ]
        if self.spelling == "offset":  # so does the sum of a number and an offset
            steps = np.array(self.offsets, np.int32) + np.array(self.moved, np.int32) * np.int32(
                number
            )
            return [x + int(step) for x, step in zip(old, steps, strict=True)]
        return self.coordinates(old, 0, shape, np)


class BorderTest(NamedTuple):
    """A comparison of a coordinate with a bound, which mostly holds near one end of its axis."""

    axis: int
    relation: str
    is_swapped: bool
    offset: int
    bound: int | None  # from the end if negative, and the kernel's number if None

    def holds(self, coordinates, shape, number):
        bound = self.bound
        bound = number if bound is None else shape[self.axis] + bound if bound < 0 else bound
        pair = coordinates[self.axis] + self.offset, bound
        if self.relation == "ne":
            return (pair[0] != pair[1]) ^ True
        return getattr(operator, self.relation)(*pair[:: -1 if self.is_swapped else 1])


def _test(rng, axes):
    bound = rng.choice([0, 1, 2, 17, -1, -2, -17, None])
    is_swapped = bool(rng.random() < 0.5 if bound is None else bound < 0)
    axis, relation = rng.choice([-1, *range(axes)]), rng.choice(["lt", "le", "eq", "ne"])
    return BorderTest(int(axis), str(relation), is_swapped, int(rng.integers(-1, 2)), bound)


def _step(rng, axes, grid, style):
    def each(options):
        return tuple(int(x) for x in rng.choice(options, axes))

    ones, none, order = (1,) * axes, (0,) * axes, tuple(range(axes))
    offsets = each([0, 0, 0, 1, -1, 1, -1, 2, -2])
    if style == "shifts":
        return Step(
            "choice" if rng.random() < 0.2 else "offset", grid, order, ones, offsets, none, ones
        )
    if rng.random() < 0.3:
        offsets = (*offsets[:-1], int(rng.choice([3, -4, 15, -16, 17, -33, 70, -1000])))
    moved = each([0, 1]) if style == "numbers" else none
    spelling, target = (
        str(rng.choice(["offset", "locate", "locate", "affine"])),
        int(rng.integers(2)),
    )
    if spelling == "offset":
        return Step(spelling, grid, order, ones, offsets, moved, ones)
    if rng.random() < 0.1:
        order = order[::-1]
    fit = str(rng.choice([""] * 6 + FITS)) if spelling == "locate" else ""
    if spelling == "locate" and rng.random() < 0.5:
        return Step(
            spelling, target, order, ones, offsets, moved, each([2, 2, 2, 3, 4, 5, 32]), fit
        )
    scales = each([1, 1, 2, 2, 2, 3, 4, 8, 9, -1, -1, -2, -3, 0])
    return Step(spelling, target, order, scales, offsets, moved, ones, fit)


def _path(rng, axes, style):
    path = [_step(rng, axes, 0, style)]
    while rng.random() < 0.4:
        path.append(_step(rng, axes, path[-1].grid, style))
    return tuple(path)


def _total(c, grids, paths, number):
    total = Int64(0)
    for path in paths:
        cell = c
        for step in path:
            cell = step.follow(cell, grids, number)
        value = (
            cell.value[number & 1 if len(path) == 1 else 1]
            if isinstance(cell.value, Vec)
            else cell.value
        )
        total = total * 3 + Int64(value) + Int64(index(cell)[len(path) % 2 - 1])
    return total


class GridReads:
    """A kernel that adds up some reads, and that can run on grids of any shapes."""

    def __init__(self, seed, axes=None):
        self.rng = rng = np.random.default_rng(seed)
        self.style = ["strides", "shifts", "numbers", "strides"][seed % 4]
        self.axes = axes = axes or int(rng.choice([2, 3]))
        self.periodic = [tuple(bool(x) for x in rng.random(axes) < 0.4) for _ in range(2)]
        self.grids = grids = tuple(map(self._grid, self.periodic))
        self.layout = rng.choice([None, None, "aos", "soa", "blocks"])
        self.paths = paths = tuple(_path(rng, axes, self.style) for _ in range(5))
        self.loops = loops = self.style == "numbers" and rng.random() < 0.6
        self.tests = tests = tuple(_test(rng, axes) for _ in range(rng.integers(4)))
        self.turns = turns = TURNS[rng.integers(len(TURNS))]
        own = grids[0]

        @kernel
        def read(c: Row[own], number: Int32) -> None:
            if not any(test.holds(index(c), grid_size(c), number) for test in tests):
                if loops:
                    for turn in range(*turns(number)):
                        c.total += _total(c, grids, paths[:2], number - turn)
                else:
                    c.total += _total(c, grids, paths, number)

        self.kernel = read

    def _grid(self, periodic):
        kind = getattr(relalg, self.rng.choice(KINDS))

        class Cells(GRIDS[self.axes], periodic=periodic):
            value: "Field[Cells, kind]"
            total: "Field[Cells, Int64]"

        return Cells

    def shapes(self, length=None):
        rng = self.rng
        own = [*rng.choice([1, 2, 3, 4, 5, 9, 20], self.axes - 1), length or rng.choice(LENGTHS)]
        related = [own, [n + 1 for n in own], [2 * n for n in own], [n // 2 + 1 for n in own]]
        other = [*related, [*own[:-1], rng.choice(LENGTHS)]][rng.integers(5)]
        return tuple(map(int, own)), tuple(map(int, other))

    def _subset(self, shape):
        cells, rng = np.indices(shape), self.rng
        return [
            np.ones(shape, bool),
            cells.sum(axis=0) % 2 == 0,
            rng.random(shape) < rng.choice([0.05, 0.5, 0.97]),
            cells[rng.integers(self.axes)] == 0,
            cells[-1] > (cells[0] if self.axes > 1 else shape[0] // 3),
        ][rng.choice([0, 0, 0, 1, 2, 3, 4])]

    def check(self, store, shapes):
        rng, values = self.rng, []
        cells, _ = (store.add(grid, shape) for grid, shape in zip(self.grids, shapes, strict=True))
        for grid in self.grids:
            if self.layout:
                store.pin_layout(grid.value, str(self.layout))
            empty = store[grid.value]
            store[grid.value] = full = rng.integers(
                0, 2 if empty.dtype == bool else 100, empty.shape
            ).astype(empty.dtype)
            values.append(full.astype(np.int64))
        chosen = self._subset(shapes[0])
        number = int(rng.choice(EXTREMES) if rng.random() < 0.2 else rng.integers(-20, 20))
        store[self.grids[0].total] = 7
        self.kernel(cells if chosen.all() else cells.where(chosen), number)
        own = np.indices(shapes[0])
        for test in self.tests:
            chosen = chosen & ~test.holds(own, shapes[0], number)
        if self.loops:
            numbers = np.int32(number) - np.arange(*self.turns(number), dtype=np.int32)
            total = sum(self._expected(shapes, values, self.paths[:2], n) for n in numbers)
        else:
            total = self._expected(shapes, values, self.paths, number)
        note = f"{shapes}, {self.periodic}, number {number}, {self.paths}"
        np.testing.assert_array_equal(store[self.grids[0].total], 7 + chosen * total, note)

    def _expected(self, shapes, values, paths, number):
        total = 0
        for path in paths:
            at = list(np.indices(shapes[0]))
            for step in path:
                axes = zip(
                    step.expected(at, number, shapes[step.grid]),
                    shapes[step.grid],
                    self.periodic[step.grid],
                    strict=True,
                )
                at = [
                    (x % n if wraps else np.clip(x, 0, n - 1)).astype(np.int64)
                    for x, n, wraps in axes
                ]
            value = values[path[-1].grid][tuple(at)]
            if value.ndim > self.axes:
                value = value[..., number & 1 if len(path) == 1 else 1]
            total = total * 3 + value + at[len(path) % 2 - 1]
        return total
