"""Triangle meshes. Subclass the three relations to add fields of your own."""

from __future__ import annotations

from typing import Any, Generic, TypeAlias

from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import Float32, Query, Real, Relation, Row, Set, Store, Vec3, field, stored
from relalg.domains._files import Source
from relalg.domains._tables import check_schema
from relalg.domains._uniform import Edges, UniformMesh, load_uniform

__all__ = ["Edges", "TriMesh", "Tris", "Vertices", "load"]

_T = TypeVar("_T")
_Three: TypeAlias = tuple[_T, _T, _T]
_V = TypeVar("_V", bound=Relation, covariant=True)
_E = TypeVar("_E", bound="Edges[Any]", covariant=True)
_C = TypeVar("_C", bound="Tris[Any, Any]", covariant=True)
_S = TypeVar("_S", bound=Real, default=Float32)


class Tris(Relation, Generic[_V, _E]):
    @field
    def v(self) -> _Three[Row[_V]]:
        return stored()

    @field
    def e(self) -> _Three[_Three[Row[_E]]]:
        """`e[i][j]` joins `v[i]` to `v[j]`. It is loaded only with `self_loops`."""
        return stored()


class Vertices(Relation, Generic[_E, _C, _S]):
    edges: Query[Vertices[_E, _C, _S], _E] = Query(lambda e: e.tail)
    tris: Query[Vertices[_E, _C, _S], _C] = Query(lambda t: t.v)

    @field
    def pos(self) -> Vec3[_S]:
        return stored()


_Vs = TypeVar("_Vs", bound=Vertices[Any, Any, Any])
_Es = TypeVar("_Es", bound=Edges[Any])
_Cs = TypeVar("_Cs", bound=Tris[Any, Any])


class TriMesh(UniformMesh[_Vs, _Es, _Cs]):
    """Adds a mesh's three tables to a store. Vertices and tris keep the order given."""

    _kind, _noun = "triangle", "triangle"
    tris: Set[_Cs]

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Es], type[_Cs]],
        points: ArrayLike,
        tris: ArrayLike,
        *,
        self_loops: bool = False,
    ) -> None:
        check_schema(store, schema, (Vertices, Edges, Tris))
        self.tris = self._build(store, schema, points, tris, self_loops)


def load(
    store: Store,
    schema: tuple[type[_Vs], type[_Es], type[_Cs]],
    path: Source,
    *,
    self_loops: bool = False,
) -> TriMesh[_Vs, _Es, _Cs]:
    """Read the tris and the groups of a file, or of a `MeshData`."""

    def make(points: ArrayLike, tris: ArrayLike) -> TriMesh[_Vs, _Es, _Cs]:
        return TriMesh(store, schema, points, tris, self_loops=self_loops)

    return load_uniform(path, "triangle", "triangle", make)
