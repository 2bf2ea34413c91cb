"""What checkers infer beyond the programs. As in misuse.py, they reject the marked lines alone."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar, assert_type

import numpy as np
from programs.springs import Edges, Tets, Vertices, energy
from programs.tracers import Cells

import relalg as ra
from relalg import (
    Array,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Mat3d,
    Mat3f,
    Real,
    Relation,
    Row,
    Rows,
    Store,
    Struct,
    Vec2i,
    Vec3,
    Vec3d,
    Vec3f,
    Vec3i,
)

S = TypeVar("S", bound=Real)


class Ray(Struct, Generic[S]):
    origin: Vec3[S]
    reach: S


class Probes(Relation):
    nearest: Field[Probes, Row[Vertices] | None]
    last: Field[Probes, Array[Literal[4], Float32]]
    ray: Field[Probes, Ray[Float64]]


def schemas(v: Row[Vertices], e: Row[Edges], t: Row[Tets], c: Row[Cells], p: Row[Probes]) -> None:
    assert_type(e.head, Vertices)
    assert_type(e.head.pos, Vec3f)
    assert_type(t.e[0][1], Edges)
    assert_type(v.edges, Rows[Edges])
    assert_type(Tets.v.inverse(v), Rows[Tets])
    assert_type(Edges.rest, Field[Edges, Float32])
    assert_type(c(1, 0), Cells)
    assert_type(ra.grid_size(Cells), Vec2i)
    assert_type(p.last[0], Float32)
    assert_type(p.ray.origin, Vec3d)
    _ = p.nearest.pos  # E
    if p.nearest is not None:
        assert_type(p.nearest.pos.x, Float32)
    p.nearest = None
    p.ray = Ray(v.pos, v.pos.x)  # E
    _ = v.edges & v.tets  # E


def maths(v: Row[Vertices], m: Mat3f, x: Float32, i: Int32) -> None:
    assert_type(ra.svd(m), tuple[Mat3f, Vec3f, Mat3f])
    assert_type(ra.polar(m), tuple[Mat3f, Mat3f])
    assert_type(ra.eigh(m.astype(Float64)), tuple[Vec3d, Mat3d])
    assert_type(ra.det(ra.inv(m) @ m.T), Float32)
    assert_type(ra.random_normal(Vec3f, v, 1), Vec3f)
    assert_type(ra.random_uniform(Float64, v, i, draw=2), Float64)
    assert_type(ra.minimum(v.pos, x), Vec3f)
    assert_type(ra.maximum(0, x), Float32)
    assert_type(ra.clamp(v.pos, 0, x), Vec3f)
    assert_type(ra.sqrt(2.0), float)
    assert_type(ra.select(x > 0, x, 1), Float32)
    assert_type(x * v.pos + i, Vec3f)
    assert_type(i * x, Float32)
    assert_type(i * 0.5, float)
    assert_type(abs(-m), Mat3f)
    _ = ra.random_uniform(Int32, v, 1)  # E
    _ = ra.random_uniform(Float32, v, 0.5)  # E
    _ = ra.svd(ra.Mat3i(1))  # E
    _ = ra.length(Vec3i(1))  # E
    _ = x + Float64(1)  # E
    _ = m * m  # E
    assert_type(Vec3f([1, 2, x]), Vec3f)
    assert_type(Vec3f(np.ones(3)), Vec3f)
    assert_type(Vec3f(Vec3i(1)), Vec3f)
    assert_type(Mat3f([[1, 0, 0], [0, x, 0], [0, 0, 0.5]]), Mat3f)
    assert_type(round(x), int)
    _ = Vec3f(Vec3d(1))  # E
    _ = Vec3f(Vec2i(1))  # E


def host(store: Store) -> None:
    assert_type(store[energy], float)
    assert_type(store[Global(Int32)], int)
    assert_type(store.all(Edges)[0].rest, Float32)
    made = store.append(Vertices, 2, {Vertices.pos: [[0, 0, 0], [1, 1, 1]], Vertices.vel: 0})
    assert_type(made, ra.Set[Vertices])
    assert_type(store.append(Edges, 0), ra.Set[Edges])
    store.delete(made)
    store.append(Vertices, 1, {Edges.rest: 1.0})  # E
    store.delete(made[0])  # E
    store[Probes.ray] = {"origin": store[Vertices.pos], "reach": 1}
    store[Vertices.pos] = [[0, 0, 0], [0.5, 0, 0]]
    store[Vertices.pos] = [Vec3f(1), Vec3f(2)]
    store[Probes.nearest] = [store.all(Vertices)[0], None]
    store[Probes.nearest] = None
    assert_type(store.add(Vertices, np.int64(3))[np.argmax(store[Edges.rest])], Vertices)
    store.add(Vertices, 1e3)  # E
    store[Vertices.pos] = store.all(Vertices)  # E


def builders(v: Row[Vertices]) -> None:
    total = ra.Var(Float32(0))
    total.value += v.pos.x
    assert_type(total.value, Float32)
    total.value = v.pos  # E
