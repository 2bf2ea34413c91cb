"""A body that is stretched and let go: a unit mass at each vertex, a unit spring on each edge."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg import (
    Field,
    Float32,
    Float64,
    Global,
    Row,
    Store,
    Vec3f,
    dot,
    kernel,
    length,
    maximum,
    plot,
)
from relalg.demos import output, progress
from relalg.demos.beam import beam
from relalg.demos.options import count
from relalg.domains import tetmesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STRETCH = 1.1


class Vertices(tetmesh.Vertices["Edges", "Tets"]):
    vel: Field[Vertices, Vec3f]
    force: Field[Vertices, Vec3f]


class Edges(tetmesh.Edges[Vertices]):
    rest: Field[Edges, Float32]


class Tets(tetmesh.Tets[Vertices, Edges]):
    pass


kinetic, potential = Global(Float64), Global(Float64)


@kernel
def measure_rest(e: Row[Edges]) -> None:
    e.rest = length(e.head.pos - e.tail.pos)


@kernel
def stretch(v: Row[Vertices], factor: float) -> None:
    v.pos.x *= factor


# A step of velocity Verlet is `move` and then `pull`. As one kernel it would be refused: a vertex
# would write its position while its neighbours read it.
@kernel
def move(v: Row[Vertices], dt: float) -> None:
    v.vel += dt / 2 * v.force
    v.pos += dt * v.vel


@kernel
def pull(v: Row[Vertices], dt: float) -> None:
    force = Vec3f(0)
    for e in v.edges:
        d = e.head.pos - v.pos
        n = maximum(length(d), 1e-12)  # a mesh may have two vertices in one place
        force += (n - e.rest) / n * d
    v.force = force
    v.vel += dt / 2 * force


@kernel
def measure_energy(v: Row[Vertices]) -> None:
    kinetic.value += Float64(dot(v.vel, v.vel) / 2)
    for e in v.edges:
        extension = length(e.head.pos - v.pos) - e.rest
        potential.value += Float64(extension * extension / 4)  # each spring has an edge each way


class Body:
    def __init__(self, store: Store, path: str | None = None) -> None:
        schema = (Vertices, Edges, Tets)
        self.store = store
        if path is None:
            self.mesh = tetmesh.TetMesh(store, schema, *beam())
        else:
            self.mesh = tetmesh.load(store, schema, path)

        # Work in a unit box, so that squared lengths fit in Float32 whatever the file's units.
        points = store[Vertices.pos].astype(np.float64)
        self.rest = points
        self.centre, self.size = points.mean(axis=0), np.ptp(points, axis=0).max() or 1.0
        store[Vertices.pos] = (points - self.centre) / self.size
        # No vibration is faster than sqrt(2 * degree), and Verlet is stable below 2 over that.
        self.dt = 0.5 / float(np.sqrt(2 * np.bincount(store[Edges.tail]).max()))

        measure_rest(self.mesh.edges)
        stretch(self.mesh.vertices, STRETCH)
        pull(self.mesh.vertices, 0.0)  # finds the first forces
        move(self.mesh.vertices, 0.0)  # only compiles, so that the first step is as fast as any

    def step(self) -> None:
        move(self.mesh.vertices, self.dt)
        pull(self.mesh.vertices, self.dt)

    def energy(self) -> tuple[float, float]:
        """The kinetic and the potential energy, in the unit box."""
        self.store[kinetic] = self.store[potential] = 0
        measure_energy(self.mesh.vertices)
        return self.store[kinetic], self.store[potential]

    def state(self) -> dict[str, NDArray[Any]]:
        """Positions and velocities in the mesh's own units, and the corners of the tets."""
        return {
            "pos": self.store[Vertices.pos] * self.size + self.centre,
            "vel": self.store[Vertices.vel] * np.float64(self.size),
            "tets": self.store[Tets.v],
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mesh", nargs="?", metavar="MESH", help="a tet mesh (default: a beam)")
    parser.add_argument("--steps", type=count, default=2000, metavar="N", help="default: 2000")


def run(store: Store, options: argparse.Namespace) -> None:
    body = Body(store, options.mesh)
    history = np.array(progress.run(body, options.steps))
    state = body.state()
    fields = {"displacement": state["pos"] - body.rest, "vel": state["vel"]}

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, width_ratios=(2, 1))
        plot.field(body.mesh, fields["displacement"], at=state["pos"], on="points", ax=left)
        left.set_title(f"displacement from rest at step {options.steps:,}")
        steps, kinetic, potential = history.T
        for name, energy in [("kinetic", kinetic), ("potential", potential)]:
            right.plot(steps, energy, "o:", label=name)
        right.plot(steps, kinetic + potential, "ko-", label="total")
        right.set(title="energy", xlabel="step")
        right.legend()

    output.write(options.out, body.mesh, fields, at=state["pos"], draw=draw, extra=state)
