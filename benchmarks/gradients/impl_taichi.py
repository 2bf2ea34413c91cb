"""Taichi on the CPU, with a time axis on every state. On one thread its adds need no atomics."""

import taichi as ti
from workloads import STEPS

VARIANTS = dict.fromkeys(("energy", "springs", "wave"), ("threads", "serial"))


def _start(variant):
    ti.init(
        ti.cpu, log_level=ti.ERROR, **({"cpu_max_num_threads": 1} if variant == "serial" else {})
    )
    return ti.field(float, (), needs_grad=True)


def _field(a, dtype=float, grad=False):
    field = (
        dtype.field(shape=len(a), needs_grad=grad)
        if hasattr(dtype, "field")
        else ti.field(dtype, a.shape, needs_grad=grad)
    )
    field.from_numpy(a)
    return field


def _pair(simulate, loss, parameter, reset=lambda keep: None):
    """`simulate(keep)` launches everything, and reuses a few frames unless told to `keep`."""

    def forward():
        loss[None] = 0
        reset(False)
        simulate(False)
        return loss[None]

    def gradient():
        reset(True)
        with ti.ad.Tape(loss):
            simulate(True)
        return parameter.grad.to_numpy()

    return forward, gradient


def energy(d, variant):
    loss, mu, lam = _start(variant), d["mu"], d["lam"]
    pos, tets = _field(d["pos"], ti.math.vec3, True), _field(d["tets"], ti.math.ivec4)
    inverse, volume = _field(d["inverse"], ti.math.mat3), _field(d["volume"])

    @ti.kernel
    def total():  # by columns: the adjoint of `@` is many times slower
        for i in tets:
            p, q, r = [pos[tets[i][k]] - pos[tets[i][0]] for k in ti.static(range(1, 4))]
            a, b, c = [
                p * inverse[i][0, j] + q * inverse[i][1, j] + r * inverse[i][2, j]
                for j in ti.static(range(3))
            ]
            log_j, s = ti.log(a.dot(b.cross(c))), a * a + b * b + c * c
            loss[None] += volume[i] * (
                mu / 2 * (s.x + s.y + s.z - 3) - mu * log_j + lam / 2 * log_j**2
            )

    return _pair(lambda keep: total(), loss, pos)


def springs(d, variant):
    loss, n, k, dt, damping = _start(variant), len(d["pos"]), d["k"], d["dt"], d["damping"]
    rest, edges = _field(d["rest"], grad=True), _field(d["edges"], ti.math.ivec2)
    start, target = (_field(d[name], ti.math.vec3) for name in ("pos", "target"))
    x, v, force = (ti.math.vec3.field(shape=(STEPS + 1, n), needs_grad=True) for _ in range(3))

    @ti.kernel
    def reset(keep: int):
        for i in range(n):
            x[0, i], v[0, i] = start[i], 0
        for t, i in ti.ndrange(STEPS if keep else 1, n):
            force[t, i] = 0

    @ti.kernel
    def step(t: int, after: int, keep: ti.template()):
        for e in edges:
            a, b = edges[e]
            side = x[t, b] - x[t, a]
            pull = (
                k
                * (1 - rest[e] / ti.sqrt(side.x * side.x + side.y * side.y + side.z * side.z))
                * side
            )
            force[t, a] += pull
            force[t, b] -= pull
        for i in range(n):
            vel = damping * v[t, i] + dt * force[t, i]
            v[after, i], x[after, i] = vel, x[t, i] + dt * vel
            if ti.static(not keep):
                force[t, i] = 0

    @ti.kernel
    def distance(t: int):
        for i in range(n):
            loss[None] += (x[t, i] - target[i]).norm_sqr() / 2

    def simulate(keep):
        for t in range(STEPS):
            step(t * keep, (t + 1) * keep, keep)
        distance(STEPS * keep)

    return _pair(simulate, loss, rest, reset)


def wave(d, variant):
    loss, n, dt = _start(variant), len(d["u"]), d["dt"]
    speed, start, target = _field(d["speed"], grad=True), _field(d["u"]), _field(d["target"])
    u = ti.field(float, (STEPS + 2, n, n), needs_grad=True)

    @ti.kernel
    def reset():
        for i, j in start:
            u[0, i, j], u[1, i, j] = start[i, j], start[i, j]

    @ti.kernel
    def leap(before: int, t: int, after: int):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                around = u[t, i + 1, j] + u[t, i - 1, j] + u[t, i, j + 1] + u[t, i, j - 1]
                u[after, i, j] = (
                    2 * u[t, i, j]
                    - u[before, i, j]
                    + (dt * speed[i, j]) ** 2 * (around - 4 * u[t, i, j])
                )

    @ti.kernel
    def distance(t: int):
        for i, j in target:
            loss[None] += (u[t, i, j] - target[i, j]) ** 2 / 2

    def simulate(keep):
        frames = [t if keep else t % 3 for t in range(STEPS + 2)]
        for t in range(STEPS):
            leap(*frames[t : t + 3])
        distance(frames[-1])

    return _pair(simulate, loss, speed, lambda keep: reset())
