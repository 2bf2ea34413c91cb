"""Generic code on values that add and scale. Checkers reject the marked lines, and no others."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar, assert_type

from relalg import (
    Field,
    FieldOf,
    Float32,
    Float64,
    Global,
    Int32,
    Linear,
    LinearStruct,
    Mat,
    Mat3d,
    Quatf,
    Real,
    Relation,
    Row,
    Set,
    Store,
    Struct,
    SymMat3d,
    Vec,
    Vec2,
    Vec3f,
    Vec3i,
    kernel,
    scalar_type,
    scaled,
    zero,
)
from relalg.integrators import HEUN, State, runge_kutta

D = TypeVar("D", bound=int)
T = TypeVar("T", bound=Real)
R = TypeVar("R", bound=Relation)
X = TypeVar("X", bound=Linear)


class Flow(LinearStruct, Generic[T]):
    mass: T
    momentum: Vec2[T]


class Own(Struct):
    x: Float32

    def __add__(self, other: Own) -> Own:
        return Own(self.x + other.x)

    def __radd__(self, other: Literal[0]) -> Own:
        return self

    def __sub__(self, other: Own) -> Own:
        return self + -other

    def __neg__(self) -> Own:
        return Own(-self.x)

    def __rmul__(self, k: float) -> Own:
        return Own(k * self.x)


class Record(Struct):
    x: Float32


class Cells(Relation):
    heat: Field[Cells, Float32]
    exact: Field[Cells, Float64]
    vel: Field[Cells, Vec3f]
    stress: Field[Cells, Mat3d]
    flow: Field[Cells, Flow[Float64]]
    own: Field[Cells, Own]
    spin: Field[Cells, Quatf]
    strain: Field[Cells, SymMat3d]
    record: Field[Cells, Record]
    count: Field[Cells, Int32]
    at: Field[Cells, Vec3i]
    next: Field[Cells, Row[Cells]]


class Points(Relation):
    heat: Field[Points, Float32]


@kernel
def combine(r: Row[R], a: Field[R, X], b: Field[R, X], k: float, dt: Global[Float64]) -> None:
    a[r] = a[r] + k * b[r] - -a[r]
    a[r] += scaled(b[r], dt.value)
    a[r] = sum(f[r] for f in (a, b))
    a[r] -= sum((f[r] for f in (a, b)), zero(a.kind))
    a[r] = 0
    a[r] = a[r] * b[r]  # E
    a[r] = dt.value * b[r]  # E


def scalars(v: Vec[D, T], m: Mat[D, D, T], f: Field[R, Vec[D, T]], g: FieldOf[Cells, T]) -> None:
    assert_type(scalar_type(v)(0.5), T)
    assert_type(scalar_type(v[0])(0.5), T)
    assert_type(scalar_type(m)(0.5), T)
    assert_type(scalar_type(f)(0.5), T)
    assert_type(scalar_type(g)(0.5), T)
    assert_type(Vec3f(0).astype(scalar_type(Vec[D, T](0))), "Vec[Literal[3], T]")
    assert_type(zero(f.kind), "Vec[D, T]")
    assert_type(zero(type(v)), "Vec[D, T]")


def structs(c: Row[Cells]) -> None:
    _ = c.flow + c.own  # E
    c.flow = 2 * c.flow - c.exact * c.flow / 3
    c.flow = sum(x.flow for x in (c, c.next))
    c.flow = 0
    c.record = 0  # E
    c.flow = 1  # E
    c.vel = 1  # E
    scaled(c.count, 0.5)  # E
    scaled(c.next, 0.5)  # E


def launches(cells: Set[Cells], dt: Global[Float64]) -> None:
    combine(cells, Cells.heat, Cells.heat, 0.5, dt)
    combine(cells, Cells.vel, Cells.vel, 0.5, dt)
    combine(cells, Cells.stress, Cells.stress, 0.5, dt)
    combine(cells, Cells.flow, Cells.flow, 0.5, dt)
    combine(cells, Cells.own, Cells.own, 0.5, dt)
    combine(cells, Cells.spin, Cells.spin, 0.5, dt)
    combine(cells, Cells.strain, Cells.strain, 0.5, dt)
    combine(cells, Cells.record, Cells.record, 0.5, dt)  # E
    combine(cells, Cells.count, Cells.count, 0.5, dt)  # E
    combine(cells, Cells.at, Cells.at, 0.5, dt)  # E
    combine(cells, Cells.next, Cells.next, 0.5, dt)  # E


def integrate(store: Store, points: Set[Points]) -> None:
    states = [State(Cells.flow, Cells.flow), State(Points.heat, Points.heat, points)]
    runge_kutta(store, states, lambda: None, 0.1)
    runge_kutta(store, states, lambda: None, Global(Float32), method=HEUN, time=Global(Float64))
    runge_kutta(store, states, lambda: None, Global(Int32))  # E
    State(Cells.heat, Cells.exact)  # E
    State(Cells.heat, Points.heat)  # E
    State(Cells.heat, Cells.heat, points)  # E
    State(Cells.count, Cells.count)  # E
