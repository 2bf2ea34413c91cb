"""One exported library serves grids of every shape, with the loops that suit each."""

import numpy as np
import pytest
from support.devices import cpu_store

from relalg import (
    Field,
    Float32,
    Grid1,
    Grid2,
    Row,
    Store,
    UInt8,
    export,
    index,
    kernel,
    locate,
    sqrt,
)


class Fine(Grid2, periodic=(False, True)):
    u: "Field[Fine, Float32]"
    v: "Field[Fine, Float32]"
    state: "Field[Fine, UInt8]"
    new: "Field[Fine, UInt8]"


class Coarse(Grid2):
    u: "Field[Coarse, Float32]"


@kernel
def smooth(c: Row[Fine]) -> None:
    if index(c).x > 0:
        c.v = sqrt(c(0, -1).u) + sqrt(c(0, 1).u) + c(1, 2).u


@kernel
def prolong(c: Row[Fine]) -> None:
    c.v += locate(Coarse, index(c) // 2).u


@kernel
def spread(c: Row[Fine]) -> None:
    c.new = c(-1, 1).state + c(0, -1).state


KERNELS = smooth, prolong, spread


@pytest.mark.slow
def test_a_library_agrees_with_the_oracle_on_short_and_long_lines(tmp_path):
    example = cpu_store()
    example.add(Coarse, (2, 2))
    cells, module = example.add(Fine, (3, 3)), export.Module("shapes", example)
    for each in KERNELS:
        module.kernel(each.__name__, each, cells)
    library, rng = export.load(module.write(tmp_path)), np.random.default_rng(0)
    for shape in (70, 1), (9, 7), (6, 17), (4, 127), (3, 128), (3, 201):
        halved = tuple(n // 2 + 1 for n in shape)
        store, oracle = library.store({"Fine": shape, "Coarse": halved}, threads=3), Store("python")
        cells, _ = oracle.add(Fine, shape), oracle.add(Coarse, halved)
        for name, field in ("Fine.u", Fine.u), ("Fine.state", Fine.state), ("Coarse.u", Coarse.u):
            values = rng.integers(0, 99, oracle[field].shape).astype(oracle[field].dtype)
            store[name] = oracle[field] = values
        for each in KERNELS:
            store.run(each.__name__)
            each(cells)
        np.testing.assert_array_equal(store["Fine.v"], oracle[Fine.v])
        np.testing.assert_array_equal(store["Fine.new"], oracle[Fine.new])


@pytest.mark.slow
def test_a_library_serves_a_grid_of_one_axis_at_any_length(tmp_path):
    class Ring(Grid1, periodic=True):
        u: "Field[Ring, Float32]"
        v: "Field[Ring, Float32]"

    @kernel
    def step(c: Row[Ring]) -> None:
        c.v = c(-1).u + 2 * c(3).u + locate(Ring, index(c) // 2).u

    example = cpu_store()
    module = export.Module("ring", example)
    module.kernel("step", step, example.add(Ring, 3))
    library = export.load(module.write(tmp_path))
    for size in 1, 7, 127, 128, 5001:
        store, u = library.store({"Ring": size}, threads=3), np.arange(size) % 97
        store["Ring.u"] = u
        store.run("step")
        expected = np.roll(u, 1) + 2 * np.roll(u, -3) + u[np.arange(size) // 2]
        np.testing.assert_array_equal(store["Ring.v"], expected)
