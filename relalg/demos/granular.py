"""A column of spheres of mixed sizes slumps and settles in a box, by discrete elements.

Grains that overlap push each other apart with a spring and a dashpot, and rub with friction. A
spatial hash finds them. Units are SI, and gravity is along -z.
"""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relalg import (
    Field,
    Float32,
    Graph,
    Int32,
    Relation,
    Row,
    SpatialHash,
    Store,
    Vec3f,
    Vec3i,
    cross,
    dot,
    floor,
    join,
    kernel,
    length,
    maximum,
    minimum,
)
from relalg.demos import output
from relalg.demos.options import count, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SMALLEST, LARGEST, DENSITY = 0.01, 0.02, 2500.0
RESTITUTION, FRICTION = 0.5, 0.5
IMPACT = 0.004  # how long a collision lasts, in seconds
DT = IMPACT / 20


class Grains(Relation):
    radius: Field[Grains, Float32]
    mass: Field[Grains, Float32]
    pos: Field[Grains, Vec3f]
    vel: Field[Grains, Vec3f]
    spin: Field[Grains, Vec3f]
    force: Field[Grains, Vec3f]
    torque: Field[Grains, Vec3f]

    def velocity_at(self, arm: Vec3f) -> Vec3f:
        return self.vel + cross(self.spin, arm)

    def push(self, arm: Vec3f, force: Vec3f) -> None:
        self.force += force
        self.torque += cross(arm, force)


def contact_force(normal: Vec3f, overlap: Float32, velocity: Vec3f, mass: Float32) -> Vec3f:
    """The force on a grain that `normal` points into. Its `velocity` and `mass` are relative."""
    decay = -math.log(RESTITUTION) / IMPACT
    parting = dot(velocity, normal)
    pressure = mass * (((math.pi / IMPACT) ** 2 + decay**2) * overlap - 2 * decay * parting)
    # Friction is a second dashpot, up to Coulomb's limit.
    slip = velocity - parting * normal
    limit = FRICTION * maximum(pressure, 0) / maximum(length(slip), 1e-9)
    return pressure * normal - minimum(2 * mass / IMPACT, limit) * slip


# Each pair is met once, so it pushes both ways. Many pairs share a grain, so they may only add.
@join
def collide(a: Row[Grains], b: Row[Grains]) -> None:
    distance = length(a.pos - b.pos)
    overlap = a.radius + b.radius - distance
    if overlap > 0 and distance > 0:  # a grain meets itself too
        normal = (a.pos - b.pos) / distance
        arm_a, arm_b = (overlap / 2 - a.radius) * normal, (b.radius - overlap / 2) * normal
        velocity = a.velocity_at(arm_a) - b.velocity_at(arm_b)
        force = contact_force(normal, overlap, velocity, a.mass * b.mass / (a.mass + b.mass))
        a.push(arm_a, force)
        b.push(arm_b, -force)


def cells(g: Row[Grains]) -> tuple[Vec3i, Vec3i]:
    """The lowest and the highest cell that a grain reaches."""
    lo, hi = (floor((g.pos + r) / (3 * LARGEST)).astype(Int32) for r in (-g.radius, g.radius))
    return lo, hi


@kernel
def hit_walls(g: Row[Grains], width: float, depth: float) -> None:
    x, y, z = Vec3f(1, 0, 0), Vec3f(0, 1, 0), Vec3f(0, 0, 1)
    for normal, offset in [(z, 0.0), (x, 0.0), (y, 0.0), (-x, width), (-y, depth)]:
        distance = dot(normal, g.pos) + offset
        if distance < g.radius:
            arm = -g.radius * normal
            g.push(arm, contact_force(normal, g.radius - distance, g.velocity_at(arm), g.mass))


@kernel
def move(g: Row[Grains], dt: float, gravity: float) -> None:
    g.vel += dt * (g.force / g.mass - Vec3f(0, 0, gravity))
    g.spin += dt * g.torque / (0.4 * g.mass * g.radius**2)
    g.pos += dt * g.vel
    g.force, g.torque = Vec3f(0), Vec3f(0)


