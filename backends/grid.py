"""How a grid's cells are addressed: by coordinates, by row id, and by position in storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.staging.analysis.stencils import Affine
from relalg.staging.ir.types import NO_ROW

Coordinates = Sequence[Any]
"""For each axis, a number or an array."""

SHORT_LINE = 128  # a shorter line is not padded
TINY_LINE = 8  # below this, a line is too short to have a vector to itself
ANY_PITCH = range(1, 1 << 31)
_PITCH_CLASSES = range(1, TINY_LINE), range(TINY_LINE, SHORT_LINE), range(SHORT_LINE, 1 << 31)


class GridAddressing:
    """Ids count the cells in C order. So do positions, but with each line along the last axis
    padded to `pitch`. That is a multiple of `block`, unless lines are short."""

    def __init__(self, shape: tuple[int, ...], periodic: tuple[bool, ...], block: int) -> None:
        self.shape, self.periodic = shape, periodic
        length = max(shape[-1], 1)
        self.pitch = length if length < SHORT_LINE else length + -length % block
        self.padded_shape = (*shape[:-1], self.pitch)
        self.capacity = math.prod(self.padded_shape)  # positions, padding included

    @property
    def pitch_class(self) -> range:
        """The pitches for which the CPU compiles the same loops as for this one."""
        if len(self.shape) == 1:
            return ANY_PITCH
        return next(pitches for pitches in _PITCH_CLASSES if self.pitch in pitches)

    def inside(self, coordinates: Coordinates) -> list[Any]:
        """Wrapped on each periodic axis, and clamped on the others."""
        axes = zip(coordinates, self.shape, self.periodic, strict=True)
        return [x % size if wraps else _clamped(x, 0, size - 1) for x, size, wraps in axes]

    def shortest(self, offset: Sequence[int]) -> tuple[int, ...]:
        """An offset that leads to the same cells, and is too small to overflow."""
        axes = zip(offset, self.shape, self.periodic, strict=True)
        return tuple(x % max(n, 1) if wraps else _clamped(x, -n, n) for x, n, wraps in axes)

    def id_of_cell(self, coordinates: Coordinates) -> Any:
        return _flattened(self.inside(coordinates), self.shape)

    def position_of_cell(self, coordinates: Coordinates) -> Any:
        return _flattened(self.inside(coordinates), self.padded_shape)

    def cell_with_id(self, ids: Any) -> Coordinates:
        return np.unravel_index(ids, self.shape)

    def cell_at(self, positions: Any) -> Coordinates:
        return np.unravel_index(positions, self.padded_shape)

    def ids_at(self, positions: NDArray[Any]) -> NDArray[Any]:
        """Row ids for positions. `NO_ROW` stays."""
        ids = positions - positions // self.pitch * (self.pitch - self.shape[-1])
        return np.where(positions < 0, NO_ROW, ids) if positions.min(initial=0) < 0 else ids

    def positions_of(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Positions for row ids. `NO_ROW` stays."""
        ids, length = ids.astype(np.int32, copy=False), self.shape[-1]
        return np.asarray(ids + np.maximum(ids, 0) // max(length, 1) * (self.pitch - length))

    def without_padding(self, stored: NDArray[Any]) -> NDArray[Any]:
        """An array by block and lane, as one of the grid's shape. It may be a view."""
        slots = stored.shape[:-2]
        lines = stored.reshape(*slots, -1)[..., : self.capacity]
        return lines.reshape(*slots, *self.padded_shape)[..., : self.shape[-1]]


def stepped(step: Affine, coordinates: Coordinates) -> list[Any]:
    """Where an affine step leads, before it is wrapped or clamped."""
    return [
        sum(k * x for k, x in zip(factors, coordinates, strict=True) if k) + offset
        for factors, offset in zip(step.matrix, step.offset, strict=True)
    ]


def _clamped(x: Any, low: int, high: int) -> Any:
    """Python's integers may be too large for NumPy."""
    return min(max(x, low), high) if isinstance(x, int) else np.clip(x, low, high)


def _flattened(coordinates: Coordinates, shape: Sequence[int]) -> Any:
    number: Any = 0
    for x, size in zip(coordinates, shape, strict=True):
        number = number * size + x
    return number
