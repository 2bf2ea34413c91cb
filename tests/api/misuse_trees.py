"""mypy and pyright reject exactly the marked mistakes with a `Tree`."""

from __future__ import annotations

from typing import assert_type

from relalg import (
    Box3,
    Field,
    Float32,
    Relation,
    Row,
    Rows,
    Set,
    Sphere,
    Tree,
    Vec3d,
    Vec3f,
    length,
)
from relalg.domains import trimesh


class V(Relation):
    pos: Field[V, Vec3f]
    heat: Field[V, Float32]


class T(Relation):
    v: Field[T, tuple[Row[V], Row[V], Row[V]]]
    area: Field[T, Float32]


def mistakes(t: Row[T], vs: Set[V], ts: Set[T]) -> None:
    tree, a = Tree(vs, lambda v: Box3.around(v.pos)), t.v[0]
    assert_type(tree.overlapping(Box3.around(a.pos)), Rows[V])
    assert_type(Tree(vs, lambda v: Sphere(v.pos, 0.5)), Tree[V])
    assert_type(Sphere(a.pos, 0.5), Sphere[Float32])
    found, gap = tree.nearest(a.pos, lambda v: length(v.pos - a.pos))
    assert_type(gap, Float32)
    t.area = found.heat  # E: there may be none
    tree.nearest(a.pos, lambda v: v.area)  # E: the search finds vertices
    tree.first_hit(a.pos, Vec3d(1), lambda v: v.heat)  # E: two precisions
    surface = trimesh.TriTree(ts)
    hit = surface.ray_cast(a.pos, a.pos, within=2)
    assert_type(hit.point, Vec3f)
    assert_type(surface.signed_distance(a.pos), Float32)
    t.area = hit.tri.area  # E: it may miss
