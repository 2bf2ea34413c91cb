"""What a user puts into a library."""

from __future__ import annotations

import re
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from relalg.backends.cpu.device import CpuDevice
from relalg.edits.schema import is_view
from relalg.export import _building, _entries
from relalg.export._contents import Contents
from relalg.export._entries import Entry
from relalg.graphs.graph import Graph
from relalg.kernels import Kernel
from relalg.sets import Set
from relalg.staging.errors import DeviceError, SchemaError
from relalg.staging.symbols import describe
from relalg.store import Store
from relalg.typed.fields import Field
from relalg.typed.globals import Global
from relalg.typed.relations import Relation

_P = ParamSpec("_P")
_R = TypeVar("_R", bound=Relation)


class Module:
    """The schema of a store, with kernels and graphs on it, to be written as a library.

    `store` is an example: layouts are chosen for its data, and none of that data is exported.
    """

    def __init__(self, name: str, store: Store) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise SchemaError(f"a module's name starts every name in C, so it cannot be {name!r}")
        if not isinstance(store, Store):
            raise SchemaError(f"a module needs a store, not {describe(store)}")
        if not isinstance(store._context.device, CpuDevice) or store.comm is not None:
            raise DeviceError('only a store on "cpu", with no `comm`, can be exported for now')
        self._name, self._store, self._grain = name, store, store._context.device.grain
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
        if not isinstance(kernel, Kernel):
            raise DeviceError(
                f"{describe(kernel)} is no kernel. Record a function of launches in a Graph; joins "
                "and operations cannot be exported yet"
            )
        graph = Graph(self._store)
        graph.call(kernel, over, *args, **kwargs)
        shape, _ = kernel._signature.split(self._store._context, args, kwargs)
        names = [parameter.name for parameter in kernel._signature.given]
        about = _entries.about(kernel._body, f"The kernel {kernel._name}, over {over._rows.table}.")
        self._add(Entry(name, about, graph._steps(), list(_entries.parameters_of(names, shape))))

    def graph(self, name: str, graph: Graph) -> None:
        """Add a function that runs a graph, as it is recorded now."""
        if not isinstance(graph, Graph) or graph._store is not self._store:
            raise SchemaError(
                f"{name} must be a Graph on the module's store, not {describe(graph)}"
            )
        whole = Graph(self._store)
        whole.call(graph)
        self._add(Entry(name, "A graph.", whole._steps()))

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
            if isinstance(thing, Set) and thing._context is not self._store._context:
                raise SchemaError(f"{name} has rows of another store")
            if isinstance(thing, Set) and thing._taken is None:
                raise SchemaError(f"{name} is all of {thing._rows.table}, and so needs no name")
        every = [*self._named.values(), *things.values()]
        if len(set(map(id, every))) < len(every):
            raise SchemaError(f"one of {', '.join(things)} has another name already")
        self._named |= things

    def write(self, folder: str | PathLike[str], *, cpu: str = "native") -> Path:
        """Write `NAME.h` and `libNAME.so`, and return the library's path.

        `cpu` is a name that LLVM and Clang know, such as "x86-64-v3" or "neoverse-n1".
        """
        context, target = self._store._context, _building.target_for(cpu)
        with context.access("exporting") as storage:
            for table in filter(is_view, storage.tables):
                raise DeviceError(f"the store has the view {table}. Views cannot be exported yet")
            recordings = _entries.record(context, list(self._entries.values()))
            contents = Contents(self._name, storage, recordings, self._named, target, self._grain)
        return _building.build(contents, Path(folder))


def _check_name(name: object, taken: dict[str, Any]) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise SchemaError(f"a name in a module is an identifier, not {name!r}")
    if name in taken:
        raise SchemaError(f"the module already has something named {name}")
