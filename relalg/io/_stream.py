"""A cursor for formats that mix lines of keywords with arrays, which are either text or binary.

Every count is held against what is left of the file before anything is allocated.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import Indices
from relalg.io._words import EXPORT_AGAIN, Words, decode
from relalg.staging.errors import DataError

# The NumPy type that a binary file stores, with no byte order, and how many of them.
Column = tuple[str, int]
_WORD = re.compile(rb"\S{1,60}")


class Stream(ABC):
    """A position in a file. Positions count words in a text file, and bytes in a binary one."""

    at: int
    end: int
    line_at = 0
    """Where the last line that was read starts."""

    @abstractmethod
    def line(self) -> str:
        """The rest of this line, or else the next that is not blank. It is empty at the end."""

    @abstractmethod
    def peek(self) -> str:
        """The next word, in lower case, which is not passed over. It is empty at the end."""

    @abstractmethod
    def phrase(self, words: int) -> str:
        """The next words of a text file, wherever its lines break, or a binary file's next line."""

    @abstractmethod
    def skip_lines(self, count: int, what: str) -> None:
        """Pass over the lines after the one last read, blank ones included."""

    @abstractmethod
    def skip_paragraph(self) -> None:
        """Pass over all up to the next blank line."""

    @abstractmethod
    def size(self, dtype: str) -> int:
        """How many positions a number takes."""

    @abstractmethod
    def gather(self, at: Indices, dtype: str) -> NDArray[Any]:
        """The numbers at ascending positions."""

    @abstractmethod
    def error(self, at: int | None, fault: str, advice: str = EXPORT_AGAIN) -> DataError: ...

    def require(
        self, good: NDArray[np.bool_], at: Indices, values: NDArray[Any], fault: str
    ) -> None:
        """Raise at the first value that is not good. `{}` in `fault` quotes it."""
        if not good.all():
            bad = good.argmin()
            raise self.error(int(at.flat[bad]), fault.replace("{}", str(values.flat[bad])))

    def count(self, word: str, what: str) -> int:
        """A count that is written in the last line."""
        if not (word.isascii() and word.isdigit() and len(word) < 100):
            fault = f"the count of {what} must be a whole number, 0 or more, not {word[:60]!r}."
            raise self.error(self.line_at, fault)
        return int(word)

    def locate(self, count: int, columns: Sequence[Column], what: str) -> list[Indices]:
        """Pass over `count` records, and give each column's positions, of shape (count, width)."""
        stride = sum(self.size(dtype) * width for dtype, width in columns)
        if not 0 <= count <= self.end or self.at + count * stride > self.end or stride > self.end:
            raise self.too_many(count, what)
        starts = self.at + stride * np.arange(count)[:, None]
        self.at += count * stride
        positions = []
        for dtype, width in columns:
            positions.append(starts + self.size(dtype) * np.arange(width))
            starts = starts + self.size(dtype) * width
        return positions

    def too_many(self, count: int, what: str) -> DataError:
        return self.error(
            max(self.at - 1, 0),
            f"there is no room for {count} {what} here: the file is cut short or a count is wrong.",
        )

    def array(self, count: int, width: int, dtype: str, what: str) -> NDArray[Any]:
        return self.gather(self.locate(count, [(dtype, width)], what)[0], dtype)

    def integers(self, count: int, dtype: str, what: str) -> list[int]:
        return [int(value) for value in self.array(count, 1, dtype, what)[:, 0]]

    def coordinates(self, at: Indices, dtype: str) -> NDArray[np.float64]:
        values = self.gather(at, dtype)
        self.require(np.isfinite(values), at, values, "the coordinate {} is not finite.")
        return values.astype(np.float64, copy=False)


