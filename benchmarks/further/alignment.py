"""Genomics: Smith-Waterman scores of 20,000 pairs of reads, each of 50 bases."""

from typing import Literal

import numba as nb
import numpy as np

from relalg import Array, Field, Int32, Relation, Row, Store, UInt8, Vec, kernel

N, L, MATCH, MISMATCH, GAP, STEPS, CHECK_STEPS, TOL = 20_000, 50, 2, -1, 2, 2, 1, 0
LANES, W = 160, np.int32
Read = Array[Literal[50], UInt8]


class Pairs(Relation):
    a: "Field[Pairs, Read]"
    b: "Field[Pairs, Read]"
    score: "Field[Pairs, Int32]"


@kernel
def align(p: Row[Pairs]) -> None:
    above, best = Vec[Literal[50], Int32](0), Int32(0)
    for i in range(L):
        left = corner = Int32(0)
        for j in range(L):
            paired = corner + (MATCH if p.a[i] == p.b[j] else MISMATCH)
            corner = above[j]
            left = max(0, paired, corner - GAP, left - GAP)
            above[j], best = left, max(best, left)
    p.score = best


def with_relalg(a, b):
    store = Store()
    pairs = store.add(Pairs, N)
    store[Pairs.a], store[Pairs.b] = a, b
    return lambda: align(pairs), lambda: store[Pairs.score]


@nb.njit
def align_tile(a, b, out):  # the last axis runs over 160 pairs, so that LLVM vectorises along it
    above, best = np.zeros((L, LANES), W), np.zeros(LANES, W)
    left, corner = np.empty(LANES, W), np.empty(LANES, W)
    for i in range(L):
        left[:], corner[:] = 0, 0
        for j in range(L):
            for n in range(LANES):
                paired = W(corner[n] + (W(MATCH) if a[i, n] == b[j, n] else W(MISMATCH)))
                corner[n] = up = above[j, n]
                above[j, n] = left[n] = score = max(W(0), paired, W(max(up, left[n]) - W(GAP)))
                best[n] = max(best[n], score)
    out[:] = best


@nb.njit(parallel=True)
def nb_step(a, b, score):
    for tile in nb.prange(len(a)):
        align_tile(a[tile], b[tile], score[tile])


def with_numba(a, b):
    a, b = (x.reshape(-1, LANES, L).transpose(0, 2, 1).copy() for x in (a, b))
    score = np.zeros((len(a), LANES), W)
    return lambda: nb_step(a, b, score), score.ravel


def make():
    a, b = np.random.default_rng(0).integers(0, 4, (2, N, L), np.uint8)
    return {"relalg": with_relalg(a, b), "numba": with_numba(a, b)}
