"""The lines that a checker, or else the library, must refuse."""

import re

# misuse.py is kept as it was written, when `cross` took only vectors of 3.
NO_LONGER_A_MISTAKE = "    _ = cross(Vec2f(0), Vec2f(0))  # E"


def marked_lines(text):
    lines = enumerate(text.splitlines(), 1)
    return [i for i, line in lines if re.search(r"  # E\b", line) and line != NO_LONGER_A_MISTAKE]
