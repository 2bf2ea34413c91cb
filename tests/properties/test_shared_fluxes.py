"""Costly expressions that neighbours along a line share, against NumPy, to the bit."""

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store
from support.grid_reads import shifted
from support.seeds import seeds

import relalg
from relalg import Field, Grid2, Row, index, kernel


def flux(read, sqrt, rate, line, place, gap):
    """It has no product, which a device might fuse with a sum."""
    left, right = read(line, place), read(0, place + gap)
    return (sqrt(left) - right / rate) / (sqrt(right) + left)


@pytest.mark.parametrize("seed", seeds(9))
def test_a_shared_flux_is_the_one_that_each_cell_would_compute(seed):
    rng, width = np.random.default_rng(seed), WIDTHS[2 - seed % 3]
    kind, periodic = [relalg.Float32, relalg.Float64][seed % 2], (False, bool(rng.integers(2)))
    line, gap, first = rng.integers(-1, 2, 3).tolist()
    places = [first, first + int(rng.integers(1, 3)), int(rng.choice([-5, -2, 0, 1, 3]))]
    layout, floor = rng.choice(["soa", "soa", "aos", "blocks"]), rng.choice([0.0, 1.9, 1.99])

    class Cells(Grid2, periodic=periodic):
        u: "Field[Cells, relalg.Vec2[kind]]"
        v: "Field[Cells, kind]"

    def total(read, sqrt, rate):
        a, b, c = (flux(read, sqrt, rate, line, place, gap) for place in places)
        return a - b + c

    @kernel
    def advance(c: Row[Cells], rate: kind) -> None:
        if index(c).x != 1 and c.u.x > float(floor):
            c.v = total(lambda *at: c(*at).u.y, relalg.sqrt, rate)

    for shape in (3, 128), (4, 150), (2, 700):
        store, at = cpu_store(width), np.indices(shape)
        cells = store.add(Cells, shape)
        store.pin_layout(Cells.u, str(layout))
        store[Cells.u] = u = rng.uniform(1, 2, (*shape, 2)).astype(store[Cells.v].dtype)
        wanted = total(lambda *x, u=u: shifted(u[..., 1], x, periodic), np.sqrt, 3)
        for chosen in at[0] >= 0, rng.random(shape) < 0.99, at[1] % 100 < 60:
            store[Cells.v] = 0
            advance(cells.where(chosen), 3)
            runs = chosen & (at[0] != 1) & (u[..., 0] > u.dtype.type(floor))
            np.testing.assert_array_equal(store[Cells.v], np.where(runs, wanted, 0))
