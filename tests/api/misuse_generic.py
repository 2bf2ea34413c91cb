"""Generic kernels and domains, with no `Any`. Checkers reject the marked lines alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, Generic, Literal, ParamSpec, TypeAlias, TypeVar, assert_type

from relalg import (
    BVH,
    Box3,
    Field,
    FieldOf,
    Float32,
    Float64,
    Graph,
    Join,
    Kernel,
    Operation,
    Query,
    Real,
    Relation,
    Row,
    Set,
    Sweep,
    Vec,
    Vec2f,
    Vec3d,
    Vec3f,
    field,
    join,
    kernel,
    operation,
    stored,
    sweep,
)

P = ParamSpec("P")
D = TypeVar("D", bound=int)
T = TypeVar("T", bound=Real)
R = TypeVar("R", bound=Relation)
D_co = TypeVar("D_co", bound=int, covariant=True)
T_co = TypeVar("T_co", bound=Real, covariant=True)
R_co = TypeVar("R_co", bound=Relation, covariant=True)


class Edges(Relation, Generic[R_co, T_co]):
    @field
    def tail(self) -> Row[R_co]:
        return stored()

    @field
    def weight(self) -> T_co:
        return stored()


Edge: TypeAlias = Edges[Relation, Real]
E = TypeVar("E", bound=Edge)
E_co = TypeVar("E_co", bound=Edge, covariant=True)


class Verts(Relation, Generic[E_co, D_co, T_co]):
    leaving: Query[Verts[E_co, D_co, T_co], E_co] = Query(lambda e: e.tail)

    @field
    def pos(self) -> Vec[D_co, T_co]:
        return stored()


Vert: TypeAlias = Verts[Edge, int, Real]
V = TypeVar("V", bound=Vert)
V_co = TypeVar("V_co", bound=Vert, covariant=True)


class Flat(Verts["FlatEdges", Literal[2], Float32]):
    heat: Field[Flat, Float32]


class FlatEdges(Edges[Flat, Float32]):
    flow: Field[FlatEdges, Float32]


class Solid(Verts["SolidEdges", Literal[3], Float64]):
    heat: Field[Solid, Float64]
    rough: Field[Solid, Float32]


class SolidEdges(Edges[Solid, Float64]):
    flow: Field[SolidEdges, Float64]


class Astray(Relation):
    one: Query[Astray, FlatEdges] = Query(lambda e: e.tail)  # E: that key leads to Flat
    two: Query[Astray, FlatEdges] = Query(lambda e: (e.tail, e.tail))  # E
    three: Query[Astray, FlatEdges] = Query(lambda e: e.flow)  # E: no key


@kernel
def shrink(v: Row[Verts[Edge, D, T]]) -> None:
    v.pos *= 0.5


@kernel
def weigh(e: Row[Edges[V, T]], u: Field[V, T], out: FieldOf[Edge, T]) -> None:
    out[e] = e.weight * u[e.tail]


@sweep
def smooth(v: Row[Verts[Edges[Vert, T], D, T]], u: FieldOf[Vert, T]) -> None:
    for e in v.leaving:
        u[v] += e.weight * u[e.tail]


@join
def meet(v: Row[Verts[Edge, D, T]], e: Row[Edges[Vert, T]], k: float) -> None:
    v.pos += k * e.weight


@operation
def move(v: Row[Verts[Edge, D, T]], k: float) -> None:
    v.pos += k


@kernel
def clear(r: Row[R], u: Field[R, T]) -> None:
    u[r] = 0


def mistaken(e: Row[Edges[V, T]], u: Field[V, T], out: FieldOf[Edge, T]) -> None:
    out[e.tail] = 0  # E: a field of edges
    _ = u[e]  # E
    _ = e.tail.weight  # E
    out[e] = e.tail.pos  # E


class Mesh(Generic[V_co, E_co]):
    verts: Set[V_co]
    edges: Set[E_co]

    def weigh(self: Mesh[Verts[E, D, T], Edges[V, T]], u: Field[V, T], out: Field[E, T]) -> None:
        weigh(self.edges, u, out)

    def swapped(self: Mesh[Verts[E, D, T], Edges[V, T]], u: Field[V, T], out: Field[E, T]) -> None:
        weigh(self.edges, out, u)  # E

    def arrows(self: Mesh[Verts[E, D, T], Edges[V, T]]) -> Field[V, Vec[D, T]]:
        raise NotImplementedError


def vert_box(v: Row[Vert]) -> Box3:
    return Box3.around(Vec3f(0))


def edge_box(e: Row[Edge]) -> Box3:
    return Box3.around(Vec3f(0))


def launches(a: Mesh[Flat, FlatEdges], b: Mesh[Solid, SolidEdges], graph: Graph) -> None:
    shrink(a.verts)
    shrink(b.verts)
    shrink(a.edges)  # E
    shrink.explain(a.verts, code="ir")
    shrink.explain(a.edges)  # E
    graph.call(shrink, b.verts)
    graph.call(shrink, b.edges)  # E
    weigh(a.edges, Flat.heat, FlatEdges.flow)
    graph.call(weigh, b.edges, Solid.heat, SolidEdges.flow)
    weigh(b.edges, Flat.heat, FlatEdges.flow)  # E: the other mesh's vertices
    weigh(b.edges, Solid.heat, FlatEdges.flow)  # E: the other precision
    weigh(b.edges, Solid.heat, Solid.heat)  # E
    smooth(a.verts, u=Flat.heat)
    smooth.order(a.verts, Flat.heat)
    smooth(b.verts, Solid.rough)  # E
    meet(a.verts, a.edges, 1)
    meet(a.edges, a.verts, 1)  # E
    meet.using(BVH(vert_box), BVH(edge_box))(b.verts, b.edges, 1)
    meet.using(BVH(edge_box), BVH(vert_box))  # E
    move(a.verts[0], 1)
    move.each(b.verts, k=1)
    move.each(b.edges, 1)  # E
    clear(a.edges, FlatEdges.flow)
    clear(a.edges, Flat.heat)  # E
    a.weigh(Flat.heat, FlatEdges.flow)
    graph.call(b.weigh, Solid.heat, SolidEdges.flow)
    b.weigh(Solid.rough, SolidEdges.flow)  # E
    assert_type(a.arrows(), Field[Flat, Vec2f])
    assert_type(b.arrows(), Field[Solid, Vec3d])


@kernel
def plain(v: Row[Flat], k: float, /) -> None: ...
@sweep
def in_place(v: Row[Flat], k: float, /) -> None: ...
@kernel
def on_any(e: Row[E], k: float, /) -> None: ...  # pyright: ignore[reportInvalidTypeVarUse]
@join
def any_pair(a: Row[V], b: Row[V], k: float, /) -> None: ...
@operation
def edit(v: Row[Flat], k: float, /) -> None: ...


def run(k: Kernel[R, P], rows: Set[R], *args: P.args, **kwargs: P.kwargs) -> None:
    launch: Callable[Concatenate[Set[R], P], None] = k
    launch(rows, *args, **kwargs)


def as_values(rows: Set[Flat], k: Kernel[Flat, [float]], s: Sweep[Flat, [float]]) -> None:
    """What a decorator gives mixes freely with what is annotated by the public class."""
    for steps in [plain, k], [k, plain], [plain, in_place], [s, plain], [k, in_place]:
        for step in steps:
            run(step, rows, 1.0)
    chosen = plain
    chosen = k
    chosen = in_place
    chosen = s
    chosen(rows, 1)
    _a: Kernel[FlatEdges, [float]] = on_any
    _b: Join[Flat, Flat, [float]] = any_pair
    _c: Operation[Flat, [float]] = edit
    _d: Sweep[Flat, [float]] = in_place
    _e: Kernel[Solid, [float]] = plain  # E
    _f: Sweep[Flat, [float]] = plain  # E
