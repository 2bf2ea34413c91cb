"""Regular grids in 2D and 3D: cells, the vertices at their corners, and dual cells.

A dual cell is centred on a vertex, and its corners are the centres of cells.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, NoReturn, Protocol, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import TypeVar

from relalg import (
    AnyGrid,
    DataError,
    FieldOf,
    Float32,
    Grid2,
    Grid3,
    Real,
    Relation,
    SchemaError,
    Set,
    StagingError,
    Store,
    Vec,
    affine,
    field,
    io,
    stored,
)
from relalg.domains._domain import numeric_fields
from relalg.domains._pieces import SharedDomain, numeric_part
from relalg.domains._shapes import Ids
from relalg.domains._splines import spline
from relalg.domains._tables import add_tables, check_schema

__all__ = [
    "Cells2",
    "Cells3",
    "CellsN",
    "Duals2",
    "Duals3",
    "Grid",
    "GridIn",
    "Vertices2",
    "Vertices3",
    "VerticesN",
]

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Real)
_D = TypeVar("_D", bound=int)
_G = TypeVar("_G", bound=AnyGrid)
_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
_Vector = TypeVar("_Vector")
_Vector_co = TypeVar("_Vector_co", covariant=True, default=object)
_N = TypeVar("_N", bound=int, covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)
_VTK_CORNERS = ((0, 0), (1, 0), (1, 1), (0, 1))


class _Placed:
    """A sparse grid's rows come and go, so nothing would fill in their stored positions."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        if options.get("sparse"):
            name = "center" if issubclass(cls, CellsN) else "pos"
            setattr(cls, name, property(lambda _: _refuse(cls, f"has no {name}. Use index()")))
        super().__init_subclass__(**options)


def _refuse(relation: type[object], what: str) -> NoReturn:
    raise SchemaError(f"{relation.__name__} is a sparse grid, so it {what}")


class CellsN(_Placed, AnyGrid, Generic[_N, _S]):
    """The base of `Cells2` and `Cells3`, for code that takes either."""

    @field
    def center(self) -> Vec[_N, _S]:
        return stored()


class VerticesN(_Placed, AnyGrid, Generic[_N, _S]):
    """The base of `Vertices2` and `Vertices3`."""

    @field
    def pos(self) -> Vec[_N, _S]:
        return stored()


class Cells2(CellsN[Literal[2], _S], Grid2, Generic[_S]):
    pass


class Vertices2(VerticesN[Literal[2], _S], Grid2, Generic[_S]):
    pass


class Duals2(Grid2):
    """`Grid.vertex_of` gives a dual's centre."""


class Cells3(CellsN[Literal[3], _S], Grid3, Generic[_S]):
    pass


class Vertices3(VerticesN[Literal[3], _S], Grid3, Generic[_S]):
    pass


class Duals3(Grid3):
    """`Grid.vertex_of` gives a dual's centre."""


_Cs = TypeVar("_Cs", bound=CellsN[int, Real], covariant=True)
_Vs = TypeVar("_Vs", bound=VerticesN[int, Real], covariant=True)
_Ds = TypeVar("_Ds", bound=Duals2 | Duals3, covariant=True)


class _Indexed(Protocol[_R_contra, _T]):
    """A field of a relation, or of one of its bases."""

    @property
    def relation(self) -> type[Relation]: ...
    def __getitem__(self, row: _R_contra, /) -> _T: ...
    def __setitem__(self, row: _R_contra, value: _T, /) -> None: ...


class _Point(Protocol[_N, _S, _Vector_co]):
    """A vector of size `_N`. Where a grid may have either dimension, any vector fits."""

    def __size__(self) -> _N: ...
    def __iter__(self) -> Iterator[_S]: ...
    def __neg__(self) -> _Vector_co: ...


