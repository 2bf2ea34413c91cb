"""One kernel serves grids and particles of either dimension and precision."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
import pytest
from support.domains import grid_schema

from relalg import FieldOf, Float32, Float64, Real, Row, Store, Vec, kernel
from relalg.domains import grid, particles

D = TypeVar("D", bound=int)
S = TypeVar("S", bound=Real)


@kernel
def deposit(
    p: Row[particles.ParticlesN[grid.CellsN[D, Real], D, S]],
    box: grid.GridIn[D],
    mass: FieldOf[grid.CellsN[D, Real], S],
) -> None:
    box.scatter(mass, p.pos + Vec[D, S](0.5), 1.0)


@pytest.mark.parametrize(("axes", "real"), [(2, Float64), (3, Float32)])
def test_one_kernel_deposits_on_any_grid(axes, real):
    store, schema = Store(), grid_schema(axes, real=real)

    class Dust(getattr(particles, f"Particles{axes}")[schema[0], real]):
        pass

    box = grid.Grid(store, schema, (3,) * axes)
    deposit(particles.Cloud(store, Dust, box, [[0.5] * axes]).particles, box, schema[0].q)
    expected = np.pad(np.full((2,) * axes, 0.5**axes), (0, 1))
    np.testing.assert_array_equal(store[schema[0].q], expected)
