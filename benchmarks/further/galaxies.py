"""Cosmology: the distances between all pairs of 3,000 galaxies and 5,000 random points, counted in
40 bins.
"""

from typing import Literal

import numba as nb
import numpy as np

from relalg import Array, Field, Global, Int32, Int64, Relation, Row, Store, Vec3f, join, length

GALAXIES, RANDOMS, BINS, REACH, STEPS, CHECK_STEPS = 3000, 5000, 40, 0.4, 2, 1
TOL = 1e-4  # rounding decides the bin of a pair at its edge
F = np.float32


class Galaxies(Relation):
    pos: "Field[Galaxies, Vec3f]"


class Randoms(Relation):
    pos: "Field[Randoms, Vec3f]"


pairs = Global(Array[Literal[40], Int64])


@join
def count(g: Row[Galaxies], r: Row[Randoms]) -> None:
    scaled = length(g.pos - r.pos) * (BINS / REACH)
    if scaled < BINS:
        pairs.value[Int32(scaled)] += 1


def with_relalg(ours, theirs):
    store = Store()
    galaxies, randoms = store.add(Galaxies, GALAXIES), store.add(Randoms, RANDOMS)
    store[Galaxies.pos], store[Randoms.pos] = ours, theirs

    def step():
        store[pairs] = np.zeros(BINS, np.int64)
        count(galaxies, randoms)

    return step, lambda: store[pairs]


@nb.njit(fastmath=True)
def count_some(ours, x, y, z, counts):
    bins = np.empty(RANDOMS, np.uint32)
    for i in range(len(ours)):
        a, b, c = ours[i, 0], ours[i, 1], ours[i, 2]
        for j in range(RANDOMS):  # this loop vectorises, and the next has no branch
            d2 = (x[j] - a) * (x[j] - a) + (y[j] - b) * (y[j] - b) + (z[j] - c) * (z[j] - c)
            bins[j] = np.int32(min(np.sqrt(d2) * F(BINS / REACH), F(BINS)))
        for j in range(0, RANDOMS, 8):  # eight copies, so that no count waits for the last
            for copy in range(8):
                counts[copy, bins[j + copy]] += 1


@nb.njit(parallel=True)
def nb_step(ours, x, y, z, counts):
    T = len(counts)
    for t in nb.prange(T):
        counts[t] = 0
        count_some(ours[t * GALAXIES // T : (t + 1) * GALAXIES // T], x, y, z, counts[t])


def with_numba(ours, theirs):
    axes, counts = theirs.T.copy(), np.zeros((nb.get_num_threads(), 8, BINS + 8), np.int64)
    return lambda: nb_step(ours, *axes, counts), lambda: counts.sum((0, 1))[:BINS]


def make():
    rng = np.random.default_rng(0)
    data = rng.random((GALAXIES, 3), F), rng.random((RANDOMS, 3), F)
    return {"relalg": with_relalg(*data), "numba": with_numba(*data)}
