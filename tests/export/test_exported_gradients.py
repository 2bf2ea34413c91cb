"""An exported gradient gives what it gives in Python, for tables of any size."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import cpu_store

from relalg import (
    DeviceError,
    Field,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Mat2d,
    Relation,
    Row,
    Store,
    export,
    grad,
    gradient,
    kernel,
    maximum,
    sin,
    svd,
)
from relalg.solvers import conjugate_gradients


class Cells(Grid2, periodic=(True, False)):
    u: Field[Cells, Float64]
    v: Field[Cells, Float64]
    speed: Field[Cells, Float64]


class Beads(Relation):
    x: Field[Beads, Float64]
    next: Field[Beads, Row[Beads]]
    last: Field[Beads, Row[Beads]]


gain, loss, turns = Global(Float64, 0.5), Global(Float64), Global(Int32)


@kernel
def pull(c: Row[Cells]) -> None:
    c.v += 0.1 * sin(gain.value * c.speed * (c(1, 0).u + c(0, -1).u - 2 * c.u))


@kernel
def move(c: Row[Cells]) -> None:
    c.u += 0.1 * c.v


@kernel
def multiply(c: Row[Cells], u: Field[Cells, Float64], v: Field[Cells, Float64]) -> None:
    v[c] = (2 + c.speed) * u[c] - gain.value * (u[c(1, 0)] + u[c(-1, 0)])


@kernel
def measure(c: Row[Cells]) -> None:
    loss.value = maximum(loss.value, c.u * c.v)


def tick() -> None:
    turns.value += 1
    gain.value *= 1 - 0.01 * gain.value


def explicit(graph, store, cells):
    with graph.repeat(40):
        graph.call(pull, cells)
        graph.call(move, cells)
    with graph.loop_while(lambda: turns.value < 5, 9):
        graph.call(pull, cells)
        graph.scalar(tick)


def implicit(graph, store, cells):
    solver = conjugate_gradients(store, cells, multiply, Cells.v, Cells.u)
    with graph.repeat(3):
        graph.call(solver)
        graph.swap(Cells.u, Cells.v)


def made(store, shape, record, memory=None):
    cells, graph = store.add(Cells, shape), Graph(store)
    record(graph, store, cells)
    graph.call(measure, cells)
    return gradient(store, graph, loss, [Cells.speed, gain], memory=memory)


@pytest.mark.slow
@pytest.mark.parametrize(("record", "memory"), [(explicit, 12_000), (implicit, None)])
def test_a_gradient(record, memory, tmp_path):
    example = cpu_store()
    d, module = made(example, (8, 8), record, memory), export.Module("slopes", example)
    assert memory is None or "repeat 40: checkpoints" in d.explain()
    module.graph("differentiate", d)
    module.name(by_speed=d[Cells.speed], by_gain=d[gain], loss=loss)
    library, random = export.load(module.write(tmp_path)), np.random.default_rng(0)
    for shape in (3, 5), (20, 131):
        store, plain = library.store({"Cells": shape}, threads=2), Store()
        expected = made(plain, shape, record)
        for _ in range(2):
            for name in "u", "v", "speed":
                store[f"Cells.{name}"] = plain[getattr(Cells, name)] = random.random(shape)
            store["loss"] = plain[loss] = 0
            store.run("differentiate")
            expected.run()
            assert plain[expected[gain]]
            pairs = {"by_speed": expected[Cells.speed], "by_gain": expected[gain], "loss": loss}
            for name, thing in (*pairs.items(), ("Cells.u", Cells.u)):
                np.testing.assert_allclose(store[name], plain[thing], 1e-7, 1e-9)


def test_a_gradient_that_saves_keys_is_refused_by_name():
    @kernel
    def add(b: Row[Beads]) -> None:
        loss.value += b.next.x**2

    @kernel
    def rewire(b: Row[Beads]) -> None:
        b.next = b.last

    store = cpu_store()
    beads = store.add(Beads, 3)
    d = gradient(store, lambda: (add(beads), rewire(beads))[0], loss, [Beads.x])
    with pytest.raises(DeviceError, match=r"gradient.*Beads\.next"):
        export.Module("slopes", store).graph("differentiate", d)


@pytest.mark.slow
def test_a_kernel_that_uses_grad(tmp_path):
    def energy(x):
        total = svd(Mat2d([[x, 0], [0, 5]]))[1].y
        for _ in range(turns.value):
            total *= x
        return total

    @kernel
    def find_slope(c: Row[Cells]) -> None:
        c.v = grad(energy)(c.u)

    example = cpu_store()
    module = export.Module("energy", example)
    module.kernel("find_slope", find_slope, example.add(Cells, (2, 2)))
    module.name(turns=turns)
    store = export.load(module.write(tmp_path)).store({"Cells": (3, 7)})
    store["Cells.u"] = u = np.linspace(0.9, 1.1, 21).reshape(3, 7)
    store["turns"] = 100
    store.run("find_slope")
    np.testing.assert_allclose(store["Cells.v"], 101 * u**100)
