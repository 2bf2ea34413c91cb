"""Detects a file that was truncated inside its last number.

Such a cut leaves all the counts right, and what remains is another valid number.
"""

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import Indices
from relalg.io._words import Words

WHOLE_OR_CUT = "Add a line break if the file is whole, or else export it again."


def check_last_index(
    words: Words, sizes: Indices, corners: Indices, points: int, *, largest: int = 0
) -> None:
    """Refuse a file whose last word, the last of `corners`, seems truncated.

    Many whole files lack the final line break too, so one is refused only if its last cell does not
    fit the others.

    `largest` is the highest number of a point, where the numbers may have gaps.
    """
    written = words[len(words) - 1]
    if not words.ends_abruptly or not written.lstrip("-").isdigit():
        return
    if not 0 < 10 * abs(int(written)) <= max(points, largest):
        return
    last, before = corners[-1], corners[: -sizes[-1]]
    cell = np.repeat(np.arange(len(sizes) - 1), sizes[:-1])
    neighbours = before[np.isin(cell, cell[before == last])]
    others = corners[-sizes[-1] : -1]
    if last not in others and np.isin(others, neighbours).any():
        return
    if not neighbours.size and len(np.unique(corners)) == points:
        return
    raise words.error(
        len(words) - 1,
        f"the file stops at {written} with no line break, so that index may be cut short.",
        WHOLE_OR_CUT,
    )


def check_last_tag(words: Words, tags: NDArray[np.float64]) -> None:
    """Refuse a file whose last word, the last of `tags`, is a new tag and a prefix of an
    old one."""
    written = words[len(words) - 1]
    if not words.ends_abruptly or tags[-1] in tags[:-1]:
        return
    if any(f"{tag:.0f}".startswith(written) for tag in np.unique(tags[:-1])):
        raise words.error(
            len(words) - 1,
            f"the file stops at {written} with no line break, so that number may be cut short.",
            WHOLE_OR_CUT,
        )
