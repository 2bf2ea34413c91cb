"""mypy and pyright reject exactly the lines marked `# E`, and the library refuses them too."""

from __future__ import annotations

from typing import assert_type

from relalg import Field, Float32, Global, Neighbours, Relation, Row, Set, Vec2f, Vec3f, kernel


class V(Relation):
    pos: Field[V, Vec3f]


class T(Relation):
    v: Field[T, Row[V]]
    area: Field[T, Float32]


def mistakes(vs: Set[V], ts: Set[T]) -> None:
    near = Neighbours(vs, lambda v: v.pos, 1.0)
    Neighbours(vs, lambda v: v.pos, Global(Float32, 1), period=(4, None, 4.5))

    @kernel
    def body(t: Row[T]) -> None:
        for v, r in near.around(t.v.pos):
            assert_type(r, Vec3f)
            t.area += v.area  # E: the search finds vertices
        near.around(Vec2f(0))  # E: a point in the plane

    body(ts)
