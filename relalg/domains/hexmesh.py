"""Hexahedral meshes. Subclass the three relations to add fields of your own."""

from __future__ import annotations

from typing import Any, Generic, TypeAlias

from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import Float32, Query, Real, Relation, Row, Set, Store, Vec3, field, stored
from relalg.domains._files import Source
from relalg.domains._tables import check_schema
from relalg.domains._uniform import Edges, UniformMesh, load_uniform

__all__ = ["Edges", "HexMesh", "Hexes", "Vertices", "load"]

_T = TypeVar("_T")
_Eight: TypeAlias = tuple[_T, _T, _T, _T, _T, _T, _T, _T]
_V = TypeVar("_V", bound=Relation, covariant=True)
_E = TypeVar("_E", bound="Edges[Any]", covariant=True)
_C = TypeVar("_C", bound="Hexes[Any, Any]", covariant=True)
_S = TypeVar("_S", bound=Real, default=Float32)


class Hexes(Relation, Generic[_V, _E]):
    @field
    def v(self) -> _Eight[Row[_V]]:
        """Round one face, then round the opposite one in the same way, as in VTK."""
        return stored()

    @field
    def e(self) -> _Eight[_Eight[Row[_E]]]:
        """`e[i][j]` joins `v[i]` to `v[j]`. It is loaded only with `all_pairs`."""
        return stored()


class Vertices(Relation, Generic[_E, _C, _S]):
    edges: Query[Vertices[_E, _C, _S], _E] = Query(lambda e: e.tail)
    hexes: Query[Vertices[_E, _C, _S], _C] = Query(lambda h: h.v)

    @field
    def pos(self) -> Vec3[_S]:
        return stored()


_Vs = TypeVar("_Vs", bound=Vertices[Any, Any, Any])
_Es = TypeVar("_Es", bound=Edges[Any])
_Cs = TypeVar("_Cs", bound=Hexes[Any, Any])


class HexMesh(UniformMesh[_Vs, _Es, _Cs]):
    """Adds a mesh's three tables to a store. Vertices and hexes keep the order given.

    Edges run along the sides of hexes. With `all_pairs` they join any two corners of a hex, and
    each vertex to itself, so that a field on edges can hold a stiffness matrix.
    """

    _kind, _noun = "hexahedron", "hex"
    hexes: Set[_Cs]

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_Vs], type[_Es], type[_Cs]],
        points: ArrayLike,
        hexes: ArrayLike,
        *,
        all_pairs: bool = False,
    ) -> None:
        check_schema(store, schema, (Vertices, Edges, Hexes))
        self.hexes = self._build(store, schema, points, hexes, all_pairs)


def load(
    store: Store,
    schema: tuple[type[_Vs], type[_Es], type[_Cs]],
    path: Source,
    *,
    all_pairs: bool = False,
) -> HexMesh[_Vs, _Es, _Cs]:
    """Read the hexes and the groups of a file, or of a `MeshData`."""

    def make(points: ArrayLike, hexes: ArrayLike) -> HexMesh[_Vs, _Es, _Cs]:
        return HexMesh(store, schema, points, hexes, all_pairs=all_pairs)

    return load_uniform(path, "hexahedron", "hexahedral", make)
