"""Weakly compressible SPH in a box: 100,000 particles, about 30 neighbours each, searched anew each
step.
"""

import numba as nb
import numpy as np

from relalg import (
    Field,
    Float32,
    Int32,
    Relation,
    Row,
    SpatialHash,
    Store,
    Vec3f,
    clamp,
    dot,
    floor,
    join,
    kernel,
    maximum,
    sqrt,
)

N, H, DT, STIFF, VISC, REST, STEPS, TOL = 100_000, 1.0, 0.01, 20.0, 0.05, 3.0, 2, 2e-4
G = 28  # the box is G cells of width H across
F, U = np.float32, np.uint64


class Drops(Relation):
    pos: "Field[Drops, Vec3f]"
    vel: "Field[Drops, Vec3f]"
    acc: "Field[Drops, Vec3f]"
    rho: "Field[Drops, Float32]"
    load: "Field[Drops, Float32]"  # pressure over density squared


@join
def density(a: Row[Drops], b: Row[Drops]) -> None:
    r = a.pos - b.pos
    q = H * H - dot(r, r)
    if a != b and q > 0:
        a.rho += q * q * q
        b.rho += q * q * q


@kernel
def pressure(p: Row[Drops]) -> None:
    p.load = STIFF * maximum(p.rho - REST, 0) / (p.rho * p.rho)


@join
def forces(a: Row[Drops], b: Row[Drops]) -> None:
    r = a.pos - b.pos
    d2 = dot(r, r)
    if a != b and d2 < H * H:
        d = sqrt(d2 + 1e-12)
        f = (a.load + b.load) * (H - d) * (H - d) / d * r + VISC * (H - d) * (b.vel - a.vel)
        a.acc += f
        b.acc -= f


@kernel
def move(p: Row[Drops]) -> None:
    p.vel += DT * (p.acc + Vec3f(0, -0.1, 0))
    p.pos = clamp(p.pos + DT * p.vel, 0.0, G * H - 0.01)
    p.acc, p.rho = Vec3f(0), H**6


def cell(p):
    return floor(p.pos / H).astype(Int32)


def with_relalg(pos):
    store = Store()
    drops = store.add(Drops, N)
    store[Drops.pos], store[Drops.rho] = pos, H**6
    own, near = SpatialHash(cell), SpatialHash(lambda p: (cell(p) - 1, cell(p) + 1))
    find_density, find_forces = density.using(own, near), forces.using(own, near)

    def step():
        find_density(drops, drops)
        pressure(drops)
        find_forces(drops, drops)
        move(drops)

    return step, lambda: store[Drops.vel]


# Numba: a counting sort into cells, then one vectorised run of candidates for each particle.
# It does each pair twice.
C = G + 2


@nb.njit(fastmath=True)
def nb_sort(pos, key, start, order):
    start[:] = 0
    for i in range(N):
        key[i] = (
            ((int(pos[i, 0] / H) + 1) * C + int(pos[i, 1] / H) + 1) * C + int(pos[i, 2] / H) + 1
        )
        start[key[i] + 2] += 1
    for c in range(2, len(start)):
        start[c] += start[c - 1]
    for i in range(N):
        order[start[key[i] + 1]] = i
        start[key[i] + 1] += 1


@nb.njit(fastmath=True)
def collect(c, start, s, near, columns):  # copies the 27 cells' particles, once for each cell
    n = U(0)
    for a in range(-1, 2):
        for b in range(-1, 2):
            o = c + (a * C + b) * C
            for j in range(U(start[o - 1]), U(start[o + 2])):
                for k in range(columns):
                    near[k, n] = s[j, k]
                n += U(1)
    padded = (n + U(31)) // U(32) * U(32)
    for j in range(n, padded):
        near[0, j] = F(-100)
    return padded


@nb.njit(fastmath=True, error_model="numpy")
def nb_density(start, s, near, lo, hi):
    for c in range(lo, hi):
        if start[c] < start[c + 1]:
            n = collect(c, start, s, near, 3)
            for i in range(start[c], start[c + 1]):
                rho, x, y, z = F(0), s[i, 0], s[i, 1], s[i, 2]
                for j in range(n):
                    dx, dy, dz = x - near[0, j], y - near[1, j], z - near[2, j]
                    q = max(F(H * H) - (dx * dx + dy * dy + dz * dz), F(0))
                    rho += q * q * q
                s[i, 6] = F(STIFF) * max(rho - F(REST), F(0)) / (rho * rho)


@nb.njit(fastmath=True, error_model="numpy")
def nb_forces(pos, vel, start, order, s, near, lo, hi):
    for c in range(lo, hi):
        if start[c] < start[c + 1]:
            n = collect(c, start, s, near, 7)
            for i in range(start[c], start[c + 1]):
                x, y, z, u, v, w, load, p = (
                    s[i, 0],
                    s[i, 1],
                    s[i, 2],
                    s[i, 3],
                    s[i, 4],
                    s[i, 5],
                    s[i, 6],
                    order[i],
                )
                ax, ay, az = F(0), F(-0.1), F(0)
                for j in range(n):
                    dx, dy, dz = x - near[0, j], y - near[1, j], z - near[2, j]
                    d = np.sqrt(dx * dx + dy * dy + dz * dz + F(1e-12))
                    q = max(F(H) - d, F(0))
                    f, g = (load + near[6, j]) * q * q / d, F(VISC) * q
                    ax += f * dx + g * (near[3, j] - u)
                    ay += f * dy + g * (near[4, j] - v)
                    az += f * dz + g * (near[5, j] - w)
                vel[p, 0] += F(DT) * ax
                vel[p, 1] += F(DT) * ay
                vel[p, 2] += F(DT) * az
                for k in range(3):
                    pos[p, k] = min(max(pos[p, k] + F(DT) * vel[p, k], F(0)), F(G * H - 0.01))


@nb.njit(parallel=True)
def nb_step(pos, vel, start, order, s, near):
    T = len(near)
    for i in nb.prange(N):
        for k in range(3):
            s[i, k], s[i, k + 3] = pos[order[i], k], vel[order[i], k]
    for t in nb.prange(T):  # slabs of cells are dealt out in turn
        for slab in range(np.int64(t), C, T):
            nb_density(start, s, near[t], slab * C * C, (slab + 1) * C * C)
    for t in nb.prange(T):
        for slab in range(np.int64(t), C, T):
            nb_forces(pos, vel, start, order, s, near[t], slab * C * C, (slab + 1) * C * C)


def with_numba(pos):
    pos, vel = pos.copy(), np.zeros((N, 3), F)
    key, order, start = np.zeros(N, np.int32), np.zeros(N, np.int32), np.zeros(C**3 + 2, np.int32)
    work = np.zeros((N, 8), F), np.zeros((nb.get_num_threads(), 7, 4000), F)

    def step():
        nb_sort(pos, key, start, order)
        nb_step(pos, vel, start, order, *work)

    return step, lambda: vel


def make():
    rng = np.random.default_rng(0)
    lattice = np.stack(np.mgrid[:50, :40, :50], -1).reshape(-1, 3)
    pos = (1 + 0.5 * (lattice + rng.uniform(-0.3, 0.3, (N, 3)))).astype(F)
    return {"relalg": with_relalg(pos), "numba": with_numba(pos)}
