"""Escape counts of a 1024 x 1024 view of the Mandelbrot set, at most 256 turns: a divergent while
loop.
"""

import numba as nb
import numpy as np
import taichi as ti

from relalg import Field, Float32, Grid2, Int32, Row, Store, index, kernel

N, LIMIT, X0, Y0, STEP = 1024, 256, -2.0, -1.25, 2.5 / 1024
STEPS, CHECK_STEPS, OUTLIERS = 1, 1, 0.005  # the border is chaotic, so fused multiply-adds show
F = np.float32


class Pixels(Grid2):
    count: "Field[Pixels, Int32]"


@kernel
def escape(p: Row[Pixels]) -> None:
    cx, cy = X0 + STEP * Float32(index(p).x), Y0 + STEP * Float32(index(p).y)
    x, y, n = Float32(0), Float32(0), Int32(0)
    while n < LIMIT and x * x + y * y < 4:
        x, y = x * x - y * y + cx, 2 * x * y + cy
        n += 1
    p.count = n


def with_relalg():
    store = Store()
    pixels = store.add(Pixels, (N, N))
    return lambda: escape(pixels), lambda: store[Pixels.count]


@nb.njit(parallel=True, fastmath=True)
def nb_step(out, T):
    for t in nb.prange(T):
        for i in range(t, N, T):  # lines are dealt out in turn, to balance the threads
            for j in range(N):
                cx, cy = F(X0) + F(STEP) * F(i), F(Y0) + F(STEP) * F(j)
                x, y, n = F(0), F(0), 0
                while n < LIMIT and x * x + y * y < F(4):
                    x, y = x * x - y * y + cx, F(2) * x * y + cy
                    n += 1
                out[i, j] = n


def with_taichi():
    ti.init(arch=ti.cpu, offline_cache=False, log_level=ti.ERROR)
    out = ti.field(ti.i32, (N, N))

    @ti.kernel
    def go():
        for i, j in out:
            cx, cy, x, y, n = X0 + STEP * i, Y0 + STEP * j, 0.0, 0.0, 0
            while n < LIMIT and x * x + y * y < 4:
                x, y = x * x - y * y + cx, 2 * x * y + cy
                n += 1
            out[i, j] = n

    return lambda: (go(), ti.sync()), out.to_numpy


def make():
    out, T = np.zeros((N, N), np.int32), nb.get_num_threads()
    return {
        "relalg": with_relalg(),
        "numba": (lambda: nb_step(out, T), lambda: out),
        "taichi": with_taichi(),
    }