class Grid(SharedDomain, Generic[_Cs, _Vs, _Ds]):
    """Adds a grid's three tables to a store. Give the grid to a kernel to use its methods there.

    `shape` counts cells. There is one more vertex, and dual, along each axis that is not periodic.
    """

    cells: Set[_Cs]
    vertices: Set[_Vs]
    duals: Set[_Ds]
    shape: tuple[int, ...]
    periodic: tuple[bool, ...]
    origin: tuple[float, ...]
    """The position of the first vertex."""
    spacing: tuple[float, ...]

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Cs], type[_Vs], type[_Ds]],
        shape: tuple[int, ...],
        *,
        origin: ArrayLike = 0.0,
        spacing: ArrayLike = 1.0,
        boundary_depth: int = 1,
    ) -> None:
        self.shape = _shape(shape)
        axes = len(self.shape)
        bases = (Cells2, Vertices2, Duals2) if axes == 2 else (Cells3, Vertices3, Duals3)
        check_schema(store, schema, bases)
        cell, vertex, dual = schema
        self.periodic = cell.__periodic__
        if not self.periodic == vertex.__periodic__ == dual.__periodic__:
            raise SchemaError("give a grid's cells, vertices and duals the same `periodic=`")
        is_dense = [not relation.__sparse__ for relation in schema]
        if any(is_dense) and np.prod(np.array(self.shape, float) + 1) >= 2**31:
            raise DataError(f"a grid of shape {shape} is too large: a table has under 2**31 rows")
        if all(is_dense[:2]) and cell.center.kind is not vertex.pos.kind:
            raise SchemaError("give a grid's cells and vertices one precision")
        self.origin = _per_axis("origin", origin, axes)
        self.spacing = _per_axis("spacing", spacing, axes)
        if min(self.spacing) <= 0:
            raise DataError(f"spacing must be positive, not {spacing!r}")
        if not isinstance(boundary_depth, int | np.integer) or boundary_depth < 0:
            raise DataError(f"boundary_depth is a number of cells, not {boundary_depth!r}")
        nodes = tuple(n + (not wraps) for n, wraps in zip(self.shape, self.periodic, strict=True))
        positions: dict[Any, ArrayLike] = {}
        if is_dense[0]:
            positions[cell.center] = self._lattice(self.shape, 0.5)
        if is_dense[1]:
            positions[vertex.pos] = self._lattice(nodes, 0.0)
        add_tables(store, {cell: self.shape, vertex: nodes, dual: nodes}, positions)

        self._schema: tuple[type[_Cs], type[_Vs], type[_Ds]] = schema
        self._store, self._nodes = store, nodes
        self.cells, self.vertices, self.duals = store.all(cell), store.all(vertex), store.all(dual)
        if is_dense[0]:
            self.boundary = self.cells.where(self._near_walls(self.shape, boundary_depth))
        if is_dense[1]:
            self.boundary_vertices = self.vertices.where(self._near_walls(nodes, 1))

    @functools.cached_property
    def boundary(self) -> Set[_Cs]:
        """The cells within `boundary_depth` of a wall. A periodic axis has no walls."""
        _refuse(self._schema[0], "has no boundary set. Test index()")

    @functools.cached_property
    def boundary_vertices(self) -> Set[_Vs]:
        """Those on a wall."""
        _refuse(self._schema[1], "has no boundary set. Test index()")

    @functools.cached_property
    def interior(self) -> Set[_Cs]:
        """The other cells. It lists nearly all of them on every rank, so it is made on demand."""
        return self.cells - self.boundary

    def corners(self, cell: _Cs) -> list[_Vs]:  # type: ignore[misc]
        """A cell's 4 or 8 vertices. The last axis varies fastest."""
        return [self._step(cell, 0, self._schema[1], offset) for offset in self._offsets(0, 1)]

    def cells_around(self, row: _Vs | _Ds) -> list[_Cs]:
        """The 4 or 8 cells at a vertex, or at a dual's corners. At a wall, some are repeated."""
        start = 2 if isinstance(row, self._schema[2]) else 1
        return [self._step(row, start, self._schema[0], offset) for offset in self._offsets(-1, 0)]

    def vertex_of(self, dual: _Ds) -> _Vs:  # type: ignore[misc]
        return self._step(dual, 2, self._schema[1], (0,) * len(self.shape))

    def dual_of(self, vertex: _Vs) -> _Ds:  # type: ignore[misc]
        return self._step(vertex, 1, self._schema[2], (0,) * len(self.shape))

    def cell_at(self: GridIn[_D], point: _Point[_D, Real]) -> _Cs:
        """In a kernel, the cell that holds a point, or the nearest one."""
        return cast("_Cs", self.weights(self._schema[0], point, degree=0)[0][0])

    def dual_at(self: GridIn[_D], point: _Point[_D, Real]) -> _Ds:
        """In a kernel, the dual that holds a point, or the nearest one."""
        return cast("_Ds", self.weights(self._schema[2], point, degree=0)[0][0])

    def weights(
        self: GridIn[_D],
        relation: type[_G],
        point: _Point[_D, _F, _Vector],
        *,
        degree: Literal[0, 1, 2] = 1,
    ) -> list[tuple[_G, _F, _Vector]]:
        """In a kernel, the rows near a point: each with its B-spline weight, and the way to it.

        The weights sum to one. Beyond a wall, the last row stands in for those that are missing.
        """
        ours = [cls for cls in self._schema if issubclass(cls, relation)]
        if len(ours) != 1:
            raise StagingError(f"{relation.__name__} is not this grid's cells, vertices or duals")
        at = cast("Vec[_D, _F]", point)
        vector = type(at)
        if not isinstance(at, Vec) or len(at) != len(self.shape):
            raise StagingError(f"a point here is a Vec{len(self.shape)}, not a {vector.__name__}")
        if not isinstance(at[0], Real):
            raise StagingError(f"a point has real coordinates, and a {vector.__name__} has not")
        half = 0.5 if CellsN in ours[0].__mro__ else 0.0
        spacing = vector(*self.spacing)
        found = spline(ours[0], (at - vector(*self.origin)) / spacing - half, degree)
        return [(row, weight, cast("_Vector", way * spacing)) for row, weight, way in found]

    def sample(
        self: GridIn[_D],
        values: _Indexed[_Cs, _T] | _Indexed[_Vs, _T] | _Indexed[_Ds, _T],
        point: _Point[_D, Real],
        *,
        degree: Literal[0, 1, 2] = 1,
    ) -> _T:
        """In a kernel, a field of the cells, vertices or duals, interpolated at a point."""
        numbers = cast("FieldOf[AnyGrid, Real]", values)  # vectors and the like add up as these do
        near = self.weights(numbers.relation, point, degree=degree)
        terms = [weight * numbers[row] for row, weight, _ in near]
        return cast("_T", sum(terms[1:], terms[0]))

    def scatter(
        self: GridIn[_D],
        values: _Indexed[_Cs, _T] | _Indexed[_Vs, _T] | _Indexed[_Ds, _T],
        point: _Point[_D, Real],
        amount: _T | float,
        *,
        degree: Literal[0, 1, 2] = 1,
    ) -> None:
        """In a kernel, share an amount among the rows near a point: the transpose of `sample`."""
        numbers = cast("FieldOf[AnyGrid, Real]", values)
        for row, weight, _ in self.weights(numbers.relation, point, degree=degree):
            numbers[row] += weight * cast("Real", amount)

    def data(self) -> io.MeshData:
        """Quads or hexahedra. The far end of a periodic axis repeats its first vertices."""
        store, axes = self._store, len(self.shape)

        def read(relation: Any, ids: Ids, omit: tuple[str, ...]) -> dict[str, NDArray[Any]]:
            fields = numeric_fields(store, relation, omit=omit).items()
            return {name: array.reshape(-1, *array.shape[axes:])[ids] for name, array in fields}

        corners, count = (
            self._corner_points(cells := self.cells.ids()),
            np.prod(np.add(self.shape, 1)),
        )
        return self._mesh(cells, np.arange(count), corners, read)

    def piece(self) -> io.MeshData:
        cells = self._store.owned(self._schema[0]).ids()
        corners = self._corner_points(cells)
        points, read = np.unique(corners), functools.partial(numeric_part, self._store)
        mesh = self._mesh(cells, points, np.searchsorted(points, corners), read)
        return dataclasses.replace(mesh, comm=self._store.comm)

    def _corner_points(self, cells: Ids) -> Ids:
        """Points are numbered through a lattice with one more along every axis than the cells."""
        for relation in (x for x in self._schema if x.__sparse__):
            _refuse(relation, "makes no mesh. Use store.coordinates")
        lattice, is_flat = [n + 1 for n in self.shape], len(self.shape) == 2
        order = _VTK_CORNERS if is_flat else [(*xy, z) for z in (0, 1) for xy in _VTK_CORNERS]
        lowest = np.ravel_multi_index(np.unravel_index(cells, self.shape), lattice)
        steps = np.ravel_multi_index(tuple(np.transpose(order)), lattice)
        return np.asarray(np.add.outer(lowest, steps), np.int64)

    def _mesh(
        self,
        cells: Ids,
        points: Ids,
        corners: Ids,
        read: Callable[[Any, Ids, tuple[str, ...]], dict[str, NDArray[Any]]],
    ) -> io.MeshData:
        (cell, vertex, dual), kind = self._schema, "quad" if len(self.shape) == 2 else "hexahedron"
        index = np.unravel_index(points, [n + 1 for n in self.shape])
        rows = np.asarray(np.ravel_multi_index(index, self._nodes, mode="wrap"), np.int64)
        on_points = read(vertex, rows, ("pos",))
        for name, array in read(dual, rows, ()).items():
            on_points[f"{dual.__name__}.{name}" if name in on_points else name] = array
        return io.MeshData(
            points=np.stack(index, axis=1, dtype=np.float64) * self.spacing + self.origin,
            cells={kind: corners},
            point_data=on_points,
            cell_data={name: {kind: x} for name, x in read(cell, cells, ("center",)).items()},
        )

    def _offsets(self, low: int, high: int) -> list[tuple[int, ...]]:
        return list(itertools.product((low, high), repeat=len(self.shape)))

    def _step(self, row: AnyGrid, start: int, target: type[_G], offset: tuple[int, ...]) -> _G:
        if not isinstance(row, self._schema[start]):
            wanted = self._schema[start].__name__
            raise StagingError(f"this needs a row of {wanted}, not of {type(row).__name__}")
        return affine(target, np.eye(len(offset), dtype=int).tolist(), offset, row)

    def _lattice(self, counts: tuple[int, ...], shift: float) -> NDArray[np.float64]:
        steps = np.moveaxis(np.indices(counts), 0, -1) + shift
        return np.asarray(steps * self.spacing + self.origin, np.float64)

    def _near_walls(self, counts: tuple[int, ...], depth: int) -> NDArray[np.bool_]:
        near = np.zeros(counts, bool)
        for i, n, wraps in zip(np.indices(counts, sparse=True), counts, self.periodic, strict=True):
            if not wraps:
                near |= (i < depth) | (i >= n - depth)
        return near


GridIn: TypeAlias = Grid[CellsN[_D, Real], VerticesN[int, Real], Duals2 | Duals3]
"""Any grid with this many axes."""


def _shape(shape: object) -> tuple[int, ...]:
    if not (
        isinstance(shape, tuple | list)
        and len(shape) in (2, 3)
        and all(isinstance(n, int | np.integer) and n > 0 for n in shape)
    ):
        raise DataError(f"a grid's shape is 2 or 3 positive numbers of cells, not {shape!r}")
    return tuple(map(int, shape))


def _per_axis(name: str, given: ArrayLike, axes: int) -> tuple[float, ...]:
    try:
        numbers = np.broadcast_to(np.asarray(given, float), axes)
    except (TypeError, ValueError):
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise DataError(f"{name} is one finite number, or {axes} of them, not {given!r}")
    return tuple(numbers.tolist())
