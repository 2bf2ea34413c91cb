"""Particles in a grid. `Grid.sample` and `Grid.scatter` carry values between the two."""

from __future__ import annotations

from typing import Any, Generic, Literal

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
    Vec,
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
from relalg.domains.grid import Cells2, Cells3, CellsN, Grid, GridIn

__all__ = ["Cloud", "Particles2", "Particles3", "ParticlesN"]

_D = TypeVar("_D", bound=int)
_F = TypeVar("_F", bound=Real)
_C = TypeVar("_C", bound=CellsN[int, Real], covariant=True)
_C2 = TypeVar("_C2", bound=Cells2[Real], covariant=True)
_C3 = TypeVar("_C3", bound=Cells3[Real], covariant=True)
_N = TypeVar("_N", bound=int, covariant=True)
_S = TypeVar("_S", bound=Real, covariant=True, default=Float32)


class ParticlesN(Relation, Generic[_C, _N, _S]):
    """The base of the two below, for code that takes either."""

    @field
    def pos(self) -> Vec[_N, _S]:
        return stored()

    @field
    def cell(self) -> Row[_C]:
        """The cell that held the particle at the last `Cloud.update`."""
        return stored()


class Particles2(ParticlesN[_C2, Literal[2], _S], Generic[_C2, _S]):
    pass


class Particles3(ParticlesN[_C3, Literal[3], _S], Generic[_C3, _S]):
    pass


_Ps = TypeVar("_Ps", bound=ParticlesN[CellsN[int, Real], int, Real], covariant=True)


class Cloud(SharedDomain, Generic[_Ps]):
    """Adds a table of particles to the store of a grid, and calls `update`."""

    particles: Set[_Ps]

    def __init__(
        self, store: Store, relation: type[_Ps], grid: GridIn[int], points: ArrayLike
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
        return io.MeshData(
            points=store.read_part(relation.pos, ids).astype(np.float64),
            cells={},
            point_data=numeric_part(store, relation, ids, ("pos",)),
            comm=store.comm,
        )


@kernel
def _settle(p: Row[ParticlesN[CellsN[_D, Real], _D, _F]], grid: GridIn[_D]) -> None:
    inside: list[_F] = []
    for axis, x in enumerate(p.pos):
        low, size = grid.origin[axis], grid.shape[axis] * grid.spacing[axis]
        if grid.periodic[axis]:
            # Rounding would move a particle a little at each call, were it always wrapped.
            inside.append(x if low <= x < low + size else low + (x - low) % size)
        else:
            inside.append(clamp(x, low, low + size))
    p.pos = type(p.pos)(*inside)
    p.cell = grid.cell_at(p.pos)
