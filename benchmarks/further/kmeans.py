"""Machine learning: one step of k-means, for 400,000 points in 10 dimensions and 24 centres."""

from typing import Literal

import numba as nb
import numpy as np

from relalg import Array, Field, Float32, Global, Int32, Relation, Row, Store, Vec, dot, kernel

N, D, K, STEPS, TOL = 400_000, 10, 24, 3, 1e-3
F, TILE = np.float32, 250
Point = Vec[Literal[10], Float32]


class Points(Relation):
    x: "Field[Points, Point]"
    label: "Field[Points, Int32]"


centres = Global(Array[Literal[24], Point])
sums = Global(Array[Literal[24], Point])
counts = Global(Array[Literal[24], Int32])


@kernel
def assign(p: Row[Points]) -> None:
    best, least = Int32(0), Float32(np.inf)
    for k in range(K):
        d = p.x - centres.value[k]
        if dot(d, d) < least:
            best, least = Int32(k), dot(d, d)
    p.label = best
    sums.value[best] += p.x
    counts.value[best] += 1


def with_relalg(x):
    store = Store()
    points = store.add(Points, N)
    store[Points.x], store[centres] = x, x[:K]

    def step():
        store[sums], store[counts] = np.zeros((K, D), F), np.zeros(K, np.int32)
        assign(points)
        store[centres] = np.asarray(store[sums]) / np.asarray(store[counts], F)[:, None]

    return step, lambda: store[centres]


@nb.njit(fastmath=True)
def assign_tiles(x, label, at, totals, lo, hi):  # x is [tile, axis, point], to vectorise
    least = np.empty(TILE, F)
    for tile in range(lo, hi):
        points, best = x[tile], label[tile]
        least[:] = F(1e30)
        for k in range(K):
            for i in range(TILE):
                distance = F(0)
                for a in range(D):
                    d = points[a, i] - at[k, a]
                    distance += d * d
                is_nearer = distance < least[i]
                best[i] = np.int32(k) if is_nearer else best[i]
                least[i] = distance if is_nearer else least[i]
        for i in range(TILE):
            total = totals[np.uint32(best[i])]
            for a in range(D):
                total[a] += points[a, i]
            total[D] += F(1)


@nb.njit(parallel=True)
def nb_step(x, label, at, totals):
    T, tiles = len(totals), len(x)
    for t in nb.prange(T):
        assign_tiles(x, label, at, totals[t], t * tiles // T, (t + 1) * tiles // T)


def with_numba(x):
    at, tiles = x[:K].copy(), x.reshape(-1, TILE, D).transpose(0, 2, 1).copy()
    label = np.zeros((len(tiles), TILE), np.int32)

    def step():
        totals = np.zeros((nb.get_num_threads(), K + 2, 16), F)
        nb_step(tiles, label, at, totals)
        total = totals.sum(0)[:K]
        at[:] = total[:, :D] / total[:, D : D + 1]

    return step, lambda: at


def make():
    rng = np.random.default_rng(0)
    x = (2 * rng.normal(size=(K, D))[rng.integers(K, size=N)] + rng.normal(size=(N, D))).astype(F)
    return {"relalg": with_relalg(x), "numba": with_numba(x)}
