"""Distance from 20,000 points to koala.obj, within a tenth of its size, by `Tree.nearest`."""

from __future__ import annotations

from _wide import case

from relalg import Box3, Field, Float32, Relation, Row, Store, Tree, Vec3f, cross, dot, kernel, sqrt

wide = case("closest_point")
Tris, to_side = wide.Tris, wide.to_side
REACH, STEPS, CHECK_STEPS, TOL = wide.REACH, wide.STEPS, wide.CHECK_STEPS, wide.TOL


class Probes(Relation):
    pos: Field[Probes, Vec3f]
    gap: Field[Probes, Float32]


def distance(pos, t):
    sides = [(t.p[(i + 1) % 3] - t.p[i], pos - t.p[i]) for i in range(3)]
    n = cross(sides[0][0], sides[1][0])
    if all(dot(cross(e, s), n) > 0 for e, s in sides):
        return sqrt(dot(sides[0][1], n) ** 2 / dot(n, n))
    return sqrt(min(to_side(e, s) for e, s in sides))


def with_relalg(corners, pos):
    store = Store()
    tris, probes = store.add(Tris, len(corners)), store.add(Probes, len(pos))
    store[Tris.p], store[Probes.pos] = corners, pos
    tree = Tree(tris, lambda t: Box3.around(*t.p))

    @kernel
    def measure(q: Row[Probes]) -> None:
        _, q.gap = tree.nearest(q.pos, lambda t: distance(q.pos, t), within=REACH)

    return lambda: measure(probes), lambda: store[Probes.gap]


wide.with_relalg = with_relalg
make = wide.make
