"""Fields, numbers and the host. As in misuse.py, checkers reject the marked lines alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar, assert_type

import numpy as np
from numpy.typing import NDArray

from relalg import (
    Array,
    Bool,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Int64,
    Map,
    Mat3f,
    Query,
    Real,
    Relation,
    Row,
    Rows,
    Store,
    Struct,
    UInt8,
    Vec2i,
    Vec3,
    Vec3d,
    Vec3f,
)
from relalg.domains import trimesh

S = TypeVar("S", bound=Real)
R = TypeVar("R", bound=Relation)
X = TypeVar("X")


class Stats(Struct):
    mean: Float32
    n: Int32


class V(trimesh.Vertices["E", "T"]):
    heat: Field[V, Float32]
    load: Field[V, Float32]
    exact: Field[V, Float64]
    count: Field[V, Int32]
    flags: Field[V, UInt8]
    is_hot: Field[V, Bool]
    stress: Field[V, Mat3f]
    cell: Field[V, Vec2i]
    trail: Field[V, Array[Literal[4], Vec3d]]
    stats: Field[V, Stats]
    mixed: Field[V, tuple[Float32, Int32]]
    partner: Field[V, Row[V] | None]


class E(trimesh.Edges[V]):
    weight: Field[E, Float32]


class T(trimesh.Tris[V, E]): ...


def mixed_with_python_numbers(vs: list[Row[V]], is_first: bool) -> None:
    # A checker may remember what was assigned, so each line has a row of its own.
    assert_type(vs[0].count ** vs[0].count, Int32)
    _ = vs[0].count ** Int64(2)  # E
    vs[1].heat = max(vs[1].heat, 0.0)
    vs[2].heat = min(1, vs[2].heat)
    vs[3].count = max(vs[3].count, 0)
    V.heat[vs[4]] = max(vs[4].heat, 0.0)
    vs[5].pos.x = max(vs[5].heat, 0.0)
    vs[6].heat = vs[6].load if is_first else 0.0
    vs[7].heat = np.exp(vs[7].heat)
    vs[8].heat = max(vs[8].exact, 0.0)  # E
    vs[9].heat = max(vs[9].heat, vs[9].exact)  # E
    vs[10].heat = vs[10].exact if is_first else 0.0  # E
    vs[11].count = max(vs[11].count, 0.5)  # E
    vs[12].count = max(vs[12].flags, 0)  # E
    vs[13].heat = vs[13].exact  # E
    vs[14].heat = vs[14].count  # E
    vs[15].count = vs[15].flags  # E
    vs[16].pos = 1.0  # E
    vs[17].pos = 0
    vs[18].pos = Vec3d(0)  # E
    vs[19].heat = "1"  # E
    vs[20].heat = vs[20].pos  # E


def structs(v: Row[V]) -> None:
    stats = Stats(Float32(1), n=Int32(2))
    stats.n += 1
    assert_type(stats.mean, Float32)
    assert_type(stats.n, Int32)
    v.stats = Stats(v.heat, v.count)
    _ = Stats(v.exact, v.count)  # E
    _ = Stats(v.heat, 2.5)  # E
    _ = Stats(v.heat, v.flags)  # E
    stats.mean = v.exact  # E
    stats.n = 0.5  # E
    _ = Stats(None, v.count)  # E


def numpy_scalars(v: Row[V]) -> None:
    v.heat = np.float64(1)


@dataclass
class Limits:
    low: Float32 | None
    high: Float32 | float


def optional(limits: Limits) -> None:
    limits.low = None
    limits.low = Float32(1)
    limits.high = 1.0
    limits.low = Float64(1)  # E


@dataclass
class Settings:
    unknown: Field[V, Float32]
    around: Query[V, E] = V.edges


@dataclass(frozen=True)
class Unknown(Generic[R, X]):
    value: Field[R, X]


class Pair(NamedTuple):
    old: Field[V, Float32]
    around: Query[V, E]


class Plain:
    new: Field[V, Float32]
    old = V.heat

    def __init__(self) -> None:
        self.new = V.load


def holders(v: Row[V], e: Row[E], settings: Settings, pair: Pair, plain: Plain) -> None:
    assert_type(Settings(V.heat).unknown, Field[V, Float32])
    assert_type(settings.around, Query[V, E])
    assert_type(Unknown(V.pos).value[v], Vec3f)
    assert_type(pair.old[v] + plain.new[v] + plain.old[v], Float32)
    settings.unknown[v] = 1.0
    settings.unknown = plain.new = V.load
    _ = Pair(V.heat, V.edges)
    _ = settings.unknown[e]  # E
    _ = Pair(V.exact, V.edges)  # E
    settings.unknown = V.exact  # E
    plain.new = 1.0  # E
    v.heat = V.load  # E


def queries(store: Store, v: Row[V]) -> None:
    assert_type(v.edges, Rows[E])
    assert_type(store.map(V.edges), Map[V, E])
    assert_type(V.pos, Field[V, Vec3f])
    store.map(V.edges).intersect_range(store.all(T))  # E


def dtypes(store: Store, centre: Global[Vec3d], tally: Global[Stats]) -> None:
    assert_type(store[V.heat], NDArray[np.float32] | Any)
    assert_type(store[V.pos], NDArray[np.float32] | Any)
    assert_type(store[V.stress], NDArray[np.float32] | Any)
    assert_type(store[V.exact], NDArray[np.float64] | Any)
    assert_type(store[V.trail], NDArray[np.float64] | Any)
    assert_type(store[V.cell], NDArray[np.int32] | Any)
    assert_type(store[V.flags], NDArray[np.uint8] | Any)
    assert_type(store[V.is_hot], NDArray[np.bool_] | Any)
    assert_type(store[E.head], NDArray[np.int32] | Any)
    assert_type(store[V.partner], NDArray[np.int32] | Any)
    assert_type(store[T.v], NDArray[np.int32] | Any)
    assert_type(store[V.stats], NDArray[Any] | Any)
    assert_type(store[V.mixed], NDArray[Any] | Any)
    assert_type(store[centre], NDArray[np.float64] | Any)
    assert_type(store[tally], NDArray[Any] | Any)
    assert_type(store.read_part(V.pos, [0]), NDArray[np.float32] | Any)
    assert_type(store.read_part(E.head, [0]), NDArray[np.int32] | Any)
    assert_type(store.read_part(V.is_hot, [0]), NDArray[np.bool_] | Any)
    for unlike in V.heat, V.pos, E.head:
        store[unlike] = store[unlike]
    _ = store.read_part(centre, [0])  # E
    _ = store[store.all(V)[0].pos]  # E
    store[store.all(V)[0].heat] = 0  # E


def generic(
    store: Store, a: Field[R, S], b: Field[R, Vec3[S]], c: Field[R, X], d: Field[Any, Any]
) -> NDArray[np.float64]:
    assert_type(store[a], NDArray[Any] | Any)
    assert_type(store[b], NDArray[Any] | Any)
    assert_type(store[c], NDArray[Any] | Any)
    store[d] = store[d].astype(np.int8)
    return store[d] if store.read_part(d, [0]).any() else store.read_part(d, [1])


def smooth(values: NDArray[np.float32]) -> None: ...


def save(arrays: dict[str, NDArray[Any]]) -> None: ...


def precisions(store: Store) -> None:
    smooth(store[V.heat])
    smooth(store[V.exact])  # E
    values = store[V.heat]
    values = values.astype(np.float64)
    values = store[V.count]
    save({"heat": store[V.heat], "values": values})
    fields = {"heat": store[V.heat], "exact": store[V.exact]}
    fields["count"] = store[V.count]
    save(fields)
    _ = store[V.heat].lenght  # E
