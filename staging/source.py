"""Positions in the user's source, and which code counts as the user's."""

from __future__ import annotations

import bisect
import functools
import inspect
import linecache
import sys
from pathlib import Path, PurePath
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import NamedTuple

from relalg.staging.notebooks import cell_name

# These parts of the package use the public API alone, and are staged like anybody's code.
_CLIENTS = ("relalg.domains.", "relalg.demos.", "relalg.solvers", "relalg.integrators")
_STANDARD_LIBRARY = str(Path(inspect.__file__).parent)
_FOREIGN = ("numpy", "scipy", "typing_extensions")
RUNTIME = "__relalg__"  # the name by which rewritten code calls the library
_FAR_OFFSET = 4096  # in bytecode. `f_lineno` reads the table of lines from its start each time


class Position(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{cell_name(self.file) or PurePath(self.file).name}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def quote(self) -> str:
        return f"  {self}   {self.text}".rstrip()


NOWHERE = Position("<relalg>", 0)


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    """Whether a module is relalg's own machinery."""
    return module.partition(".")[0] == "relalg" and not module.startswith(_CLIENTS)


def derives_from_library(cls: type[object]) -> bool:
    """Whether a class is relalg's, or a subclass of one that is."""
    return any(is_library(base.__module__) for base in cls.__mro__)


def is_users(module: object) -> bool:
    """Whether code from the module with this name is rewritten."""
    if not isinstance(module, str):
        return True
    top = module.partition(".")[0]
    if is_library(module) or top in _FOREIGN:
        return False
    if top not in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(top), "__file__", None)  # a user's own random.py is theirs
    return file is not None and not file.startswith(_STANDARD_LIBRARY)


def home(function: FunctionType) -> str:
    """The name of the module that a function was defined in."""
    return str(function.__globals__.get("__name__"))


def _is_users(frame: FrameType) -> bool:
    return _has_users_frames(frame.f_globals.get("__name__") or "")


@functools.lru_cache(maxsize=1024)  # each operation's position asks this of several frames
def _has_users_frames(module: str) -> bool:
    return not is_library(module) and module != "contextlib" and module[:8] != "IPython."


def user_frame() -> FrameType | None:
    """The innermost running frame of the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _has_users_frames(frame.f_globals.get("__name__") or ""):
        frame = frame.f_back
    return frame


def here() -> Position:
    if (frame := user_frame()) is None:
        return NOWHERE
    code = frame.f_code
    if frame.f_lasti < _FAR_OFFSET:
        return Position(code.co_filename, frame.f_lineno)
    starts, lines = _line_table(_Identity(code))
    return Position(code.co_filename, lines[bisect.bisect(starts, frame.f_lasti) - 1])


class _Identity:
    """A code object as a cache's key. Its own hash takes time in proportion to its size."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.code is self.code


@functools.lru_cache(maxsize=16)
def _line_table(key: _Identity) -> tuple[list[int], list[int]]:
    """The offset at which each stretch of bytecode starts, and its line."""
    stretches = [(start, line) for start, _, line in key.code.co_lines() if line is not None]
    return [start for start, _ in stretches], [line for _, line in stretches]


def defined_at(function: object) -> Position:
    code = getattr(function, "__code__", None)
    return Position(code.co_filename, code.co_firstlineno) if code else here()


def user_depth() -> int:
    """The `stacklevel` at which a warning from the caller points at the user's line."""
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None and not _is_users(frame):
        frame, depth = frame.f_back, depth + 1
    return depth


def positions(traceback: TracebackType | None) -> list[Position]:
    """The user's lines in a traceback, outermost first."""
    found: list[Position] = []
    while traceback is not None:
        position = Position(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno)
        if _is_users(traceback.tb_frame) and position not in found:
            found.append(position)
        traceback = traceback.tb_next
    return found
