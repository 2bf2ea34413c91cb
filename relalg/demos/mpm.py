"""Two rubber rings collide, by the material point method (moving least squares, in 2D).

Particles carry the material and its strain. Each step lends their mass and momentum to a grid,
where forces and contact happen, and takes the velocities back.
"""

from __future__ import annotations

import argparse
import math

import numpy as np
from numpy.typing import NDArray

from relalg import (
    Field,
    Float64,
    Graph,
    Mat2d,
    Row,
    Store,
    Vec2d,
    det,
    grid_size,
    index,
    kernel,
    length,
    outer,
    polar,
)
from relalg.demos import output
from relalg.demos.options import count, size
from relalg.domains import grid, particles

MU, LAM = 40.0, 60.0  # Lamé's constants; the density is 1
WALL = 3  # cells


class Cells(grid.Cells2[Float64]):
    pass


class Duals(grid.Duals2):
    pass


class Nodes(grid.Vertices2[Float64]):
    mass: Field[Nodes, Float64]
    momentum: Field[Nodes, Vec2d]
    vel: Field[Nodes, Vec2d]


class Particles(particles.Particles2[Cells, Float64]):
    mass: Field[Particles, Float64]
    vel: Field[Particles, Vec2d]
    slope: Field[Particles, Mat2d]  # the velocity's gradient
    deformation: Field[Particles, Mat2d]


Box = grid.Grid[Cells, Nodes, Duals]


@kernel
def clear(node: Row[Nodes]) -> None:
    node.mass, node.momentum = Float64(0), Vec2d(0)


@kernel
def to_grid(p: Row[Particles], box: Box, dt: float) -> None:
    f, j, h = p.deformation, det(p.deformation), box.spacing[0]
    rotation, _ = polar(f)
    stress = 2 * MU * (f - rotation) @ f.T + LAM * j * (j - 1) * Mat2d.identity()  # corotated
    affine = p.slope - dt * 4 / h**2 * stress
    for node, weight, offset in box.weights(Nodes, p.pos, degree=2):
        node.mass += weight * p.mass
        node.momentum += weight * p.mass * (p.vel + affine @ offset)


@kernel
def on_grid(node: Row[Nodes], dt: float, gravity: float) -> None:
    vel = node.momentum / node.mass - Vec2d(0, dt * gravity) if node.mass > 0 else Vec2d(0)
    for axis, (i, n) in enumerate(zip(index(node), grid_size(node), strict=True)):
        if (i < WALL and vel[axis] < 0) or (i >= n - WALL and vel[axis] > 0):
            vel[axis] = Float64(0)
    node.vel = vel


@kernel
def from_grid(p: Row[Particles], box: Box, dt: float) -> None:
    vel, slope, h = Vec2d(0), Mat2d(0), box.spacing[0]
    for node, weight, offset in box.weights(Nodes, p.pos, degree=2):
        vel += weight * node.vel
        slope += 4 / h**2 * weight * outer(node.vel, offset)
    assert length(vel) * dt < h, "a particle crosses more than a cell in a step: it is too fast"
    p.vel, p.slope = vel, slope
    p.pos += dt * vel
    p.deformation += dt * slope @ p.deformation


class Rubber:
    """Particles in the unit square, each with the area of a quarter of a cell."""

    def __init__(
        self,
        store: Store,
        cells: int,
        pos: NDArray[np.float64],
        vel: NDArray[np.float64],
        gravity: float = 0.0,
    ) -> None:
        self.store, self.h = store, 1 / cells
        self.dt = 0.25 * self.h / math.sqrt(LAM + 2 * MU)  # sound crosses a quarter of a cell
        box = grid.Grid(store, (Cells, Nodes, Duals), (cells, cells), spacing=self.h)
        self.cloud = cloud = particles.Cloud(store, Particles, box, pos)
        store[Particles.vel] = vel
        store[Particles.mass], store[Particles.deformation] = self.h**2 / 4, np.eye(2)

        self.step = Graph(store)
        self.step.call(clear, box.vertices)
        self.step.call(to_grid, cloud.particles, box, self.dt)
        self.step.call(on_grid, box.vertices, self.dt, gravity)
        self.step.call(from_grid, cloud.particles, box, self.dt)

    def totals(self) -> tuple[float, float, float, float]:
        """The momentum along x and y, the angular momentum, and the kinetic energy."""
        store = self.store
        mass, slope = store[Particles.mass], store[Particles.slope]
        (x, y), (u, v) = store[Particles.pos].T, store[Particles.vel].T
        spin = self.h**2 / 4 * (slope[:, 1, 0] - slope[:, 0, 1])  # each particle's, about itself
        return mass @ u, mass @ v, mass @ (x * v - y * u + spin), mass @ (u * u + v * v) / 2


def rings(cells: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The positions and velocities of two rings that will meet off centre."""
    lattice = (np.indices((2 * cells, 2 * cells)).reshape(2, -1).T + 0.5) / (2 * cells)
    left, right = (
        lattice[abs(np.linalg.norm(lattice - centre, axis=1) - 0.14) < 0.025]
        for centre in ((0.3, 0.47), (0.7, 0.53))
    )
    vel = np.repeat([[1.2, 0.0], [-0.8, 0.0]], [len(left), len(right)], axis=0)
    return np.vstack([left, right]), vel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=_cells, default=128, metavar="N", help="cells along a side; default: 128")
    add("--steps", type=count, metavar="N", help="default: up to 0.14 s, in mid-collision")
    add("--gravity", action="store_true", help="let the rings fall too")


def _cells(text: str) -> int:
    if size(text) < 32:
        raise argparse.ArgumentTypeError("the rings need 32 cells or more")
    return int(text)


def run(store: Store, options: argparse.Namespace) -> None:
    rubber = Rubber(store, options.size, *rings(options.size), 9.81 if options.gravity else 0.0)
    steps = round(0.14 / rubber.dt) if options.steps is None else options.steps
    print(f"{len(rubber.cloud.particles):,} particles, {options.size} x {options.size} cells")
    print(*(f"{name:>12}" for name in ("step", "momentum x", "momentum y", "angular", "kinetic")))
    done = 0
    for goal in sorted({steps * i // 10 for i in range(11)}):
        for _ in range(goal - done):
            rubber.step.run()
        done = goal
        print(f"{done:12,}", *(f"{total:12.5e}" for total in rubber.totals()), flush=True)

    stretches = np.linalg.svd(store[Particles.deformation], compute_uv=False)
    fields = {"strain": np.linalg.norm(stretches - 1, axis=1), "velocity": store[Particles.vel]}
    output.write(options.out, rubber.cloud, fields)
