"""Linear blend skinning: a chain of bones curls up, and a surface follows the nearest ones."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg import (
    Field,
    Float32,
    Quatf,
    Query,
    Relation,
    Row,
    Store,
    Transformf,
    Vec3f,
    kernel,
    plot,
)
from relalg.demos import output, surfaces
from relalg.demos.options import finite, size
from relalg.domains import trimesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Bones(Relation):
    parent: Field[Bones, Row[Bones] | None]
    joint: Field[Bones, Vec3f]  # where it meets its parent, at rest
    turn: Field[Bones, Quatf]  # about the joint, relative to the parent
    motion: Field[Bones, Transformf]  # from rest to the pose


class Vertices(trimesh.Vertices["Edges", "Tris"]):
    rest: Field[Vertices, Vec3f]
    weights: Query[Vertices, Weights] = Query(lambda w: w.vertex)


class Edges(trimesh.Edges[Vertices]):
    pass


class Tris(trimesh.Tris[Vertices, Edges]):
    pass


class Weights(Relation):
    vertex: Field[Weights, Row[Vertices]]
    bone: Field[Weights, Row[Bones]]
    share: Field[Weights, Float32]


@kernel
def pose(b: Row[Bones]) -> None:
    motion = Transformf.identity()
    link: Row[Bones] | None = b
    while link is not None:
        motion = Transformf(link.turn, link.joint - link.turn.rotate(link.joint)) * motion
        link = link.parent
    b.motion = motion


@kernel
def skin(v: Row[Vertices]) -> None:
    v.pos = sum((w.share * w.bone.motion.transform_point(v.rest) for w in v.weights), Vec3f(0))


class Rig:
    """Equal bones through the middle of a surface, along the longest side of its box."""

    def __init__(self, store: Store, surface: surfaces.Surface, bones: int) -> None:
        self.store, points = store, surface[0]
        self.mesh = trimesh.TriMesh(store, (Vertices, Edges, Tris), *surface)
        store.copy(Vertices.pos, Vertices.rest)
        sides = np.ptp(points, axis=0)
        self.along, self.across = np.roll(np.eye(3), -int(sides.argmax()), axis=0)[:2]
        self.bone = self.along * sides / bones
        root = points.min(axis=0) + (1 - self.along) * sides / 2
        self.bones = store.add(Bones, bones)
        store[Bones.parent] = np.arange(bones) - 1
        store[Bones.joint] = root + np.arange(bones)[:, None] * self.bone

        # A bone's share of a vertex fades smoothly, and ends one bone beyond each of its joints.
        self.place = (points - root) @ self.bone / (self.bone @ self.bone)
        shares = np.maximum(1.5**2 - (self.place[:, None] - 0.5 - np.arange(bones)) ** 2, 0) ** 2
        shares /= shares.sum(axis=1, keepdims=True)
        vertex, bone = np.nonzero(shares > 0)
        store.add(Weights, len(vertex))
        store[Weights.vertex], store[Weights.bone] = vertex, bone
        store[Weights.share] = shares[vertex, bone]

    def curl(self, bend: float, twist: float) -> None:
        """Share two angles, in degrees, among the joints. The first bone stays."""
        each = np.radians([-bend * self.across, twist * self.along]) / max(len(self.bones) - 1, 1)
        bent, twisted = (Quatf.from_rotation_vector(Vec3f(vector)) for vector in each)
        self.store[Bones.turn] = [Quatf.identity(), *[bent * twisted] * (len(self.bones) - 1)]
        pose(self.bones)
        skin(self.mesh.vertices)

    def joints(self) -> NDArray[Any]:
        """Where each bone starts, and then where the last one ends."""
        bones = list(self.bones)
        starts = [b.motion.transform_point(b.joint) for b in bones]
        end = starts[-1] + bones[-1].motion.transform_direction(Vec3f(self.bone))
        return np.array([*starts, end])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mesh", nargs="?", metavar="MESH", help="a surface (default: a tapering tube)")
    add("--bones", type=size, default=5, metavar="N", help="default: 5")
    add("--bend", type=finite, default=150.0, metavar="DEGREES", help="in all (default: 150)")
    add("--twist", type=finite, default=0.0, metavar="DEGREES", help="in all (default: 0)")


def run(store: Store, options: argparse.Namespace) -> None:
    surface = surfaces.arm() if options.mesh is None else surfaces.read(options.mesh)
    rig = Rig(store, surface, options.bones)
    rig.curl(options.bend, options.twist)
    moved = store[Vertices.pos] - store[Vertices.rest]
    print(f"{len(moved):,} vertices, {len(rig.bones)} bones, {len(store.all(Weights)):,} weights")
    print(f"the farthest vertex moves by {np.linalg.norm(moved, axis=1).max():.6g}")

    def draw(figure: Figure) -> None:
        # These coordinates lay the chain from left to right, and show its bend from the side.
        frame = np.column_stack([rig.along, rig.across, np.cross(rig.along, rig.across)])
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        style: dict[str, Any] = {"view": (0, -90), "edges": len(moved) < 5000, "label": "bone"}
        for ax, title, share in zip(panels, ("at rest", "posed"), (0, 1), strict=True):
            rig.curl(share * options.bend, share * options.twist)
            at = store[Vertices.pos] @ frame
            plot.field(rig.mesh, rig.place, at=at, on="points", ax=ax, **style)
            ax.plot(*(rig.joints() @ frame).T[::2], "o-", color="red")
            ax.set_title(title)

    fields = {"displacement": moved, "bone": rig.place}
    output.write(options.out, rig.mesh, fields, draw=draw, extra={"joints": rig.joints()})
