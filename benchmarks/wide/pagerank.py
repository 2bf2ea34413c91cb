"""One PageRank iteration: 500,000 nodes with shuffled ids, 5 million edges, power-law degrees."""

import numba as nb
import numpy as np

from relalg import Field, Float32, Query, Relation, Row, Store, kernel

N, M, STEPS, TOL = 500_000, 5_000_000, 3, 2e-4
F = np.float32


class Pages(Relation):
    rank: "Field[Pages, Float32]"
    share: "Field[Pages, Float32]"
    split: "Field[Pages, Float32]"
    incoming: "Query[Pages, Links]" = Query(lambda e: e.head)


class Links(Relation):
    tail: "Field[Links, Row[Pages]]"
    head: "Field[Links, Row[Pages]]"


@kernel
def divide(p: Row[Pages]) -> None:
    p.share = p.rank * p.split


@kernel
def collect(p: Row[Pages]) -> None:
    p.rank = 0.15 + 0.85 * sum(e.tail.share for e in p.incoming)


def with_relalg(tail, head, split):
    store = Store()
    pages = store.add(Pages, N)
    store.add(Links, M)
    store[Links.tail], store[Links.head], store[Pages.split], store[Pages.rank] = (
        tail,
        head,
        split,
        1,
    )

    def step():
        divide(pages)
        collect(pages)

    return step, lambda: np.log(store[Pages.rank])


@nb.njit(parallel=True, fastmath=True)
def nb_step(rank, share, split, start, tail):
    for i in nb.prange(N):
        share[i] = rank[i] * split[i]
    for i in nb.prange(N):
        total = F(0)
        for e in range(start[i], start[i + 1]):
            total += share[tail[e]]
        rank[i] = F(0.15) + F(0.85) * total


def make():
    rng = np.random.default_rng(0)
    tail, head = (rng.permutation(N)[(N * rng.random(M) ** power).astype(int)] for power in (2, 3))
    split = (1 / np.maximum(np.bincount(tail, minlength=N), 1)).astype(F)
    start = np.r_[0, np.cumsum(np.bincount(head, minlength=N))].astype(np.uint32)
    state = np.ones(N, F), np.zeros(N, F), split, start, tail[np.argsort(head)].astype(np.uint32)
    return {
        "relalg": with_relalg(tail, head, split),
        "numba": (lambda: nb_step(*state), lambda: np.log(state[0])),
    }
