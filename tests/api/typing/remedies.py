"""What docs/typing.md says to write, and those of its false alarms that false_alarms.py lacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from false_alarms import scale, twice
from world import V, World

from relalg import (
    Field,
    Float32,
    Float64,
    Int32,
    Mat3,
    Real,
    Relation,
    Row,
    Struct,
    Vec3,
    Vec3f,
    field,
    kernel,
    maximum,
    select,
    sqrt,
    stored,
)

S = TypeVar("S", bound=Real)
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


class Limits:
    low: Float32 | None
    high: Float32 | Float64

    def __init__(self) -> None:
        self.least: Float32 | None = None
        self.most: Float32 | Float64 = Float64(1)


def reset(limits: Limits) -> None:
    limits.low = None
    limits.high = Float64(1)
    limits.least = Float32(0)
    limits.most = Float32(1)


class Defaults(NamedTuple):
    source: Field[V, Float32] = V.load


def stiffness(k: Float32 | float, x: Float32) -> Float32:
    return k * x


def frame(like: S) -> Mat3[S]:
    a = Vec3[S](like, like, like)
    return Mat3[S].from_columns(a, a, a)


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
    v.vel = frame(v.heat) @ v.vel
    v.load = maximum(acc, 1.0) * v.mass


def main() -> None:
    w = World()
    body(w.mesh.vertices)
    scale(w.mesh.vertices, Float32(0.5), Int32(2))
    for each in (V.heat, V.vel, Settings().unknown, Defaults().source):
        w.store[each] = 0
