"""Half-edge meshes: oriented manifold surfaces of any polygons, with or without a boundary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, TypeAlias, cast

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
    Set,
    Store,
    Vec3,
    field,
    io,
    query,
    stored,
)
from relalg.domains._checks import blocks_of, corners_of, first, points_of
from relalg.domains._domain import Group, numeric_fields
from relalg.domains._files import Groups, Source, members_of, named, opened
from relalg.domains._pieces import SharedDomain, from_all, mesh_piece, of_each_kind
from relalg.domains._shapes import (
    Blocks,
    Ids,
    by_kind,
    facets_of,
    highest,
    numbered,
    of_dimension,
    shape_of,
    spans,
)
from relalg.domains._tables import add_tables, check_schema

__all__ = ["Faces", "HalfEdgeMesh", "HalfEdges", "Vertices", "load"]

_V = TypeVar("_V", bound=Relation, covariant=True)
_N = TypeVar("_N", bound=Relation, covariant=True)  # a bound of `HalfEdges` would never end
_H = TypeVar("_H", bound="HalfEdges[Relation, Relation, Relation]", covariant=True)
_F = TypeVar("_F", bound=Relation, covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)


class HalfEdges(Relation, Generic[_V, _N, _F]):
    """Each face's sides in turn, and then those that run round the holes."""

    @field
    def tail(self) -> Row[_V]:
        return stored()

    @field
    def head(self) -> Row[_V]:
        return stored()

    @field
    def next(self) -> Row[_N]:
        return stored()

    @field
    def prev(self) -> Row[_N]:
        return stored()

    @field
    def twin(self) -> Row[_N]:
        return stored()

    @field
    def face(self) -> Row[_F] | None:
        """None round a hole."""
        return stored()


class Faces(Relation, Generic[_H]):
    @query(lambda h: h.face)
    def halfedges(self) -> Rows[_H]:
        return stored()

    @field
    def halfedge(self) -> Row[_H]:
        """The one that leaves the face's first corner."""
        return stored()


class Vertices(Relation, Generic[_H, _S]):
    @query(lambda h: h.tail)
    def halfedges(self) -> Rows[_H]:
        return stored()

    @field
    def pos(self) -> Vec3[_S]:
        return stored()

    @field
    def halfedge(self) -> Row[_H] | None:
        """One that leaves the vertex: on the boundary, the one with no face. None if unused."""
        return stored()


_Half: TypeAlias = HalfEdges[Relation, Relation, Relation]
_Vs = TypeVar("_Vs", bound=Vertices[_Half, Real], covariant=True)
_Hs = TypeVar("_Hs", bound=HalfEdges[Relation, _Half, Relation], covariant=True)
_Fs = TypeVar("_Fs", bound=Faces[_Half], covariant=True)


class HalfEdgeMesh(SharedDomain, Generic[_Vs, _Hs, _Fs]):
    """Adds a mesh's three tables to a store. `faces` and `groups` are as in a `MeshData`."""

    vertices: Set[_Vs]
    halfedges: Set[_Hs]
    faces: Set[_Fs]
    boundary_halfedges: Set[_Hs]
    """Those with no face."""
    boundary: Set[_Vs]
    groups: dict[str, Group[_Vs, _Fs]]

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Hs], type[_Fs]],
        points: ArrayLike,
        faces: Mapping[str, ArrayLike],
        *,
        groups: Groups | None = None,
    ) -> None:
        check_schema(store, schema, (Vertices, HalfEdges, Faces))
        positions = points_of(points, 3, flat=True)
        count, (vertex, half, face) = len(positions), schema
        blocks = blocks_of(faces, count)
        if highest(blocks) != 2:
            raise DataError(f"this mesh needs polygons, but has {', '.join(blocks) or 'no cells'}")
        polygons = {k: corners_of(k, rows, count) for k, rows in of_dimension(blocks, 2).items()}
        members, links = members_of(groups or {}, blocks, count), _Links(polygons, count)
        values: dict[Any, ArrayLike] = {
            vertex.pos: positions,
            vertex.halfedge: links.of_vertex,
            half.tail: links.tail,
            half.head: links.tail[links.twin],
            half.next: links.next,
            half.prev: np.argsort(links.next),
            half.twin: links.twin,
            half.face: links.face,
            face.halfedge: links.of_face,
        }
        add_tables(store, {vertex: count, half: len(links.tail), face: len(links.of_face)}, values)

        self._store, self._schema, self._spans = store, schema, spans(polygons)
        self.vertices, self.halfedges = store.all(vertex), store.all(half)
        self.faces = store.all(face)
        self.boundary_halfedges = self.halfedges - store.map(half.face).domain()
        self.boundary = cast("Set[_Vs]", self.boundary_halfedges.apply(store.map(half.tail)))
        self.groups = {name: each.sets(self.vertices, self.faces) for name, each in members.items()}

    def data(self) -> io.MeshData:
        store, (vertex, _, face) = self._store, self._schema
        blocks = self._polygons(self.faces.ids())
        return io.MeshData(
            points=store[vertex.pos].astype(np.float64),
            cells=blocks,
            groups=named(self.groups, blocks),
            point_data=numeric_fields(store, vertex, omit=("pos",)),
            cell_data=by_kind(numeric_fields(store, face), blocks),
        )

    def piece(self) -> io.MeshData:
        store, (vertex, _, face) = self._store, self._schema
        ids = store.owned(face).ids()
        return mesh_piece(store, vertex, face, ids, self._polygons(ids), self.groups)

    def _polygons(self, faces: Ids) -> Blocks:
        """Some faces as the keys have them now, since a kernel may have flipped edges."""
        store, (_, half, face), blocks = self._store, self._schema, {}
        for kind, ids in of_each_kind(faces, self._spans).items():
            walk = [store.read_part(face.halfedge, ids)]
            for _ in range(shape_of(kind).corners):
                walk.append(store.read_part(half.next, walk[-1]))
            is_back = np.stack(walk[1:], axis=1) == walk[0][:, None]
            broken = ids[is_back[:, :-1].any(axis=1) | ~is_back[:, -1]]
            if len(bad := np.concatenate(from_all(store, broken[:1]))):
                raise DataError(f"by its half-edges, face {bad.min()} is no longer a {kind}")
            sides = np.stack(walk[:-1], axis=1)
            tails = store.read_part(half.tail, sides.ravel())
            blocks[kind] = tails.reshape(sides.shape).astype(np.int64)
        return blocks


