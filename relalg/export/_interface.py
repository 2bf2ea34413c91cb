"""Writes a library's public functions: their header, their definitions on top of the runtime, and
the JSON manifest from which `load` learns of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from relalg.checkpoints.spelling import spelled
from relalg.export._contents import LibraryContents
from relalg.export._entries import Entry
from relalg.export._spelling import (
    comment,
    declaration,
    distinct,
    identifier,
    literal,
    scalar,
    word,
)
from relalg.export._statuses import Status
from relalg.staging.ir.types import Table, stored_as
from relalg.typed import arrays
from relalg.typed.globals import global_kind, register_of
from relalg.typed.kinds import Kind
from relalg.typed.schemas import is_view

FORMAT = 1  # of the manifest
_MEANINGS = {
    Status.DATA_ERROR: "a bad argument, which changes nothing; or a key that was never set",
    Status.KERNEL_ERROR: "a kernel failed, and the fields that it writes are unspecified",
    Status.DEVICE_ERROR: "too little memory, or the wrong processor",
    Status.STOPPED: "by {p}_stop",
    Status.VERIFICATION_ERROR: "an operation that was not proved failed a check, and was undone",
}
_HEAD = """\
/* {p}: a simulation exported by relalg, for the processor {cpu}. Link with -l{p}.
 *
 * A store may be used by one thread at a time, and different stores by any. */
#ifndef {P}_RELALG_H
#define {P}_RELALG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {p}_store {p}_store;

typedef enum {{
{statuses}
}} {p}_status;

