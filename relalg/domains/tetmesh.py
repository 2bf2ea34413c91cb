"""Tetrahedral meshes. Subclass the relations to add fields of your own."""

from __future__ import annotations

from typing import Any, Generic, TypeAlias

from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    Float32,
    Real,
    Relation,
    Row,
    Rows,
    Set,
    Store,
    Vec3,
    field,
    query,
    stored,
)
from relalg.domains import _boundaries
from relalg.domains._boundaries import Group
from relalg.domains._files import Groups, Source, opened
from relalg.domains._uniform import Cells, Edges, Schema, UniformMesh

__all__ = ["Edges", "Faces", "Group", "TetMesh", "Tets", "Vertices", "load"]

_T = TypeVar("_T")
_Four: TypeAlias = tuple[_T, _T, _T, _T]
_V = TypeVar("_V", bound=Relation, covariant=True)
_E = TypeVar("_E", bound=Edges[Relation], covariant=True)
_C = TypeVar("_C", bound="Tets[Relation, Edges[Relation]]", covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)


class Tets(Relation, Generic[_V, _E]):
    @field
    def v(self) -> _Four[Row[_V]]:
        return stored()

    @field
    def e(self) -> _Four[_Four[Row[_E]]]:
        """`e[i][j]` joins `v[i]` to `v[j]`. It is loaded only with `self_loops`."""
        return stored()


class Vertices(Relation, Generic[_E, _C, _S]):
    @query(lambda e: e.tail)
    def edges(self) -> Rows[_E]:
        return stored()

    @query(lambda t: t.v)
    def tets(self) -> Rows[_C]:
        return stored()

    @field
    def pos(self) -> Vec3[_S]:
        return stored()


class Faces(_boundaries.Faces[_C, _S], Generic[_V, _C, _S]):
    """The faces on the boundary, and any others that a group marks. A schema may leave it out."""

    @field
    def v(self) -> tuple[Row[_V], Row[_V], Row[_V]]:
        """Anticlockwise when seen from outside."""
        return stored()


_Cell: TypeAlias = Tets[Relation, Edges[Relation]]
_Vs = TypeVar("_Vs", bound=Vertices[Edges[Relation], _Cell, Real], covariant=True)
_Es = TypeVar("_Es", bound=Edges[Relation], covariant=True)
_Cs = TypeVar("_Cs", bound=_Cell, covariant=True)
_Fs = TypeVar("_Fs", bound=Faces[Relation, _Cell, Real], covariant=True, default=Any)


class TetMesh(UniformMesh[_Vs, _Es, _Cs, _Fs]):
    """Adds a mesh's tables to a store. Vertices and tets keep the order given."""

    _kind, _noun, _adjective = "tetra", "tet", "tetrahedral"
    _bases = Vertices, Edges, Tets, Faces
    tets: Set[_Cs]

    def __init__(
        self,
        store: Store,
        schema: Schema[_Vs, _Es, _Cs, _Fs],
        points: ArrayLike,
        tets: Cells,
        *,
        groups: Groups | None = None,
        self_loops: bool = False,
    ) -> None:
        self._check_schema(store, schema)
        self.tets = self._build(store, schema, points, tets, groups, self_loops)


def load(
    store: Store,
    schema: Schema[_Vs, _Es, _Cs, _Fs],
    path: Source,
    *,
    self_loops: bool = False,
) -> TetMesh[_Vs, _Es, _Cs, _Fs]:
    """Read the tets and the groups of a file, or of a `MeshData`."""
    with opened(path) as data:
        return TetMesh(
            store, schema, data.points, data.cells, groups=data.groups, self_loops=self_loops
        )