def load(
    store: Store, schema: tuple[type[_Vs], type[_Hs], type[_Fs]], path: Source
) -> HalfEdgeMesh[_Vs, _Hs, _Fs]:
    """Read the polygons and the groups of a file, or of a `MeshData`."""
    with opened(path) as data:
        return HalfEdgeMesh(store, schema, data.points, data.cells, groups=data.groups)


class _Links:
    """The keys of a half-edge mesh, as arrays."""

    def __init__(self, polygons: Blocks, count: int) -> None:
        sides, face = facets_of(polygons, 2)
        twin = _twins(sides, face, count)
        rim = np.flatnonzero(twin < 0)
        twin[rim] = outer = len(sides) + np.arange(len(rim))
        self.tail = np.concatenate([sides[:, 0], sides[rim, 1]])
        self.twin = np.concatenate([twin, rim])
        self.face = np.concatenate([face, np.full(len(rim), -1)])
        self.of_face = np.flatnonzero(np.diff(face, prepend=-1))
        # The half-edges round holes come last, so a vertex's highest is one of them if it has any.
        self.of_vertex = np.full(count, -1)
        np.maximum.at(self.of_vertex, self.tail, np.arange(len(self.tail)))
        _refuse_pinch(first(np.bincount(self.tail[outer]) > 1))
        following = np.arange(1, len(sides) + 1)
        following[np.append(self.of_face[1:], len(sides)) - 1] = self.of_face
        self.next = np.concatenate([following, self.of_vertex[sides[rim, 0]]])
        self._check_fans()

    def _check_fans(self) -> None:
        """Turning about a vertex must reach all of its half-edges, and so the highest."""
        turn, highest_seen = self.next[self.twin], np.arange(len(self.tail))
        for _ in range(int(np.bincount(self.tail).max()).bit_length()):
            highest_seen, turn = np.maximum(highest_seen, highest_seen[turn]), turn[turn]
        stray = first(highest_seen != self.of_vertex[self.tail])
        _refuse_pinch(None if stray is None else int(self.tail[stray]))


def _twins(sides: Ids, face: Ids, count: int) -> Ids:
    """For each side, the one that runs the other way, or -1."""
    codes, wanted = sides @ np.array([count, 1]), sides @ np.array([1, count])
    order = np.argsort(codes, kind="stable")
    if (bad := first(np.diff(codes[order]) == 0)) is not None:
        (tail, head), (a, b) = sides[order[bad]], face[order[bad : bad + 2]]
        raise DataError(
            f"faces {a} and {b} both run from vertex {tail} to vertex {head}: one is turned over, "
            f"or over two faces meet there. {_advice(sides, face)}"
        )
    found = order[np.minimum(np.searchsorted(codes[order], wanted), len(codes) - 1)]
    return np.where(codes[found] == wanted, found, -1)


def _advice(sides: Ids, face: Ids) -> str:
    """Where to take a surface that has a side twice in one direction."""
    if (np.bincount(face) == 3).all():
        return "trimesh takes such surfaces"
    if np.bincount(numbered(sides)[0]).max() > 2:
        return "Give each sheet vertices of its own, or cut all faces into triangles for a TriMesh"
    return "Make all faces wind the same way, or use polymesh, whose cells may wind either way"


def _refuse_pinch(vertex: int | None) -> None:
    if vertex is not None:
        raise DataError(
            f"separate fans of faces touch at vertex {vertex}, so the surface is no manifold. Give "
            "each fan a vertex of its own"
        )
