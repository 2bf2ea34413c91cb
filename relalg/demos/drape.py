"""A cloth falls on a ball. It is XPBD: a sweep projects each link, and moves its knots in place.

Units are SI, and gravity is along -z. Each step has one sweep, since many short steps make a
stiffer cloth than many sweeps do.
"""

from __future__ import annotations

import argparse

import numpy as np

from relalg import (
    Field,
    Float32,
    Graph,
    Relation,
    Row,
    Store,
    Vec3f,
    io,
    kernel,
    length,
    maximum,
    sweep,
)
from relalg.demos import output
from relalg.demos.options import count, size

STEPS, RADIUS, DRAG, GRIP = 60, 0.25, 1.5, 0.5  # steps in a frame; the ball's radius; 1/s; a share
DT = 1 / (60 * STEPS)
# To which knot a link goes, and its compliance: two that stretch, two that shear, two that bend.
LINKS = {(1, 0): 0, (0, 1): 0, (1, 1): 1e-5, (1, -1): 1e-5, (2, 0): 1e-4, (0, 2): 1e-4}


class Knots(Relation):
    pos: Field[Knots, Vec3f]
    old: Field[Knots, Vec3f]
    vel: Field[Knots, Vec3f]


class Links(Relation):
    tail: Field[Links, Row[Knots]]
    head: Field[Links, Row[Knots]]
    rest: Field[Links, Float32]
    compliance: Field[Links, Float32]  # for knots of unit mass


@kernel
def predict(k: Row[Knots]) -> None:
    k.old = k.pos
    k.pos += DT * (k.vel + DT * (Vec3f(0, 0, -9.81) - DRAG * k.vel))


@sweep
def project(link: Row[Links]) -> None:
    r = link.head.pos - link.tail.pos
    move = (1 - link.rest / maximum(length(r), 1e-9)) / (2 + link.compliance / DT**2) * r
    link.tail.pos += move
    link.head.pos -= move


@kernel
def collide(k: Row[Knots]) -> None:
    if length(k.pos) < RADIUS:
        held = k.pos + GRIP * (k.old - k.pos)
        k.pos = RADIUS / length(held) * held
    k.vel = (k.pos - k.old) / DT


def build(store: Store, n: int) -> Graph:
    """A square metre of n x n knots above the ball, and the graph of one frame."""
    i, j = np.indices((n, n)).reshape(2, -1)
    points = np.column_stack([(i + 0.5) / n - 0.5, (j + 0.5) / n - 0.5, np.full(n * n, 0.3)])
    parts = []
    for (di, dj), compliance in LINKS.items():
        tails = np.flatnonzero((i + di < n) & (j + dj >= 0) & (j + dj < n))
        parts.append((tails, tails + di * n + dj, np.full(len(tails), compliance)))
    tail, head, compliances = map(np.concatenate, zip(*parts, strict=True))

    knots, links = store.add(Knots, n * n), store.add(Links, len(tail))
    store[Knots.pos], store[Links.tail], store[Links.head] = points, tail, head
    store[Links.rest] = np.linalg.norm(points[head] - points[tail], axis=1)
    store[Links.compliance] = compliances

    frame = Graph(store)
    with frame.repeat(STEPS):
        frame.call(predict, knots)
        frame.call(project, links)
        frame.call(collide, knots)
    return frame


def strain(store: Store) -> float:
    """The largest, among the links that should not stretch."""
    pos = store[Knots.pos]
    lengths = np.linalg.norm(pos[store[Links.head]] - pos[store[Links.tail]], axis=1)
    return float(abs(lengths / store[Links.rest] - 1)[store[Links.compliance] == 0].max(initial=0))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=size, default=64, metavar="N", help="squares along a side; default: 64")
    add("--frames", type=count, default=90, metavar="N", help="60 in a second; default: 90")


def run(store: Store, options: argparse.Namespace) -> None:
    n = options.size + 1
    frame = build(store, n)
    for _ in range(options.frames):
        frame.run()
    pos = store[Knots.pos]
    corners = np.arange(n * n).reshape(n, n)[:-1, :-1].reshape(-1, 1)
    cloth = io.MeshData(
        points=pos.astype(np.float64), cells={"quad": corners + np.array([0, n, n + 1, 1])}
    )
    output.write(options.out, cloth, {"height": pos[:, 2]}, on="points", view=(25, -60))
    print(
        f"after {options.frames / 60:.3g} s, the cloth hangs down to {pos[:, 2].min():.3f} m, and "
        f"its {len(store.all(Links)):,} links stretch by at most {strain(store):.2%}"
    )
