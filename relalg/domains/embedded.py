"""A triangle surface that a tet mesh carries along. Its edges and triangles are trimesh's."""

from __future__ import annotations

from typing import Any, Generic, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Float32,
    Real,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    Vec4,
    field,
    kernel,
    stored,
)
from relalg.domains import tetmesh, trimesh
from relalg.domains._domain import schema_of, store_of
from relalg.domains._files import Groups, Source, opened
from relalg.domains._locating import locate_in_tets
from relalg.domains._uniform import Cells, Schema, UniformMesh
from relalg.domains.trimesh import Edges, Faces, Tris

__all__ = ["Edges", "Surface", "Tris", "Vertices", "load"]

_Edge: TypeAlias = Edges[Relation]
_Tri: TypeAlias = Tris[Relation, _Edge]
_Tet: TypeAlias = tetmesh.Tets[Relation, _Edge]
_Node: TypeAlias = tetmesh.Vertices[_Edge, _Tet, Real]
_Cage: TypeAlias = tetmesh.TetMesh[_Node, _Edge, _Tet, tetmesh.Faces[Relation, _Tet, Real]]
_F = TypeVar("_F", bound=Real)
_E = TypeVar("_E", bound=_Edge, covariant=True)
_C = TypeVar("_C", bound=_Tri, covariant=True)
_T = TypeVar("_T", bound=_Tet, covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)


class Vertices(trimesh.Vertices[_E, _C, _S], Generic[_E, _C, _T, _S]):
    @field
    def tet(self) -> Row[_T]:
        return stored()

    @field
    def weights(self) -> Vec4[_S]:
        """Barycentric: `weights[i]` is the share of `tet.v[i]`."""
        return stored()


_Face: TypeAlias = Faces[Relation, _Tri, Real]
_Carried: TypeAlias = Vertices[_Edge, _Tri, tetmesh.Tets[_Node, _Edge], _F]
_Vs = TypeVar("_Vs", bound=Vertices[_Edge, _Tri, _Tet, Real], covariant=True)
_Es = TypeVar("_Es", bound=_Edge, covariant=True)
_Cs = TypeVar("_Cs", bound=_Tri, covariant=True)
_Fs = TypeVar("_Fs", bound=_Face, covariant=True, default=Any)


class Surface(UniformMesh[_Vs, _Es, _Cs, _Fs]):
    """Adds a surface to the store of `cage`, and binds each vertex to the tet that holds it now.

    A vertex up to `reach` outside the cage is bound to the tet that it stands out of least.
    """

    _kind = _noun = _adjective = "triangle"
    _bases = Vertices, Edges, Tris, Faces
    tris: Set[_Cs]

    def __init__(
        self,
        store: Store,
        schema: Schema[_Vs, _Es, _Cs, _Fs],
        cage: _Cage,
        points: ArrayLike,
        tris: Cells,
        *,
        groups: Groups | None = None,
        reach: float = 0.0,
    ) -> None:
        self._check_schema(store, schema)
        if not isinstance(cage, tetmesh.TetMesh) or store_of(cage) is not store:
            raise SchemaError("a surface needs a TetMesh that is in the same store")
        if not isinstance(reach, int | float | np.number) or not 0 <= reach < np.inf:
            raise DataError(f"reach is a finite distance, not {reach!r}")
        vertex, (node, _, tet) = schema[0], schema_of(cage)
        positions, nodes = self._positions(points), store[node.pos]
        if not np.isfinite(nodes).all():
            raise DataError("the tet mesh has positions that are not finite")
        # A point on the cage's skin may have been rounded to either side of it.
        slack = float(8 * np.finfo(nodes.dtype).eps * np.abs(nodes).max(initial=0))
        corners = nodes.astype(np.float64)[store[tet.v]]
        tets, weights = locate_in_tets(positions, corners, reach + slack)
        bound: dict[Any, ArrayLike] = {vertex.tet: tets, vertex.weights: weights}
        self.tris = self._build(
            store, schema, positions, tris, groups, False, bound, {tet: len(corners)}
        )

    def update(self: Surface[_Carried[Real], _Edge, _Tri, _Face]) -> None:
        """Move the vertices to where their tets now put them. This is one launch."""
        _follow(self.vertices)


def load(
    store: Store,
    schema: Schema[_Vs, _Es, _Cs, _Fs],
    cage: _Cage,
    path: Source,
    *,
    reach: float = 0.0,
) -> Surface[_Vs, _Es, _Cs, _Fs]:
    """Read the triangles and the groups of a file, or of a `MeshData`."""
    with opened(path) as data:
        points, cells = data.points, data.cells
        return Surface(store, schema, cage, points, cells, groups=data.groups, reach=reach)


@kernel
def _follow(v: Row[_Carried[_F]]) -> None:
    scalar = type(v.weights[0])
    a, b, c, d = (v.weights[i] * v.tet.v[i].pos.astype(scalar) for i in range(4))
    v.pos = a + b + c + d
