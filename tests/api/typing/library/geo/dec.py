"""Discrete exterior calculus on triangles, in 2D or 3D, in either precision."""

from __future__ import annotations

from typing import Generic, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    Field,
    FieldOf,
    Float32,
    Int8,
    Query,
    Real,
    Relation,
    Row,
    Set,
    Store,
    Vec,
    dot,
    field,
    kernel,
    sqrt,
    stored,
)
from relalg.domains import add_tables, check_schema
from relalg.solvers import Solver, conjugate_gradients

D = TypeVar("D", bound=int)
T = TypeVar("T", bound=Real)
D_co = TypeVar("D_co", bound=int, covariant=True, default=Literal[3])
T_co = TypeVar("T_co", bound=Real, covariant=True, default=Float32)
R_co = TypeVar("R_co", bound=Relation, covariant=True)


class Edges(Relation, Generic[R_co, T_co]):
    @field
    def tail(self) -> Row[R_co]:
        return stored()

    @field
    def head(self) -> Row[R_co]:
        return stored()

    @field
    def star(self) -> T_co:
        return stored()


Edge: TypeAlias = Edges[Relation, Real]
E = TypeVar("E", bound=Edge)
E_co = TypeVar("E_co", bound=Edge, covariant=True)


class Verts(Relation, Generic[E_co, D_co, T_co]):
    leaving: Query[Verts[E_co, D_co, T_co], E_co] = Query(lambda e: e.tail)
    arriving: Query[Verts[E_co, D_co, T_co], E_co] = Query(lambda e: e.head)

    @field
    def pos(self) -> Vec[D_co, T_co]:
        return stored()

    @field
    def star(self) -> T_co:
        return stored()


Vert: TypeAlias = Verts[Edge, int, Real]
V = TypeVar("V", bound=Vert)
V_co = TypeVar("V_co", bound=Vert, covariant=True)


class Faces(Relation, Generic[V_co, E_co, T_co]):
    @field
    def v(self) -> tuple[Row[V_co], Row[V_co], Row[V_co]]:
        return stored()

    @field
    def e(self) -> tuple[Row[E_co], Row[E_co], Row[E_co]]:
        return stored()

    @field
    def sign(self) -> tuple[Int8, Int8, Int8]:
        return stored()

    @field
    def area(self) -> T_co:
        return stored()


Face: TypeAlias = Faces[Vert, Edge, Real]
F = TypeVar("F", bound=Face)
F_co = TypeVar("F_co", bound=Face, covariant=True)


@kernel
def _measure(f: Row[Faces[Verts[Edge, D, T], Edges[Relation, T], T]]) -> None:
    a, b, c = (v.pos for v in f.v)
    u, w = b - a, c - a
    f.area = 0.5 * sqrt(dot(u, u) * dot(w, w) - dot(u, w) ** 2)
    for i in range(3):
        p, q, r = f.v[i].pos, f.v[(i + 1) % 3].pos, f.v[(i + 2) % 3].pos
        f.e[i].star += 0.25 * dot(p - r, q - r) / f.area
        f.v[i].star += f.area / 3


@kernel
def _d0(e: Row[Edges[V, T]], u: Field[V, T], out: FieldOf[Edge, T]) -> None:
    out[e] = u[e.head] - u[e.tail]


@kernel
def _d1(f: Row[Faces[Vert, E, T]], w: Field[E, T], out: FieldOf[Face, T]) -> None:
    out[f] = sum(f.sign[i] * w[f.e[i]] for i in range(3))


@kernel
def _star1(e: Row[Edges[Vert, T]], w: FieldOf[Edge, T], out: FieldOf[Edge, T]) -> None:
    out[e] = e.star * w[e]


@kernel
def _screened(
    v: Row[Verts[Edges[Vert, T], D, T]], u: FieldOf[Vert, T], out: FieldOf[Vert, T], k: float
) -> None:
    total = k * v.star * u[v]
    for e in v.leaving:
        total += e.star * (u[v] - u[e.head])
    for e in v.arriving:
        total += e.star * (u[v] - u[e.tail])
    out[v] = total


@kernel
def _centroid(f: Row[Faces[Verts[Edge, D, T], Edge, T]], out: FieldOf[Face, Vec[D, T]]) -> None:
    total = Vec[D, T](0)
    for v in f.v:
        total += v.pos
    out[f] = total / 3


class Complex(Generic[V_co, E_co, F_co]):
    """Its methods learn the dimension and precision of the user's classes through `self`."""

    def __init__(
        self,
        store: Store,
        schema: tuple[type[V_co], type[E_co], type[F_co]],
        points: ArrayLike,
        tris: ArrayLike,
    ) -> None:
        check_schema(store, schema, (Verts, Edges, Faces))
        vert, edge, face = self.schema = schema
        xs, ts = np.asarray(points), np.asarray(tris)
        sides = np.stack([ts, np.roll(ts, -1, 1)], -1).reshape(-1, 2)
        ends, which = np.unique(np.sort(sides, 1), axis=0, return_inverse=True)
        add_tables(
            store,
            {vert: len(xs), edge: len(ends), face: len(ts)},
            {
                vert.pos: xs,
                edge.tail: ends[:, 0],
                edge.head: ends[:, 1],
                face.v: ts,
                face.e: which.reshape(-1, 3),
                face.sign: np.where(sides[:, 0] < sides[:, 1], 1, -1).reshape(-1, 3),
            },
        )
        self.store = store
        self.verts, self.edges, self.faces = store.all(vert), store.all(edge), store.all(face)
        _measure(self.faces)

    def form0(self: Complex[V, Edges[Vert, T], Face]) -> Field[V, T]:
        return Field(self.schema[0], self.schema[1].star.kind)

    def form1(self: Complex[Verts[Edge, D, T], E, Face]) -> Field[E, T]:
        return Field(self.schema[1], self.schema[0].star.kind)

    def form2(self: Complex[Verts[Edge, D, T], Edge, F]) -> Field[F, T]:
        return Field(self.schema[2], self.schema[0].star.kind)

    def d0(
        self: Complex[Verts[E, D, T], Edges[V, T], Face], u: Field[V, T], out: Field[E, T]
    ) -> None:
        _d0(self.edges, u, out)

    def d1(
        self: Complex[Vert, Edge, Faces[Vert, E, T]],
        w: Field[E, T],
        out: FieldOf[Faces[Vert, E, T], T],
    ) -> None:
        _d1(self.faces, w, out)

    def star1(
        self: Complex[Verts[E, D, T], Edges[Vert, T], Face], w: Field[E, T], out: Field[E, T]
    ) -> None:
        _star1(self.edges, w, out)

    def centroids(
        self: Complex[Vert, Edge, Faces[Verts[E, D, T], Edge, T]],
        out: FieldOf[Faces[Vert, E, T], Vec[D, T]],
    ) -> None:
        _centroid(self.faces, out)

    def screened(
        self: Complex[Verts[Edges[V, T], D, T], Edge, Face],
        u: Field[V, T],
        out: Field[V, T],
        k: float = 0.0,
    ) -> None:
        _screened(self.verts, u, out, k)

    def poisson(
        self: Complex[Verts[Edges[V, T], D, T], Edge, Face],
        x: Field[V, T],
        b: Field[V, T],
        k: float,
    ) -> Solver:
        def multiply(rows: Set[V], u: Field[V, T], out: Field[V, T]) -> None:
            self.screened(u, out, k)

        return conjugate_gradients(self.store, self.store.all(x.relation), multiply, x, b)
