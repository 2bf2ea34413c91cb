"""Defines `Module`, in which a user collects the code to export, and which writes the library."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from relalg.algebra import keys
from relalg.algebra.sets import Set, as_set, data_of
from relalg.backends.cpu.device import CpuDevice
from relalg.edits.operation import Operation
from relalg.export import _building, _entries
from relalg.export._contents import LibraryContents
from relalg.export._edits import edits_of
from relalg.export._entries import Edit, Entry, Parameter
from relalg.frontend.parameters import Signature
from relalg.frontend.specialiser import specialiser_of
from relalg.frontend.static_arguments import ArgumentKey
from relalg.graphs.graph import Graph, for_any_rows, steps_of, store_of
from relalg.joins.join import Join
from relalg.kernels.kernel import Kernel
from relalg.runtime.context import Context, context_of
from relalg.runtime.host import Handle
from relalg.runtime.steps import inlined
from relalg.staging.errors import DeviceError, SchemaError
from relalg.staging.tracing.symbols import describe
from relalg.store import Store
from relalg.typed.fields import Field
from relalg.typed.globals import Global
from relalg.typed.relations import Relation
from relalg.worklists.worklist import Worklist

_P = ParamSpec("_P")
_R = TypeVar("_R", bound=Relation)
_B = TypeVar("_B", bound=Relation)


class Module:
    """The schema of a store, with the code that runs on it, to be written as a library.

    `store` is an example: layouts are chosen for its data, and none of that data is exported.
    """

    def __init__(self, name: str, store: Store) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise SchemaError(f"a module's name starts every name in C, so it cannot be {name!r}")
        if not isinstance(store, Store):
            raise SchemaError(f"a module needs a store, not {describe(store)}")
        device = _local_cpu(context_of(store))
        self._name, self._store, self._grain = name, store, device.grain
        self._entries: dict[str, Entry] = {}
        self._named: dict[str, Any] = {}

    def kernel(
        self,
        name: str,
        kernel: Kernel[_R, _P],
        over: Set[_R],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """Add a function that launches a kernel. The numbers and rows among its arguments are only
        examples, and become parameters. Any others are fixed."""
        _check_kind(kernel, Kernel, "kernel")
        graph, code = Graph(self._store), specialiser_of(kernel)
        graph.call(kernel, over, *args, **kwargs)
        _, parameters = self._split(code.signature, args, kwargs)
        plain = f"The kernel {code.name}, over {data_of(over).rows.table}."
        self._add(Entry(name, _entries.about(code.function, plain), steps_of(graph), parameters))

    def join(
        self,
        name: str,
        join: Join[_R, _B, _P],
        left: Set[_R],
        right: Set[_B],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """Add a function that runs a join, with its indexes. Arguments are as for a kernel."""
        _check_kind(join, Join, "join")
        graph, code = Graph(self._store), specialiser_of(join)
        graph.call(join, left, right, *args, **kwargs)
        _, parameters = self._split(code.signature, args, kwargs)
        first, second = (data_of(side).rows.table for side in (left, right))
        plain = f"The join {code.name}, over {first} and {second}."
        self._add(Entry(name, _entries.about(code.function, plain), steps_of(graph), parameters))

    def operation(
        self,
        name: str,
        operation: Operation[_R, _P],
        over: Set[_R] | _R,
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """Add a function that runs an operation for each row of a set; or given a row, for the one
        that C names. Arguments are as for a kernel. It is proved when the module is written."""
        _check_kind(operation, Operation, "operation")
        code = specialiser_of(operation)
        context, row = context_of(self._store), over.__row__ if isinstance(over, Relation) else None
        if isinstance(row, Handle):
            owner, table, subset = row.context, row.rows.table, None
        else:
            chosen = data_of(as_set(code.name, over))
            owner, table, subset = chosen.context, chosen.rows.table, chosen.subset
        if owner is not context:
            raise SchemaError(f"{name} has rows of another store")
        with context.access("exporting") as storage:
            shape, parameters = self._split(code.signature, args, kwargs)
            variant = code.variant((table,), shape, storage.resolve)
        which = "one" if isinstance(row, Handle) else "each"
        plain = f"The operation {code.name}, for {which} row of {table}."
        if isinstance(row, Handle):
            parameters.insert(0, Parameter(variant.names.get(variant.program.row, "row"), table))
        edit = Edit(code, variant, subset, isinstance(row, Handle), shape)
        self._add(Entry(name, _entries.about(code.function, plain), [], parameters, edit))

    def _split(
        self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[ArgumentKey, list[Parameter]]:
        shape, _ = signature.split(context_of(self._store), args, kwargs)
        names = [parameter.name for parameter in signature.given]
        return shape, list(_entries.parameters_of(names, shape))

    def graph(self, name: str, graph: Graph) -> None:
        """Add a function that runs a graph, as it is recorded now."""
        if not isinstance(graph, Graph) or store_of(graph) is not self._store:
            raise SchemaError(
                f"{name} must be a Graph on the module's store, not {describe(graph)}"
            )
        whole = Graph(self._store)
        whole.call(for_any_rows(graph))
        self._add(Entry(name, "A graph.", inlined(steps_of(whole))))

    def _add(self, entry: Entry) -> None:
        _check_name(entry.name, self._entries)
        _entries.check_steps(entry)
        self._entries[entry.name] = entry

    def name(self, **things: Global[Any] | Field[Any, Any] | Set[Any]) -> None:
        """Let the C program reach globals, subsets, and fields that are in no class."""
        for name, thing in things.items():
            _check_name(name, self._named)
            if not isinstance(thing, Global | Field | Set):
                raise SchemaError(f"{name} is a global, a field or a subset, not {describe(thing)}")
            if isinstance(thing, Worklist):
                raise DeviceError(f"{name} is a Worklist, so it cannot be exported")
            if isinstance(thing, Set) and data_of(thing).context is not context_of(self._store):
                raise SchemaError(f"{name} has rows of another store")
            if isinstance(thing, Set) and data_of(thing).subset is None:
                raise SchemaError(
                    f"{name} is all of {data_of(thing).rows.table}, and so needs no name"
                )
        every = [*self._named.values(), *things.values()]
        if len(set(map(id, every))) < len(every):
            raise SchemaError(f"one of {', '.join(things)} has another name already")
        self._named |= things

    def write(self, folder: str | PathLike[str], *, cpu: str = "native") -> Path:
        """Write `NAME.h` and `libNAME.so`, and return the library's path.

        `cpu` is a name that LLVM and Clang know, such as "x86-64-v3" or "neoverse-n1".
        """
        context, target = context_of(self._store), _building.target_for(cpu)
        with context.access("exporting") as storage:
            for rows in storage.sparse_grids:
                raise SchemaError(f"a store with the sparse grid {rows.table} cannot be exported")
            entries, named = list(self._entries.values()), self._named
            for field in (thing for thing in named.values() if isinstance(thing, Field)):
                storage.column(keys.declared(storage, field))
            for entry in entries:
                _entries.prepare(context, entry)
            edits = edits_of(context, entries)
            recordings = _entries.record(context, entries + (edits.checks if edits else []))
            contents = LibraryContents(
                self._name, storage, recordings, named, edits, target, self._grain
            )
            sources = _building.sources_of(contents)
        return _building.build(self._name, sources, target, Path(folder))


def _local_cpu(context: Context) -> CpuDevice:
    """Give the store's device. A distributed store and a GPU's are refused in the same words."""
    with contextlib.suppress(DeviceError):
        context.executor.check_alone("export")
        if isinstance(context.device, CpuDevice):
            return context.device
    raise DeviceError('only a store on "cpu", with no `comm`, can be exported for now')


def _check_kind(thing: object, kind: type[Any], noun: str) -> None:
    if not isinstance(thing, kind):
        raise SchemaError(
            f"{describe(thing)} is no {noun}. A module has kernel(), join() and operation() for "
            "those, and graph() for a function of launches that is recorded in a Graph"
        )


def _check_name(name: object, taken: dict[str, Any]) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise SchemaError(f"a name in a module is an identifier, not {name!r}")
    if name in taken:
        raise SchemaError(f"the module already has something named {name}")
