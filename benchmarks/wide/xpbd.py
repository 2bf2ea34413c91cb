"""XPBD cloth, 256 x 256, stretch and shear constraints, 10 coloured Gauss-Seidel sweeps a step."""

import numba as nb
import numpy as np

from relalg import Field, Float32, Graph, Relation, Row, Store, Vec3f, kernel, length

M, DT, ALPHA, SWEEPS, STEPS, TOL = 256, 1 / 60, 1e-2, 10, 2, 1e-4
F = np.float32


class Knots(Relation):
    pos: "Field[Knots, Vec3f]"
    old: "Field[Knots, Vec3f]"
    w: "Field[Knots, Float32]"


class Links(Relation):
    a: "Field[Links, Row[Knots]]"
    b: "Field[Links, Row[Knots]]"
    rest: "Field[Links, Float32]"
    lam: "Field[Links, Float32]"
    push: "Field[Links, Vec3f]"


@kernel
def predict(k: Row[Knots]) -> None:
    k.pos, k.old = 2 * k.pos - k.old + Vec3f(0, -9.8 * DT * DT, 0) * k.w, k.pos


@kernel
def reset(e: Row[Links]) -> None:
    e.lam = 0


@kernel
def solve(e: Row[Links]) -> None:
    r = e.a.pos - e.b.pos
    d = length(r)
    dl = (e.rest - d - ALPHA * e.lam) / (e.a.w + e.b.w + ALPHA)
    e.lam += dl
    e.push = r * (dl / d)


@kernel
def apply(e: Row[Links]) -> None:
    e.a.pos += e.a.w * e.push
    e.b.pos -= e.b.w * e.push


def with_relalg(pos, w, ends, rest, colour):
    store = Store()
    knots, links = store.add(Knots, len(pos)), store.add(Links, len(ends))
    store[Knots.pos], store[Knots.old], store[Knots.w] = pos, pos, w
    store[Links.a], store[Links.b], store[Links.rest] = ends[:, 0], ends[:, 1], rest
    graph = Graph(store)
    batches = [links.where(colour == c) for c in range(colour.max() + 1)]
    graph.call(predict, knots)
    graph.call(reset, links)
    with graph.repeat(SWEEPS):
        for batch in batches:
            graph.call(solve, batch)
            graph.call(apply, batch)
    return graph.run, lambda: store[Knots.pos]


@nb.njit(parallel=True, fastmath=True, error_model="numpy")
def nb_step(x, old, ends, rest, lam, start):  # x is (n, 4): a position and an inverse mass
    for i in nb.prange(len(x)):
        for k in range(3):
            x[i, k], old[i, k] = (
                F(2) * x[i, k] - old[i, k] + (F(-9.8 * DT * DT) * x[i, 3] if k == 1 else F(0)),
                x[i, k],
            )
    lam[:] = 0
    for _ in range(SWEEPS):
        for c in range(len(start) - 1):
            for e in nb.prange(start[c], start[c + 1]):
                a, b = ends[e, 0], ends[e, 1]
                r0, r1, r2, wa, wb = (
                    x[a, 0] - x[b, 0],
                    x[a, 1] - x[b, 1],
                    x[a, 2] - x[b, 2],
                    x[a, 3],
                    x[b, 3],
                )
                d = np.sqrt(r0 * r0 + r1 * r1 + r2 * r2)
                dl = (rest[e] - d - F(ALPHA) * lam[e]) / (wa + wb + F(ALPHA))
                lam[e] += dl
                s = dl / d
                x[a, 0] += wa * s * r0
                x[a, 1] += wa * s * r1
                x[a, 2] += wa * s * r2
                x[b, 0] -= wb * s * r0
                x[b, 1] -= wb * s * r1
                x[b, 2] -= wb * s * r2


def make():
    i, j = np.mgrid[:M, :M]
    ids, rng = i * M + j, np.random.default_rng(0)
    pos = (
        ((np.stack([i, 0 * i, j], -1) + rng.uniform(-0.2, 0.2, (M, M, 3))) / M)
        .reshape(-1, 3)
        .astype(F)
    )
    w = np.ones(M * M, F)
    w[[0, M - 1]] = 0
    parts = []
    for a, b, parity, d in [
        (ids[:-1], ids[1:], i[:-1], 1),
        (ids[:, :-1], ids[:, 1:], j[:, :-1], 1),
        (ids[:-1, :-1], ids[1:, 1:], i[:-1, :-1], 2**0.5),
        (ids[:-1, 1:], ids[1:, :-1], i[:-1, 1:], 2**0.5),
    ]:
        parts += [(np.stack([a[parity % 2 == p], b[parity % 2 == p]], -1), d / M) for p in (0, 1)]
    sizes = [len(p) for p, _ in parts]
    ends, rest = (
        np.concatenate([p for p, _ in parts]).astype(np.uint32),
        np.repeat([d for _, d in parts], sizes).astype(F),
    )
    state = (
        np.c_[pos, w].astype(F),
        pos.copy(),
        ends,
        rest,
        np.zeros_like(rest),
        np.r_[0, np.cumsum(sizes)],
    )
    return {
        "relalg": with_relalg(pos, w, ends, rest, np.repeat(np.arange(8), sizes)),
        "numba": (lambda: nb_step(*state), lambda: state[0][:, :3]),
    }
