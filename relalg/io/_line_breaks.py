"""Detects shifted rows of numbers, in formats that allow a line break between any two numbers."""

import numpy as np

from relalg.io._kinds import Indices
from relalg.io._words import Words


def seems_shifted(words: Words, bounds: Indices) -> bool:
    """Whether a file that gives each row a line has lost a number here and gained one there.

    That would shift all the rows between, and leave the count right. `bounds` has the word at which
    each row starts, and the one after the last. Rows that wrap or share lines throughout are sound.
    """
    rows, lines = bounds[:-1], words.line_starts(int(bounds[0]), int(bounds[-1]))
    if np.array_equal(rows, lines):
        return False
    if np.isin(lines, rows).sum() in (len(rows), len(lines)):
        return False
    lengths, widths = np.diff(lines, append=bounds[-1]), np.diff(bounds)
    if len(lines) == len(rows) and np.abs(lengths - widths).max() == 1:
        return True
    return 2 * int(np.isin(lengths, widths).sum()) > len(lines)