class Heap:
    """Grains in a box with no lid, from the origin to `corner` along x and y."""

    def __init__(
        self,
        store: Store,
        pos: NDArray[np.float64],
        radius: NDArray[np.float64],
        corner: tuple[float, float],
        gravity: float = 9.81,
        dt: float = DT,
    ) -> None:
        self.store, self.grains = store, store.add(Grains, len(pos))
        store[Grains.pos], store[Grains.radius] = pos, radius
        store[Grains.mass] = DENSITY * 4 / 3 * np.pi * radius**3

        grid = SpatialHash(cells)
        self.step = Graph(store)
        self.step.call(collide.using(grid, grid), self.grains, self.grains)
        self.step.call(hit_walls, self.grains, *corner)
        self.step.call(move, self.grains, dt, gravity)

    def kinetic(self) -> float:
        store = self.store
        squares = (
            store[Grains.vel] ** 2 + 0.4 * (store[Grains.spin].T * store[Grains.radius]).T ** 2
        )
        return float(store[Grains.mass] @ squares.sum(axis=1) / 2)


def column(grains: int) -> tuple[NDArray[np.float64], NDArray[np.float64], tuple[float, float]]:
    """The positions and radii of a loose column, and the corner of a box three times as wide."""
    random, side = np.random.default_rng(0), math.ceil((grains / 2) ** (1 / 3))
    radius = random.uniform(SMALLEST, LARGEST, grains)
    z, y, x = np.unravel_index(np.arange(grains), (2 * side, side, side))
    play = random.uniform(-1, 1, (grains, 3)) * (LARGEST - radius[:, None])
    width = 2 * LARGEST * side
    return LARGEST * (2 * np.column_stack([x, y, z]) + 1) + play, radius, (3 * width, width)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grains", type=size, default=2000, metavar="N", help="default: 2000")
    parser.add_argument("--steps", type=count, default=7500, metavar="N", help="default: 7500")


def run(store: Store, options: argparse.Namespace) -> None:
    start, radius, corner = column(options.grains)
    heap = Heap(store, start, radius, corner)
    print(f"{len(start):,} grains in a box of {corner[0]:.2f} x {corner[1]:.2f} m")
    print(*(f"{name:>12}" for name in ("step", "time, s", "top, m", "kinetic, J")))
    done, frames = 0, []
    for goal in sorted({options.steps * i // 10 for i in range(11)}):
        for _ in range(goal - done):
            heap.step.run()
        done, pos = goal, store[Grains.pos]
        top = (pos[:, 2] + radius).max()
        frames.append((done * DT, pos))
        print(f"{done:12,} {done * DT:12.3f} {top:12.4f} {heap.kinetic():12.4e}", flush=True)

    def draw(figure: Figure) -> None:
        from matplotlib.collections import EllipseCollection

        shown = [frames[(len(frames) - 1) * tenths // 10] for tenths in (0, 2, 3, 10)]
        panels = figure.subplots(2, 2, sharex=True, sharey=True)
        for ax, (time, at) in zip(panels.flat, shown, strict=True):
            order = np.argsort(-at[:, 1])  # from the back to the front
            across, centres = 2 * radius[order], at[order][:, ::2]
            discs = EllipseCollection(across, across, 0, units="xy", offsets=centres)
            discs.set(offset_transform=ax.transData, array=start[order, 2], ec="black", lw=0.3)
            ax.add_collection(discs)
            ax.set(xlim=(0, corner[0]), ylim=(0, 2 * corner[1]), aspect=1, title=f"{time:.2f} s")
        figure.colorbar(discs, ax=panels, label="height at the start, m")

    fields = {"radius": radius, "velocity": store[Grains.vel], "spin": store[Grains.spin]}
    output.write(options.out, heap.grains, fields, at=pos, draw=draw)
    print(f"after {done * DT:.3g} s the heap is {top:.4f} m high, with {heap.kinetic():.3e} J left")
