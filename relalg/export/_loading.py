"""Runs an exported library from Python. Nothing is staged or compiled."""

from __future__ import annotations

import ctypes
import json
import operator
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg.export._statuses import ERRORS
from relalg.staging.errors import (
    DataError,
    EffectError,
    SchemaError,
)

_FORMAT = 1


def load(path: str | PathLike[str]) -> Library:
    """Open a `libNAME.so` that `Module.write` made. Like any library, it is code to be trusted."""
    return Library(Path(path))


class Library:
    def __init__(self, path: Path) -> None:
        self._name = path.name.removeprefix("lib").partition(".")[0]
        try:
            # The system would hand back an earlier library of the same path.
            with tempfile.TemporaryDirectory(prefix="relalg-") as folder:
                self._code = ctypes.CDLL(str(shutil.copyfile(path, Path(folder, path.name))))
        except OSError as error:
            raise DataError(f"cannot load {path}: {error.strerror or error}") from None
        try:
            self._manifest = json.loads(self._text("manifest"))
        except AttributeError:
            raise DataError(f"{path} is no exported library, or has been renamed") from None
        if self._manifest["format"] > _FORMAT:
            raise DataError(f"{path} was exported by a later release of relalg")

    def _function(self, name: str) -> Any:
        return getattr(self._code, f"{self._name}_{name}")

    def _text(self, name: str) -> str:
        function = self._function(name)
        function.restype = ctypes.c_char_p
        return str(function().decode(errors="replace"))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            raise ERRORS[status](self._text("message"))

    def _find(self, name: object, *parts: str) -> tuple[str, Any]:
        for part in parts:
            if isinstance(name, str) and name in self._manifest[part]:
                return part, self._manifest[part][name]
        known = ", ".join({each: 0 for part in parts for each in self._manifest[part]}) or "none"
        raise SchemaError(f"{self._name} has no {name!r} among its {' or '.join(parts)}: {known}")

    def store(
        self, sizes: Mapping[str, int | tuple[int, ...]], *, threads: int | None = None
    ) -> LibraryStore:
        """A new store, given each table's rows or shape by its name.

        Views have none, and the outputs of joins need none.
        """
        return LibraryStore(self, sizes, threads)


