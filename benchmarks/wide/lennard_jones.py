"""Lennard-Jones liquid in a periodic box: 62,500 atoms, density 0.84, cutoff 2.5, cells rebuilt
each step.
"""

import itertools

import numba as nb
import numpy as np

from relalg import (
    Field,
    Grid3,
    Int32,
    Query,
    Relation,
    Row,
    Store,
    Vec3f,
    dot,
    floor,
    kernel,
    locate,
    rint,
)

K, CUT, DT, STEPS, TOL = 25, 2.5, 0.002, 1, 5e-4
N, L = 4 * K**3, 42.0
G = int(L / CUT)
F, U = np.float32, np.uint64


class Cells(Grid3, periodic=True):
    atoms: "Query[Cells, Atoms]" = Query(lambda a: a.cell)


class Atoms(Relation):
    pos: "Field[Atoms, Vec3f]"
    vel: "Field[Atoms, Vec3f]"
    cell: "Field[Atoms, Row[Cells]]"


@kernel
def drift(a: Row[Atoms]) -> None:
    x = a.pos + DT * a.vel
    a.pos = x - L * floor(x / L)
    a.cell = locate(Cells, floor(a.pos * (G / L)).astype(Int32))


@kernel
def kick(a: Row[Atoms]) -> None:
    for offset in itertools.product((-1, 0, 1), repeat=3):
        for b in a.cell(*offset).atoms:
            r = a.pos - b.pos
            r -= L * rint(r * (1 / L))
            d2 = dot(r, r)
            if a != b and d2 < CUT * CUT:
                s2 = 1 / d2
                s6 = s2 * s2 * s2
                a.vel += DT * 48 * s2 * s6 * (s6 - 0.5) * r


def with_relalg(pos, vel):
    store = Store()
    store.add(Cells, (G, G, G))
    atoms = store.add(Atoms, N)
    store[Atoms.pos], store[Atoms.vel] = pos, vel

    def step():
        drift(atoms)
        kick(atoms)

    return step, lambda: store[Atoms.vel]


@nb.njit(fastmath=True)
def nb_sort(pos, vel, key, start, order, x, y, z):
    start[:] = 0
    for i in range(N):
        c = 0
        for k in range(3):
            p = pos[i, k] + F(DT) * vel[i, k]
            pos[i, k] = p - F(L) * np.floor(p / F(L))
            c = c * G + min(int(pos[i, k] * F(G / L)), G - 1)
        key[i] = c
        start[c + 2] += 1
    for c in range(2, len(start)):
        start[c] += start[c - 1]
    for i in range(N):
        o = start[key[i] + 1]
        order[o], x[o], y[o], z[o] = i, pos[i, 0], pos[i, 1], pos[i, 2]
        start[key[i] + 1] += 1


@nb.njit(parallel=True, fastmath=True, error_model="numpy")
def nb_kick(vel, start, order, x, y, z, near):
    T = len(near)
    for t in nb.prange(T):
        px, py, pz = near[t, 0], near[t, 1], near[t, 2]
        for c in range(t * G**3 // T, (t + 1) * G**3 // T):
            n = 0  # the 27 cells' atoms are copied once for each cell, with their periodic shift
            for a in range(c // (G * G) - 1, c // (G * G) + 2):
                for b in range(c // G % G - 1, c // G % G + 2):
                    for d in range(c % G - 1, c % G + 2):
                        o = (a % G * G + b % G) * G + d % G
                        for j in range(U(start[o]), U(start[o + 1])):
                            px[U(n)], py[U(n)], pz[U(n)] = (
                                x[j] + F(a // G * L),
                                y[j] + F(b // G * L),
                                z[j] + F(d // G * L),
                            )
                            n += 1
            for i in range(start[c], start[c + 1]):
                fx = fy = fz = F(0)
                xi, yi, zi = x[i], y[i], z[i]
                for m in range(n):
                    dx, dy, dz = xi - px[m], yi - py[m], zi - pz[m]
                    d2 = dx * dx + dy * dy + dz * dz
                    s2 = F(1) / max(d2, F(1e-3))
                    s6 = s2 * s2 * s2
                    f = s2 * s6 * (s6 - F(0.5)) if (d2 < F(CUT * CUT)) & (d2 > F(0)) else F(0)
                    fx += f * dx
                    fy += f * dy
                    fz += f * dz
                p = order[i]
                vel[p, 0] += F(48 * DT) * fx
                vel[p, 1] += F(48 * DT) * fy
                vel[p, 2] += F(48 * DT) * fz


def with_numba(pos, vel):
    key, order, start = np.zeros(N, np.int32), np.zeros(N, np.int32), np.zeros(G**3 + 2, np.int32)
    xyz, near = [np.zeros(N, F) for _ in range(3)], np.zeros((nb.get_num_threads(), 3, 2000), F)

    def step():
        nb_sort(pos, vel, key, start, order, *xyz)
        nb_kick(vel, start, order, *xyz, near)

    return step, lambda: vel


def make():
    rng = np.random.default_rng(0)
    corners = np.stack(np.mgrid[:K, :K, :K], -1).reshape(-1, 1, 3)
    pos = (
        (corners + np.array([[0, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]])).reshape(
            -1, 3
        )
        + 0.25
    ) * (L / K)
    pos, vel = (pos + rng.uniform(-0.05, 0.05, (N, 3))).astype(F), rng.standard_normal((N, 3), F)
    return {"relalg": with_relalg(pos, vel), "numba": with_numba(pos.copy(), vel.copy())}
