"""Names the library's code as it runs in this process, for the keys of what is cached on disk.

A result that the library derives, such as a lowered program, may be reused only by the same code.
A version number would not tell that in an editable install, or once something has been patched.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import FunctionType
from typing import Any

import numpy as np

from relalg.staging import IMPORTED_NS, cache

_FLOORS = ("staging", "backends")  # they import no other part of the library
_CLOCK_NS = 2_000_000_000  # the coarsest clock of a file system
_NOT_OF_CODE = ("RELALG_CACHE_DIR", "RELALG_THREADS", "RELALG_VERIFY_IR")


class CodeVersion:
    """The version of the code that derives one kind of result.

    Any edited file of the two floors makes a new version. Patches are looked for only in the
    modules whose names start with one of `packages`.
    """

    def __init__(self, *packages: str) -> None:
        self._packages, self._watched = packages, set[str]()
        self._namespaces: list[tuple[Mapping[Any, Any], list[Any]]] = []  # and their first values
        self._views: list[Iterable[Any]] = []  # of their values now
        self._unpatched: list[Any] = []  # what those showed when they were last looked through

    def watch(self) -> None:
        """Note what the modules imported so far define, so that a later patch can be seen."""
        for name in list(sys.modules):
            if name.startswith(self._packages) and name not in self._watched:
                self._watched.add(name)
                for namespace in _namespaces_of(name):
                    self._namespaces.append((namespace, values := [*namespace.values()]))
                    self._views.append(namespace.values())
                    self._unpatched += values
        _files.cache_clear()  # these modules may have been edited since the earlier ones were read

    def key(self) -> str | None:
        """None if the cache is off, or if the files do not describe the code that runs."""
        if cache.directory() is None or (files := _files()) is None or self._is_patched():
            return None
        names = sorted(name for name in os.environ if name.startswith("RELALG_"))
        switches = [(name, os.environ.get(name)) for name in names if name not in _NOT_OF_CODE]
        return repr((files, switches, sys.version, sys.flags.optimize, np.__version__))

    def _is_patched(self) -> bool:
        now = [*chain.from_iterable(self._views)]
        with contextlib.suppress(Exception):  # a patch may be an array, which `==` does not settle
            if now == self._unpatched:
                return False
        if any(_differs(namespace, values) for namespace, values in self._namespaces):
            return True
        self._unpatched = now
        return False


def _namespaces_of(module: str) -> Iterator[Mapping[Any, Any]]:
    """A module's names, its classes' and its tables, which are named in capitals."""
    names = vars(sys.modules[module])
    yield names
    for name, value in names.items():
        if isinstance(value, type) and value.__module__ == module:
            yield vars(value)
        elif type(value) is dict and name.isupper():
            yield value


def _differs(namespace: Mapping[Any, Any], first: list[Any]) -> bool:
    now = [*namespace.values()]
    # A name that starts as None is a module's state, and not its code.
    if any(new is not old and old is not None for new, old in zip(now, first, strict=False)):
        return True
    # Python adds names of its own, and caches grow, but a new method may override one.
    is_class = not isinstance(namespace, dict)
    return len(now) < len(first) or (is_class and FunctionType in map(type, now[len(first) :]))


@functools.cache
def _files() -> str | None:
    """A digest of each source file's status, unless one may have changed since its import."""
    roots = (sys.modules.get(f"relalg.{floor}") for floor in _FLOORS)
    try:
        files = sorted(_statuses(chain.from_iterable(root.__path__ for root in roots if root)))
    except OSError:  # in a zip file, say
        return None
    if not files or any(max(times) > IMPORTED_NS - _CLOCK_NS for _, _, *times in files):
        return None
    return cache.digest(repr(files))


def _statuses(folders: Iterable[str]) -> Iterator[tuple[str, int, int, int]]:
    for folder in folders:
        with os.scandir(folder) as listing:
            entries = list(listing)
        for entry in entries:
            if entry.name.endswith(".py"):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        yield from _statuses(x.path for x in entries if x.name.isidentifier() and _is_package(x))


def _is_package(entry: os.DirEntry[str]) -> bool:
    return entry.name != "__pycache__" and entry.is_dir()