class LibraryStore:
    """Fields and globals go by their names, as in `store["Vertices.pos"]`."""

    def __init__(
        self, library: Library, sizes: Mapping[str, int | tuple[int, ...]], threads: int | None
    ) -> None:
        self._library, tables = library, library._manifest["tables"]
        sizes = {**dict.fromkeys(library._manifest["outputs"], 0), **sizes}
        if set(sizes) != set(tables):
            raise DataError(f"a store needs the sizes of {', '.join(tables)}, and of nothing else")
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, axes in tables.items():
            shape = _converted(f"the size of {name}", sizes[name], np.dtype(np.int32)).reshape(-1)
            if len(shape) != axes:
                raise DataError(f"{name} needs {axes} size{'s' * (axes > 1)}, not {sizes[name]!r}")
            self._shapes[name] = tuple(shape.tolist())
        flat = np.array([*(n for shape in self._shapes.values() for n in shape), 0], np.int32)
        self._store, self._lock = ctypes.c_void_p(), threading.Lock()
        count = int(_converted("threads", threads or 0, np.dtype(np.int32)))
        library._call("create", ctypes.byref(self._store), _address(flat), count)
        self._runner = ThreadPoolExecutor(1)  # so that the main thread can hear Ctrl-C
        weakref.finalize(self, library._function("destroy"), self._store).atexit = False

    def _call(self, name: str, *arguments: Any) -> None:
        with self._lock:
            self._library._call(name, self._store, *arguments)

    def shape(self, table: str) -> tuple[int, ...]:
        """The rows that a table has now, or the cells along each axis of a grid."""
        part, word = self._library._find(table, "counts", "tables")
        if part == "tables":
            return self._shapes[table]
        self._call(f"count_{word}", ctypes.byref(count := ctypes.c_int32()))
        return (count.value,)

    def _blank(self, name: str) -> tuple[bool, str, NDArray[Any]]:
        part, entry = self._library._find(name, "fields", "globals")
        shape = self.shape(entry["table"]) if part == "fields" else ()
        return part == "fields", entry["word"], np.zeros(shape, _dtype(entry["type"]))

    def __getitem__(self, name: str) -> Any:
        """A read-only copy; or for a global that is one number, that number."""
        is_field, word, values = self._blank(name)
        if is_field:
            self._call(f"read_{word}", _address(values), ctypes.c_size_t(values.size))
        else:
            self._call(f"get_{word}", _address(values))
        values.flags.writeable = False
        return values if values.ndim or values.dtype.names else values.item()

    def __setitem__(self, name: str, data: ArrayLike) -> None:
        is_field, word, values = self._blank(name)
        if is_field and self._library._manifest["fields"][name]["fixed"]:
            raise EffectError(f"{name} is a key of a view, so only its viewdef sets it")
        _fill(name, values, data)
        if is_field:
            self._call(f"load_{word}", _address(values), ctypes.c_size_t(values.size))
        elif values.ndim or values.dtype.names:
            self._call(f"set_{word}", _address(values))
        else:
            self._call(f"set_{word}", _by_value(values))

    def choose(self, name: str, ids: ArrayLike) -> None:
        """Give a subset its rows."""
        word = self._library._find(name, "sets")[1]["word"]
        if np.asarray(ids).dtype == bool:
            raise DataError(
                f"{name} takes the ids of its rows. For a mask, give np.flatnonzero(it)"
            )
        rows = _converted(name, ids, np.dtype(np.int32)).reshape(-1)
        self._call(f"choose_{word}", _address(rows), ctypes.c_size_t(len(rows)))

    def run(self, name: str, *numbers: float) -> int | None:
        """Call one of the module's functions, with the numbers that it has in the header.

        An operation gives the number of its runs that did not abort.
        """
        entry = self._library._find(name, "entries")[1]
        if len(numbers) != len(entry["parameters"]):
            names = ", ".join(map(operator.itemgetter(0), entry["parameters"])) or "no numbers"
            raise DataError(f"{name} takes {names}, but was given {len(numbers)}")
        arguments = []
        for (parameter, kind), number in zip(entry["parameters"], numbers, strict=True):
            _fill(f"{name}'s argument {parameter}", value := np.zeros((), kind), number)
            arguments.append(_by_value(value))
        applied = ctypes.c_int64()
        arguments += [ctypes.byref(applied)] * entry["counts"]
        running = self._runner.submit(self._call, entry["word"], *arguments)
        try:
            wait([running])
        except BaseException:
            while not running.done():
                self._library._function("stop")(self._store)
                wait([running], 0.01)
            raise
        running.result()
        return applied.value if entry["counts"] else None


def _dtype(typed: Any) -> np.dtype[Any]:
    item, shape = typed
    base = np.dtype(
        item if isinstance(item, str) else [(n, _dtype(x)) for n, x in item], align=True
    )
    return np.dtype((base, tuple(shape)))


def _converted(name: str, data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        given = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise DataError(f"the data for {name} is no array of numbers: {error}") from None
    if given.dtype.kind not in "biuf":
        raise DataError(f"{name} holds numbers, but the data has dtype {given.dtype}")
    with np.errstate(all="ignore"):
        values = given.astype(dtype, order="C")
    is_lost = np.isinf(values) & np.isfinite(given) if dtype.kind == "f" else values != given
    if is_lost.any():
        raise DataError(f"{name} holds {dtype}, which cannot be {given[is_lost].flat[0]}")
    return values


def _fill(name: str, values: NDArray[Any], data: Any) -> None:
    members = values.dtype.names
    if members is None:
        given = _converted(name, data, values.dtype)
        try:
            values[...] = np.broadcast_to(given, values.shape)
        except ValueError:
            raise DataError(
                f"{name} has shape {values.shape}, but the data has {given.shape}"
            ) from None
        return
    names = data if isinstance(data, Mapping) else getattr(getattr(data, "dtype", 0), "names", ())
    if set(names or ()) != set(members):
        raise DataError(f"{name} takes a dict or a structured array with the members {members}")
    for member in members:
        _fill(f"{name}.{member}", values[member], data[member])


def _address(array: NDArray[Any]) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)


def _by_value(value: NDArray[Any]) -> Any:
    kind: Any = np.ctypeslib.as_ctypes_type(value.dtype)
    return kind(value.item())
