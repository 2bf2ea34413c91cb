"""Medical imaging: back-projecting 180 views of 740 detectors onto 500 x 500 pixels."""

import numba as nb
import numpy as np

from relalg import Field, Float32, Grid2, Int32, Row, Store, Vec2i, floor, index, kernel, locate

N, VIEWS, DETECTORS, STEPS, CHECK_STEPS = 500, 180, 740, 1, 1
F, U = np.float32, np.uint64
ANGLES = np.arange(VIEWS) * np.pi / VIEWS
COS, SIN = np.cos(ANGLES).astype(F), np.sin(ANGLES).astype(F)


class Rays(Grid2):
    signal: "Field[Rays, Float32]"


class Pixels(Grid2):
    density: "Field[Pixels, Float32]"


@kernel
def back_project(p: Row[Pixels]) -> None:
    x, y = Float32(index(p).x) - N / 2, Float32(index(p).y) - N / 2
    total = Float32(0)
    for view in range(VIEWS):
        at = x * COS[view] + y * SIN[view] + DETECTORS / 2
        ray, share = locate(Rays, Vec2i(view, Int32(floor(at)))), at - floor(at)
        total += ray.signal + share * (ray(0, 1).signal - ray.signal)
    p.density = total


def with_relalg(signal):
    store = Store()
    store.add(Rays, signal.shape)
    pixels = store.add(Pixels, (N, N))
    store[Rays.signal] = signal
    return lambda: back_project(pixels), lambda: store[Pixels.density]


@nb.njit(fastmath=True)
def project_line(signal, total, x):  # every pixel lies within the detectors, so none is clamped
    rays, share, pairs = np.empty(N, np.uint32), np.empty(N, F), np.empty((N, 2), F)
    total[:] = 0
    for view in range(VIEWS):
        line, first, slope = signal[view], x * COS[view] + F(DETECTORS / 2), SIN[view]
        for j in range(N):  # apart from the loads, so that this loop and the last vectorise
            at = first + (F(np.int32(j)) - F(N / 2)) * slope
            rays[j] = ray = np.int32(at)
            share[j] = at - F(ray)
        for j in range(N):
            pairs[j, 0], pairs[j, 1] = line[U(rays[j])], line[U(rays[j]) + U(1)]
        for j in range(N):
            total[j] += pairs[j, 0] + share[j] * (pairs[j, 1] - pairs[j, 0])


@nb.njit(parallel=True)
def nb_step(signal, density):
    for i in nb.prange(N):
        project_line(signal, density[i], F(i - N / 2))


def make():
    signal, density = np.random.default_rng(0).random((VIEWS, DETECTORS), F), np.zeros((N, N), F)
    return {
        "relalg": with_relalg(signal),
        "numba": (lambda: nb_step(signal, density), lambda: density),
    }
