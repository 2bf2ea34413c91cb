"""A small simulation for the bridges, and the same in the arithmetic of any array library."""

from __future__ import annotations

import importlib.util
import os

import numpy as np
import pytest

from relalg import Field, Float64, Global, Graph, Grid2, Row, Store, Vec2d, kernel, sin

SHAPE, STEPS = (3, 4), 4


def need(name):
    """Import a library that the dev extra leaves out."""
    if importlib.util.find_spec(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return importlib.import_module(name)


class Cells(Grid2, periodic=True):
    height: Field[Cells, Float64]  # an input and an output
    rise: Field[Cells, Float64]  # the run changes it, and it is neither
    speed: Field[Cells, Vec2d]  # an input that is only read
    weight: Field[Cells, Float64]  # a constant
    other: Field[Cells, Float64]  # the run never touches it


damping = Global(Float64)
total = Global(Float64, 1.0)
INPUTS, OUTPUTS = [Cells.height, Cells.speed, damping], [Cells.height, total]


@kernel
def pull(c: Row[Cells]) -> None:
    c.rise += c.speed.x * sin(c(1, 0).height) + c.speed.y * c(0, 1).height - damping.value * c.rise


@kernel
def move(c: Row[Cells]) -> None:
    c.height += c.weight * c.rise
    total.value += c.height**2


def simulation(device="cpu"):
    store, random = Store(device), np.random.default_rng(0)
    cells = store.add(Cells, SHAPE)
    store[Cells.rise], store[Cells.weight] = random.random((2, *SHAPE)) / 4
    graph = Graph(store)
    with graph.repeat(STEPS):
        graph.call(pull, cells)
        graph.call(move, cells)
    return store, graph


def arguments(seed):
    random = np.random.default_rng(seed)
    return [random.random(SHAPE), random.random((*SHAPE, 2)), np.array(random.random())]


def model(xp, store):
    """The simulation from the store's present values, written with `xp`."""
    first, weight = (xp.asarray(store[x].copy()) for x in (Cells.rise, Cells.weight))

    def function(height, speed, damping):
        rise, total = first, 1.0
        for _ in range(STEPS):
            right, up = xp.sin(xp.roll(height, -1, 0)), xp.roll(height, -1, 1)
            rise = rise + speed[..., 0] * right + speed[..., 1] * up - damping * rise
            height = height + weight * rise
            total = total + (height**2).sum()
        return height, total

    return function


def assert_close(found, expected, rtol=1e-9):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=rtol, atol=rtol)
