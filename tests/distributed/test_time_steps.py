"""An integrator's stages see each other's values across ranks."""

from __future__ import annotations

import numpy as np

from relalg import Field, Float64, Global, Grid2, Row, Store, kernel
from relalg.integrators import State, runge_kutta


class Cells(Grid2, periodic=True):
    u: Field[Cells, Float64]
    v: Field[Cells, Float64]
    force: Field[Cells, Float64]


@kernel
def pull(c: Row[Cells], time: Global[Float64]) -> None:
    c.force = c(1, 0).u + c(-1, 0).u + c(0, 1).u + c(0, -1).u - 4 * c.u + time.value


def test_a_standing_wave(comm):
    store, time = Store(comm=comm), Global(Float64)
    cells = store.add(Cells, (12, 12))
    wave = np.sin(2 * np.pi * np.indices((12, 12)).sum(axis=0) / 12)
    store[Cells.u] = wave
    states = [State(Cells.u, Cells.v), State(Cells.v, Cells.force)]
    step = runge_kutta(store, states, lambda: pull(cells, time), 0.05, time=time)
    for _ in range(20):
        step.run()
    frequency = np.sqrt(8) * np.sin(np.pi / 12)
    np.testing.assert_allclose(store[Cells.u], wave * np.cos(frequency) + 1 / 6, atol=1e-7)