/* The rows of each table, or the cells along each axis of a grid. A view has no size here. */
typedef struct {{
{sizes}
}} {p}_sizes;
"""
_TAIL = "\n#ifdef __cplusplus\n}\n#endif\n#endif\n"


class CFunction(NamedTuple):
    name: str  # after the module's
    meant: str  # in the user's words
    parameters: str
    body: str
    before: str = ""  # in the header
    result: str = ""  # if not a status


class Interface:
    def __init__(self, contents: LibraryContents) -> None:
        self._c, self._p = contents, contents.name
        self._store = f"{self._p}_store *store"
        self._types: list[tuple[str, str]] = []
        self._manifest: dict[str, Any] = {"format": FORMAT, "name": self._p}
        self._manifest |= {part: {} for part in ("fields", "globals", "sets", "entries")}
        tables = [table for table in contents.storage.tables if not is_view(table)]
        distinct("tables", ((identifier(table.name), table.name) for table in tables))
        self._manifest["tables"] = {table.name: table.axes or 1 for table in tables}
        self._manifest["outputs"] = [table.name for table in contents.outputs]
        self._manifest["counts"] = {table.name: word(table.name) for table in contents.resized}
        others = [
            *self._counts(),
            *self._fields(),
            *self._globals(),
            *self._sets(),
            *self._entries(),
        ]
        self._functions = [*self._basics(), *others]
        names = [(name, name) for name in ("store", "status", "sizes")] + self._types
        names += [(function.name, function.meant) for function in self._functions]
        distinct("names", ((f"{self._p}_{name}", meant) for name, meant in names))

    def _signature(self, function: CFunction) -> str:
        result = function.result or f"{self._p}_status "
        return f"{result}{self._p}_{function.name}({function.parameters})"

    def header(self) -> str:
        sizes = [
            f"    int32_t {identifier(name)}{f'[{axes}]' if axes > 1 else ''};"
            for name, axes in self._manifest["tables"].items()
        ]
        names = {"p": self._p, "P": self._p.upper(), "cpu": self._c.target.cpu}
        names["statuses"] = "\n".join(map(_status_line, Status)).format(**names)
        head = _HEAD.format(**names, sizes="\n".join(sizes) or "    int32_t unused;")
        return head + "".join(f"{f.before}{self._signature(f)};\n" for f in self._functions) + _TAIL

    def definitions(self) -> str:
        exported = '__attribute__((visibility("default")))'
        return "".join(
            f"\n{exported}\n{self._signature(f)} {{\n    {f.body}\n}}\n" for f in self._functions
        )

    def _call(self, function: str, *arguments: object) -> str:
        given = ", ".join(map(str, arguments))
        return f"return {function}((struct store *)store, {given});"

    def _basics(self) -> Iterator[CFunction]:
        p, store = self._p, self._store
        yield CFunction(
            "create",
            "create",
            f"{p}_store **store, const {p}_sizes *sizes, int threads",
            "return ra_create(&module, (const int32_t *)sizes, threads, (struct store **)store);",
            "\n/* Values start at zero, keys at -1, and subsets empty. 0 threads: all cores. */\n",
        )
        yield CFunction(
            "destroy", "destroy", store, "ra_destroy((struct store *)store);", "", "void "
        )
        about = "\n/* What went wrong in this thread's last call that failed. */\n"
        yield CFunction("message", "message", "void", "return ra_message();", about, "const char *")
        about = "\n/* End the run that is going on. Any thread or signal handler may call it. */\n"
        body = "if (store) ((struct store *)store)->is_stopping = true;"
        yield CFunction("stop", "stop", store, body, about, "void ")
        about, text = (
            "\n/* All of this as JSON, for other languages. */\n",
            json.dumps(self._manifest),
        )
        yield CFunction(
            "manifest", "manifest", "void", f"return {literal(text)};", about, "const char *"
        )

    def _counts(self) -> Iterator[CFunction]:
        before = "\n/* The rows that a table has now. */\n"
        for table in self._c.resized:
            parameters = f"{self._store}, int32_t *count"
            body = self._call("ra_count", self._c.tables[table], "count")
            yield CFunction(f"count_{word(table.name)}", table.name, parameters, body, before)
            before = ""

    def _item(self, name: str, kind: Kind) -> tuple[str, str]:
        """The type that an array of these values counts, and its definition if it needs one."""
        base = arrays.dtype_of(kind).base
        if base.names is None:
            return scalar(base), ""
        self._types.append((f"{word(name)}_item", name))
        spelling = f"{self._p}_{word(name)}_item"
        return spelling, f"typedef {declaration(base, spelling)};\n"

    def _fields(self) -> Iterator[CFunction]:
        before = (
            "\n/* Fields. An array goes by row, with a grid's last axis fastest, and matrices by\n"
            " * rows. `count` is its length. A key is a row's id, or -1 for None. */\n"
        )
        for column, name in self._c.field_names.items():
            (item, definition), number = self._item(name, column.kind), self._c.fields[column]
            before += f"\n{comment(f'{name}: {spelled(column.kind)}')}\n{definition}"
            is_fixed = is_view(column.table) and any(isinstance(x, Table) for x in column.slots)
            for verb, const in [("load", "const "), ("read", "")][is_fixed:]:
                parameters = f"{self._store}, {const}{item} *values, size_t count"
                body = self._call(f"ra_{verb}", number, "values", "count")
                yield CFunction(f"{verb}_{word(name)}", name, parameters, body, before)
                before = ""
            entry = {"table": column.table.name, "type": _typed(arrays.dtype_of(column.kind))}
            self._manifest["fields"][name] = entry | {"word": word(name), "fixed": is_fixed}

    def _globals(self) -> Iterator[CFunction]:
        for name, thing in self._c.global_names.items():
            dtype, number = arrays.dtype_of(global_kind(thing)), self._c.globals[register_of(thing)]
            item, definition = self._item(name, global_kind(thing))
            before = (
                f"\n{comment(f'The global {name}: {spelled(global_kind(thing))}')}\n{definition}"
            )
            length = f"[{np.prod(dtype.shape)}]" if dtype.shape else ""
            given = f"const {item} value{length}" if length else f"{item} value"
            body = self._call("ra_set", number, "value" if length else "&value")
            if definition and not length:
                given, body = f"const {item} *value", self._call("ra_set", number, "value")
            yield CFunction(f"set_{word(name)}", name, f"{self._store}, {given}", body, before)
            wanted = f"{item} value{length}" if length else f"{item} *value"
            body = self._call("ra_get", number, "value")
            yield CFunction(f"get_{word(name)}", name, f"{self._store}, {wanted}", body)
            self._manifest["globals"][name] = {"type": _typed(dtype), "word": word(name)}

    def _sets(self) -> Iterator[CFunction]:
        for number, (name, table) in enumerate(self._c.sets.values()):
            before = f"\n{comment(f'The subset {name}: the ids of its rows of {table}.')}\n"
            parameters = f"{self._store}, const int32_t *ids, size_t count"
            body = self._call("ra_choose", number, "ids", "count")
            yield CFunction(f"choose_{word(name)}", name, parameters, body, before)
            self._manifest["sets"][name] = {"word": word(name)}

    def _entries(self) -> Iterator[CFunction]:
        for number, entry in enumerate(self._c.entries):
            yield self._entry(number, entry)

    def _entry(self, number: int, entry: Entry) -> CFunction:
        given = list(entry.parameters or ())
        names = [identifier(x.name + "_" * (x.name in ("store", "applied"))) for x in given]
        distinct("parameters", zip(names, (x.name for x in given), strict=True))
        dtypes = [stored_as(x.type).dtype for x in given]
        rows = [
            f"`{n}` is a row of {x.type}."
            for n, x in zip(names, given, strict=True)
            if isinstance(x.type, Table)
        ]
        counted = ["int64_t *applied"] if entry.edit else []
        rows += ["`applied`, unless it is NULL, gets the runs that took effect."] * len(counted)
        parameters = ", ".join([self._store, *map(declaration, dtypes, names), *counted])
        # No parameter starts with an underscore, so none can hide these names.
        lines = [f"uint64_t _words[{len(given) + 1}] = {{0}};"]
        lines += [f"__builtin_memcpy(&_words[{i}], &{x}, sizeof {x});" for i, x in enumerate(names)]
        applied = "applied" if counted else "0"
        lines.append(f"return _run((struct store *)store, {number}, _words, {applied});")
        listed = [[x.name, dtype.name] for x, dtype in zip(given, dtypes, strict=True)]
        self._manifest["entries"][entry.name] = {
            "parameters": listed,
            "word": word(entry.name),
            "counts": bool(counted),
        }
        before = f"\n{comment(' '.join([entry.about, *rows]))}\n"
        return CFunction(word(entry.name), entry.name, parameters, "\n    ".join(lines), before)


def _typed(dtype: np.dtype[Any]) -> Any:
    """Describe a dtype for the manifest: a scalar's name or a struct's members, and a shape."""
    base = dtype.base
    item = [[name, _typed(base[name])] for name in base.names] if base.names else base.name
    return [item, list(dtype.shape)]


def _status_line(status: Status) -> str:
    name = status.name if status is max(Status) else f"{status.name},"
    return f"    {{P}}_{name:13} /* {_MEANINGS[status]} */" if status else f"    {{P}}_{name}"
