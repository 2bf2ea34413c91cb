"""Meshes with one kind of cell: what trimesh, tetmesh and hexmesh share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    Field,
    Map,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    field,
    io,
    stored,
)
from relalg.domains._boundaries import Facets, Group, MayLackFaces, required
from relalg.domains._checks import blocks_of, corners_of, points_of
from relalg.domains._domain import numeric_fields
from relalg.domains._files import Groups, members_of, named, sole_kind
from relalg.domains._pieces import SharedDomain, mesh_piece
from relalg.domains._shapes import Ids, Shape, by_kind, mask_of, shape_of
from relalg.domains._tables import add_tables, check_schema
from relalg.domains._volumes import Reals

_V = TypeVar("_V", bound=Relation, covariant=True)
_Vs = TypeVar("_Vs", bound=Relation, covariant=True)
_Es = TypeVar("_Es", bound=Relation, covariant=True)
_Cs = TypeVar("_Cs", bound=Relation, covariant=True)
# `TriMesh[V, E, T]` also stands for a mesh that has faces, of whatever class.
_Fs = TypeVar("_Fs", bound=Relation, covariant=True, default=Any)

Schema: TypeAlias = (
    tuple[type[_Vs], type[_Es], type[_Cs]] | tuple[type[_Vs], type[_Es], type[_Cs], type[_Fs]]
)
"""Vertices, edges and cells, and faces where those are wanted."""
Cells: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
"""A row of corners a cell, or such arrays by kind, with the markers that groups name."""


class Edges(Relation, Generic[_V]):
    """One each way, sorted by tail and then by head; and a self-loop a vertex, where asked for."""

    @field
    def tail(self) -> Row[_V]:
        return stored()

    @field
    def head(self) -> Row[_V]:
        return stored()


class UniformMesh(MayLackFaces, SharedDomain, Generic[_Vs, _Es, _Cs, _Fs]):
    _kind: ClassVar[str]
    _noun: ClassVar[str]
    _adjective: ClassVar[str]
    _bases: ClassVar[tuple[type[Relation], ...]]

    vertices: Set[_Vs]
    edges: Set[_Es]
    boundary: Set[_Vs]
    """The vertices of the faces, or in a surface of the sides, that belong to one cell only."""
    groups: dict[str, Group[_Vs, _Cs, _Fs]]
    """What the file names."""

    @property
    def boundary_faces(self) -> Set[_Fs]:
        """Those that belong to one cell only, if the schema has `Faces`."""
        return required(self._boundary_faces)

    def _check_schema(self, store: Store, schema: object) -> None:
        has_faces = isinstance(schema, tuple | list) and len(schema) > 3
        check_schema(store, schema, self._bases[: 3 + has_faces])

    def _positions(self, points: ArrayLike) -> Reals:
        return points_of(points, 3, flat=shape_of(self._kind).dimension == 2)

    def _build(
        self,
        store: Store,
        schema: tuple[Any, ...],
        points: ArrayLike,
        cells: Cells,
        groups: Groups | None,
        as_matrix: bool,
        more: dict[Field[Any, Any], ArrayLike] | None = None,
        uses: dict[type[Relation], int] | None = None,
    ) -> Set[_Cs]:
        """Add the tables. `as_matrix` joins all corners of a cell, each to itself as well."""
        positions, kind, blocks = self._positions(points), self._kind, {}
        count, (vertex, edge, cell), face = len(positions), schema[:3], (*schema, None)[3]
        if isinstance(cells, Mapping):
            blocks = blocks_of(cells, count)
            cells = sole_kind(blocks, kind, self._adjective)
        corners = corners_of(kind, cells, count, noun=self._noun)
        members = members_of(groups or {}, blocks or {kind: corners}, count)
        tails, heads = _joined(corners, count, shape_of(kind), as_matrix).T
        values = {vertex.pos: positions, cell.v: corners, edge.tail: tails, edge.head: heads}
        if as_matrix:
            codes = tails * count + heads  # ascending, as the edges are sorted
            values[cell.e] = np.searchsorted(codes, corners[:, :, None] * count + corners[:, None])
        sizes, facets = {vertex: count, edge: len(tails), cell: len(corners)}, Facets(kind, corners)
        marked: dict[str, Ids] = {}
        if face is not None:
            if face.center.kind is not vertex.pos.kind:
                raise SchemaError("give vertices and faces one precision")
            of_faces, marked = facets.table(face, positions, members)
            values |= of_faces
            sizes[face] = len(values[face.v])
        add_tables(store, sizes, values | (more or {}), uses=uses)

        self._store, self._schema = store, (vertex, edge, cell)
        self.vertices, self.edges, rows = store.all(vertex), store.all(edge), store.all(cell)
        self.boundary = self.vertices.where(mask_of(facets.outer_corners(), count))
        self._boundary_faces: Set[_Fs] | None = None
        faces = {}
        if face is not None:
            self._boundary_faces = store.all(face).where(values[face.outside] < 0)
            faces = {n: store.all(face).where(mask_of(x, sizes[face])) for n, x in marked.items()}
        self.groups = {
            name: Group(
                self.vertices.where(each.vertices),
                rows.where(each.cells),
                faces.get(name),
                _parts=each.parts,
            )
            for name, each in members.items()
        }
        return rows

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
