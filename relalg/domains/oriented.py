"""Meshes that have each edge once, with its sign in each face, and each face's sign in each cell.

They are for exterior calculus, and for elements whose unknowns lie on edges or faces.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Float32,
    Int8,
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
    select,
    stored,
)
from relalg.domains._checks import blocks_of, corners_of, in_space, points_of
from relalg.domains._faces import matching
from relalg.domains._files import Groups, Source, members_of, named, opened, sole_kind
from relalg.domains._incidence import edges_of_cells, edges_of_faces, faces_of_cells
from relalg.domains._pieces import SharedDomain, mesh_piece, of_each_kind
from relalg.domains._shapes import (
    Blocks,
    Ids,
    by_kind,
    highest,
    mask_of,
    of_dimension,
    shape_of,
    spans,
    stacked,
)

__all__ = [
    "Edges",
    "Group",
    "Hexes",
    "Polygons",
    "Quads",
    "SolidMesh",
    "SurfaceMesh",
    "Tets",
    "Tris",
    "Vertices",
    "load",
]

_T = TypeVar("_T")
_U = TypeVar("_U")
_Three: TypeAlias = tuple[_T, _T, _T]
_Four: TypeAlias = tuple[_T, _T, _T, _T]
_Six: TypeAlias = tuple[_T, _T, _T, _T, _T, _T]
_ThreeAndFive: TypeAlias = tuple[_T, _T, _T, _U, _U, _U, _U, _U]
_Twelve: TypeAlias = tuple[_T, _T, _T, _T, _T, _T, _T, _T, _T, _T, _T, _T]
_V = TypeVar("_V", bound=Relation, covariant=True)
_R = TypeVar("_R", bound=Relation, covariant=True)
_E = TypeVar("_E", bound="Edges[Relation, Relation]", covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)
_N = TypeVar("_N", bound=int, covariant=True, default=Literal[3])
_A = TypeVar("_A", bound=Relation)
_SIGNS = "edge_signs", "face_signs"


class Vertices(Relation, Generic[_E, _S, _N]):
    @query(lambda e: (e.tail, e.head))
    def edges(self) -> Rows[_E]:
        return stored()

    @field
    def pos(self) -> Vec[_N, _S]:
        return stored()


class Edges(Relation, Generic[_V, _R]):
    """Each edge once. As loaded, it runs from its lower vertex to its higher."""

    @query(lambda f: f.e)
    def faces(self) -> Rows[_R]:
        return stored()

    @field
    def tail(self) -> Row[_V]:
        return stored()

    @field
    def head(self) -> Row[_V]:
        return stored()

    def sign_of(self, vertex: _V) -> Int8:  # type: ignore[misc]
        """1 for the head, -1 for the tail, and 0 for any other."""
        return _sign_among([(self.tail, Int8(-1)), (self.head, Int8(1))], vertex)


def _sign_among(parts: Iterable[tuple[_A | None, Int8]], wanted: _A) -> Int8:
    found = Int8(0)
    for part, sign in parts:
        if part is not None:
            found = select(part == wanted, sign, found)
    return found


class Tris(Relation, Generic[_V, _E]):
    @field
    def v(self) -> _Three[Row[_V]]:
        return stored()

    @field
    def e(self) -> _Three[Row[_E]]:
        """`e[i]` joins `v[i]` and the next corner."""
        return stored()

    @field
    def edge_signs(self) -> _Three[Int8]:
        """1 if `e[i]` runs from `v[i]`, and -1 if it runs to it."""
        return stored()

    @property
    def edges(self) -> list[tuple[_E, Int8]]:
        return list(zip(self.e, self.edge_signs, strict=True))

    def sign_of(self, edge: _E) -> Int8:  # type: ignore[misc]
        return _sign_among(self.edges, edge)


class Quads(Relation, Generic[_V, _E]):
    @field
    def v(self) -> _Four[Row[_V]]:
        return stored()

    @field
    def e(self) -> _Four[Row[_E]]:
        return stored()

    @field
    def edge_signs(self) -> _Four[Int8]:
        return stored()

    @property
    def edges(self) -> list[tuple[_E, Int8]]:
        return list(zip(self.e, self.edge_signs, strict=True))

    def sign_of(self, edge: _E) -> Int8:  # type: ignore[misc]
        return _sign_among(self.edges, edge)


class Polygons(Relation, Generic[_V, _E]):
    """Faces of three to eight corners. Beyond the last, a key is None and a sign is 0."""

    @field
    def v(self) -> _ThreeAndFive[Row[_V], Row[_V] | None]:
        return stored()

    @field
    def e(self) -> _ThreeAndFive[Row[_E], Row[_E] | None]:
        return stored()

    @field
    def edge_signs(self) -> _ThreeAndFive[Int8, Int8]:
        return stored()

    @property
    def edges(self) -> list[tuple[_E | None, Int8]]:
        return list(zip(self.e, self.edge_signs, strict=True))

    def sign_of(self, edge: _E) -> Int8:  # type: ignore[misc]
        return _sign_among(self.edges, edge)


_Edge: TypeAlias = Edges[Relation, Relation]
_Tri = TypeVar("_Tri", bound=Tris[Relation, _Edge], covariant=True)
_Quad = TypeVar("_Quad", bound=Quads[Relation, _Edge], covariant=True)


class Tets(Relation, Generic[_V, _E, _Tri]):
    @field
    def v(self) -> _Four[Row[_V]]:
        return stored()

    @field
    def e(self) -> _Six[Row[_E]]:
        """Those that join the corners 01, 02, 03, 12, 13 and 23."""
        return stored()

    @field
    def edge_signs(self) -> _Six[Int8]:
        """1 if `e[i]` runs from the first of those two corners."""
        return stored()

    @field
    def f(self) -> _Four[Row[_Tri]]:
        return stored()

    @field
    def face_signs(self) -> _Four[Int8]:
        """1 if `f[i]` winds anticlockwise when seen from outside."""
        return stored()

    @property
    def edges(self) -> list[tuple[_E, Int8]]:
        return list(zip(self.e, self.edge_signs, strict=True))

    @property
    def faces(self) -> list[tuple[_Tri, Int8]]:
        return list(zip(self.f, self.face_signs, strict=True))

    def sign_of(self, face: _Tri) -> Int8:  # type: ignore[misc]
        return _sign_among(self.faces, face)


class Hexes(Relation, Generic[_V, _E, _Quad]):
    @field
    def v(self) -> _ThreeAndFive[Row[_V], Row[_V]]:
        """In VTK's order."""
        return stored()

    @field
    def e(self) -> _Twelve[Row[_E]]:
        """Those that join the corners 01, 03, 04, 12, 15, 23, 26, 37, 45, 47, 56 and 67."""
        return stored()

    @field
    def edge_signs(self) -> _Twelve[Int8]:
        return stored()

    @field
    def f(self) -> _Six[Row[_Quad]]:
        return stored()

    @field
    def face_signs(self) -> _Six[Int8]:
        return stored()

    @property
    def edges(self) -> list[tuple[_E, Int8]]:
        return list(zip(self.e, self.edge_signs, strict=True))

    @property
    def faces(self) -> list[tuple[_Quad, Int8]]:
        return list(zip(self.f, self.face_signs, strict=True))

    def sign_of(self, face: _Quad) -> Int8:  # type: ignore[misc]
        return _sign_among(self.faces, face)


