"""Three losses to differentiate in float32, each as its inputs and a float64 NumPy function."""

import itertools

import numpy as np

WITH_RESPECT_TO = {"energy": "pos", "springs": "rest", "wave": "speed"}
STEPS = 200


def _lattice(n=25):
    points = np.indices((n, n, n)).reshape(3, -1).T.astype(float)
    corners = np.flatnonzero((points < n - 1).all(axis=1))
    paths = [np.cumsum((0, *order)) for order in itertools.permutations((1, n, n * n))]
    return points, (corners[:, None, None] + np.array(paths)).reshape(-1, 4).astype(np.int32)


def energy(rng):
    """The total Neo-Hookean energy of 82,944 tetrahedra."""

    def loss(pos, tets, inverse, volume, mu, lam):
        f = (pos[tets[:, 1:]] - pos[tets[:, :1]]).mT @ inverse
        log_j = np.log(np.linalg.det(f))
        return volume @ (mu / 2 * ((f * f).sum(axis=(1, 2)) - 3) - mu * log_j + lam / 2 * log_j**2)

    points, tets = _lattice()
    sides = (points[tets[:, 1:]] - points[tets[:, :1]]).mT
    pos = points * (1.1, 0.95, 1) + rng.uniform(-0.1, 0.1, points.shape)
    return loss, {
        "pos": pos,
        "tets": tets,
        "inverse": np.linalg.inv(sides),
        "volume": abs(np.linalg.det(sides)) / 6,
        "mu": 1.0,
        "lam": 4.0,
    }


def springs(rng):
    """How far 15,625 unit masses on 102,024 springs end from a target, by symplectic Euler."""

    def loss(pos, edges, rest, target, k, dt, damping):
        (tail, head), x, v = edges.T.astype(int, "C"), pos.T, 0
        for _ in range(STEPS):
            side = x.take(head, axis=1) - x.take(tail, axis=1)
            pull = k * (1 - rest / np.sqrt((side * side).sum(axis=0))) * side
            v = damping * v + dt * np.array(
                [np.bincount(tail, p, len(pos)) - np.bincount(head, p, len(pos)) for p in pull]
            )
            x = x + dt * v
        return ((x.T - target) ** 2).sum() / 2

    pos, tets = _lattice()
    edges = np.unique(tets[:, list(itertools.combinations(range(4), 2))].reshape(-1, 2), axis=0)
    rest = np.linalg.norm(pos[edges[:, 1]] - pos[edges[:, 0]], axis=1) * rng.uniform(
        0.95, 1.05, len(edges)
    )
    return loss, {
        "pos": pos,
        "edges": edges,
        "rest": rest,
        "target": pos + 0.2 * np.sin(pos[:, ::-1] / 3),
        "k": 100.0,
        "dt": 0.01,
        "damping": 0.99,
    }


def wave(rng, n=512):
    """How far a membrane ends from a target, by leapfrog from rest. Its rim stays zero."""

    def loss(u, speed, target, dt):
        weight, before = (dt * speed) ** 2, u
        for _ in range(STEPS):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            before, u = u, 2 * u - before + weight * np.pad(around - 4 * u[1:-1, 1:-1], 1)
        return ((u - target) ** 2).sum() / 2

    x, y = np.indices((n, n)) * np.pi / (n - 1)
    u = np.pad((np.sin(24 * x) * np.sin(17 * y))[1:-1, 1:-1], 1)
    speed = 1 + 0.2 * np.sin(5 * x) * np.cos(3 * y) + rng.uniform(-0.01, 0.01, (n, n))
    return loss, {"u": u, "speed": speed, "target": 0.5 * u.T, "dt": 0.5}


def inputs(name, dtype=np.float32):
    _, d = globals()[name](np.random.default_rng(0))
    return {
        k: v.astype(np.float32).astype(dtype, "C") if np.ndim(v) and v.dtype == float else v
        for k, v in d.items()
    }


def checker(name):
    """Gives the relative errors of a loss, and of its gradient against 4 random differences."""
    rng, d, key = np.random.default_rng(1), inputs(name, np.float64), WITH_RESPECT_TO[name]
    loss, steps = globals()[name](rng)[0], 1e-8 * rng.normal(size=(4, d[key].size))
    want, *moved = (
        loss(**{**d, key: d[key] + s.reshape(d[key].shape)}) for s in (0 * steps[0], *steps)
    )
    rises = np.array(moved) - want
    return lambda value, gradient: (
        abs(value / want - 1),
        np.linalg.norm(steps @ gradient.ravel() - rises) / np.linalg.norm(rises),
    )
