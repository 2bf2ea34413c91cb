"""Tokenises a text file into arrays of words and their lines, and parses numbers in bulk."""

import codecs
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import DataError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# Old Windows compilers print infinity as 1.#INF, which must not pass as 1. and a comment.
_COMMENT = re.compile(rb"#(?!(?<=1\.#)(?:IN[FD]|[QS]NAN))[^\n]*")
_STRING = re.compile(rb'"[^"\n]*"')
_IS_SPACE = bytes(byte in b" \t\n\v\f" for byte in range(256))
# Fortran writes 1D-3. Python's float() takes 1_0 for 10, so the underscore is spoilt.
_TO_PYTHON = bytes.maketrans(b"Dd_", b"ee?")
_NOT_FINITE = re.compile(rb"1\.#(?:(INF)|IND|[QS]NAN)0*(?:e\+0+)?|nan\(\w*\)")
_CONTINUATION = re.compile(rb"\\[ \t]*\n")
# Large files are worked through in batches, since fresh memory costs more than the arithmetic.
_BATCH = 1 << 15
_MOST_DIGITS = 15  # what a float holds exactly
EXPORT_AGAIN = "Mend the file or export it again."


class Words:
    """The words of a file, less its `#` comments. Methods take a word's position among them.

    A format with other comments or separators gives the `text` that it has prepared, which must
    keep the file's line breaks. With `continued`, a backslash joins a line to the next.
    """

    def __init__(self, path: Path, text: bytes | None = None, *, continued: bool = False) -> None:
        self.path = path
        if text is None:
            text = without_comments(load_text(path))
            # A quoted string is one word, so that nothing inside it passes for a keyword.
            text = _STRING.sub(lambda string: b"_".join(string[0].split()), text)
        self._continued = continued and b"\\" in text
        if self._continued:
            text = _CONTINUATION.sub(b"\f", text.replace(b"\f", b" "))
        self._text = text
        self._characters = np.frombuffer(text, np.uint8)
        self._starts, self._stops, self.lines = _find_words(text)
        if not len(self):
            raise self.error(None, "the file is empty, or holds only comments.")
        self.initials = self._characters[self._starts]
        self.ends_abruptly = bool(self._stops[-1] == len(self._text))
        """Whether nothing at all follows the last word, which may therefore be incomplete."""

    def __len__(self) -> int:
        return len(self._starts)

    @cached_property
    def line_count(self) -> int:
        return self._text.count(b"\n") + (not self._text.endswith(b"\n"))

    def __getitem__(self, at: int) -> str:
        """A word for comparing or quoting, shortened if it is absurdly long."""
        word = self._text[self._starts[at] : self._stops[at]]
        return word[:60].decode(errors="replace") + ("..." if len(word) > 60 else "")

    def text(self, start: int, stop: int) -> str:
        """A range of words in full, as for a name."""
        if start >= stop:
            return ""
        return decode(self._text[self._starts[start] : self._stops[stop - 1]])

    def are(self, at: NDArray[np.intp], keyword: str) -> NDArray[np.bool_]:
        """Which of these words are the keyword, in either case."""
        starts = self._starts[at]
        same: NDArray[np.bool_] = self._stops[at] - starts == len(keyword)
        for offset, letter in enumerate(keyword.encode()):
            same &= self._characters.take(starts + offset, mode="clip") | 0x20 == letter | 0x20
        return same

    def error(self, at: int | None, fault: str, advice: str = EXPORT_AGAIN) -> DataError:
        if at is None:
            return DataError(f"{self.path}: {fault} {advice}")
        joined = self._text.count(b"\f", 0, self._starts[at]) if self._continued else 0
        return DataError(f"{self.path}:{self.lines[at] + joined}: {fault} {advice}")

    def line_starts(self, start: int, stop: int) -> NDArray[np.intp]:
        """The position of the first word of each line in a range."""
        lines = self.lines[start:stop]
        is_first = np.ones(len(lines), np.bool_)
        is_first[1:] = lines[1:] != lines[:-1]
        return start + np.flatnonzero(is_first)

    def rows(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The first word and the count of words of each line that has any."""
        starts = self.line_starts(0, len(self))
        return starts, np.diff(starts, append=len(self))

    def require(self, good: NDArray[np.bool_], at: NDArray[np.intp], fault: str) -> None:
        """Raise at the first of these words that is not good. `{}` in `fault` quotes it."""
        if not good.all():
            bad = int(at.flat[good.argmin()])
            cut = " The file seems cut short." if self.is_in_unfinished_line(bad) else ""
            raise self.error(bad, fault.replace("{}", self[bad]) + cut)

    def is_in_unfinished_line(self, at: int) -> bool:
        return self._text.find(b"\n", self._starts[at]) < 0

    def numbers(self, start: int, stop: int) -> NDArray[np.float64]:
        if start == stop:
            return np.empty(0)
        return self._parse(self._text[self._starts[start] : self._stops[stop - 1]], start, None)

    def numbers_at(self, at: NDArray[np.intp]) -> NDArray[np.float64]:
        """The numbers at ascending positions, in the shape of `at`."""
        values = np.empty(at.size)
        for batch in _batches(at.size):
            values[batch] = self._numbers_at(at.flat[batch])
        return values.reshape(at.shape)

    def _numbers_at(self, at: NDArray[np.intp]) -> NDArray[np.float64]:
        first, last = int(at[0]), int(at[-1])
        wanted = np.zeros(last + 1 - first, np.bool_)
        wanted[at - first] = True
        spans = np.diff(self._starts[first : last + 1], append=self._stops[last])
        characters = self._characters[self._starts[first] : self._stops[last]]
        text = characters[np.repeat(wanted, spans)].tobytes()
        return self._parse(text, 0, at)

    def _parse(self, text: bytes, start: int, at: NDArray[np.intp] | None) -> NDArray[np.float64]:
        words = number_words(text)
        try:
            return np.array(words, dtype=np.float64)
        except ValueError:
            bad = next(i for i, word in enumerate(words) if not _is_number(word))
        bad = start + bad if at is None else int(at.flat[bad])
        advice = EXPORT_AGAIN
        if "," in self[bad] or ";" in self[bad]:
            advice = "Put spaces between numbers, and write decimals with a point."
        raise self.error(bad, f"{self[bad]!r} is not a number.", advice)

    def coordinates_at(self, at: NDArray[np.intp]) -> NDArray[np.float64]:
        values = self.numbers_at(at)
        self.require(np.isfinite(values), at, "the coordinate {} is not finite.")
        return values

    def integers_at(
        self, at: NDArray[np.intp], what: str, *, before_slash: bool = False
    ) -> NDArray[np.int64]:
        """The whole numbers at ascending positions, read a column of digits at a time."""
        values, flat = np.empty(at.size, np.int64), at.ravel()
        for batch in _batches(at.size):
            values[batch] = self._integers_at(flat[batch], what, before_slash)
        return values.reshape(at.shape)

    def _integers_at(
        self, flat: NDArray[np.intp], what: str, before_slash: bool
    ) -> NDArray[np.int64]:
        stops = self._stops[flat]
        negative = self.initials[flat] == ord("-")
        cursor = self._starts[flat].astype(np.intp) + (negative | (self.initials[flat] == ord("+")))
        values = np.zeros(len(flat), np.int64)
        plain = self._characters.take(cursor, mode="clip") - ord("0") < 10
        for _ in range(_MOST_DIGITS):
            digits = self._characters.take(cursor, mode="clip") - ord("0")
            is_digit = (digits < 10) & (cursor < stops)
            if not is_digit.any():
                break
            values *= is_digit * np.uint8(9) + np.uint8(1)
            values += digits * is_digit
            cursor += is_digit
        np.negative(values, out=values, where=negative)
        ended = cursor == stops
        if before_slash:
            ended |= self._characters.take(cursor, mode="clip") == ord("/")
        if (odd := np.flatnonzero(~(plain & ended))).size:  # such as 3.0 or 1e3
            numbers = self.numbers_at(flat[odd])
            whole = numbers == np.floor(numbers)
            self.require(whole, flat[odd], f"the {what} {{}} is not a whole number.")
            fits = np.abs(numbers) < 10.0**_MOST_DIGITS
            self.require(fits, flat[odd], f"the {what} {{}} is out of range.")
            values[odd] = numbers
        return values

    def indices_at(self, at: NDArray[np.intp], usual: int, points: int) -> NDArray[np.int64]:
        """Indices from 0, in a format that usually numbers points from `usual`."""
        values = self.integers_at(at, "index")
        first = first_index(values, usual, points)
        self.require((values >= first) & (values < first + points), at, bad_index(first, points))
        return values - first

    def count(self, at: int, what: str) -> int:
        value = float(self.numbers(at, at + 1)[0])
        if value < 0 or not value.is_integer():
            raise self.error(at, f"{what} must be a whole number, 0 or more, not {self[at]}.")
        return int(value)


def number_words(text: bytes) -> list[bytes]:
    """Numbers as C and Fortran print them, spelt for Python."""
    if b"(" in text or b"#" in text:
        text = _NOT_FINITE.sub(lambda found: b"inf" if found[1] else b"nan", text)
    return text.translate(_TO_PYTHON).split()


def _batches(count: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, count, _BATCH))


def _find_words(text: bytes) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Where each word starts and stops, and its line."""
    dtype = np.int32 if len(text) < 2**30 else np.int64
    none = np.empty(0, dtype)
    starts, stops, lines = [none], [none], [none]
    start, line = 0, 1
    while start < len(text):
        stop = text.find(b"\n", start + 8 * _BATCH) + 1 or len(text)
        part = b" %b " % text[start:stop]
        is_space = np.frombuffer(part.translate(_IS_SPACE), np.bool_)
        edges = np.flatnonzero(is_space[1:] != is_space[:-1])
        breaks = np.flatnonzero(np.frombuffer(part, np.uint8)[1:] == ord("\n"))
        counts = np.diff(np.searchsorted(edges[::2], breaks), prepend=0, append=len(edges) // 2)
        starts.append((start + edges[::2]).astype(dtype))
        stops.append((start + edges[1::2]).astype(dtype))
        lines.append(np.repeat(np.arange(line, line + len(counts), dtype=dtype), counts))
        start, line = stop, line + len(breaks)
    return np.concatenate(starts), np.concatenate(stops), np.concatenate(lines)


def load_text(path: Path) -> bytes:
    return as_text(path, path.read_bytes())


def as_text(path: Path, text: bytes) -> bytes:
    """A text file's bytes with no byte-order mark, and lines that end in a line feed."""
    for encoding, marks in _WIDE_ENCODINGS.items():
        if text.startswith(marks):
            text = text.decode(encoding, errors="replace").encode()
            break
    if b"\0" in text:
        raise DataError(f"{path}: the file is binary or damaged. Export it as ASCII text.")
    text = text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")  # DOS's end-of-file mark
    if not text.isascii():
        text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def is_wide_text(data: bytes) -> bool:
    return any(data.startswith(marks) for marks in _WIDE_ENCODINGS.values())


def without_comments(text: bytes) -> bytes:
    return _COMMENT.sub(b" ", text) if b"#" in text else text


def decode(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("cp1252", errors="replace")


def first_index(indices: NDArray[np.int64], usual: int, points: int) -> int:
    """Decide whether a file numbers its points from 0 or from 1.

    A lone stray index is more likely damage than the unusual way of numbering, so that is believed
    only where the indices span exactly the points.
    """
    other = 1 - usual
    spans = indices.size and (indices.min(), indices.max()) == (other, other + points - 1)
    return other if spans else usual


def bad_index(first: int, points: int) -> str:
    return f"the index {{}} is out of range: points are numbered {first} to {first + points - 1}."


def _is_number(word: bytes) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
