"""Correct code that stricter annotations could reject. Checkers reject the marked lines alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, assert_type

import relalg as ra
from relalg import (
    Field,
    Float32,
    Float64,
    Int32,
    Real,
    Relation,
    Set,
    Store,
    Vec,
    Vec2f,
    Vec3f,
    solvers,
)
from relalg.domains import grid

D = TypeVar("D", bound=int)
R = TypeVar("R", bound=Relation)
S = TypeVar("S", bound=Real)
X = TypeVar("X")
C = TypeVar("C", bound=grid.Cells2[Any] | grid.Cells3[Any])


class Cells(grid.Cells2):
    count: Field[Cells, Int32]


@dataclass
class Options(Generic[X]):
    step: Float32
    limit: Float32 | None
    either: Float32 | Float64
    weight: Float32 | Vec3f | str
    item: X


def unions_with_a_number(options: Options[Int32 | Float32], v: Vec3f) -> Float32:
    options.either = Float64(1)
    options.weight = v
    options.weight = "auto"
    options.item = Float32(1)
    options.step = Float64(1)  # E
    options.step = None  # E
    options.limit = None
    options.limit = Float32(1)
    return options.limit * 2


def one_variable_for_several_functions(x: Float32, name: str) -> Float32:
    function = ra.exp
    if name == "sin":
        function = ra.sin
    elif name == "sign":
        function = ra.sign
    functions = [ra.sqrt, ra.log]
    functions.append(ra.floor)
    return functions[0](function(x))


def lambda_that_nothing_annotates(run: Any) -> None:
    run(lambda c: ra.locate(Cells, 3 * ra.index(c) - ra.grid_size(c)))


def solver_for_any_value(
    store: Store,
    rows: Set[R],
    multiply: Callable[[Set[R], Field[R, X], Field[R, X]], None],
    x: Field[R, X],
    b: Field[R, X],
) -> None:
    solvers.conjugate_gradients(store, rows, multiply, x, b, precondition=multiply)
    solvers.jacobi(store, rows, multiply, x, b, diagonal=x)


def grid_of_either_dimension(
    box: grid.Grid[C, Any, Any], values: Field[C, X], at: Vec[D, S], v: Vec3f, amount: X
) -> None:
    assert_type(box.sample(values, at), X)
    assert_type(box.cell_at(v), C)
    assert_type(box.weights(values.relation, at)[0][2], Vec[D, S])
    box.scatter(values, v, amount)
    box.cell_at((1.0, 2.0))  # E


def sizes_that_differ(a: Vec2f, b: Vec3f) -> None:
    ra.cross(a, b)  # E
    ra.cross(b, a)  # E
    ra.cross(b, Vec2f(0))  # E
