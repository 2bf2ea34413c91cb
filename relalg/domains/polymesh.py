"""Meshes of mixed cells for finite volumes: in the plane, on a surface or in space.

A face is what parts two cells. In 2D it is a side of a polygon, and a volume is an area.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Float32,
    Real,
    Relation,
    Row,
    Rows,
    SchemaError,
    Set,
    Store,
    Vec,
    domains,
    field,
    io,
    query,
    stored,
)
from relalg.domains._checks import blocks_of, check_collapses, in_space, points_of
from relalg.domains._faces import FaceArrays, matching
from relalg.domains._files import Groups, Source, members_of, named, opened
from relalg.domains._pieces import SharedDomain, from_all, mesh_piece, of_each_kind
from relalg.domains._shapes import (
    Blocks,
    Ids,
    by_kind,
    highest,
    of_dimension,
    shape_of,
    spans,
    stacked,
)

__all__ = ["Cells", "Edges", "Faces", "Group", "PolyMesh", "Vertices", "load"]

_T = TypeVar("_T")
_OneToFour: TypeAlias = tuple[_T, _T | None, _T | None, _T | None]
_TwoToFour: TypeAlias = tuple[_T, _T, _T | None, _T | None]
_ThreeToEight: TypeAlias = tuple[_T, _T, _T, _T | None, _T | None, _T | None, _T | None, _T | None]
_V = TypeVar("_V", bound=Relation, covariant=True)
# Edges and cells are bound by faces, so the reverse would never end. `PolyMesh` asks for it.
_Side = TypeVar("_Side", bound=Relation, covariant=True)
_Owner = TypeVar("_Owner", bound=Relation, covariant=True)
_E = TypeVar("_E", bound="_Edge", covariant=True)
_F = TypeVar("_F", bound="_Face", covariant=True)
_C = TypeVar("_C", bound="_Cell", covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)
_N = TypeVar("_N", bound=int, covariant=True, default=Literal[3])


class Faces(Relation, Generic[_V, _Side, _Owner, _S, _N]):
    @field
    def inside(self) -> Row[_Owner]:
        """Of the face's two cells, the one with the lower id."""
        return stored()

    @field
    def outside(self) -> Row[_Owner] | None:
        """None on the boundary."""
        return stored()

    @field
    def v(self) -> _TwoToFour[Row[_V]]:
        """Anticlockwise when seen from outside. In the plane, the inside is on their left."""
        return stored()

    @field
    def e(self) -> _OneToFour[Row[_Side]]:
        """`e[i]` joins `v[i]` to the next corner."""
        return stored()

    @field
    def area(self) -> _S:
        return stored()

    @field
    def normal(self) -> Vec[_N, _S]:
        """Of length one, from the inside to the outside."""
        return stored()

    @field
    def center(self) -> Vec[_N, _S]:
        return stored()


class Edges(Relation, Generic[_V, _F]):
    """Each edge once, from its lower vertex to its higher."""

    @query(lambda f: f.e)
    def faces(self) -> Rows[_F]:
        return stored()

    @field
    def tail(self) -> Row[_V]:
        return stored()

    @field
    def head(self) -> Row[_V]:
        return stored()


class Cells(Relation, Generic[_V, _F, _S, _N]):
    @query(lambda f: (f.inside, f.outside))
    def faces(self) -> Rows[_F]:
        return stored()

    @field
    def v(self) -> _ThreeToEight[Row[_V]]:
        """The corners as given. It is loaded only if no cell has more than eight."""
        return stored()

    @field
    def volume(self) -> _S:
        return stored()

    @field
    def center(self) -> Vec[_N, _S]:
        """The centroid."""
        return stored()


class Vertices(Relation, Generic[_E, _F, _C, _S, _N]):
    @query(lambda e: (e.tail, e.head))
    def edges(self) -> Rows[_E]:
        return stored()

    @query(lambda f: f.v)
    def faces(self) -> Rows[_F]:
        return stored()

    @query(lambda c: c.v)
    def cells(self) -> Rows[_C]:
        return stored()

    @field
    def pos(self) -> Vec[_N, _S]:
        return stored()


_Face: TypeAlias = Faces[Relation, Relation, Relation, Real, int]
_Edge: TypeAlias = Edges[Relation, _Face]
_Cell: TypeAlias = Cells[Relation, _Face, Real, int]
_Vs = TypeVar("_Vs", bound=Vertices[_Edge, _Face, _Cell, Real, int], covariant=True)
_Es = TypeVar("_Es", bound=_Edge, covariant=True)
_Fs = TypeVar("_Fs", bound=Faces[Relation, _Edge, _Cell, Real, int], covariant=True)
_Cs = TypeVar("_Cs", bound=_Cell, covariant=True)


@dataclass(frozen=True, repr=False, eq=False)
class Group(domains.Group[_Vs, _Cs], Generic[_Vs, _Es, _Fs, _Cs]):
    """A named part of a mesh, with the edges and faces that its markers stand for."""

    edges: Set[_Es]
    faces: Set[_Fs]


