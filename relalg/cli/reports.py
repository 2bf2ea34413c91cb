"""What `relalg check` finds, with its place in the source, as text for editors or as JSON."""

from __future__ import annotations

import itertools
import json
import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from relalg.cli.sources import Source, relative
from relalg.cli.syntax import KINDS
from relalg.staging.source import Position

_QUOTE = re.compile(r"  (\S.*?):(\d+)(?:   |$)")  # as `Position.quote` writes it


class Status(Enum):
    """In rising order of precedence."""

    OK = "ok"
    UNCHECKED = "not checked"
    ERROR = "error"


class Place(NamedTuple):
    """Lines and columns count from 1, and columns count characters."""

    file: str
    line: int
    column: int

    @classmethod
    def of(cls, position: Position, offset: int | None = None) -> Place:
        """`offset` is in bytes, as Python gives it. By default, the line's text starts there."""
        text = linecache.getline(*position)
        if offset is None:
            return cls(*position, len(text) - len(text.lstrip()) + 1 if text.strip() else 1)
        return cls(*position, len(text.encode()[:offset].decode(errors="ignore")) + 1)


class Diagnostic(NamedTuple):
    place: Place
    severity: str  # error, warning or note
    message: str
    code: str | None = None  # the class of an exception or a warning
    notes: tuple[tuple[Place, str], ...] = ()


@dataclass
class Verdict:
    """On one relation, staged function, call or file."""

    place: Place
    name: str
    kind: str
    status: Status = Status.OK
    diagnostics: list[Diagnostic] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    """Those on which a function was checked."""

    def add(self, status: Status, *diagnostics: Diagnostic) -> Verdict:
        self.status = max(self.status, status, key=list(Status).index)
        self.diagnostics += [x for x in diagnostics if x not in self.diagnostics]
        return self

    def note(self, status: Status, detail: str) -> Verdict:
        """Say why it is not checked, or more of why it is ok."""
        first, *rest = f"{self.name} is {status.value}: {detail}".splitlines()
        notes = tuple((self.place, line.strip()) for line in rest)
        return self.add(status, Diagnostic(self.place, "note", first, None, notes))


def raised_at(error: BaseException | None) -> Iterator[Place]:
    """The expression that each frame was at, outermost first; then those of the error's cause."""
    while error is not None:
        traceback = error.__traceback__
        while traceback is not None:
            code = traceback.tb_frame.f_code
            spans = itertools.islice(code.co_positions(), traceback.tb_lasti // 2, None)
            yield Place.of(Position(code.co_filename, traceback.tb_lineno), next(spans)[2])
            traceback = traceback.tb_next
        error = error.__cause__ or error.__context__


def diagnose(error: Exception, default: Place, owns: Callable[[str], bool]) -> Diagnostic:
    """Place an error at the last line of the project's that it quotes. The rest become notes."""
    exact = {place[:2]: place for place in raised_at(error)}
    files = [default.file, *(file for file, _ in exact), *linecache.cache]
    first, *rest = str(error).splitlines() or [""]
    notes: list[tuple[Place | None, str]] = []
    for line in rest:
        match = _QUOTE.match(line)
        named = (x for x in files if match and Path(x).name == match[1])
        positions = (Position(file, int(match[2])) for file in named if match)
        if at := next((x for x in positions if line.startswith(x.quote())), None):
            notes.append((exact.get(at) or Place.of(at), line[len(at.quote()) :].strip()))
        else:
            notes.append((None, line))
    place = next((at for at, _ in reversed(notes) if at and owns(at.file)), default)
    kept = tuple(
        (at or place, text or linecache.getline(at.file, at.line).strip() if at else text)
        for at, text in notes
        if text or at not in (place, None)
    )
    return Diagnostic(place, "error", first, type(error).__name__, kept)


class Report:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._shown = {source.file: source.shown for source in sources}

    def text(self, verdicts: Sequence[Verdict], *, verbose: bool = False) -> str:
        lines = []
        for verdict in verdicts:
            if verbose and verdict.status is Status.OK and not verdict.diagnostics:
                tables = f" on {'; '.join(verdict.tables)}" if verdict.tables else ""
                lines.append(self._line(verdict.place, "note", f"{verdict.name} is ok{tables}"))
            for place, severity, message, code, notes in verdict.diagnostics:
                lines.append(
                    self._line(place, severity, f"{message} [{code}]" if code else message)
                )
                lines += [self._line(at, "note", text) for at, text in notes]
        return "\n".join([*lines, _summary(verdicts)])

    def json(self, verdicts: Sequence[Verdict]) -> str:
        counts = Counter(verdict.status for verdict in verdicts)
        diagnostics = [
            self._fields(place)
            | {"severity": severity, "message": message, "code": code, "name": verdict.name}
            | {"notes": [self._fields(at) | {"message": text} for at, text in notes]}
            for verdict in verdicts
            for place, severity, message, code, notes in verdict.diagnostics
        ]
        results = [
            self._fields(x.place)
            | {"name": x.name, "kind": x.kind, "status": x.status.value, "tables": x.tables}
            for x in verdicts
        ]
        summary = {status.value: counts[status] for status in Status}
        whole = {"diagnostics": diagnostics, "results": results, "summary": summary}
        return json.dumps(whole, indent=2)

    def _fields(self, place: Place) -> dict[str, Any]:
        file = Path(place.file).resolve()
        return place._asdict() | {"file": self._shown.get(file) or str(relative(file))}

    def _line(self, place: Place, severity: str, message: str) -> str:
        return "{file}:{line}:{column}: ".format(**self._fields(place)) + f"{severity}: {message}"


def _summary(verdicts: Sequence[Verdict]) -> str:
    if not verdicts:
        return "Nothing to check: importing makes no kernels and no relations."
    counts = Counter(verdict.status for verdict in verdicts)
    kinds = Counter(verdict.kind for verdict in verdicts)
    order = ("relation", *KINDS, "call", "file")
    parts = [f"{kinds[kind]} {kind}{'s' * (kinds[kind] != 1)}" for kind in order if kinds[kind]]
    total = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    return (
        f"{total}: {counts[Status.OK]} ok, {counts[Status.ERROR]} with errors, "
        f"{counts[Status.UNCHECKED]} not checked"
    )
