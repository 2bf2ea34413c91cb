"""Warp on the CPU, where a launch runs on one thread. A tape needs fresh arrays for each step."""

import warp as wp
from workloads import STEPS

wp.config.log_level = wp.LOG_WARNING
wp.set_module_options({"fast_math": True, "optimization_level": 3})
wp.set_device("cpu")
floats, vectors, grid = wp.array(dtype=float), wp.array(dtype=wp.vec3), wp.array2d(dtype=float)


def _active(a, dtype=float):
    return wp.array(a, dtype=dtype, requires_grad=True)


def _pair(simulate, parameter):
    """`simulate(loss, keep)` launches everything. Unless told to `keep`, it reuses buffers."""
    loss = _active([0.0])

    def forward(keep=False):
        loss.zero_()
        simulate(loss, keep)
        return loss.numpy()[0]

    def gradient():
        with wp.Tape() as tape:
            forward(keep=True)
        tape.backward(loss)
        result = parameter.grad.numpy().copy()
        tape.zero()
        return result

    return forward, gradient


@wp.kernel
def _energy(
    pos: vectors,
    tets: wp.array(dtype=wp.vec4i),
    inverse: wp.array(dtype=wp.mat33),
    volume: floats,
    mu: float,
    lam: float,
    loss: floats,
):
    i = wp.tid()
    t = tets[i]
    x = pos[t[0]]
    f = wp.matrix_from_cols(pos[t[1]] - x, pos[t[2]] - x, pos[t[3]] - x) * inverse[i]
    log_j = wp.log(wp.determinant(f))
    wp.atomic_add(
        loss,
        0,
        volume[i] * (0.5 * mu * (wp.ddot(f, f) - 3.0) - mu * log_j + 0.5 * lam * log_j * log_j),
    )


def energy(d):
    pos = _active(d["pos"], wp.vec3)
    args = (
        pos,
        wp.array(d["tets"], wp.vec4i),
        wp.array(d["inverse"], wp.mat33),
        wp.array(d["volume"]),
        d["mu"],
        d["lam"],
    )
    return _pair(lambda loss, keep: wp.launch(_energy, len(d["tets"]), [*args, loss]), pos)


@wp.kernel
def _pull(x: vectors, edges: wp.array(dtype=wp.vec2i), rest: floats, k: float, force: vectors):
    i = wp.tid()
    e = edges[i]
    side = x[e[1]] - x[e[0]]
    pull = k * (1.0 - rest[i] / wp.length(side)) * side
    wp.atomic_add(force, e[0], pull)
    wp.atomic_sub(force, e[1], pull)


@wp.kernel
def _move(
    x: vectors,
    v: vectors,
    force: vectors,
    dt: float,
    damping: float,
    x_next: vectors,
    v_next: vectors,
):
    i = wp.tid()
    vel = damping * v[i] + dt * force[i]
    v_next[i] = vel
    x_next[i] = x[i] + dt * vel


@wp.kernel
def _distance(x: floats, target: floats, loss: floats):
    i = wp.tid()
    wp.atomic_add(loss, 0, 0.5 * (x[i] - target[i]) * (x[i] - target[i]))


def springs(d):
    rest, edges, target = (
        _active(d["rest"]),
        wp.array(d["edges"], wp.vec2i),
        wp.array(d["target"].ravel()),
    )
    start = wp.array(d["pos"], wp.vec3), wp.zeros(len(d["pos"]), wp.vec3)
    frames = [[_active(d["pos"], wp.vec3) for _ in range(3)] for _ in range(STEPS)]

    def simulate(loss, keep):
        x, v = start
        for t in range(STEPS):
            force, x_next, v_next = frames[t if keep else t % 2]
            force.zero_()
            wp.launch(_pull, len(edges), [x, edges, rest, d["k"], force])
            wp.launch(_move, len(x), [x, v, force, d["dt"], d["damping"], x_next, v_next])
            x, v = x_next, v_next
        wp.launch(_distance, len(target), [x.view(float).flatten(), target, loss])

    return _pair(simulate, rest)


@wp.kernel
def _leap(before: grid, u: grid, speed: grid, dt: float, after: grid):
    i = wp.tid() + 1  # by rows, it is over twice as fast as by cells
    for j in range(1, u.shape[1] - 1):
        c, here = dt * speed[i, j], u[i, j]
        after[i, j] = (
            2.0 * here
            - before[i, j]
            + c * c * (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - 4.0 * here)
        )


def wave(d):
    speed, start, target = _active(d["speed"]), wp.array(d["u"]), wp.array(d["target"].ravel())
    frames = [_active(0 * d["u"]) for _ in range(STEPS)]

    def simulate(loss, keep):
        before = u = start
        for t in range(STEPS):
            after = frames[t if keep else t % 3]
            wp.launch(_leap, len(u) - 2, [before, u, speed, d["dt"], after])
            before, u = u, after
        wp.launch(_distance, len(target), [u.flatten(), target, loss])

    return _pair(simulate, speed)
