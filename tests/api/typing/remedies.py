"""What docs/typing.md says to write, and those of its false alarms that false_alarms.py lacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from false_alarms import Pair, scale, twice
from world import Cells, Duals, Nodes, V, World

from relalg import (
    Field,
    Float32,
    Int32,
    Mat3,
    Mat3f,
    Real,
    Relation,
    Row,
    Store,
    Struct,
    Vec,
    Vec2f,
    Vec3,
    Vec3f,
    field,
    inv,
    kernel,
    maximum,
    select,
    sqrt,
    stored,
)
from relalg.domains import grid

S = TypeVar("S", bound=Real)
D = TypeVar("D", bound=int)
R = TypeVar("R", bound=Relation)
S_co = TypeVar("S_co", bound=Real, covariant=True)


class Bodies(Relation, Generic[S_co]):
    @field
    def vel(self) -> Vec3[S_co]:
        return stored()


class Rejected(Struct):
    mass: Float32 = 1.0


class Accepted(Struct):
    mass: Float32 = Float32(1)


@dataclass
class Settings:
    unknown: Field[V, Float32] = V.heat


class Defaults(NamedTuple):
    source: Field[V, Float32] = V.load


def stiffness(k: Float32 | float, x: Float32) -> Float32:
    return k * x


def frame(like: S) -> Mat3[S]:
    a = Vec3[S](like, like, like)
    return Mat3[S].from_columns(a, a, a)


def heights(at: Vec2f | Vec3f, other: Vec[D, Float32]) -> tuple[Float32, Float32]:
    height = other.z if len(other) == 3 else other.y
    return height, at.z if len(at) == 3 else at.y


def sampled(
    box: grid.Grid[Cells, Nodes, Duals], f: Field[R, Float32], g: Field[Any, Float32], at: Vec2f
) -> Float32:
    known = box.sample(g, at)
    return known + box.sample(f, at)


def inverse(m: Any) -> Mat3f:
    return inv(m)


def annotated_inverse(m: Mat3f) -> Mat3f:
    return inv(m.T).T


def history(store: Store) -> None:
    doubles = [np.zeros(4)]
    doubles.append(store[V.heat])
    doubles.append(store[V.heat].astype(np.float64))


@kernel
def body(v: Row[V]) -> None:
    acc = Float32(0)
    for e in v.edges:
        acc += 1 + e.weight
    v.load = max(acc, 1.0) * v.mass
    v.force = sum((e.head.pos - v.pos for e in v.edges), Vec3f(0)) / 2
    v.heat = sum((e.head.pos for e in v.edges), Vec3f(0)).x
    v.heat = twice(select(v.mass > 0, v.heat, 0.0))
    v.heat = stiffness(v.load, v.heat) + stiffness(2.0, v.heat)
    v.heat = twice(sqrt(v.mass)) * Accepted().mass * Rejected().mass
    pair = Pair(Float32(1), Int32(2))
    pair.a = 0.5
    pair.a = Float32(0.5)
    v.heat = pair.a + sum(heights(v.pos, v.vel))
    v.vel = inverse(annotated_inverse(Mat3f.identity())) @ v.vel
    v.vel = frame(v.heat) @ v.vel
    v.load = maximum(acc, 1.0) * v.mass


def main() -> None:
    w = World()
    body(w.mesh.vertices)
    history(w.store)
    scale(w.mesh.vertices, Float32(0.5), Int32(2))
    for each in (V.heat, V.vel, Settings().unknown, Defaults().source):
        w.store[each] = 0
