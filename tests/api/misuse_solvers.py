"""Solvers keep their fields' tables and types. Checkers reject the marked lines alone."""

from __future__ import annotations

from typing import Any, TypeVar

from relalg import (
    Field,
    Float32,
    Float64,
    Int32,
    Linear,
    Mat3f,
    Real,
    Relation,
    Row,
    Set,
    Store,
    Vec,
    Vec3f,
    Vec3i,
    kernel,
)
from relalg.solvers import conjugate_gradients, jacobi

_R = TypeVar("_R", bound=Relation)
D = TypeVar("D", bound=int)
T = TypeVar("T", bound=Real)
V = TypeVar("V")
X = TypeVar("X", bound=Linear)
U = TypeVar("U", bound="Real | Vec[Any, Any]")
C = TypeVar("C", Float64, Vec3f)


class Nodes(Relation):
    heat: Field[Nodes, Float32]
    exact: Field[Nodes, Float64]
    shift: Field[Nodes, Vec3f]
    block: Field[Nodes, Mat3f]
    count: Field[Nodes, Int32]
    cell: Field[Nodes, Vec3i]


class Links(Relation):
    heat: Field[Links, Float32]


@kernel
def same(r: Row[_R], u: Field[_R, V], v: Field[_R, V]) -> None:
    v[r] = u[r]


@kernel
def on_floats(n: Row[Nodes], u: Field[Nodes, Float32], v: Field[Nodes, Float32]) -> None: ...
@kernel
def on_integers(n: Row[Nodes], u: Field[Nodes, Int32], v: Field[Nodes, Int32]) -> None: ...


def concrete(store: Store, nodes: Set[Nodes], links: Set[Links], by_block: bool) -> None:
    heat, shift = Nodes.heat, Nodes.shift
    conjugate_gradients(store, nodes, on_floats, heat, heat, precondition=on_floats)
    conjugate_gradients(store, nodes, same, Nodes.exact, Nodes.exact)
    conjugate_gradients(store, nodes, same, shift, shift, diagonal=Nodes.block)
    jacobi(store, nodes, same, shift, shift, diagonal=Nodes.block if by_block else heat)
    jacobi(store, nodes, on_floats, heat, heat, diagonal=Nodes.count)
    jacobi(store, nodes, on_floats, heat, heat, diagonal=4)
    conjugate_gradients(store, nodes, on_integers, Nodes.count, Nodes.count)  # E: integers
    jacobi(store, nodes, on_integers, Nodes.count, Nodes.count, diagonal=4)  # E
    conjugate_gradients(store, nodes, same, Nodes.cell, Nodes.cell)  # E
    conjugate_gradients(store, nodes, on_floats, heat, Links.heat)  # E: another table
    conjugate_gradients(store, links, on_floats, heat, heat)  # E
    conjugate_gradients(store, nodes, on_floats, heat, heat, diagonal=Links.heat)  # E
    jacobi(store, nodes, on_floats, heat, heat, diagonal=Links.heat)  # E
    conjugate_gradients(store, nodes, on_floats, heat, Nodes.exact)  # E: another precision


def generic(
    store: Store,
    rows: Set[_R],
    reals: Field[_R, T],
    vectors: Field[_R, Vec[D, T]],
    linear: Field[_R, X],
    either: Field[_R, U],
    listed: Field[_R, C],
    unknown: Field[Any, Any],
) -> None:
    jacobi(store, rows, same, reals, reals, diagonal=reals)
    jacobi(store, rows, same, vectors, vectors, diagonal=reals)
    jacobi(store, rows, same, linear, linear, diagonal=1)
    jacobi(store, rows, same, either, either, diagonal=1)
    jacobi(store, rows, same, listed, listed, diagonal=1)
    jacobi(store, rows, same, unknown, unknown, diagonal=unknown)


def solve_scaled(store: Store, rows: Set[_R], x: Field[_R, X], b: Field[_R, X]) -> None:
    @kernel
    def double(r: Row[_R], u: Field[_R, X], v: Field[_R, X]) -> None:
        v[r] = 2.0 * u[r] + 0.0 * b[r]

    conjugate_gradients(store, rows, double, x, b)