class PolyMesh(SharedDomain, Generic[_Vs, _Es, _Fs, _Cs]):
    """Adds a mesh's four tables to a store.

    `cells` and `groups` are as in a `MeshData`. The cells of the highest dimension make the mesh,
    in the order given; lower ones are markers for the groups.
    """

    vertices: Set[_Vs]
    edges: Set[_Es]
    faces: Set[_Fs]
    cells: Set[_Cs]
    interior_faces: Set[_Fs]
    boundary_faces: Set[_Fs]
    """Those with no outside."""
    boundary: Set[_Vs]
    """The vertices of the boundary's faces."""
    groups: dict[str, Group[_Vs, _Es, _Fs, _Cs]]
    dimension: int
    """Of the cells: 2 or 3."""

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Es], type[_Fs], type[_Cs]],
        points: ArrayLike,
        cells: Mapping[str, ArrayLike],
        *,
        groups: Groups | None = None,
    ) -> None:
        domains.check_schema(store, schema, (Vertices, Edges, Faces, Cells))
        vertex, edge, face, cell = schema
        if not vertex.pos.kind is face.center.kind is cell.center.kind:
            raise SchemaError("give vertices, faces and cells one precision and one dimension")
        axes = len(vertex.pos.kind(0))
        positions = points_of(points, axes, flat=True)
        blocks = blocks_of(cells, len(positions))
        self.dimension = highest(blocks)
        if not 2 <= self.dimension <= axes:
            wanted = "polygons or solids" if axes == 3 else "polygons, and no solids"
            raise DataError(f"this mesh needs {wanted}, but has {', '.join(blocks) or 'no cells'}")
        main = of_dimension(blocks, self.dimension)
        check_collapses(main)
        members = members_of(groups or {}, blocks, len(positions))
        found = FaceArrays(in_space(positions), main, self.dimension)
        marked = {
            name: [
                matching(rows, [*of_dimension(group.markers, n).values()], f"a marker in {name!r}")
                for rows, n in [(found.ends, 1), (found.corners, self.dimension - 1)]
            ]
            for name, group in members.items()
        }
        values: dict[Any, ArrayLike] = {
            vertex.pos: positions,
            edge.tail: found.ends[:, 0],
            edge.head: found.ends[:, 1],
            face.inside: found.inside,
            face.outside: found.outside,
            face.v: found.corners,
            face.e: found.edges,
            face.area: found.areas,
            face.normal: found.normals[:, :axes],
            face.center: found.centers[:, :axes],
            cell.volume: found.cells.volumes,
            cell.center: found.cells.centers[:, :axes],
        }
        fits = all(rows.shape[1] <= 8 for rows in main.values())
        if fits:
            values[cell.v] = stacked([*main.values()], 8)
        sizes = map(len, (positions, found.ends, found.inside, found.cells.volumes))
        domains.add_tables(store, dict(zip(schema, sizes, strict=True)), values)

        self._store, self._schema, self._spans = store, schema, spans(main)
        self._unstored = None if fits else main  # the corners, if no field can hold them
        self.vertices, self.edges = store.all(vertex), store.all(edge)
        self.faces, self.cells = store.all(face), store.all(cell)
        self.interior_faces = store.map(face.outside).domain()
        self.boundary_faces = self.faces - self.interior_faces
        self.boundary = cast("Set[_Vs]", self.boundary_faces.apply(store.map(face.v)))
        self.groups = {
            name: Group(
                self.vertices.where(members[name].vertices),
                self.cells.where(members[name].cells),
                self.edges.where(edges),
                self.faces.where(faces),
                _parts=members[name].parts,
            )
            for name, (edges, faces) in marked.items()
        }

    def data(self) -> io.MeshData:
        store, (vertex, _, _, cell) = self._store, self._schema
        blocks = self._corners(self.cells.ids())
        return io.MeshData(
            points=store[vertex.pos].astype(np.float64),
            cells=blocks,
            groups=named(self.groups, blocks),
            point_data=domains.numeric_fields(store, vertex, omit=("pos",)),
            cell_data=by_kind(domains.numeric_fields(store, cell), blocks),
        )

    def piece(self) -> io.MeshData:
        store, (vertex, _, _, cell) = self._store, self._schema
        ids = store.owned(cell).ids()
        return mesh_piece(store, vertex, cell, ids, self._corners(ids), self.groups)

    def _corners(self, cells: Ids) -> Blocks:
        blocks = {}
        for kind, ids in of_each_kind(cells, self._spans).items():
            if self._unstored is None:
                corners = self._store.read_part(self._schema[3].v, ids)
                width = shape_of(kind).corners
                broken = ids[((corners >= 0) != (np.arange(8) < width)).any(axis=1)]
                if len(bad := np.concatenate(from_all(self._store, broken[:1]))):
                    raise DataError(f"by its corners, cell {bad.min()} is no longer a {kind}")
                blocks[kind] = corners[:, :width].astype(np.int64)
            else:
                blocks[kind] = self._unstored[kind][ids - self._spans[kind].start]
        return blocks


def load(
    store: Store, schema: tuple[type[_Vs], type[_Es], type[_Fs], type[_Cs]], path: Source
) -> PolyMesh[_Vs, _Es, _Fs, _Cs]:
    """Read the cells and the groups of a file, or of a `MeshData`."""
    with opened(path) as data:
        return PolyMesh(store, schema, data.points, data.cells, groups=data.groups)
