"""What a checker knows of a domain: the tables whose fields `plot.field` can draw on it."""

from __future__ import annotations

from typing import Protocol, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from relalg.algebra.sets import Set
from relalg.io import MeshData
from relalg.typed.fields import Reads
from relalg.typed.relations import Relation

_P = TypeVar("_P", bound=Relation, covariant=True)
_C = TypeVar("_C", bound=Relation, covariant=True)
_D = TypeVar("_D", bound=Relation, covariant=True)
_R = TypeVar("_R", bound=Relation)
_S = TypeVar("_S", bound=Relation)

ValuesOn: TypeAlias = Reads[_R, object] | ArrayLike | None


class _Drawn(Protocol):
    def data(self) -> MeshData: ...


class OtherDomain(_Drawn, Protocol):
    """One whose tables are not known. relalg's own narrow `__format__`, so that they do not fit."""

    def __format__(self, spec: str, /) -> str: ...


class Particles(_Drawn, Protocol[_P]):
    @property
    def particles(self) -> Set[_P]: ...


class _Vertices(_Drawn, Protocol[_P]):
    @property
    def vertices(self) -> Set[_P]: ...


class _Tris(_Vertices[_P], Protocol[_P, _C]):
    @property
    def tris(self) -> Set[_C]: ...


class _Tets(_Vertices[_P], Protocol[_P, _C]):
    @property
    def tets(self) -> Set[_C]: ...


class _Hexes(_Vertices[_P], Protocol[_P, _C]):
    @property
    def hexes(self) -> Set[_C]: ...


class _Polygons(_Vertices[_P], Protocol[_P, _C]):
    @property
    def halfedges(self) -> object: ...
    @property
    def faces(self) -> Set[_C]: ...


class _Cells(_Vertices[_P], Protocol[_P, _C]):
    @property
    def cells(self) -> Set[_C]: ...


class Lattice(_Cells[_P, _C], Protocol[_P, _C, _D]):
    @property
    def duals(self) -> Set[_D]: ...


AnyMesh: TypeAlias = (
    _Tris[_R, _S] | _Tets[_R, _S] | _Hexes[_R, _S] | _Polygons[_R, _S] | _Cells[_R, _S]
)
