"""Plasma physics: pushing 2 million electrons through the field on a periodic 200 x 150 grid, and
depositing their charge, by cloud-in-cell weights.
"""

import numba as nb
import numpy as np

from relalg import Field, Float32, Grid2, Int32, Relation, Row, Store, Vec2f, floor, kernel, locate

N, NX, NY, DT, STEPS, TOL = 2_000_000, 200, 150, 0.1, 2, 1e-3
F, U = np.float32, np.uint64


class Nodes(Grid2, periodic=True):
    E: "Field[Nodes, Vec2f]"
    charge: "Field[Nodes, Float32]"


class Electrons(Relation):
    pos: "Field[Electrons, Vec2f]"
    vel: "Field[Electrons, Vec2f]"


def cloud(pos):
    corner, f = locate(Nodes, floor(pos).astype(Int32)), pos - floor(pos)
    return [
        (corner(i, j), (f.x if i else 1 - f.x) * (f.y if j else 1 - f.y))
        for i in (0, 1)
        for j in (0, 1)
    ]


@kernel
def push(e: Row[Electrons]) -> None:
    for node, weight in cloud(e.pos):
        e.vel -= DT * weight * node.E
    box, pos = Vec2f(NX, NY), e.pos + DT * e.vel
    e.pos = pos - box * floor(pos / box)
    for node, weight in cloud(e.pos):
        node.charge += weight


def with_relalg(pos, vel, E):
    store = Store()
    store.add(Nodes, (NX, NY))
    electrons = store.add(Electrons, N)
    store[Electrons.pos], store[Electrons.vel], store[Nodes.E] = pos, vel, E

    def step():
        store[Nodes.charge] = 0
        push(electrons)

    return step, lambda: store[Nodes.charge]


P = NY + 2  # the grids have two ghost lines and columns, so that no index wraps


@nb.njit(inline="always")
def corner(x, y):
    i, j = np.int32(x), np.int32(y)
    return i * P + j, x - F(i), y - F(j)


@nb.njit(inline="always")
def between(E, o, f, g):
    near, far = E[U(o)], E[U(o + P)]
    near, far = near + g * (E[U(o + 1)] - near), far + g * (E[U(o + P + 1)] - far)
    return near + f * (far - near)


@nb.njit(fastmath=True)
def push_some(x, y, u, v, Ex, Ey, charge):
    for n in range(len(x)):
        o, f, g = corner(x[n], y[n])
        u[n] -= F(DT) * between(Ex, o, f, g)
        v[n] -= F(DT) * between(Ey, o, f, g)
    for n in range(len(x)):
        a, b = x[n] + F(DT) * u[n], y[n] + F(DT) * v[n]
        x[n] = max(a - F(NX) * np.floor(a * F(1 / NX)), F(0))
        y[n] = max(b - F(NY) * np.floor(b * F(1 / NY)), F(0))
    for n in range(len(x)):
        o, f, g = corner(x[n], y[n])
        charge[U(o)] += (F(1) - f) * (F(1) - g)
        charge[U(o + 1)] += (F(1) - f) * g
        charge[U(o + P)] += f * (F(1) - g)
        charge[U(o + P + 1)] += f * g


@nb.njit(parallel=True)
def nb_step(x, y, u, v, Ex, Ey, charges):
    T = len(charges)
    for t in nb.prange(T):
        charges[t] = 0
        for lo in range(t * N // T, (t + 1) * N // T, 1024):
            hi = min(lo + 1024, (t + 1) * N // T)
            push_some(x[lo:hi], y[lo:hi], u[lo:hi], v[lo:hi], Ex, Ey, charges[t])


def with_numba(pos, vel, E):
    padded = np.pad(E, ((0, 2), (0, 2), (0, 0)), "wrap")
    state = [a[..., k].flatten() for a in (pos, vel, padded) for k in (0, 1)]
    charges, charge = np.zeros((nb.get_num_threads(), (NX + 2) * P), F), np.zeros((NX + 2, P), F)

    def step():
        nb_step(*state, charges)
        charges.sum(0, out=charge.reshape(-1))
        charge[:2] += charge[NX:]
        charge[:, :2] += charge[:, NY:]

    return step, lambda: charge[:NX, :NY]


def make():
    rng = np.random.default_rng(0)
    pos = rng.random((N, 2), F) * np.array([NX, NY], F)
    data = pos, rng.standard_normal((N, 2), F), rng.standard_normal((NX, NY, 2), F)
    return {"relalg": with_relalg(*data), "numba": with_numba(*data)}
