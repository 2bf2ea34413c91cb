"""Rows of numbers in a text file, and the checks that coordinates and indices must pass."""

import numpy as np
from numpy.typing import NDArray

from relalg.io._words import Words


class NumberTable:
    """The `rows` by `width` numbers from word `start` on, which the caller has found present."""

    def __init__(self, words: Words, start: int, rows: int, width: int) -> None:
        self._words = words
        self._start = start
        self.values = words.numbers(start, start + rows * width).reshape(rows, width)

    def require(self, good: NDArray[np.bool_], columns: slice, fault: str) -> None:
        """Raise at the first entry of `columns` that is not good. `{}` in `fault` quotes it."""
        if not good.all():
            row, column = divmod(int(good.argmin()), good.shape[1])
            at = self._start + row * self.values.shape[1] + columns.start + column
            raise self._words.error(at, fault.format(self._words[at]))

    def coordinates(self, columns: slice) -> NDArray[np.float64]:
        values = self.values[:, columns]
        self.require(np.isfinite(values), columns, "the coordinate {} is not finite.")
        return values.copy()

    def whole_numbers(self, columns: slice, what: str) -> NDArray[np.float64]:
        values = self.values[:, columns]
        whole = np.isfinite(values) & (values == np.floor(values))
        self.require(whole, columns, f"the {what} {{}} is not a whole number.")
        return values

    def indices(self, columns: slice, first: int, points: int) -> NDArray[np.int64]:
        """Indices from 0, of points that the file numbers from `first`."""
        values = self.whole_numbers(columns, "index") - first
        self.require(
            (values >= 0) & (values < points),
            columns,
            f"the index {{}} is out of range: points are numbered {first} to {first + points - 1}.",
        )
        return values.astype(np.int64)
