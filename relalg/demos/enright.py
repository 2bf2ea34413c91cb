"""The Enright test: a flow draws a sphere into a thin sheet and back, remeshed at every step."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from relalg import (
    Field,
    Float32,
    Row,
    Store,
    Vec3f,
    cos,
    cross,
    dot,
    io,
    kernel,
    length,
    plot,
    sin,
)
from relalg.demos import output
from relalg.demos.options import positive, size
from relalg.demos.shallow_globe import globe
from relalg.domains import remesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PERIOD, CENTRE, RADIUS = 3.0, 0.35, 0.15
SHORTEST = 0.3  # as a share of the longest edge


class Vertices(remesh.Vertices["Edges", "Tris"]):
    normal: Field[Vertices, Vec3f]
    start: Field[Vertices, Vec3f]  # where this point of the surface was at first

    def interpolate(self, a: Self, b: Self, share: Float32) -> None:
        """Put a new vertex on an arc that fits the ends' normals. The chord would lose volume."""
        super().interpolate(a, b, share)
        chord = b.pos - a.pos
        bulge = dot(chord, b.normal) * b.normal - dot(chord, a.normal) * a.normal
        self.pos += share * (1 - share) / 2 * bulge


class Edges(remesh.Edges[Vertices]):
    pass


class Tris(remesh.Tris[Vertices]):
    pass


def velocity(p: Vec3f, time: float) -> Vec3f:
    x, y, z = (sin(math.pi * each) ** 2 for each in p)
    sx, sy, sz = (sin(2 * math.pi * each) for each in p)
    return Vec3f(2 * x * sy * sz, -sx * y * sz, -sx * sy * z) * cos(math.pi / PERIOD * time)


@kernel
def advect(v: Row[Vertices], time: float, dt: float) -> None:
    """One step of the classical Runge-Kutta method."""
    a = velocity(v.pos, time)
    b = velocity(v.pos + dt / 2 * a, time + dt / 2)
    c = velocity(v.pos + dt / 2 * b, time + dt / 2)
    d = velocity(v.pos + dt * c, time + dt)
    v.pos += dt / 6 * (a + 2 * b + 2 * c + d)


@kernel
def find_normal(v: Row[Vertices]) -> None:
    total = Vec3f(0)
    for t in v.tris:
        a, b, c = (corner.pos for corner in t.v)
        total += cross(b - a, c - a)
    v.normal = total / length(total) if length(total) > 0 else total


class Drop:
    """A sphere whose edges are kept near or below `edge` in length."""

    def __init__(self, store: Store, edge: float) -> None:
        points, tris = globe(max(1, math.ceil(math.log2(1.33 * RADIUS / edge))))
        self.mesh = remesh.EditableMesh(
            store, (Vertices, Edges, Tris), CENTRE + RADIUS * points, tris
        )
        store.copy(Vertices.pos, Vertices.start)
        self.edge, self.time, self.edits = edge, 0.0, np.zeros(3, np.int64)

    def step(self, dt: float) -> None:
        mesh = self.mesh
        advect(mesh.vertices, self.time, dt)
        find_normal(mesh.vertices)
        self.time += dt
        self.edits += (
            mesh.split_longer(self.edge),
            mesh.collapse_shorter(SHORTEST * self.edge, longest=self.edge),
            mesh.flip_to_delaunay(crease=math.radians(10)),
        )


def measure(surface: io.MeshData) -> tuple[float, float]:
    """The volume and the area."""
    a, b, c = surface.points[surface.cells["triangle"].T]
    normals = np.cross(b - a, c - a)
    return float((a * normals).sum() / 6), float(np.linalg.norm(normals, axis=1).sum() / 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--edge", type=_edge, default=0.0125, metavar="LENGTH", help="longest (default: 0.0125)")
    add("--steps", type=size, default=100, metavar="N", help="over the period (default: 100)")


def _edge(text: str) -> float:
    if positive(text) < 0.001:
        raise argparse.ArgumentTypeError(f"{text!r} is below 0.001, which takes millions of edges")
    return float(text)


def run(store: Store, options: argparse.Namespace) -> None:
    drop, steps = Drop(store, options.edge), options.steps
    print(*(f"{name:>10}" for name in ("step", "time", "triangles", "area", "volume")))
    done, frames = 0, []
    for goal in sorted({steps * i // 10 for i in range(11)}):
        for _ in range(goal - done):
            drop.step(PERIOD / steps)
        done, surface = goal, drop.mesh.data()
        frames.append((drop.time, surface))
        volume, area = measure(surface)
        count = len(drop.mesh.tris)
        print(f"{done:10,} {drop.time:10.3f} {count:10,} {area:10.5f} {volume:10.6f}", flush=True)

    def draw(figure: Figure) -> None:
        style: dict[str, Any] = {"on": "points", "label": "height at the start"}
        style["limits"] = CENTRE - RADIUS, CENTRE + RADIUS
        shown = [frames[(len(frames) - 1) * tenths // 10] for tenths in (2, 5, 10)]
        for ax, (time, shape) in zip(figure.subplots(1, 3), shown, strict=True):
            plot.field(shape, shape.point_data["start"][:, 2], ax=ax, **style)
            ax.set_title(f"t = {time:.2f}, {len(shape.cells['triangle']):,} triangles")

    fields = {"start": store[Vertices.start]}
    output.write(options.out, drop.mesh, fields, draw=draw)
    print("{:,} splits, {:,} collapses and {:,} flips".format(*drop.edits))
    print(f"the volume changed by {volume / measure(frames[0][1])[0] - 1:+.2%}")
