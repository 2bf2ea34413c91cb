"""The geometry of searches on ranks: who owns a point, and the box in which a rank searches.

Points are arrays with a row for each axis, wrapped into the box round zero if there is a period.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.ids import Ids
from relalg.staging.ir.types import Register, Scalar
from relalg.storage.storage import Storage

Points: TypeAlias = NDArray[np.float64]
_VIEWS = 3  # of a periodic axis
_WIDEST = 0.47  # periods from a view's middle. A box that goes further takes the whole axis


class Regions:
    """Recursive coordinate bisection: gives some ranks equal shares of a sample of points."""

    def __init__(self, sample: Points, ranks: range) -> None:
        self._rank, self._halves = ranks.start, list[Regions]()
        if len(ranks) > 1 and sample.size:
            self._axis, middle = int(np.ptp(sample / 2, axis=1).argmax()), len(ranks) // 2
            along = sample[self._axis]
            self._cut = np.sort(along)[len(along) * middle // len(ranks)]
            is_lower = along < self._cut
            self._halves += (
                Regions(sample[:, is_lower], ranks[:middle]),
                Regions(sample[:, ~is_lower], ranks[middle:]),
            )

    def owners(self, points: Points) -> Ids:
        found = np.full(points.shape[1], self._rank)
        for half, test in zip(self._halves, (np.less, np.greater_equal), strict=False):
            chosen = np.flatnonzero(test(points[self._axis], self._cut))
            found[chosen] = half.owners(points[:, chosen])
        return found


class Bounds(Register):
    """The least and the greatest coordinate that an inspector has seen, in each view."""


class PointWindow:
    """The box of the points round which this rank may search.

    A box may cross a periodic axis's ends. So such an axis has several `views`, each counted from
    another origin, and only the one that has the box nearest its middle is limited.
    """

    def __init__(self, storage: Storage, real: Scalar, periods: Sequence[float | None]) -> None:
        self._storage, self._dtype, self.version = storage, real.dtype, 0
        self.views = [  # each an axis, an origin and a period
            (axis, k * (period or 0) / _VIEWS, period)
            for axis, period in enumerate(periods)
            for k in range(_VIEWS if period else 1)
        ]
        self._empty = np.tile([math.inf, -math.inf], (len(self.views), 1))
        slots, initial = (real,) * self._empty.size, tuple(self._empty.astype(real.dtype).flat)
        self.bounds = Bounds("the points searched round", slots, initial)
        self.limits = Register("the points that may be searched round", slots, initial)
        self.close()

    def _values(self, register: Register) -> NDArray[Any]:
        words = self._storage.register(register).data.view(self._dtype)
        return words[:: 8 // self._dtype.itemsize].reshape(-1, 2)

    def close(self) -> None:
        """Make it empty."""
        self._seen = self._box = self._values(self.limits)[:] = self._empty
        self.version += 1

    def start_inspection(self) -> None:
        self._values(self.bounds)[:] = self._empty

    @property
    def has_missed(self) -> bool:
        """Whether the inspector has seen a point outside."""
        low, high = self._values(self.bounds).T
        return bool(((low < self._box[:, 0]) | (high > self._box[:, 1])).any())

    def widen(self, margin: float, spare: float) -> None:
        """Grow to cover what the inspector has seen. The `limits` have more to `spare`, in case
        the kernel rounds otherwise. Every rank must call it, even one that has missed nothing."""
        self.version += 1
        if not self.has_missed:
            return
        (low, high), (least, most) = self._values(self.bounds).T, self._seen.T
        self._seen = np.stack([np.minimum(low, least), np.maximum(high, most)], axis=1)
        self._box = self._seen + np.array([-margin, margin])
        farthest = np.abs(self._box).max(axis=1) + spare
        for i, (axis, _, period) in enumerate(self.views):
            rivals = (k for k, view in enumerate(self.views) if view[0] == axis)
            is_best = i == min(rivals, key=farthest.__getitem__)
            if period and not (is_best and farthest[i] < _WIDEST * period):
                self._box[i] = -self._empty[i]
        with np.errstate(over="ignore"):
            self._values(self.limits)[:] = self._box + np.array([-spare, spare])

    def numbers(self) -> list[list[float]] | None:
        """The `limits`, as other ranks need them. None if it is empty."""
        return None if self._box is self._empty else self._values(self.limits).tolist()

    def near(self, limits: list[list[float]], points: Points, reach: float) -> Ids:
        """The indices of the points that are within reach of some rank's window."""
        found = np.flatnonzero(np.isfinite(points).all(axis=0))
        for (axis, origin, period), (low, high) in zip(self.views, limits, strict=True):
            x = points[axis, found]
            if not period:
                found = found[(x >= low - reach) & (x <= high + reach)]
            elif math.isfinite(low):
                found = found[(x - (origin + low - reach)) % period <= high - low + 2 * reach]
        return found
