"""The first hit of 256 x 256 camera rays on koala.obj, by `Tree.first_hit`."""

from __future__ import annotations

import math

from _wide import case

from relalg import Box3, Row, Store, Tree, cross, dot, kernel

wide = case("raycast")
Rays, Tris = wide.Rays, wide.Tris
FAR, STEPS, CHECK_STEPS, OUTLIERS = wide.FAR, wide.STEPS, wide.CHECK_STEPS, wide.OUTLIERS


def reach(r, tri):
    e1, e2, s = tri.p[1] - tri.p[0], tri.p[2] - tri.p[0], r.start - tri.p[0]
    h, q = cross(r.way, e2), cross(s, e1)
    k = 1 / dot(e1, h)
    u, v, t = k * dot(s, h), k * dot(r.way, q), k * dot(e2, q)
    return t if u >= 0 and v >= 0 and u + v <= 1 and t > 0 else math.inf


def with_relalg(corners, start, way):
    store = Store()
    tris, rays = store.add(Tris, len(corners)), store.add(Rays, len(way))
    store[Tris.p], store[Rays.start], store[Rays.way] = corners, start, way
    tree = Tree(tris, lambda t: Box3.around(*t.p))

    @kernel
    def shoot(r: Row[Rays]) -> None:
        r.hit, r.t = tree.first_hit(r.start, r.way, lambda tri: reach(r, tri), within=FAR)

    return lambda: shoot(rays), lambda: store[Rays.t]


wide.with_relalg = with_relalg
make = wide.make
