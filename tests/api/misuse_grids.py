"""A grid's number of axes is checked, also where a library leaves it open."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar, assert_type

from relalg import (
    AnyGrid,
    Bool,
    Field,
    Float32,
    Grid1,
    Grid2,
    GridN,
    Int32,
    Row,
    Vec,
    Vec2f,
    Vec2i,
    Vec3i,
    affine,
    grid_size,
    index,
    is_active,
    locate,
)

D = TypeVar("D", bound=int)
G = TypeVar("G", bound=AnyGrid)
T = TypeVar("T")


class Line(Grid1, periodic=(True,)):
    u: Field[Line, Float32]


class Sheet(Grid2): ...


class Tagged(Generic[T], Grid2): ...


class Medium(GridN[D]): ...


D_co = TypeVar("D_co", bound=int, covariant=True)


class Covariant(GridN[D_co]): ...


class Plate(Medium[Literal[2]], periodic=True): ...


class Slab(Medium[Literal[2]], Grid2): ...


class Rod(Medium[Literal[1]]): ...


def on_a_line(c: Row[Line], s: Row[Sheet], k: Int32) -> None:
    assert_type(c(1)(k)(dx=-1)(index(c)), Line)
    assert_type(index(c) + grid_size(Line), Vec[Literal[1], Int32])
    assert_type(locate(Line, index(c)), Line)
    assert_type(locate(Line, k + 1), Line)
    assert_type(affine(Line, [[0, 1]], [0], s), Line)
    assert_type(affine(Sheet, [[1], [0]], [0, 0], c), Sheet)
    assert_type(s(Vec2i(1, 0)), Sheet)
    is_active(c)
    c(1, 0)  # E: two offsets
    c()  # E: none
    c(0.5)  # E: a float
    c(index(s))  # E: a vector of two
    s(1)  # E: one offset
    s(index(c))  # E: a vector of one
    s(Vec2f(1, 0))  # E: a vector of floats
    locate(Line, index(s))  # E: two coordinates
    locate(Line, c.u)  # E: a position
    locate(Sheet, k)  # E: one coordinate
    locate(Sheet, index(c))  # E: likewise


def on_any_medium(c: Row[Medium[D]], step: Vec[D, Int32]) -> None:
    assert_type(index(c), Vec[D, Int32])
    assert_type(grid_size(c), Vec[D, Int32])
    assert_type(c(step), Medium[D])
    assert_type(locate(type(c), index(c) + step), Medium[D])
    c(1, 0)  # E: it may not have two axes
    c(Vec2i(1, 0))  # E: likewise


def on_closed_media(p: Row[Plate], r: Row[Rod]) -> None:
    assert_type(p(1, 0)(index(p)), Plate)
    assert_type(r(1), Rod)
    assert_type(grid_size(Plate), Vec2i)
    assert_type(locate(Plate, index(p)), Plate)
    assert_type(locate(Rod, 3), Rod)
    p(1)  # E: one offset
    p(1, 0, 0)  # E: three
    r(1, 0)  # E: two
    locate(Plate, Vec3i(0))  # E: three coordinates
    locate(Plate, 3)  # E: one


def on_any_grid(c: G, grid: type[G]) -> tuple[G, G]:
    c(1, 0)  # E: it may not have two axes
    assert_type(is_active(c(index(c))), Bool)
    return locate(type(c), index(c) + 1), locate(grid, grid_size(grid) - index(c))