_Face: TypeAlias = Tris[Relation, _Edge] | Quads[Relation, _Edge] | Polygons[Relation, _Edge]
_Cell: TypeAlias = (
    Tets[Relation, _Edge, Tris[Relation, _Edge]] | Hexes[Relation, _Edge, Quads[Relation, _Edge]]
)
_Vs = TypeVar("_Vs", bound=Vertices[_Edge, Real, int], covariant=True)
_Es = TypeVar("_Es", bound=_Edge, covariant=True)
_Fs = TypeVar("_Fs", bound=_Face, covariant=True)
_Cs = TypeVar("_Cs", bound=_Cell, covariant=True)


@dataclass(frozen=True, repr=False, eq=False)
class Group(domains.Group[_Vs, _R], Generic[_Vs, _Es, _Fs, _R]):
    """A named part of a mesh. A surface's faces are its cells."""

    edges: Set[_Es]
    """Those that it marks, and those of its faces."""
    faces: Set[_Fs]
    """Those that it marks."""


class _Mesh(SharedDomain, Generic[_Vs, _Es, _Fs, _R]):
    vertices: Set[_Vs]
    edges: Set[_Es]
    faces: Set[_Fs]
    boundary: Set[_Vs]
    boundary_edges: Set[_Es]
    """On a surface, those of one face only. In a solid, those of the faces of one cell only."""
    groups: dict[str, Group[_Vs, _Es, _Fs, _R]]

    def _build(
        self,
        store: Store,
        schema: tuple[Any, ...],
        points: ArrayLike,
        cells: Mapping[str, ArrayLike],
        groups: Groups | None,
    ) -> Ids:
        """Add the tables, and return the faces that belong to one solid only."""
        (vertex, edge, face), cell, is_solid = schema[:3], schema[-1], len(schema) == 4
        axes = len(vertex.pos.kind(0))
        if axes not in ((3,) if is_solid else (2, 3)):
            raise SchemaError(f"{vertex.__name__} has {axes} coordinates, which its cells cannot")
        positions = points_of(points, axes, flat=not is_solid)
        count = len(positions)
        blocks = blocks_of(cells, count)
        main = {k: corners_of(k, rows, count) for k, rows in _cells_for(cell, blocks).items()}
        members = members_of(groups or {}, blocks, count)
        width = 8 if Polygons in cell.__mro__ else _most(main)
        corners = rings = stacked([*main.values()], width)
        values: dict[Any, ArrayLike] = {vertex.pos: positions, cell.v: corners}
        outer = np.zeros(0, np.int64)
        if is_solid:
            (kind,) = main
            faces = faces_of_cells(kind, corners, in_space(positions))
            edges, rings, outer = edges_of_cells(kind, corners), faces.corners, faces.outer()
            values |= {cell.f: faces.parts, cell.face_signs: faces.signs, face.v: rings}
            values |= {cell.e: edges.parts, cell.edge_signs: edges.signs}
        sides = edges_of_faces(rings)
        ends = sides.corners
        values |= {face.e: sides.parts, face.edge_signs: sides.signs}
        values |= {edge.tail: ends[:, 0], edge.head: ends[:, 1]}
        marked = {}
        for name, group in members.items():
            what = f"a marker in {name!r}"
            lines, polygons = ([*of_dimension(group.markers, n).values()] for n in (1, 2))
            its_faces = matching(rings, polygons, what) if is_solid else group.cells
            its_edges = matching(ends, lines, what) | mask_of(sides.parts[its_faces], len(ends))
            marked[name] = its_edges, its_faces
        sizes = {vertex: count, edge: len(ends), face: len(rings), cell: len(corners)}
        domains.add_tables(store, sizes, values)

        self._store, self._schema, self._spans = store, schema, spans(main)
        self.vertices, self.edges, self.faces = store.all(vertex), store.all(edge), store.all(face)
        rim = sides.parts[outer] if is_solid else sides.outer()
        self.boundary_edges = self.edges.where(mask_of(rim, len(ends)))
        self.boundary = self.vertices.where(mask_of(ends[rim], count))
        self.groups = {
            name: Group(
                self.vertices.where(group.vertices),
                store.all(cell).where(group.cells),
                self.edges.where(marked[name][0]),
                self.faces.where(marked[name][1]),
                _parts=group.parts,
            )
            for name, group in members.items()
        }
        return outer

    def data(self) -> io.MeshData:
        store, vertex, cell = self._store, self._schema[0], self._schema[-1]
        blocks = self._corners(store.all(cell).ids())
        return io.MeshData(
            points=store[vertex.pos].astype(np.float64),
            cells=blocks,
            groups=named(self.groups, blocks),
            point_data=domains.numeric_fields(store, vertex, omit=("pos",)),
            cell_data=by_kind(domains.numeric_fields(store, cell, omit=_SIGNS), blocks),
        )

    def piece(self) -> io.MeshData:
        store, vertex, cell = self._store, self._schema[0], self._schema[-1]
        ids = store.owned(cell).ids()
        return mesh_piece(store, vertex, cell, ids, self._corners(ids), self.groups, _SIGNS)

    def _corners(self, cells: Ids) -> Blocks:
        read, corners = self._store.read_part, self._schema[-1].v
        return {
            kind: read(corners, ids)[:, : shape_of(kind).corners].astype(np.int64)
            for kind, ids in of_each_kind(cells, self._spans).items()
        }


