"""A whole breadth-first search: 200,000 nodes, 2 million edges, power-law degrees.

relalg scans all the nodes at each level; Numba uses a queue, on one thread.
"""

import numba as nb
import numpy as np

from relalg import Field, Global, Int32, Query, Relation, Row, Store, kernel, minimum, row_id

N, M, FAR, STEPS, CHECK_STEPS, TOL = 200_000, 2_000_000, 1000, 2, 1, 0


class Nodes(Relation):
    depth: "Field[Nodes, Int32]"
    offer: "Field[Nodes, Int32]"
    out: "Query[Nodes, Links]" = Query(lambda e: e.tail)


class Links(Relation):
    tail: "Field[Links, Row[Nodes]]"
    head: "Field[Links, Row[Nodes]]"


level, found = Global(Int32), Global(Int32)


@kernel
def begin(n: Row[Nodes], root: int) -> None:
    n.depth = n.offer = 0 if row_id(n) == root else FAR


@kernel
def expand(n: Row[Nodes]) -> None:
    if n.depth == level.value:
        for e in n.out:
            e.head.offer = minimum(e.head.offer, level.value + 1)


@kernel
def accept(n: Row[Nodes]) -> None:
    if n.offer < n.depth:
        n.depth = n.offer
        found.value += 1


def with_relalg(tail, head, root):
    store = Store()
    nodes = store.add(Nodes, N)
    store.add(Links, M)
    store[Links.tail], store[Links.head] = tail, head

    def step():
        begin(nodes, root)
        for depth in range(FAR):
            store[level], store[found] = depth, 0
            expand(nodes)
            accept(nodes)
            if not store[found]:
                break

    return step, lambda: store[Nodes.depth]


@nb.njit
def nb_step(start, head, root, depth, queue):
    depth[:] = FAR
    depth[root], queue[0], at, end = 0, root, 0, 1
    while at < end:
        n = queue[at]
        at += 1
        for e in range(start[n], start[n + 1]):
            if depth[head[e]] == FAR:
                depth[head[e]], queue[end] = depth[n] + 1, head[e]
                end += 1


def make():
    rng = np.random.default_rng(0)
    tail, head = (rng.permutation(N)[(N * rng.random(M) ** 2).astype(int)] for _ in range(2))
    start, root = (
        np.r_[0, np.cumsum(np.bincount(tail, minlength=N))].astype(np.uint32),
        int(tail[0]),
    )
    state = (
        start,
        head[np.argsort(tail)].astype(np.uint32),
        root,
        np.zeros(N, np.int32),
        np.zeros(N, np.uint32),
    )
    return {
        "relalg": with_relalg(tail, head, root),
        "numba": (lambda: nb_step(*state), lambda: state[3]),
    }
