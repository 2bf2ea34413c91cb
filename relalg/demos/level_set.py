"""A dumbbell pinches off under mean curvature flow: a level set in a narrow band of a sparse grid.

Its surface is extracted as a surface net, which has a point in each cube that the surface cuts, and
a quad round each edge.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable

import numpy as np

from relalg import (
    Bool,
    Field,
    Float32,
    Graph,
    Grid3,
    Mat3f,
    Relation,
    Row,
    Store,
    Vec3f,
    Vec4i,
    activate,
    dot,
    emit,
    index,
    io,
    kernel,
    length,
    maximum,
    minimum,
    row_id,
    sqrt,
    trace,
)
from relalg.demos import output
from relalg.demos.options import count, size

SIZE, DT = 4096, 0.125  # lengths are in cells
MOVING, GROWING, KEPT = 2.5, 4.0, 5.5  # how far from the surface cells do each
AXES = np.eye(3, dtype=int)


class Cells(Grid3, sparse=True):
    phi: Field[Cells, Float32]  # about the distance to the surface, and negative inside
    next: Field[Cells, Float32]
    is_known: Field[Cells, Bool]  # it is False in an inactive cell, and in a new one
    point: Field[Cells, Vec3f]


class Quads(Relation):
    corners: Field[Quads, Vec4i]  # ids of cells


@kernel
def sample(c: Row[Cells], distance: Callable[[Vec3f], Float32]) -> None:
    c.phi, c.is_known = distance((index(c) - SIZE // 2).astype(Float32)), True


@kernel
def grow(c: Row[Cells]) -> None:
    c.is_known = True
    if abs(c.phi) < GROWING:
        for step in (*AXES, *-AXES):
            activate(c(*step))


@kernel
def extend(c: Row[Cells]) -> None:
    """Away from the surface, solve |grad phi| = 1 from the nearer neighbour on each axis."""
    c.next = c.phi
    if abs(c.phi) >= MOVING or not c.is_known:
        x, y, z = (min(abs(n.phi) if n.is_known else 99 for n in (c(*e), c(*-e))) for e in AXES)
        low, high = min(x, y, z), max(x, y, z)
        u, v = x + y + z - high - 2 * low, high - low
        d = Float32(1) if u >= 1 else (u + sqrt(2 - u * u)) / 2
        if d > v:
            d = (u + v + sqrt((u + v) ** 2 - 3 * (u * u + v * v - 1))) / 3
        c.next = low + d if sum(c(*e).phi + c(*-e).phi for e in AXES) > 0 else -low - d


@kernel
def flow(c: Row[Cells]) -> None:
    def second(a: np.ndarray, b: np.ndarray) -> Float32:
        if a @ b:
            return c(*a).phi - 2 * c.phi + c(*-a).phi
        return (c(*a + b).phi - c(*a - b).phi - c(*b - a).phi + c(*-a - b).phi) / 4

    c.next = c.phi
    if abs(c.phi) < MOVING:
        slope = Vec3f(*(c(*e).phi - c(*-e).phi for e in AXES))
        hessian = Mat3f(*(second(a, b) for a in AXES for b in AXES))
        c.next += DT * (trace(hessian) - dot(slope, hessian @ slope) / (dot(slope, slope) + 1e-9))


@kernel
def extract(c: Row[Cells]) -> None:
    if abs(c.phi) >= MOVING:
        return
    total, cuts = Vec3f(0), Float32(0)
    for corner, e in itertools.product(np.ndindex(2, 2, 2), AXES):
        if not e @ corner and ((a := c(*corner).phi) < 0) != ((b := c(*corner + e).phi) < 0):
            total, cuts = total + Vec3f(*corner) + Vec3f(*e) * a / (a - b), cuts + 1
    c.point = (index(c) - SIZE // 2).astype(Float32) + total / maximum(cuts, 1)
    for e, u, v in (np.roll(AXES, k, axis=0) for k in range(3)):
        if (c.phi < 0) != (c(*e).phi < 0):
            ring = [row_id(c(*step)) for step in (0 * u, -u, -u - v, -v)]
            emit(Quads).corners = Vec4i(*ring) if c.phi < 0 else Vec4i(*ring[::-1])


class LevelSet:
    """The band grows along the surface from `seed`, so the whole grid is never visited."""

    def __init__(self, store: Store, distance: Callable[[Vec3f], Float32], seed: int) -> None:
        self._store, self.cells, known = store, store.add(Cells, (SIZE,) * 3), 0
        store.add(Quads)
        store.activate(Cells, SIZE // 2 + seed * AXES[0])
        while known < len(self.cells):
            known = len(self.cells)
            sample(self.cells, distance)
            grow(self.cells)
        self._steps = Graph(store)
        self._steps.call(grow, self.cells)
        for update in extend, flow, flow, extend, flow, flow:
            self._steps.call(update, self.cells)
            self._steps.swap(Cells.phi, Cells.next)

    def advance(self) -> None:
        """By four steps of `DT`."""
        self._steps.run()
        self._store.delete(self.cells.where(lambda c: abs(c.phi) > KEPT))

    def surface(self) -> io.MeshData:
        extract(self.cells)
        used, quads = np.unique(self._store[Quads.corners], return_inverse=True)
        points = self._store[Cells.point][used].astype(float)
        return io.MeshData(points=points, cells={"quad": quads.reshape(-1, 4)})


def volume(mesh: io.MeshData) -> float:
    a, b, c, d = mesh.points[mesh.cells["quad"].T]
    return float(np.sum(np.cross(c - a, d - b) * (a + b + c + d)) / 24)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--radius", type=size, default=32, metavar="N", help="of a ball, in cells (default: 32)")
    add("--steps", type=count, default=150, metavar="N", help="default: 150")


def run(store: Store, options: argparse.Namespace) -> None:
    r = options.radius

    def dumbbell(p: Vec3f) -> Float32:
        bar: Float32 = length(Vec3f(maximum(abs(p.x) - 2 * r, 0), p.y, p.z)) - r / 3
        ball: Float32 = length(Vec3f(abs(p.x) - 2 * r, p.y, p.z)) - r
        return minimum(bar, ball)

    level_set = LevelSet(store, dumbbell, 3 * r)
    print(f"{'time':>8} {'active cells':>13} {'quads':>9} {'volume':>12}")
    for step in range(options.steps + 1):
        if step:
            level_set.advance()
        if step == options.steps or step % max(options.steps // 10, 1) == 0:
            mesh, cells = level_set.surface(), len(level_set.cells)
            quads = len(mesh.cells["quad"])
            print(f"{4 * DT * step:8.1f} {cells:13,} {quads:9,} {volume(mesh):12.1f}", flush=True)
    from_axis = np.linalg.norm(mesh.points[:, 1:], axis=1)
    output.write(options.out, mesh, {"radius": from_axis}, on="points", view=(20, -70))