class SurfaceMesh(_Mesh[_Vs, _Es, _Fs, _Fs], Generic[_Vs, _Es, _Fs]):
    """Adds a surface's three tables to a store. `faces` and `groups` are as in a `MeshData`."""

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Es], type[_Fs]],
        points: ArrayLike,
        faces: Mapping[str, ArrayLike],
        *,
        groups: Groups | None = None,
    ) -> None:
        domains.check_schema(store, schema, (Vertices, Edges, _base(schema, Tris, Quads, Polygons)))
        self._build(store, tuple(schema), points, faces, groups)


class SolidMesh(_Mesh[_Vs, _Es, _Fs, _Cs]):
    """Adds the four tables of a mesh of tets and their triangles, or of hexes and their quads."""

    cells: Set[_Cs]
    boundary_faces: Set[_Fs]
    """Those of one cell only. They wind anticlockwise when seen from outside."""

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Es], type[_Fs], type[_Cs]],
        points: ArrayLike,
        cells: Mapping[str, ArrayLike],
        *,
        groups: Groups | None = None,
    ) -> None:
        cell = _base(schema, Tets, Hexes)
        domains.check_schema(
            store, schema, (Vertices, Edges, Tris if cell is Tets else Quads, cell)
        )
        outer = self._build(store, tuple(schema), points, cells, groups)
        self.cells = store.all(schema[3])
        self.boundary_faces = self.faces.where(mask_of(outer, len(self.faces)))


