"""Lists the crossing triangles of a mesh and a turned copy of it, in turns with python-fcl.

still:   the trees are built, and nothing has moved.
turning: a new angle each time. FCL changes a transform; relalg moves the vertices and refits.
scratch: from arrays to the first answer, without compilation. FCL builds one tree for both copies.

FCL is timed with and without each contact's point, normal and depth. Both make a Python object for
each contact, so it is also stopped before the first: that is its C++ alone, which returns nothing.
FCL has one thread and doubles. relalg has floats, so pairs that only graze may differ.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from functools import partial
from pathlib import Path

import fcl
import numpy as np
from scipy.spatial.transform import Rotation

from relalg import (
    BVH,
    Box3,
    Field,
    Float32,
    Mat3f,
    Relation,
    Row,
    Store,
    Vec3f,
    cross,
    dot,
    emit,
    io,
    join,
    kernel,
    maximum,
    minimum,
)

KOALA = Path(__file__).resolve().parents[2] / "shared" / "meshes" / "koala.obj"
AXIS = np.array([1, 2, 3]) / np.sqrt(14)
GRAZE = 1e-6  # of the mesh's size: a few roundings of a Float32


class Points(Relation):
    pos: Field[Points, Vec3f]


class CopyPoints(Relation):
    pos: Field[CopyPoints, Vec3f]
    rest: Field[CopyPoints, Vec3f]


class Tris(Relation):
    v: Field[Tris, tuple[Row[Points], Row[Points], Row[Points]]]


class CopyTris(Relation):
    v: Field[CopyTris, tuple[Row[CopyPoints], Row[CopyPoints], Row[CopyPoints]]]


class Crossings(Relation):
    a: Field[Crossings, Row[Tris]]
    b: Field[Crossings, Row[CopyTris]]


@kernel
def turn(p: Row[CopyPoints], rotation: Mat3f) -> None:
    p.pos = rotation @ p.rest


def box(t):
    return Box3.around(*(v.pos for v in t.v))


def span(corners, heights, line):
    """Where along a line a triangle meets the plane that it has these heights above."""
    places = [dot(p, line) for p in corners]
    lo, hi = Float32(np.inf), Float32(-np.inf)
    for i, j in [(0, 1), (1, 2), (2, 0)]:
        if (heights[i] > 0) != (heights[j] > 0):
            at = places[i] + (places[j] - places[i]) * heights[i] / (heights[i] - heights[j])
            lo, hi = minimum(lo, at), maximum(hi, at)
    return lo, hi


@join
def crossing(a: Row[Tris], b: Row[CopyTris]) -> None:
    """Two triangles cross if their spans overlap, on the line that their planes share."""
    origin = a.v[0].pos
    p, q = ([v.pos - origin for v in t.v] for t in (a, b))
    m, n = cross(p[1], p[2]), cross(q[1] - q[0], q[2] - q[0])
    line = cross(m, n)
    p_lo, p_hi = span(p, [dot(n, x - q[0]) for x in p], line)
    q_lo, q_hi = span(q, [dot(m, x) for x in q], line)
    if p_lo <= q_hi and q_lo <= p_hi:
        c = emit(Crossings)
        c.a, c.b = a, b


find = crossing.using(BVH(box), BVH(box))


class WithRelalg:
    def __init__(self, points, tris, threads):
        self.store = store = Store(threads=threads)
        store.add(Points, len(points))
        self.points = store.add(CopyPoints, len(points))
        self.tris = store.add(Tris, len(tris)), store.add(CopyTris, len(tris))
        store.add(Crossings)
        store[Points.pos] = store[CopyPoints.rest] = points
        store[Tris.v] = store[CopyTris.v] = tris

    def turn(self, rotation):
        turn(self.points, Mat3f(rotation))

    def collide(self):
        find(*self.tris)
        return self.store[Crossings.a], self.store[Crossings.b]

    @staticmethod
    def pairs(found):
        return set(zip(*(ids.tolist() for ids in found), strict=True))


class NoList:
    def append(self, contact):
        raise StopIteration


class WithFcl:
    def __init__(self, points, tris, details=False, listed=True):
        model = fcl.BVHModel()
        model.beginModel(len(tris), len(points))
        model.addSubModel(points, tris)
        model.endModel()
        self.bodies, self.listed = [fcl.CollisionObject(model) for _ in range(2)], listed
        self.request = fcl.CollisionRequest(num_max_contacts=2**40, enable_contact=details)

    def turn(self, rotation):
        self.bodies[1].setRotation(rotation)

    def collide(self):
        result = fcl.CollisionResult()
        result.contacts = [] if self.listed else NoList()
        with contextlib.suppress(StopIteration):
            fcl.collide(*self.bodies, self.request, result)
        return result.contacts

    def pairs(self, found):
        return {(c.b1, c.b2) for c in found} if self.listed else None


def gaps(p, q):
    """How far apart pairs of triangles are, along the best separating axis. Overlap is negative."""
    e, f = (np.roll(t, 1, axis=1) - t for t in (p, q))
    m, n = (np.cross(sides[:, :1], sides[:, 1:2]) for sides in (e, f))
    across = np.cross(e[:, :, None], f[:, None]).reshape(-1, 9, 3)
    axes = np.concatenate([m, n, across, np.cross(m, e), np.cross(n, f)], axis=1)
    with np.errstate(invalid="ignore"):
        axes /= np.linalg.norm(axes, axis=2, keepdims=True)
    s, t = (np.einsum("kax,kcx->kac", axes, corners) for corners in (p, q))
    return np.nanmax(np.maximum(s.min(2) - t.max(2), t.min(2) - s.max(2)), axis=1)


def count_grazing(differing, points, tris, rotation):
    a, b = np.array(sorted(differing), int).reshape(-1, 2).T
    apart = gaps(points[tris[a]], points[tris[b]] @ rotation.T)
    if wrong := np.count_nonzero(~(np.abs(apart) <= GRAZE)):
        raise SystemExit(f"the answers differ in {wrong} pairs that do more than graze")
    return len(differing)


def measure(case, makers, points, tris, options):
    """Each one's median in ms, then the mean number of pairs, and the most that differed."""
    seconds, worlds, counts, grazing = {name: [] for name in makers}, {}, [], 0
    for i in range(options.repeats + 1):  # the first turn builds and compiles, and does not count
        degrees = options.angle + (i * options.step if case == "turning" else 0)
        rotation, answers = Rotation.from_rotvec(np.radians(degrees) * AXIS).as_matrix(), []
        for name, make in makers.items():
            if case == "scratch":
                worlds.pop(name, None)
            start = time.perf_counter()
            if name not in worlds:
                worlds[name] = make()
            if case != "still" or not i:
                worlds[name].turn(rotation)
            found = worlds[name].collide()
            seconds[name].append(time.perf_counter() - start)
            answers.append(worlds[name].pairs(found))
            del found  # or the next one would pay for freeing it
        for answer in answers[1:]:
            if answer is not None:
                grazing = max(grazing, count_grazing(answer ^ answers[0], points, tris, rotation))
        counts.append(len(answers[0]))
    medians = {name: 1e3 * statistics.median(times[1:]) for name, times in seconds.items()}
    return medians, statistics.mean(counts[1:]), grazing


