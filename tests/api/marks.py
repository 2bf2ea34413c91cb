"""The lines that a checker, or else the library, must refuse."""

import re


def marked_lines(text):
    return [i for i, line in enumerate(text.splitlines(), 1) if re.search(r"  # E\b", line)]
