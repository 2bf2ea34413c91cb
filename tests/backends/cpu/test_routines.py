"""The native loops over keys, against NumPy."""

from __future__ import annotations

import numpy as np

from relalg.backends.cpu.runtime import routines
from relalg.backends.memory import BLOCK, SliceForm


def test_slices_are_as_deep_as_their_most_held_keys():
    degrees = np.random.default_rng(0).integers(0, 9, 5 * BLOCK).astype(np.int32)
    degrees[BLOCK : 2 * BLOCK] = 0
    expected, cursors = np.r_[0, degrees.reshape(-1, BLOCK).max(axis=1).cumsum()], degrees.copy()
    assert routines.sliced_cost(cursors, SliceForm.PLAIN) == expected[-1] * BLOCK
    assert np.array_equal(cursors, degrees)
    assert np.array_equal(routines.lay_out_slices(cursors, SliceForm.PLAIN), expected)
    assert np.array_equal(cursors, (expected[:-1, None] * BLOCK + np.arange(BLOCK)).ravel())


def test_a_row_counts_once_for_a_key():
    keys = np.array([[2, 0, -1, 1], [2, 1, -1, 0]], np.int32)
    assert routines.count(list(keys), 3).tolist() == [2, 2, 1]
    cursors, rows = np.array([0, 2, 4], np.int32), np.zeros(5, np.int32)
    routines.distribute(list(keys), cursors, 1, rows)
    assert rows.tolist() == [1, 3, 1, 3, 0]
