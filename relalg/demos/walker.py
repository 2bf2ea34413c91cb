"""A soft body learns to walk to a target, by the gradient of a whole walk.

Each triangle is a muscle, whose height at rest follows a sine wave. Their amplitudes and phases
start at zero, and are all that is learnt.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Mat2d,
    Relation,
    Row,
    Store,
    Vec2d,
    cos,
    ddot,
    det,
    dot,
    grad,
    gradient,
    io,
    kernel,
    maximum,
    sin,
    sqrt,
)
from relalg.demos import output
from relalg.demos.options import finite, positive, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHAPE = ["##########", "##########", "##......##", "##......##", "##......##"]
SIDE, DT, GRAVITY = 0.1, 0.002, 3.0  # a square's side; each node has a unit mass
MU, LAM, VISCOSITY = 3000.0, 3000.0, 25.0
GROUND, FRICTION, SLIP = 2000.0, 0.8, 0.3  # friction fades below the speed SLIP
BEAT, STRONGEST = 4 * np.pi, 0.2  # the muscles' angular frequency, and their largest strain


class Nodes(Relation):
    start: Field[Nodes, Vec2d]
    pos: Field[Nodes, Vec2d]
    vel: Field[Nodes, Vec2d]
    force: Field[Nodes, Vec2d]


class Tris(Relation):
    v: Field[Tris, tuple[Nodes, Nodes, Nodes]]
    unshape: Field[Tris, Mat2d]  # the inverse of its sides at rest
    muscle: Field[Tris, Vec2d]  # the amplitudes of a sine and a cosine


time = Global(Float64)
beat = Global(Vec2d)
centre = Global(Float64)
miss = Global(Float64)


def energy(x: tuple[Vec2d, ...], unshape: Mat2d) -> Float64:
    """A Neo-Hookean triangle's, in a form that survives being turned inside out."""
    a, b = x[1] - x[0], x[2] - x[0]
    f = Mat2d([[a.x, b.x], [a.y, b.y]]) @ unshape
    return SIDE**2 * (MU / 2 * ddot(f, f) - MU * det(f) + LAM / 2 * (det(f) - 1) ** 2)


@kernel
def push(t: Row[Tris]) -> None:
    unshape = t.unshape @ Mat2d([[1, 0], [0, 1 + dot(t.muscle, beat.value)]])
    slopes = grad(energy)(tuple(v.pos for v in t.v), unshape)
    mean = (t.v[0].vel + t.v[1].vel + t.v[2].vel) / 3
    for v, slope in zip(t.v, slopes, strict=True):
        v.force += VISCOSITY * (mean - v.vel) - slope


@kernel
def move(v: Row[Nodes]) -> None:
    # Contact and friction are continuous. With a sudden bounce or stop, the gradient would mislead.
    support = GROUND * maximum(-v.pos.y, 0)
    drag = FRICTION * support / sqrt(v.vel.x**2 + SLIP**2)
    vel = v.vel + DT * (v.force + Vec2d(0, support - GRAVITY))
    v.vel = Vec2d(vel.x / (1 + DT * drag), vel.y)
    v.pos += DT * v.vel
    v.force = Vec2d(0)


@kernel
def find_centre(v: Row[Nodes], count: int) -> None:
    centre.value += v.pos.x / Float64(count)


def advance() -> None:
    time.value += DT
    beat.value = Vec2d(sin(BEAT * time.value), cos(BEAT * time.value))


def body() -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Two triangles for each square of `SHAPE`, with the centre at x = 0."""
    squares = np.argwhere(np.array([list(row) for row in SHAPE])[::-1].T == "#")
    corners = squares[:, None] + [(0, 0), (1, 0), (1, 1), (0, 0), (1, 1), (0, 1)]
    points, tris = np.unique(corners.reshape(-1, 2), axis=0, return_inverse=True)
    return SIDE * (points - (points[:, 0].mean(), 0)), tris.reshape(-1, 3)


def walk(store: Store, duration: float, target: float) -> Graph:
    """A graph that walks from the start, and measures the square of the distance left."""
    points, corners = body()
    nodes, tris = store.add(Nodes, len(points)), store.add(Tris, len(corners))
    store[Nodes.start], store[Tris.v] = points, corners
    store[Tris.unshape] = np.linalg.inv((points[corners[:, 1:]] - points[corners[:, :1]]).mT)

    def reset() -> None:
        store.copy(Nodes.start, Nodes.pos)
        store[Nodes.vel] = store[Nodes.force] = store[time] = store[centre] = 0

    def measure() -> None:
        miss.value = (centre.value - target) ** 2

    graph = Graph(store)
    graph.call(reset)
    with graph.repeat(round(duration / DT)):
        graph.scalar(advance)
        graph.call(push, tris)
        graph.call(move, nodes)
    graph.call(find_centre, nodes, len(nodes))
    graph.scalar(measure)
    return graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", type=finite, default=2.0, metavar="X", help="in body lengths (default: 2)")
    add("--time", type=positive, default=4.0, metavar="T", help="of a walk (default: 4)")
    add("--iterations", type=size, default=30, metavar="N", help="of L-BFGS (default: 30)")


def run(store: Store, options: argparse.Namespace) -> None:
    graph = walk(store, options.time, options.target)
    d = gradient(store, graph, miss, [Tris.muscle])
    tries: list[tuple[float, NDArray[Any]]] = []

    def evaluate(unknowns: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        store[Tris.muscle] = STRONGEST * unknowns.reshape(-1, 2)
        d.run()
        tries.append((store[miss] ** 0.5, store[Nodes.pos]))
        print(f"{len(tries):8,} {tries[-1][0]:12.4f}", flush=True)
        return store[miss], STRONGEST * store[d[Tris.muscle]].ravel()

    print(f"{'walk':>8} {'distance':>12}")
    best = optimize.minimize(
        evaluate,
        np.zeros(store[Tris.muscle].size),
        method="L-BFGS-B",
        jac=True,
        bounds=optimize.Bounds(-1, 1),
        options={"maxiter": options.iterations, "ftol": 0},
    )
    store[Tris.muscle] = STRONGEST * best.x.reshape(-1, 2)
    graph.run()
    (points, tris), distances = body(), [distance for distance, _ in tries]
    fields, end = {"muscle": store[Tris.muscle]}, store[Nodes.pos]

    def draw(figure: Figure) -> None:
        top, bottom = figure.subplots(2, height_ratios=(3, 2))
        halfway = int(np.argmin(abs(np.array(distances) - distances[0] / 2)))
        for k, grey in (0, "0.75"), (halfway, "0.45"):
            top.triplot(*tries[k][1].T, tris, color=grey, linewidth=0.7)
            top.text(tries[k][1][:, 0].mean(), -0.12, f"end of walk {k + 1}", ha="center")
        phases = np.arctan2(*fields["muscle"].T)
        top.tripcolor(*end.T, tris, facecolors=phases, cmap="twilight", edgecolors="k")
        top.text(end[:, 0].mean(), -0.12, "learnt, coloured by phase", ha="center")
        top.axhline(0, color="k")
        top.plot(options.target, 0.8, "rv", markersize=12, label="target")
        top.set(aspect="equal", ylim=(-0.2, 0.9), yticks=[])
        top.legend(loc="upper left")
        bottom.plot(range(1, len(tries) + 1), distances, "o-")
        bottom.set(xlabel="walk", ylabel="distance left")

    mesh = io.MeshData(points=points, cells={"triangle": tris})
    output.write(options.out, mesh, fields, at=end, draw=draw, extra={"distance": distances})
