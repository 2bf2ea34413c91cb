"""What the text files of Abaqus and Nastran have in common."""

import re
from pathlib import Path

import numpy as np

from relalg.io._cuts import check_last_index
from relalg.io._kinds import Indices
from relalg.io._words import EXPORT_AGAIN, Words, decode, load_text
from relalg.staging.errors import DataError


def expanded(
    path: Path, comment: re.Pattern[str], include: re.Pattern[str], within: tuple[Path, ...] = ()
) -> str:
    """A file less its comments, with each file that it includes in place of the group `file`.

    What the group `kept` matches stays before the included text.
    """
    if path.resolve() in within:
        raise DataError(f"{path}: the file includes itself. Remove that line.")

    def included(found: re.Match[str]) -> str:
        name = found["file"].replace("\n", "").strip(" \t\"'").replace("\\", "/")
        if not (file := path.parent / name).is_file():
            raise DataError(f"{path}: it includes {file}, which is missing. Put that file there.")
        text = expanded(file, comment, include, (*within, path.resolve()))
        return f"{found.groupdict().get('kept') or ''}\n{text}\n"

    return include.sub(included, comment.sub("", decode(load_text(path))))


def check_distinct(path: Path, labels: Indices, what: str) -> None:
    ordered = np.sort(labels)
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise DataError(f"{path}: {what} {repeated[0]} appears twice. {EXPORT_AGAIN}")


def check_last_cell(path: Path, blocks: list[Indices], labels: Indices) -> None:
    """Apply `check_last_index` to a file that stops, with no line break, at its last corner."""
    sizes = np.concatenate([np.full(*cells.shape) for cells in blocks])
    corners = np.concatenate([cells.ravel() for cells in blocks])
    words = Words(path, load_text(path).replace(b",", b" "))
    check_last_index(words, sizes, corners, len(labels), largest=int(labels.max()))
