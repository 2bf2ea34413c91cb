"""No two cells of one colour conflict, by brute force, for random offsets on random grids."""

import random

import numpy as np
import pytest
from support.grid_reads import GRIDS
from support.seeds import seeds

from relalg import Field, Int32, Store, sweep
from relalg.runtime import colouring


@pytest.mark.parametrize("seed", seeds(60))
def test_a_repeated_tile_is_a_colouring_of_the_whole_grid(seed, monkeypatch):
    rng, axes = random.Random(seed), 2 + (seed % 4 == 0) if seed % 60 < 45 else 1
    periodic = tuple(rng.random() < 0.6 for _ in range(axes))
    shape = tuple(rng.randint(1, 23 if axes < 3 else 9) for _ in range(axes))

    class Cells(GRIDS[axes], periodic=periodic): ...

    def offset():
        return tuple(rng.choice([-3, -1, -1, 0, 0, 0, 1, 1, 2]) for _ in range(axes))

    u = Field(Cells, Int32)
    reads = [[offset() for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(1, 3))]
    written = [offset()] * (seed % 2)

    def at(cell, path):
        for step in path:
            cell = cell(*step)
        return cell

    def body(c):
        u[at(c, written)] = sum(u[at(c, path)] for path in reads)

    def reached(path):
        cells, modes = np.indices(shape), ["wrap" if wraps else "clip" for wraps in periodic]
        for step in path:
            moved = [x + k for x, k in zip(cells, step, strict=True)]
            cells = np.unravel_index(np.ravel_multi_index(moved, shape, modes), shape)
        return np.ravel_multi_index(cells, shape).ravel()

    found, of_tiles = [], colouring._of_tiles
    monkeypatch.setattr(colouring, "_of_tiles", lambda *x: found.append(of_tiles(*x)) or found[0])
    sweep(body).order(Store("python").add(Cells, shape))
    alike = (found[0][:, None] == found[0]) & ~np.eye(len(found[0]), dtype=bool)
    for path in written, *reads:
        assert not (alike & (reached(written)[:, None] == reached(path))).any()
