"""Triangle meshes whose edges split, collapse and flip. Subclass the three relations."""

from __future__ import annotations

import math
from typing import Generic

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    abort,
    invariant,
    io,
    length,
    operation,
    row_id,
)
from relalg.domains import _surgery, oriented
from relalg.domains._checks import blocks_of, corners_of, points_of
from relalg.domains._domain import Domain, Group, numeric_fields
from relalg.domains._files import Source, members_of, opened, sole_kind
from relalg.domains._shapes import Ids, by_kind
from relalg.domains._surgery import AnyVertex, Edges, Tris, Vertices
from relalg.domains._tables import add_tables, check_schema

__all__ = ["Edges", "EditableMesh", "Tris", "Vertices", "collapse", "flip", "load", "split"]


@invariant
def corners_differ(t: Row[Tris[Relation]]) -> None:
    for a, b in _surgery.sides(t):
        assert a != b


@invariant
def no_shared_side(t: Row[Tris[AnyVertex]]) -> None:
    for a, b in _surgery.sides(t):
        for u in a.tris & b.tris:
            assert u == t or not _surgery.has_side(u, a, b)


@operation
def split(e: Row[Edges[Relation]], share: float = 0.5) -> None:
    """Put a vertex `share` of the way from the tail to the head."""
    e.split(share)


@operation
def collapse(e: Row[Edges[Relation]], share: float = 0.5) -> None:
    """Merge the tail into the head, which moves to `share` of the way from the tail."""
    e.collapse(share)


@operation
def flip(e: Row[Edges[Relation]]) -> None:
    """Replace the edge by the other diagonal of its two triangles."""
    e.flip()


@operation
def _split_long(e: Row[Edges[Relation]], limit: float) -> None:
    a, b = _surgery.ends(e)
    if not length(b.pos - a.pos) > limit:
        abort()
    e.split()


@operation
def _collapse_short(e: Row[Edges[Relation]], limit: float, longest: float) -> None:
    a, b = _surgery.ends(e)
    if not length(b.pos - a.pos) < limit:
        abort()
    _surgery.collapse_gently(a, b, longest)


@operation
def _flip_to_delaunay(e: Row[Edges[Relation]], cosine: float) -> None:
    if row_id(e.head) < row_id(e.tail):
        abort()
    _surgery.flip_gently(*_surgery.ends(e), cosine)


_Vs = TypeVar("_Vs", bound=AnyVertex, covariant=True)
_Es = TypeVar("_Es", bound=Edges[Relation], covariant=True)
_Cs = TypeVar("_Cs", bound=Tris[Relation], covariant=True)


class EditableMesh(Domain, Generic[_Vs, _Es, _Cs]):
    """Adds a surface's tables to a store. Each pass visits the present edges, and counts edits."""

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Es], type[_Cs]],
        points: ArrayLike,
        tris: ArrayLike,
    ) -> None:
        _refuse_oriented(schema)
        check_schema(store, schema, (Vertices, Edges, Tris))
        positions, (vertex, edge, tri) = points_of(points, 3, flat=True), schema
        corners = corners_of("triangle", tris, len(positions))
        _check_winding(corners, len(positions))
        sizes: dict[type[Relation], int] = {vertex: len(positions), tri: len(corners), edge: 0}
        add_tables(store, sizes, {vertex.pos: positions, tri.v: corners})
        _surgery.name_edges(tri, edge)
        self._store, self._schema = store, schema
        self.vertices, self.edges, self.tris = store.all(vertex), store.all(edge), store.all(tri)
        self.groups: dict[str, Group[_Vs, _Cs]] = {}
        """What the file names, as it was loaded."""

    @property
    def boundary(self) -> Set[_Vs]:
        """The vertices that are now on a side that belongs to one triangle only."""
        return self.vertices.where(_surgery.is_border_vertex)

    def split_longer(self, limit: float) -> int:
        """Halve each edge that is longer than `limit`."""
        return _split_long.each(self.edges, _size("limit", limit))

    def collapse_shorter(self, limit: float, *, longest: float = math.inf) -> int:
        """Collapse each shorter edge, unless that folds a triangle or leaves an edge too long."""
        return _collapse_short.each(self.edges, _size("limit", limit), _size("longest", longest))

    def flip_to_delaunay(self, *, crease: float = math.pi / 6) -> int:
        """Flip each edge that faces angles of over pi in all, unless it bends by over `crease`."""
        if _size("crease", crease) > math.pi / 2:
            raise DataError(f"crease is an angle in radians, of at most pi / 2, not {crease!r}")
        return _flip_to_delaunay.each(self.edges, math.cos(crease))

    def data(self) -> io.MeshData:
        store, (vertex, _, tri) = self._store, self._schema
        blocks = {"triangle": store[tri.v].astype(np.int64)}
        return io.MeshData(
            points=store[vertex.pos].astype(np.float64),
            cells=blocks,
            point_data=numeric_fields(store, vertex, omit=("pos",)),
            cell_data=by_kind(numeric_fields(store, tri), blocks),
        )


def load(
    store: Store, schema: tuple[type[_Vs], type[_Es], type[_Cs]], path: Source
) -> EditableMesh[_Vs, _Es, _Cs]:
    """Read the triangles and the groups of a file, or of a `MeshData`."""
    with opened(path) as data:
        blocks = blocks_of(data.cells, len(data.points))
        tris = sole_kind(blocks, "triangle", "triangle")
        members = members_of(data.groups, blocks, len(data.points))
        mesh = EditableMesh(store, schema, data.points, tris)
    mesh.groups = {name: group.sets(mesh.vertices, mesh.tris) for name, group in members.items()}
    return mesh


def _refuse_oriented(schema: object) -> None:
    for relation in schema if isinstance(schema, tuple | list) else ():
        if isinstance(relation, type) and issubclass(relation, oriented.Edges):
            raise SchemaError(
                f"{relation.__name__} has oriented edges, which remeshing does not maintain. Edit "
                "a mesh of remesh's relations, and then give its data() to oriented.load"
            )


def _size(name: str, given: object) -> float:
    if not isinstance(given, int | float | np.integer | np.floating) or not given > 0:
        raise DataError(f"{name} is a number above 0, not {given!r}")
    return float(given)


def _check_winding(corners: Ids, count: int) -> None:
    codes = (corners * count + np.roll(corners, -1, axis=1)).ravel()
    if np.diff(np.sort(codes)).all():  # many times faster than the sort that names the triangles
        return
    order = np.argsort(codes, kind="stable")
    for i in np.flatnonzero(np.diff(codes[order]) == 0)[:1]:
        tail, head = divmod(codes[order[i]], count)
        raise DataError(
            f"triangles {order[i] // 3} and {order[i + 1] // 3} both run from point {tail} to "
            f"point {head}. All must wind the same way, with at most two on an edge"
        )
