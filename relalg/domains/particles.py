"""Particles in a grid. `Grid.sample` and `Grid.scatter` carry values between the two."""

from __future__ import annotations

from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    Float32,
    Real,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    Vec2,
    Vec3,
    clamp,
    field,
    io,
    kernel,
    stored,
)
from relalg.domains._checks import points_of
from relalg.domains._domain import numeric_fields, schema_of, store_of
from relalg.domains._pieces import SharedDomain, numeric_part
from relalg.domains._tables import add_tables, check_schema
from relalg.domains.grid import Cells2, Cells3, Grid

__all__ = ["Cloud", "Particles2", "Particles3"]

_C2 = TypeVar("_C2", bound=Cells2[Any], covariant=True)
_C3 = TypeVar("_C3", bound=Cells3[Any], covariant=True)
_S = TypeVar("_S", bound=Real, default=Float32)


class Particles2(Relation, Generic[_C2, _S]):
    @field
    def pos(self) -> Vec2[_S]:
        return stored()

    @field
    def cell(self) -> Row[_C2]:
        """The cell that held the particle at the last `Cloud.update`."""
        return stored()


class Particles3(Relation, Generic[_C3, _S]):
    @field
    def pos(self) -> Vec3[_S]:
        return stored()

    @field
    def cell(self) -> Row[_C3]:
        """The cell that held the particle at the last `Cloud.update`."""
        return stored()


_Ps = TypeVar("_Ps", bound=Particles2[Any, Any] | Particles3[Any, Any])


class Cloud(SharedDomain, Generic[_Ps]):
    """Adds a table of particles to the store of a grid, and calls `update`."""

    particles: Set[_Ps]

    def __init__(
        self, store: Store, relation: type[_Ps], grid: Grid[Any, Any, Any], points: ArrayLike
    ) -> None:
        if not isinstance(grid, Grid) or store_of(grid) is not store:
            raise SchemaError("particles need a Grid that is in the same store")
        axes = len(grid.shape)
        check_schema(store, (relation,), (Particles2 if axes == 2 else Particles3,))
        positions = points_of(points, axes)
        values: dict[Any, ArrayLike] = {relation.pos: positions, relation.cell: 0}
        add_tables(store, {relation: len(positions)}, values, uses={schema_of(grid)[0]: grid.shape})
        self._store, self._relation, self._grid = store, relation, grid
        self.particles = store.all(relation)
        self.update()

    def update(self) -> None:
        """Bring strays back into the grid, and find each particle's cell. This is one launch.

        A particle wraps round a periodic axis, and stops at a wall.
        """
        _settle(self.particles, self._grid)

    def data(self) -> io.MeshData:
        """Points, with no cells."""
        return io.MeshData(
            points=self._store[self._relation.pos].astype(np.float64),
            cells={},
            point_data=numeric_fields(self._store, self._relation, omit=("pos",)),
        )

    def piece(self) -> io.MeshData:
        store, relation = self._store, self._relation
        ids = store.owned(relation).ids()
        pos: Any = relation.pos
        return io.MeshData(
            points=store.read_part(pos, ids).astype(np.float64),
            cells={},
            point_data=numeric_part(store, relation, ids, ("pos",)),
            comm=store.comm,
        )


@kernel
def _settle(p: Any, grid: Any) -> None:
    inside = []
    for axis, x in enumerate(p.pos):
        low, size = grid.origin[axis], grid.shape[axis] * grid.spacing[axis]
        if grid.periodic[axis]:
            # Rounding would move a particle a little at each call, were it always wrapped.
            inside.append(x if low <= x < low + size else low + (x - low) % size)
        else:
            inside.append(clamp(x, low, low + size))
    p.pos = type(p.pos)(*inside)
    p.cell = grid.cell_at(p.pos)
