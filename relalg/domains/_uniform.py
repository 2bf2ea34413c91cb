"""Meshes with one kind of cell: what trimesh, tetmesh and hexmesh share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from relalg import Field, Map, Relation, Row, Set, Store, field, io, stored
from relalg.domains._checks import blocks_of, corners_of, points_of
from relalg.domains._domain import Group, numeric_fields
from relalg.domains._files import Source, members_of, named, opened, sole_kind
from relalg.domains._pieces import SharedDomain, mesh_piece
from relalg.domains._shapes import Ids, Shape, by_kind, facets_of, mask_of, numbered, shape_of
from relalg.domains._tables import add_tables

_V = TypeVar("_V", bound=Relation, covariant=True)
_Vs = TypeVar("_Vs", bound=Relation)
_Es = TypeVar("_Es", bound=Relation)
_Cs = TypeVar("_Cs", bound=Relation)
_M = TypeVar("_M", bound="UniformMesh[Any, Any, Any]")


class Edges(Relation, Generic[_V]):
    """One each way, sorted by tail and then by head; and a self-loop a vertex, where asked for."""

    @field
    def tail(self) -> Row[_V]:
        return stored()

    @field
    def head(self) -> Row[_V]:
        return stored()


class UniformMesh(SharedDomain, Generic[_Vs, _Es, _Cs]):
    _kind: ClassVar[str]
    _noun: ClassVar[str]

    vertices: Set[_Vs]
    edges: Set[_Es]
    boundary: Set[_Vs]
    """The vertices of the faces, or in a surface of the sides, that belong to one cell only."""
    groups: dict[str, Group[_Vs, _Cs]]
    """What the file names."""

    def _checked(self, points: ArrayLike, cells: ArrayLike) -> tuple[Any, Ids]:
        shape = shape_of(self._kind)
        positions = points_of(points, 3, flat=shape.dimension == 2)
        return positions, corners_of(self._noun, cells, shape.corners, len(positions))

    def _build(
        self,
        store: Store,
        schema: tuple[Any, Any, Any],
        points: ArrayLike,
        cells: ArrayLike,
        as_matrix: bool,
        more: dict[Field[Any, Any], ArrayLike] | None = None,
        uses: dict[type[Relation], int] | None = None,
    ) -> Set[_Cs]:
        """Add the tables. `as_matrix` joins all corners of a cell, each to itself as well."""
        positions, corners = self._checked(points, cells)
        count, shape, (vertex, edge, cell) = len(positions), shape_of(self._kind), schema
        tails, heads = _joined(corners, count, shape, as_matrix).T
        values = {vertex.pos: positions, cell.v: corners, edge.tail: tails, edge.head: heads}
        if as_matrix:
            codes = tails * count + heads  # ascending, as the edges are sorted
            values[cell.e] = np.searchsorted(codes, corners[:, :, None] * count + corners[:, None])
        facets, _ = facets_of({self._kind: corners}, len(shape.facets[0]))
        numbers, firsts = numbered(facets)
        on_boundary = mask_of(facets[firsts[np.bincount(numbers) == 1]], count)

        sizes = {vertex: count, edge: len(tails), cell: len(corners)}
        add_tables(store, sizes, values | (more or {}), uses=uses)
        self._store, self._schema, self.groups = store, schema, {}
        self.vertices, self.edges = store.all(vertex), store.all(edge)
        self.boundary = self.vertices.where(on_boundary)
        return store.all(cell)

    def data(self) -> io.MeshData:
        store, (vertex, _, cell) = self._store, self._schema
        blocks = {self._kind: store[cell.v].astype(np.int64)}
        return io.MeshData(
            points=store[vertex.pos].astype(np.float64),
            cells=blocks,
            groups=named(self.groups, blocks),
            point_data=numeric_fields(store, vertex, omit=("pos",)),
            cell_data=by_kind(numeric_fields(store, cell), blocks),
        )

    def piece(self) -> io.MeshData:
        store, (vertex, _, cell) = self._store, self._schema
        ids = store.owned(cell).ids()
        blocks = {self._kind: store.read_part(cell.v, ids).astype(np.int64)}
        return mesh_piece(store, vertex, cell, ids, blocks, self.groups)


def load_uniform(source: Source, kind: str, adjective: str, make: Callable[[Any, Ids], _M]) -> _M:
    """Make a mesh from a file's points and cells, and give it the file's groups."""
    with opened(source) as data:
        cells, count = sole_kind(data, kind, adjective), len(data.points)
        members = (
            members_of(data.groups, blocks_of(data.cells, count), count) if data.groups else {}
        )
        mesh = make(data.points, cells)
    rows = mesh._store.all(mesh._schema[2])
    mesh.groups = {name: group.sets(mesh.vertices, rows) for name, group in members.items()}
    return mesh


class _Points(Relation):
    pass


def _joined(corners: Ids, count: int, shape: Shape, as_matrix: bool) -> Ids:
    """The edges' ends, sorted. The maps are in a scratch store, to leave the user's as it is."""
    points = Store("python").add(_Points, count)
    local = itertools.combinations(range(shape.corners), 2) if as_matrix else shape.edges
    sides = corners[:, [(a, b) for a, b in local if a < b]].reshape(-1, 2)
    one_way = Map.from_pairs(points, points, sides)
    both_ways = one_way | one_way.reverse()
    return (both_ways | points.identity() if as_matrix else both_ways).pairs()
