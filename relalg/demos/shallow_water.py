"""Shallow water on the rotating Earth: Williamson's test 2, a flow that ought to stay as it is.

Depth and velocity are linear on each triangle. Velocities are vectors in space, so the poles are
places like any other.
"""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

import numpy as np

from relalg import (
    DataError,
    Field,
    Float64,
    Graph,
    Row,
    Store,
    Vec3d,
    cross,
    dot,
    kernel,
    length,
    normalize,
    plot,
)
from relalg.demos import output
from relalg.demos.options import count, positive
from relalg.demos.shallow_globe import globe
from relalg.domains import trimesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RADIUS, SPIN, GRAVITY, DAY = 6.37122e6, 7.292e-5, 9.80616, 86400.0
DEPTH, SPEED = 2.94e4 / GRAVITY, 2 * math.pi * RADIUS / (12 * DAY)  # at the flow's equator


class Vertices(trimesh.Vertices["Edges", "Tris", Float64]):
    depth: Field[Vertices, Float64]
    vel: Field[Vertices, Vec3d]
    old_depth: Field[Vertices, Float64]
    old_vel: Field[Vertices, Vec3d]
    coriolis: Field[Vertices, Float64]
    area: Field[Vertices, Float64]
    # Integrals over the vertex's area, which its triangles add up.
    inflow: Field[Vertices, Float64]
    circulation: Field[Vertices, Float64]
    push: Field[Vertices, Vec3d]


class Edges(trimesh.Edges[Vertices]):
    pass


class Tris(trimesh.Tris[Vertices, Edges]):
    pass


@kernel
def share_area(t: Row[Tris]) -> None:
    a, b, c = t.v
    for v in t.v:
        v.area += length(cross(b.pos - a.pos, c.pos - a.pos)) / 6


@kernel
def balance(v: Row[Vertices], axis: Vec3d) -> None:
    """The water turns about the axis as one body, and its slope balances the Coriolis force."""
    up = normalize(v.pos)
    sine = dot(axis, up)
    v.vel = SPEED * cross(axis, up)
    v.depth = DEPTH - (RADIUS * SPIN + SPEED / 2) * SPEED / GRAVITY * sine * sine
    v.coriolis = 2 * SPIN * sine


@kernel
def begin_step(v: Row[Vertices]) -> None:
    v.old_depth, v.old_vel = v.depth, v.vel


@kernel
def integrate(t: Row[Tris]) -> None:
    a, b, c = t.v
    sides = c.pos - b.pos, a.pos - c.pos, b.pos - a.pos  # each opposite its corner
    normal = normalize(cross(sides[0], sides[1]))
    flux, push, circulation = Vec3d(0), Vec3d(0), Float64(0)
    for v, side in zip(t.v, sides, strict=True):
        flux += v.depth * v.vel / 3
        push -= (GRAVITY * v.depth + dot(v.vel, v.vel) / 2) * cross(normal, side) / 2
        circulation -= dot(v.vel, side) / 2
    for v, side in zip(t.v, sides, strict=True):
        v.inflow += dot(flux, cross(normal, side)) / 2  # the sides sum to zero: no water is lost
        v.push += push / 3
        v.circulation += circulation / 3


@kernel
def update(v: Row[Vertices], dt: float) -> None:
    up = normalize(v.pos)
    vorticity = v.coriolis + v.circulation / v.area
    acceleration = (v.push - dot(v.push, up) * up) / v.area - vorticity * cross(up, v.vel)
    v.depth = v.old_depth + dt * v.inflow / v.area
    v.vel = v.old_vel + dt * acceleration
    v.inflow, v.circulation, v.push = Float64(0), Float64(0), Vec3d(0)


class Ocean:
    """`tilt` is the angle, in radians, from the mesh's z axis to that of the flow and the spin."""

    def __init__(self, store: Store, level: int, tilt: float = 0) -> None:
        points, triangles = globe(level)
        self.store = store
        self.mesh = trimesh.TriMesh(store, (Vertices, Edges, Tris), RADIUS * points, triangles)
        share_area(self.mesh.tris)
        balance(self.mesh.vertices, Vec3d(-math.sin(tilt), 0, math.cos(tilt)))
        spacing = math.sqrt(store[Vertices.area].min())
        self.longest_step = 0.8 / ((SPEED + math.sqrt(GRAVITY * DEPTH)) / spacing + 2 * SPIN)

    def advance(self, seconds: float) -> None:
        steps = max(math.ceil(seconds / self.longest_step), 1)
        graph = Graph(self.store)
        with graph.repeat(steps):
            graph.call(begin_step, self.mesh.vertices)
            for part in (1 / 3, 1 / 2, 1):  # Wicker and Skamarock's Runge-Kutta stages
                graph.call(integrate, self.mesh.tris)
                graph.call(update, self.mesh.vertices, part * seconds / steps)
        graph.run()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--level",
        type=count,
        choices=range(10),
        default=5,
        metavar="N",
        help="use 20 * 4^N triangles (default: 5)",
    )
    parser.add_argument("--days", type=positive, default=5.0, help="default: 5")
    parser.add_argument(
        "--tilt", type=float, default=0.0, metavar="DEGREES", help="of the flow's axis (default: 0)"
    )


def run(store: Store, options: argparse.Namespace) -> None:
    if not math.isfinite(options.tilt):
        raise DataError(f"--tilt is a finite number of degrees, not {options.tilt}")
    ocean = Ocean(store, options.level, math.radians(options.tilt))
    area, exact = store[Vertices.area], store[Vertices.depth]
    print(f"mesh: {len(area):,} vertices, {len(ocean.mesh.tris):,} triangles\n")
    print(f"{'day':>8} {'L2 error of depth':>18} {'change in mass':>15}")
    for fifth in range(1, 6):
        ocean.advance(options.days * DAY / 5)
        error = store[Vertices.depth] - exact
        norm, gain = np.sqrt(area @ error**2 / (area @ exact**2)), area @ error / (area @ exact)
        print(f"{options.days * fifth / 5:8.4g} {norm:18.3e} {gain:15.1e}", flush=True)

    fields = {"depth": store[Vertices.depth], "velocity": store[Vertices.vel], "error": error}

    def draw(figure: Figure) -> None:
        figure.suptitle(f"Williamson's test 2 on day {options.days:g}")
        for place, (name, unit) in enumerate([("depth", "m"), ("velocity", "m/s")], 1):
            ax = figure.add_subplot(1, 2, place)
            plot.field(ocean.mesh, fields[name], title=name, label=unit, ax=ax)

    output.write(options.out, ocean.mesh, fields, draw=draw)