class TextStream(Stream):
    def __init__(self, words: Words) -> None:
        self.words = words
        self.at, self.end = 0, len(words)

    def line(self) -> str:
        if self.at == self.end:
            return ""
        lines = self.words.lines
        self.line_at, self.at = self.at, int(np.searchsorted(lines, lines[self.at], side="right"))
        return self.words.text(self.line_at, self.at)

    def peek(self) -> str:
        return self.words[self.at].lower() if self.at < self.end else ""

    def phrase(self, words: int) -> str:
        self.line_at, self.at = self.at, min(self.at + words, self.end)
        return self.words.text(self.line_at, self.at)

    def skip_lines(self, count: int, what: str) -> None:
        last = int(self.words.lines[self.at - 1]) + count
        if last > self.words.line_count:
            raise self.too_many(count, what)
        self.at = int(np.searchsorted(self.words.lines, last, side="right"))

    def skip_paragraph(self) -> None:
        lines = self.words.lines
        while self.at < self.end and lines[self.at] <= lines[self.at - 1] + 1:
            self.line()

    def size(self, dtype: str) -> int:
        return 1

    def gather(self, at: Indices, dtype: str) -> NDArray[Any]:
        """Text keeps all its digits, whatever type the file claims."""
        if dtype.startswith("f"):
            return self.words.numbers_at(at)
        return self.words.integers_at(at, "value")

    def array(self, count: int, width: int, dtype: str, what: str) -> NDArray[Any]:
        start = self.at
        (at,) = self.locate(count, [(dtype, width)], what)
        # Identifiers may use all 64 bits, which no index or count does.
        if dtype in ("i8", "u8") and "_" not in (text := self.words.text(start, self.at)):
            with suppress(ValueError, OverflowError):
                return np.array(text.split(), dtype).reshape(at.shape)
        return self.gather(at, dtype)

    def error(self, at: int | None, fault: str, advice: str = EXPORT_AGAIN) -> DataError:
        return self.words.error(None if at is None else min(at, self.end - 1), fault, advice)


class BinaryStream(Stream):
    def __init__(self, path: Path, data: bytes, byte_order: str) -> None:
        self._path, self._data, self._byte_order = path, data, byte_order
        self.at, self.end = 0, len(data)

    def line(self) -> str:
        while self.at < self.end:
            stop = self._data.find(b"\n", self.at) + 1 or self.end
            self.line_at, self.at = self.at, stop
            if text := self._data[self.line_at : stop].strip():
                return decode(text)
        return ""

    def peek(self) -> str:
        found = _WORD.search(self._data, self.at)
        return found[0].decode("latin-1").lower() if found else ""

    def phrase(self, words: int) -> str:
        return self.line()

    def skip_lines(self, count: int, what: str) -> None:
        for _ in range(count):
            if not (stop := self._data.find(b"\n", self.at) + 1):
                raise self.too_many(count, what)
            self.at = stop

    def skip_paragraph(self) -> None:
        self.at = self._data.find(b"\n\n", self.at - 1) + 1 or self.end

    def size(self, dtype: str) -> int:
        return np.dtype(dtype).itemsize

    def gather(self, at: Indices, dtype: str) -> NDArray[Any]:
        # Records are not aligned, so this view has a number at every byte.
        length = max(self.end + 1 - self.size(dtype), 0)
        view: NDArray[Any] = np.ndarray(length, self._byte_order + dtype, self._data, strides=1)
        return view[at].astype(dtype, copy=False)

    def error(self, at: int | None, fault: str, advice: str = EXPORT_AGAIN) -> DataError:
        where = "" if at is None else f" at byte {at},"
        return DataError(f"{self._path}:{where} {fault} {advice}")


def chain(lengths: Indices, count: int) -> Indices:
    """Where each of `count` records starts, and where the last ends, if a record that starts at
    position p is `lengths[p]` long. Records that do not fit end beyond `len(lengths)`.

    Each start depends on the one before. Pointer jumping finds all in a few passes.
    """
    beyond = len(lengths) + 1
    jump = np.where((lengths > 0) & (lengths < beyond), lengths, beyond) + np.arange(len(lengths))
    jump = np.append(np.minimum(jump, beyond), [beyond, beyond])
    starts = np.zeros(1, np.int64)
    while len(starts) <= count:
        starts = np.concatenate([starts, jump[starts]])
        jump = jump[jump]
    return starts[: count + 1]