@overload
def load(
    store: Store, schema: tuple[type[_Vs], type[_Es], type[_Fs]], path: Source
) -> SurfaceMesh[_Vs, _Es, _Fs]: ...
@overload
def load(
    store: Store, schema: tuple[type[_Vs], type[_Es], type[_Fs], type[_Cs]], path: Source
) -> SolidMesh[_Vs, _Es, _Fs, _Cs]: ...
def load(store: Store, schema: Any, path: Source) -> Any:
    """Read the cells and the groups of a file, or of a `MeshData`."""
    mesh = SolidMesh if _is_solid(schema) else SurfaceMesh
    with opened(path) as data:
        return mesh(store, schema, data.points, data.cells, groups=data.groups)


def _is_solid(schema: object) -> bool:
    return isinstance(schema, tuple | list) and len(schema) > 3


def _base(schema: object, *bases: type[Relation]) -> type[Relation]:
    """The one that the schema's last class derives from, or else the first."""
    last = schema[-1] if isinstance(schema, tuple | list) and schema else None
    return next((base for base in bases if base in getattr(last, "__mro__", ())), bases[0])


def _most(blocks: Blocks) -> int:
    return max(int(rows.shape[1]) for rows in blocks.values())


def _cells_for(cell: type[Relation], blocks: Blocks) -> Blocks:
    """The cells of the highest dimension, which must all fit the user's class."""
    kinds = {Tris: "triangle", Quads: "quad", Tets: "tetra", Hexes: "hexahedron"}
    for base, kind in kinds.items():
        if issubclass(cell, base):
            others = "Subclass Polygons for mixed faces, and use a SolidMesh for tets or hexes"
            return {kind: sole_kind(blocks, kind, kind, others)}
    polygons = {kind: rows for kind, rows in of_dimension(blocks, 2).items() if len(rows)}
    if highest(blocks) != 2 or _most(polygons) > 8:
        found = ", ".join(blocks) or "no cells"
        raise DataError(f"this mesh needs polygons of at most eight corners, but has {found}")
    return polygons
