"""The table of a uniform mesh's outer and marked faces, and the groups that hold its rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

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
    Vec3,
    field,
    stored,
)
from relalg.domains import _domain, _volumes
from relalg.domains._checks import first
from relalg.domains._faces import matching, turned
from relalg.domains._files import Members
from relalg.domains._shapes import Ids, facets_of, numbered, of_dimension, shape_of
from relalg.domains._volumes import Reals

_V = TypeVar("_V", bound=Relation, covariant=True)
_C = TypeVar("_C", bound=Relation, covariant=True)
_F = TypeVar("_F", bound=Relation, covariant=True, default=Any)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)


class Faces(Relation, Generic[_C, _S]):
    @field
    def inside(self) -> Row[_C]:
        """The face's cell, or of its two the one with the lower id."""
        return stored()

    @field
    def outside(self) -> Row[_C] | None:
        """None on the boundary."""
        return stored()

    @field
    def area(self) -> _S:
        return stored()

    @field
    def normal(self) -> Vec3[_S]:
        """Of length one, and pointing away from `inside`."""
        return stored()

    @field
    def center(self) -> Vec3[_S]:
        return stored()


class MayLackFaces:
    def __dir__(self) -> list[str]:
        """A loop over the attributes must not meet one that raises."""
        return [x for x in super().__dir__() if not x.endswith("faces") or hasattr(self, x)]


@dataclass(frozen=True, repr=False, eq=False)
class Group(MayLackFaces, _domain.Group[_V, _C], Generic[_V, _C, _F]):
    """A named part of a mesh of triangles, tets or hexes."""

    _faces: Set[_F] | None = None

    @property
    def faces(self) -> Set[_F]:
        """Those that its markers lie on, if the schema has `Faces`."""
        return required(self._faces)


class _NoFacesError(SchemaError, AttributeError):
    """An AttributeError too, so that `hasattr` tells whether a mesh or a group has faces."""


def required(faces: Set[_F] | None) -> Set[_F]:
    if faces is None:
        raise _NoFacesError(
            "this mesh has no table of faces. Subclass its module's Faces, and give that class as "
            "the fourth of the schema"
        )
    return faces


class Facets:
    """The facets of all cells, where two that have the same corners share a number."""

    def __init__(self, kind: str, cells: Ids) -> None:
        self._kind, self._cells, self._shape = kind, cells, shape_of(kind)
        self._corners, self._cell = facets_of({kind: cells}, len(self._shape.facets[0]))
        self._numbers, self._firsts = numbered(self._corners)
        self._is_outer = np.bincount(self._numbers) == 1

    def outer_corners(self) -> Ids:
        corners: Ids = self._corners[self._firsts[self._is_outer]]
        return corners

    def table(
        self, face: Any, points: Reals, groups: Mapping[str, Members]
    ) -> tuple[dict[Any, Any], dict[str, Ids]]:
        """The values of the fields of `face`, and each group's rows."""
        dimension, distinct = self._shape.dimension, self._corners[self._firsts]
        marked = {}
        for name, group in groups.items():
            markers = [*of_dimension(group.markers, dimension - 1).values()]
            marked[name] = np.flatnonzero(matching(distinct, markers, f"a marker in {name!r}"))
        kept = np.unique(np.concatenate([np.flatnonzero(self._is_outer), *marked.values()]))
        last = np.zeros(len(distinct), np.int64)
        np.maximum.at(last, self._numbers, self._cell)
        values = self._measured(face, points, self._firsts[kept])
        values[face.outside] = np.where(self._is_outer, -1, last)[kept]
        return values, {name: np.searchsorted(kept, rows) for name, rows in marked.items()}

    def _measured(self, face: Any, points: Reals, facets: Ids) -> dict[Any, ArrayLike]:
        inside, is_solid = self._cell[facets], self._shape.dimension == 3
        # Only the cells that have one of these facets are measured, once for each.
        theirs = facets_of({self._kind: self._cells[inside]}, self._corners.shape[1])
        geometry = (_volumes.of_solids if is_solid else _volumes.of_polygons)(points, *theirs)
        if (bad := first(geometry.volumes == 0)) is not None:
            raise DataError(
                f"cell {inside[bad]} has no {'volume' if is_solid else 'area'}, so its faces have "
                "no outward side. Mend the mesh, or leave Faces out of the schema"
            )
        each = len(self._shape.facets)
        at = each * np.arange(len(facets)) + facets % each
        return {
            face.v: turned(self._corners[facets], geometry.reversed),
            face.inside: inside,
            face.area: _volumes.lengths(geometry.facet_vectors[at]),
            face.normal: _volumes.unit(geometry.facet_vectors[at]),
            face.center: geometry.facet_centers[at],
        }
