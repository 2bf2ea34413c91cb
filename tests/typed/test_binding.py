"""Type variables in staged code stand for what the arguments make them."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Sequence  # noqa: F401 - a quoted annotation names it
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeAlias

import numpy as np
import pytest
from typing_extensions import TypeVar

from relalg import (
    Array,
    Field,
    FieldOf,  # noqa: F401 - a quoted annotation names it
    Float32,
    Float64,
    Global,
    Graph,
    Int32,
    Mat,
    Mat3,
    Neighbours,
    Quat,
    Query,
    Real,
    Relation,
    Row,
    Rows,
    Set,
    StagingError,
    Store,
    Struct,
    SymMat,
    Transform,
    Vec,
    Vec2,
    Vec2d,
    Vec2f,
    Vec3,
    Vec3d,
    Vec3f,
    emit,
    field,
    join,
    kernel,
    new,
    operation,
    stored,
    sweep,
)
from relalg.domains import trimesh

D = TypeVar("D", bound=int)
T = TypeVar("T", bound=Real)
U = TypeVar("U", bound=Real)
R = TypeVar("R", bound=Relation)
K = TypeVar("K", bound=Relation, covariant=True)
N = TypeVar("N", bound=int, default=Literal[3])
S = TypeVar("S", bound=Real, default=Float32)


class Verts(Relation, Generic[K, N, S]):
    leaving: Query[Verts[K, N, S], K] = Query(lambda e: e.tail)

    @field
    def x(self) -> Vec[N, S]:
        return stored()

    @field
    def m(self) -> Mat[N, N, S]:
        return stored()

    @property
    def tenth(self):
        return Vec[N, S](0.1)


class Edges(Relation, Generic[K, S]):
    @field
    def tail(self) -> Row[K]:
        return stored()

    @field
    def w(self) -> S:
        return stored()


class Flat(Verts["FlatEdges", Literal[2], Float64]): ...


class FlatEdges(Edges[Flat, Float64]): ...


class Solid(Verts["SolidEdges"]): ...


class SolidEdges(Edges[Solid]): ...


class Plain(Relation):
    single: Field[Plain, Vec3f]
    double: Field[Plain, Vec2d]


Vert: TypeAlias = Verts["Edge[D, T]", D, T]
Edge: TypeAlias = Edges["Vert[D, T]", T]


class Spin(Struct, Generic[S]):
    w: S
    v: Vec3[S]

    @classmethod
    def tenth(cls):
        return Spin[S](0.1, Vec3[S](0.1))

    @classmethod
    def about(cls, axis: Vec3[S]):
        return Spin[S](0.1, axis + Vec3[S](0.1))

    def axes(self):
        return Mat3[S].from_columns(Vec3[S](0.1), self.v, Vec3[S](0, 0, 1))


def seen(function, relation=Flat, *args):
    """What a function of a row gives while it is staged."""
    found = []
    kernel(lambda r: found.append(function(r, *args)))(Store("python").add(relation, 1))
    return found[-1]


def test_the_reported_program_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "api/typing/generic_constants.py"))
    assert capsys.readouterr().out.splitlines() == [f"<kernel {k}> ok" for k in "abcd"]


@pytest.mark.parametrize("decorator", [kernel, sweep])
def test_one_kernel_takes_each_rows_size_and_precision(device, decorator):
    @decorator
    def start(v: Row[Verts[Relation, D, T]]) -> None:
        v.x = Vec[D, T](0.1) + v.tenth
        v.m = Mat[D, D, T].identity() / 3

    store = Store(device)
    for relation in (Flat, Solid):
        start(store.add(relation, 3))
    for relation, size, real in ((Flat, 2, np.float64), (Solid, 3, np.float32)):
        assert np.array_equal(store[relation.x], np.full((3, size), real(0.1) + real(0.1)))
        assert np.array_equal(store[relation.m][0], np.eye(size, dtype=real) / real(3))


def test_every_way_to_make_a_value():
    def values(v: Row[Verts[Any, D, T]]):
        real = T
        return (
            Vec2[T](0, -9.8),
            Vec[D, T](Int32(1), 2),
            Vec[D, T](Float64(1)),
            Array[D, Vec[D, T]](Vec[D, T](1)),
            Spin[T](1, Vec3[T](0)),
            Spin[T].tenth().axes()[0, 0],
            Vec3f(0.5).astype(T),
            real(0.1),
            len(range(D)),
        )

    assert seen(values) == (
        Vec2d(0, -9.8),
        Vec2d(1, 2),
        Vec2d(1, 1),
        Array[Literal[2], Vec2d](Vec2d(1)),
        Spin[Float64](1, Vec3d(0)),
        Float64(0.1),
        Vec3d(0.5),
        Float64(0.1),
        2,
    )


def test_rotations_and_symmetric_matrices():
    def values(v: Row[Verts[Any, D, T]]):
        return Quat[T].identity(), Transform[T].identity(), SymMat[D, T].identity()

    kinds = Quat[Float64], Transform[Float64], SymMat[Literal[2], Float64]
    assert seen(values) == tuple(kind.identity() for kind in kinds)


@dataclass
class Model(Generic[T]):
    x: Field[Any, Vec2[T]]

    def gravity(self, r):
        return Vec2[T](0, -9.8)


class Empty(Generic[S]): ...


class Doubled(Empty[Float64]): ...


class Both(NamedTuple, Generic[R]):
    rows: Set[R]


@pytest.mark.parametrize(
    ("annotation", "argument"),
    [
        ("Field[Any, Vec[D, T]]", lambda _: Plain.double),
        ("FieldOf[Verts[Edges[Relation, Real], int, T], Real]", lambda _: Flat.m),
        ("tuple[Vec[int, Real], Vec[int, Float32], T]", lambda _: (Vec2f(0), Vec2f(0), Float64(0))),
        ("Field[Verts[Any, D, T], Any]", lambda _: Flat.m),
        ("Field[Any, Vec[D, T]]", lambda _: Verts.x),
        ("Sequence[Field[R, Vec[D, T]]]", lambda _: [Plain.double, Flat.x]),
        ("dict[str, Global[T]]", lambda _: {"dt": Global(Float64)}),
        ("tuple[int, Vec2[T]] | None", lambda _: (1, Vec2d(0))),
        ("Vec3[U] | T | float", lambda _: Float64(1)),
        ("Spin[T]", lambda _: Spin[Float64](1, Vec3d(0))),
        ("type[T]", lambda _: Float64),
        ("Set[Verts[Any, D, T]]", lambda rows: rows),
        ("Row[Verts[Any, D, T]]", lambda rows: rows[0]),
        ("Both[Verts[Any, D, T]]", Both),
        ("Model[T]", lambda _: Model(Flat.x)),
        ("Empty[T]", lambda _: Empty[Float64]()),
        ("Empty[T]", lambda _: Doubled()),
    ],
)
def test_each_kind_of_argument_binds(annotation, argument):
    def third(r, given):
        r.double = Vec2[T](1 / 3)

    third.__annotations__ = {"given": annotation}
    store = Store("python")
    kernel(third)(store.add(Plain, 1), argument(store.add(Flat, 1)))
    assert store[Plain.double].tolist() == [[1 / 3] * 2]


def test_a_starred_parameter_binds():
    def first(r, *points: Vec[D, T]):
        return Vec[D, T](1)

    assert seen(first, Plain, Vec2d(0), Vec2d(2)) == Vec2d(1)


def test_an_objects_default_is_not_guessed():
    def make(r, given: Empty[T]):
        return Vec2[T](0)

    with pytest.raises(StagingError, match="T is not bound"):
        seen(make, Plain, Empty())


def test_a_helper_is_bound_by_its_own_arguments_at_each_call():
    def tenth(like: Vec[D, T]):
        return Vec[D, T](0.1)

    def outer(v: Row[Verts[Any, D, T]]):
        return tenth(Vec3f(0)), tenth(v.x), Vec[D, T](0.1)

    assert seen(outer) == (Vec3f(0.1), Vec2d(0.1), Vec2d(0.1))


def _unrelated():
    return Vec2[T](0.1)


def test_a_callers_binding_is_never_used():
    def outer(v: Row[Verts[Any, D, T]]):
        return _unrelated()

    with pytest.raises(StagingError, match="T is not bound") as error:
        seen(outer)
    assert str(error.value).count("return Vec2[T](0.1)") == 1


def test_closures_keep_the_binding_of_the_call_that_made_them():
    def makers(like: Vec[D, T]):
        def inner(k: T):
            return Vec[D, T](k)

        return lambda: Vec[D, T](0.1), lambda: inner(0.1), (Vec[D, T](0.1) for _ in range(1))

    def consume(like: Vec[D, T], first, second, items):
        return first(), second(), next(items)

    def outer(v: Row[Verts[Any, D, T]]):
        single, double = makers(Vec3f(0)), makers(v.x)
        return consume(v.x, *single), consume(Vec3f(0), *double)

    assert seen(outer) == ((Vec3f(0.1),) * 3, (Vec2d(0.1),) * 3)


def test_a_rebound_parameter_keeps_its_binding():
    def convert(r, x: Vec2[T]):
        x = x.astype(Float32)
        return Vec2[T](0.1)

    assert seen(convert, Plain, Vec2d(0)) == Vec2d(0.1)


def test_a_variable_that_is_bound_twice_is_refused_where_it_matters():
    def constant(v: Row[Verts[Any, D, T]], scale: T):
        return Mat[D, D, T].identity()

    def inferred(v: Row[Verts[Any, D, T]], scale: T):
        return Vec2[T](scale, 0)

    with pytest.raises(StagingError, match="T is Float64 in `v` and Float32 in `scale`") as error:
        seen(constant, Flat, Float32(1))
    assert "return Mat[D, D, T].identity()" in str(error.value)
    assert seen(inferred, Flat, Float32(1)) == Vec2f(1, 0)
    assert seen(constant, Flat, Int32(1)) == seen(constant, Flat, 1.0)


def test_a_default_does_not_stand_in_for_a_variable_that_is_at_fault():
    def make(v: Row[Verts[Any, D, T]], scale: T):
        return Spin[T].tenth()

    with pytest.raises(StagingError, match="T is Float64 in `v` and Float32 in `scale`"):
        seen(make, Flat, Float32(1))


def test_a_domain_binds_through_its_sets():
    class Corners(trimesh.Vertices["Sides", "Tris", Float64]): ...

    class Sides(trimesh.Edges[Corners]): ...

    class Tris(trimesh.Tris[Corners, Sides]): ...

    @kernel
    def tenth(r: Row[Plain], mesh: trimesh.TriMesh[trimesh.Vertices[Any, Any, T], Any, Any]):
        r.double = Vec2[T](0.1)

    store = Store("python")
    mesh = trimesh.TriMesh(store, (Corners, Sides, Tris), np.eye(3), [[0, 1, 2]])
    tenth(store.add(Plain, 1), mesh)
    assert store[Plain.double].tolist() == [[0.1, 0.1]]


def test_the_functions_of_indexes_and_the_rows_of_queries():
    def place(v: Row[Verts[Any, D, T]]):
        return v.x + Vec[D, T](0.1)

    def weight(edges: Rows[Edges[Relation, U]]):
        return U(0.1)

    @kernel
    def nearest(v: Row[Verts[Any, D, T]], near: Neighbours[R, D, T]) -> None:
        for _, way in near.around(v.x):
            v.m[0, 0] = way[0] + weight(v.leaving)

    store = Store("python")
    rows = store.add(Flat, 1)
    store.add(FlatEdges, 0)
    nearest(rows, Neighbours(rows, place, 1.0))
    assert store[Flat.m][0, 0, 0] == 0.2


def test_parts_that_state_another_type_still_decide():
    def values(v: Row[Verts[Any, D, T]]):
        return Vec[D, T](Float32(1), 2, 3), Vec2[U](Float32(1), 2)

    assert seen(values) == (Vec3f(1, 2, 3), Vec2f(1, 2))


def test_recursive_aliases_and_nested_bases():
    def aliased(e: Row[Edge[D, T]]):
        return Vec[D, T](1)

    def renamed(e: Row[Edge[N, U]], other: T):
        return Vec[N, U](1), T(1)

    def nested(e: Row[Edges[Verts[Relation, D, T], T]]):
        return Vec[D, T](1)

    assert seen(aliased, FlatEdges) == seen(nested, FlatEdges) == Vec2d(1)
    assert seen(aliased, SolidEdges) == Vec3f(1)
    assert seen(renamed, FlatEdges, Float32(0)) == (Vec2d(1), Float32(1))
    with pytest.raises(StagingError, match="runs over rows of Edges, not of Flat"):
        kernel(aliased)(Store("python").add(Flat, 1))


def test_a_key_to_a_generic_relation_follows_the_store():
    class Links(Edges[Verts]): ...

    @kernel
    def size(e: Row[Edges[Verts[Any, D, U], T]]) -> None:
        e.w = len(Vec[D, U](0))

    for relation, expected in ((Flat, 2), (Solid, 3), (Flat, 2)):
        store = Store("python")
        store.add(relation, 1)
        size(store.add(Links, 1))
        assert store[Links.w].tolist() == [expected]


def test_a_change_to_an_object_that_gave_a_binding_is_seen():
    @kernel
    def tenth(r: Row[Plain], model: Model[T]) -> None:
        r.double = Vec2[T](0.1).astype(Float64)

    store, model = Store("python"), Model(Plain.double)
    rows = store.add(Plain, 1)
    tenth(rows, model)
    assert store[Plain.double][0, 0] == 0.1
    model.x = Field(Plain, Vec2f)
    tenth(rows, model)
    assert store[Plain.double][0, 0] == float(np.float32(0.1))


def test_a_method_is_bound_by_self():
    assert seen(Model(Flat.x).gravity) == Vec2d(0, -9.8)
    assert seen(lambda _: Spin.tenth()) == Spin[Float32](0.1, Vec3f(0.1))
    assert seen(lambda _: Spin.about(Vec3d(0))) == Spin[Float64](0.1, Vec3d(0.1))


def test_classes_and_variables_that_are_local_to_a_finished_call():
    def make():
        real = TypeVar("real", bound=Real)

        class Base(Relation, Generic[real]): ...

        class Mine(Base[Float64]): ...

        def tenth(r: Row[Base[real]]):
            return Vec2[real](0.1)

        return tenth, Mine

    assert seen(*make()) == Vec2d(0.1)


def test_joins_operations_and_scalar_steps(device):
    class Found(Relation, Generic[S]):
        gap: Field[Found[S], Vec2[S]]

    class Mine(Found[Float64]): ...

    @join
    def pairs(a: Row[Relation], b: Row[Verts[Any, D, T]]) -> None:
        emit(Found[T]).gap = Vec[D, T](0.1)

    @operation
    def spawn(v: Row[Verts[Any, D, T]]) -> None:
        new(Flat).x = Vec[D, T](v.x[0], 0.1)

    @dataclass
    class Clock(Generic[T]):
        now: Global[Vec2[T]]

        def tick(self) -> None:
            self.now.value += Vec2[T](0.1)

    store, clock = Store(device), Clock(Global(Vec2d))
    rows = store.add(Flat, 1)
    store.add(Mine, 0)
    pairs(store.add(Plain, 1), rows)
    spawn(rows[0])
    graph = Graph(store)
    graph.scalar(clock.tick)
    graph.run()
    assert store[Mine.gap].tolist() == [[0.1, 0.1]]
    assert store[Flat.x].tolist() == [[0, 0], [0, 0.1]]
    assert list(store[clock.now]) == [0.1, 0.1]


_NEW_SYNTAX = """
from typing import Literal
from relalg import *

class Base[D: int, T: Real](Relation):
    x: "Field[Base[D, T], Vec[D, T]]"
    def tenth(self):
        return Vec[D, T](0.1)

class Mine(Base[Literal[2], Float64]): ...

type Alias[T: Real, D: int] = Base[D, T]

def tenth[D: int, T: Real](like: Vec[D, T]):
    return Vec[D, T](0.1)

@kernel
def fill[D: int, T: Real](r: Row[Alias[T, D]]) -> None:
    def inner[U: Real](like: Vec3[U]):
        return Vec[D, U](0.5)
    assert inner(Vec3f(0)) == Vec2f(0.5)
    r.x = Vec[D, T](0.1) + r.tenth() + tenth(r.x)

store = Store("python")
fill(store.add(Mine, 1))
result = store[Mine.x].tolist()
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is Python 3.12's")
@pytest.mark.parametrize("head", ["", "from __future__ import annotations"])
def test_the_syntax_for_type_parameters(tmp_path, head):
    (tmp_path / "generic.py").write_text(head + _NEW_SYNTAX)
    assert runpy.run_path(str(tmp_path / "generic.py"))["result"] == [[0.1 + 0.1 + 0.1] * 2]
