"""Stencils on narrow fields, with short-circuit tests, against NumPy."""

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store
from support.grid_reads import GRIDS, shifted
from support.seeds import seeds

import relalg
from relalg import Field, Global, Int32, Row, index, kernel

SHAPES = [(70, 1), (33, 3), (9, 17), (7, 64), (5, 127), (4, 128), (6, 150), (3, 333), (1, 5000)]


@pytest.mark.parametrize("seed", seeds(9))
def test_narrow_fields_take_more_lanes_and_keep_to_their_rows(seed):
    rng, width = np.random.default_rng(seed), WIDTHS[2 - seed % 3]
    axes, name = int(rng.choice([2, 3])), rng.choice(["UInt8", "UInt8", "Int8", "Int16"])
    axes = 1 if seed % 9 >= 6 else axes
    periodic, kind = tuple(bool(x) for x in rng.random(axes) < 0.5), getattr(relalg, name)
    around = [tuple(offset) for offset in rng.integers(-2, 3, (6, axes)).tolist()]
    counts, burnt = seed % 4 == 3, Global(Int32, 0)

    class Cells(GRIDS[axes], periodic=periodic):
        state: "Field[Cells, kind]"
        new: "Field[Cells, kind]"

    @kernel
    def spread(c: Row[Cells]) -> None:
        if index(c)[-1] != 2 and all(c(*x).state < 7 or c.state == 1 for x in around[:2]):
            c.new += 1
        elif c.state > 5 or any(c(*x).state == 0 for x in around[2:]):
            c.new = c(*around[0]).state
            if counts:
                burnt.value += 1

    for shape in SHAPES:
        shape = shape[1:] if axes == 1 else (*rng.integers(1, 6, axes - 2).tolist(), *shape)
        store = cpu_store(width)
        cells, at = store.add(Cells, shape), np.indices(shape)
        state, new = rng.integers(0, 9, (2, *shape)).astype(name.lower())
        near = [shifted(state, offset, periodic) for offset in around]
        grows = (at[-1] != 2) & np.all([(x < 7) | (state == 1) for x in near[:2]], axis=0)
        burns = ~grows & ((state > 5) | np.any([x == 0 for x in near[2:]], axis=0))
        for chosen in (
            at[0] >= 0,
            at.sum(axis=0) % 2 == 0,
            rng.random(shape) < 0.98,
            at[-1] % 40 < 9,
        ):
            store[Cells.state], store[Cells.new], store[burnt] = state, new, 0
            spread(cells.where(chosen))
            wanted = np.where(burns & chosen, near[0], new + (grows & chosen))
            np.testing.assert_array_equal(store[Cells.new], wanted, f"{shape}")
            assert store[burnt] == counts * (burns & chosen).sum()
    lanes = width * (2 if name == "Int16" else 4)
    assert f" {lanes} lanes" in spread.explain(cells)
