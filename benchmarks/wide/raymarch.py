"""Sphere tracing of a blended SDF scene, with normals and a soft shadow, at 768 x 512."""

import numba as nb
import numpy as np

from relalg import (
    Field,
    Float32,
    Grid2,
    Row,
    Store,
    Vec3f,
    dot,
    index,
    kernel,
    length,
    maximum,
    minimum,
    normalize,
    sqrt,
)

W, H, STEPS, CHECK_STEPS, TOL, OUTLIERS = 768, 512, 1, 1, 5e-3, 2e-3
F = np.float32


class Pixels(Grid2):
    shade: "Field[Pixels, Float32]"


def scene(p):
    ball = length(p - Vec3f(-0.7, 0.8, 0)) - 0.8
    r = sqrt((p.x - 0.7) ** 2 + p.z**2) - 0.8
    ring = sqrt(r * r + (p.y - 0.5) ** 2) - 0.25
    h = maximum(0.3 - abs(ball - ring), 0)
    return minimum(p.y, minimum(ball, ring) - h * h * (0.25 / 0.3))


@kernel
def render(c: Row[Pixels]) -> None:
    eye, sun = Vec3f(0, 1.5, 4), Vec3f(0.48, 0.8, 0.36)
    way = normalize(
        Vec3f((index(c).x - W / 2) * (1 / H), (index(c).y - H / 2) * (1 / H) - 0.25, -1)
    )
    t, c.shade = Float32(0), 0
    for _ in range(96):
        p = eye + t * way
        d = scene(p)
        if d < 1e-3 or t > 20:
            break
        t += d
    if t <= 20:
        p = eye + t * way
        d = scene(p)
        n = normalize(
            Vec3f(
                scene(p + Vec3f(0.01, 0, 0)) - d,
                scene(p + Vec3f(0, 0.01, 0)) - d,
                scene(p + Vec3f(0, 0, 0.01)) - d,
            )
        )
        lit, s = Float32(1), Float32(0.05)
        while s < 6 and lit > 0.001:
            d = scene(p + s * sun)
            lit, s = minimum(lit, 8 * d / s), s + maximum(d, 0.02)
        c.shade = 0.1 + maximum(dot(n, sun), 0) * maximum(lit, 0)


def with_relalg():
    store = Store()
    pixels = store.add(Pixels, (W, H))
    return lambda: render(pixels), lambda: store[Pixels.shade]


@nb.njit(fastmath=True, inline="always")
def sdf(x, y, z):
    a, b, c, e = x + F(0.7), y - F(0.8), x - F(0.7), y - F(0.5)
    ball, r = np.sqrt(a * a + b * b + z * z) - F(0.8), np.sqrt(c * c + z * z) - F(0.8)
    ring = np.sqrt(r * r + e * e) - F(0.25)
    h = max(F(0.3) - abs(ball - ring), F(0))
    return min(y, min(ball, ring) - h * h * F(0.25 / 0.3))


@nb.njit(fastmath=True, error_model="numpy")
def shade(i, j):
    u, v = F(i - W / 2) * F(1 / H), F(j - H / 2) * F(1 / H) - F(0.25)
    k = F(1) / np.sqrt(u * u + v * v + F(1))
    u, v, w, t = u * k, v * k, -k, F(0)
    for _ in range(96):
        d = sdf(t * u, F(1.5) + t * v, F(4) + t * w)
        if d < F(1e-3) or t > F(20):
            break
        t += d
    if t > F(20):
        return F(0)
    x, y, z = t * u, F(1.5) + t * v, F(4) + t * w
    d = sdf(x, y, z)
    a, b, c = sdf(x + F(0.01), y, z) - d, sdf(x, y + F(0.01), z) - d, sdf(x, y, z + F(0.01)) - d
    lit, s = F(1), F(0.05)
    while s < F(6) and lit > F(0.001):
        d = sdf(x + s * F(0.48), y + s * F(0.8), z + s * F(0.36))
        lit, s = min(lit, F(8) * d / s), s + max(d, F(0.02))
    return F(0.1) + max(
        (a * F(0.48) + b * F(0.8) + c * F(0.36)) / np.sqrt(a * a + b * b + c * c), F(0)
    ) * max(lit, F(0))


@nb.njit(parallel=True)
def nb_step(out, T):
    for t in nb.prange(T):
        for i in range(np.int64(t), W, T):
            for j in range(H):
                out[i, j] = shade(i, j)


def make():
    out, T = np.zeros((W, H), F), nb.get_num_threads()
    return {"relalg": with_relalg(), "numba": (lambda: nb_step(out, T), lambda: out)}