def main():
    cases = ("still", "turning", "scratch")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mesh", nargs="?", type=Path, default=KOALA)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--angle", type=float, default=10, help="of the copy, in degrees")
    parser.add_argument("--step", type=float, default=3, help="degrees added at each turn")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--threads", type=int, help="relalg's (default: every core)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not options.mesh.is_file():
        parser.error(f"{options.mesh} is not there. Name a file of triangles")
    mesh = io.read(options.mesh)
    points, tris = mesh.points - mesh.points.mean(axis=0), mesh.cells["triangle"]
    points = (points / np.ptp(points, axis=0).max()).astype(np.float32).astype(np.float64)
    lists = list(points), tris.tolist()  # FCL reads these faster than arrays
    makers = {
        "relalg": partial(WithRelalg, points, tris, options.threads),
        "FCL with details": partial(WithFcl, *lists, details=True),
        "FCL, pairs only": partial(WithFcl, *lists),
        "FCL's C++ alone": partial(WithFcl, *lists, listed=False),
    }
    print(f"{options.mesh.name}: {len(tris):,} triangles. Medians of {options.repeats}, in ms.")
    print("In brackets: how many times as fast relalg is.\n")
    print(f"| case | pairs | most that differ, all grazing | {' | '.join(makers)} |")
    print("|---|" + "---:|" * (2 + len(makers)))
    for case in options.only:
        medians, count, grazing = measure(case, makers, points, tris, options)
        ours = medians.pop("relalg")
        peers = " | ".join(f"{ms:.1f} ({ms / ours:.2f})" for ms in medians.values())
        print(f"| {case} | {count:,.0f} | {grazing} | {ours:.1f} | {peers} |", flush=True)


if __name__ == "__main__":
    main()
