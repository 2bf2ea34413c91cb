"""Generates the arithmetic of a cell list: a point's bin, its images, and the runs of entries
that it must try.

Space is cut into columns a little wider than the radius, and those into thin layers along the last
axis. A cell's bin is a linear function of its coordinates modulo a power of two, so a column's
entries are contiguous. With the strides of a box that is a dense grid, and with others a hash.
Cells that share a bin only add candidates, which fail the test of distance.

A tile is a cube of 64 to 128 columns whose side is a power of two, so that dividing by it is exact.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from enum import IntEnum

from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Register, Scalar

Periods = tuple[float | None, ...]
FARTHEST = 2.0**30  # tiles: all that lies beyond shares the last
_I32, _F32 = Scalar.I32, Scalar.F32


class Setting(IntEnum):
    """The slots of the global by which the host describes a build."""

    LIMIT = 0  # the square of the radius
    SCALE = 1  # one over the side of a tile, which is a power of two
    EDGE = 2  # for each axis: beyond this, a point has an image
    REACH = 5  # the square of the radius in columns, with room for rounding
    COLUMNS = 6  # along a tile's side
    LAYERS = 7  # in the width of a column
    OFFSET = 8  # the bin of cell zero
    STRIDE = 9  # for each axis but the last
    MASK = 11
    BINS = 12
    COUNT = 13  # of entries


def new_settings(name: str, real: Scalar) -> Register:
    slots = *[real] * Setting.REACH, _F32, *[_I32] * (Setting.COUNT - Setting.REACH)
    return Register(name, slots, tuple(kind.dtype.type(0) for kind in slots))


class Cells:
    """Emits that arithmetic into one program."""

    def __init__(self, c: Builder, settings: Register) -> None:
        self._c, self._settings = c, settings

    def __getitem__(self, slot: int) -> Expr:
        settings = self._settings
        return self._c.compute(ir.LoadGlobal(settings.slots[slot], settings, int(slot)))

    def bin(self, point: Sequence[Expr]) -> Expr:
        return self._locate(point)[0] & self[Setting.MASK]

    def _locate(self, point: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        """A point's bin before it is masked, and where it lies in its cell.

        Finding the tile first is exact, so rounding does not grow with the distance from zero.
        """
        c, number, fractions = self._c, self[Setting.OFFSET], []
        for axis, x in enumerate(point):
            is_last, cells = axis == len(point) - 1, self[Setting.COLUMNS]
            cells = cells * self[Setting.LAYERS] if is_last else cells
            tiles = (x * self[Setting.SCALE]).max(-FARTHEST).min(FARTHEST)
            tile = c.apply("floor", tiles)
            inside = (tiles - tile).to(_F32) * cells.to(_F32)
            whole = c.apply("floor", inside)
            cell = tile.to(_I32) * cells + whole.to(_I32)
            number += cell if is_last else cell * self[Setting.STRIDE + axis]
            fractions.append(inside - whole)
        return number, fractions

    def runs(self, starts: Column, point: Sequence[Expr]) -> list[Expr]:
        """The first entry and the one to stop at, for the part of each column that the sphere
        meets.

        No two parts share a bin, so at most one goes past the last bin. Its rest is the last run.
        """
        c, (own, (*across, along)), ends = self._c, self._locate(point), list[Expr]()
        mask, bins, layers = self[Setting.MASK], self[Setting.BINS], self[Setting.LAYERS].to(_F32)
        over = c.value(0)
        for steps in itertools.product((-1, 0, 1), repeat=len(across)):
            rest, line = self[Setting.REACH], own
            for axis, (step, x) in enumerate(zip(steps, across, strict=True)):
                if step:
                    gap = x if step < 0 else 1 - x
                    rest, line = rest - gap * gap, line + step * self[Setting.STRIDE + axis]
            half = c.apply("sqrt", rest.max(0)) * layers
            low, high = (c.apply("floor", x).to(_I32) for x in (along - half, along + half))
            first = (line + low) & mask
            stop = first + (rest > 0).pick(high - low + 1, 0)
            ends += first.min(bins), stop.min(bins)
            over = over.max(stop - mask - 1)
        return [c.load(starts, end) for end in (*ends, c.value(0), over)]

    @contextlib.contextmanager
    def images(self, point: Sequence[Expr], periods: Periods) -> Iterator[list[Expr]]:
        """Loop over a wrapped point, and those of its images that are near the box."""
        c = self._c
        if not any(periods):
            yield list(point)
            return
        bits = (
            (c.apply("abs", point[axis]) > self[Setting.EDGE + axis]).pick(1 << axis, 0)
            for axis, period in enumerate(periods)
            if period
        )
        near, shifted = functools.reduce(operator.or_, bits), c.var(0)
        with c.loop() as done:
            axes = shifted.get()
            yield [
                (axes & (1 << axis)).ne(0).pick(_opposite(x, period), x) if period else x
                for axis, (x, period) in enumerate(zip(point, periods, strict=True))
            ]
            shifted.set(following := (axes - near) & near)  # the next subset of those axes
            c.leave_if(following.eq(0), done)


def _opposite(x: Expr, period: float) -> Expr:
    return (x > 0).pick(x - period, x + period)


def wrapped(c: Builder, point: Sequence[Expr], periods: Periods) -> list[Expr]:
    """The image in the box round zero. Every step is exact."""
    found, lengths = list(point), {axis: x for axis, x in enumerate(periods) if x}
    if lengths:
        held = {axis: c.var(point[axis]) for axis in lengths}
        with c.when(~c.every([c.apply("abs", point[axis]) <= x for axis, x in lengths.items()])):
            for axis, period in lengths.items():
                held[axis].set(c.apply("fmod", point[axis], period))
        for axis, period in lengths.items():
            x = held[axis].get()
            found[axis] = (c.apply("abs", x) > period / 2).pick(_opposite(x, period), x)
    return found
