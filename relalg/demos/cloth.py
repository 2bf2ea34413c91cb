"""A sheet falls over a ball and folds on the floor, on a mesh that is fine only where it bends.

Kernels move it, a join keeps its layers apart, and operations split and collapse its edges, all in
one store. On the flat sheet every triangle is half a square, so none ever grows thin.
"""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

import numpy as np

from relalg import (
    BVH,
    Graph,
    Row,
    Scan,
    Store,
    abort,
    kernel,
    length,
    maximum,
    operation,
    plot,
    row_id,
)
from relalg.demos import cloth_forces as forces
from relalg.demos import output
from relalg.demos.cloth_forces import DT, RADIUS, Edges, Hinges, Tris, Vertices
from relalg.demos.options import count, finite
from relalg.domains import remesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COARSEST, FINEST = 1 / 8, 1 / 32  # triangles' longest sides lie between these, in m
SHARP, FLAT = 0.7, 0.35  # bends that ask for a finer mesh, and allow a coarser one
STEPS = 25  # in a frame, after which the mesh adapts


@kernel
def measure(h: Row[Hinges]) -> None:
    bend = length(forces.blend(forces.kink(h), [v.pos for v in (*h.ends, *h.wings)]))
    for v in h.ends:
        v.bend = maximum(v.bend, bend)


@operation
def refine(e: Row[Edges]) -> None:
    """Split an edge that is too long for its bend, if it is the longest of both its triangles."""
    size, bend = length(e.head.rest - e.tail.rest), maximum(e.tail.bend, e.head.bend)
    if size <= FINEST or (size <= COARSEST and bend < SHARP):
        abort()
    for t in e.tail.tris & e.head.tris:
        if size**2 < 3 * forces.rest_area(*t.v):  # 4 areas for the long side, and 2 for the others
            abort()
    e.split()


@operation
def coarsen(e: Row[Edges]) -> None:
    """Undo the split that made `e.tail`, if all is flat round it."""
    size = length(e.head.rest - e.tail.rest)
    if 2 * size > COARSEST or e.tail.bend > FLAT:
        abort()
    for spoke in e.tail.edges:
        # Its neighbours must be corners of a square, of which the oldest was on the split edge.
        is_corner = abs(length(spoke.head.rest - e.tail.rest) / size - 1) < 0.1
        if spoke.head.bend > FLAT or not is_corner or row_id(spoke.head) < row_id(e.head):
            abort()
    e.collapse(1)


class Sheet:
    """A square metre of cloth above the ball, at `tilt` degrees to the floor."""

    def __init__(self, store: Store, tilt: float = 75, *, collide: bool = True) -> None:
        rest, angle = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), math.radians(tilt)
        pos = (rest - [0.3, 0.45]) @ [[math.cos(angle), 0, math.sin(angle)], [0, 1, 0]]
        pos[:, 2] += 2 * RADIUS + 0.02 - pos[:, 2].min()
        mesh = remesh.EditableMesh(store, (Vertices, Edges, Tris), pos, [[0, 1, 2], [0, 2, 3]])
        self.store, self.mesh, self.hinges = store, mesh, store.add(Hinges)
        store[Vertices.rest] = rest
        while self.adapt():
            pass

        # The sets follow their tables, so one graph serves however the mesh changes.
        self.step = Graph(store)
        self.step.call(forces.stretch, mesh.tris)
        self.step.call(forces.flex, self.hinges)
        if collide:
            repel = forces.repel.using(Scan(forces.vertex_box), BVH(forces.tri_box))
            self.step.call(repel, mesh.vertices, mesh.tris)
        self.step.call(forces.move, mesh.vertices)

    def adapt(self) -> int:
        """Make the mesh a little coarser or finer in each place, and count the edits."""
        self.store[Vertices.bend] = 0
        measure(self.hinges)
        edits = coarsen.each(self.mesh.edges) + refine.each(self.mesh.edges)
        self.store[Vertices.mass] = 0
        forces.weigh(self.mesh.tris)
        return edits

    def frame(self) -> None:
        for _ in range(STEPS):
            self.step.run()
        self.adapt()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--frames", type=count, default=100, metavar="N", help="default: 100")
    add("--tilt", type=finite, default=75, metavar="DEGREES", help="default: 75")
    add("--no-join", action="store_true", help="let the sheet pass through itself")


def run(store: Store, options: argparse.Namespace) -> None:
    sheet = Sheet(store, options.tilt, collide=not options.no_join)
    print(*(f"{name:>12}" for name in ("time, s", "triangles", "mass, kg", "kinetic, J")))
    done, mesh = 0, sheet.mesh
    for goal in sorted({options.frames * i // 10 for i in range(11)}):
        for _ in range(goal - done):
            sheet.frame()
        done, mass, vel = goal, store[Vertices.mass], store[Vertices.vel]
        kinetic = mass @ (vel**2).sum(axis=1) / 2
        line = f"{done * STEPS * DT:12.2f} {len(mesh.tris):12,} {mass.sum():12.6f} {kinetic:12.3e}"
        print(line, flush=True)
    bend, rest = store[Vertices.bend], store[Vertices.rest]

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, width_ratios=(4, 3))
        plot.field(mesh, store[Vertices.pos][:, 2], ax=left, edges=True, label="height, m")
        plot.field(mesh, bend, at=rest, ax=right, edges=True, label="bend", title="laid flat")

    output.write(options.out, mesh, {"bend": bend, "rest": rest, "velocity": vel}, draw=draw)
