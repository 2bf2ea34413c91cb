"""Names globals and outside fields, which no schema lists, and finds them again by those names."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from relalg.checkpoints.manifest import Record
from relalg.checkpoints.spelling import declared, spelled
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Register, Table
from relalg.storage.storage import Storage
from relalg.typed import slots
from relalg.typed.fields import column_of, field_name
from relalg.typed.globals import Global, global_kind, register_of
from relalg.typed.kinds import Kind

_CONDITION = "the condition"  # a graph sets this global before each use


@dataclass(eq=False)
class External:
    """A global, or a field that was made outside its relation's class."""

    thing: Any  # the Field or Global
    target: Column | Register
    kind: Kind
    name: str
    modules: list[str] = field(default_factory=list)  # those with a variable of that name for it

    @property
    def table(self) -> Table | None:
        return self.target.table if isinstance(self.target, Column) else None

    def is_used(self, storage: Storage) -> bool:
        return storage.uses(self.target)


def existing(
    tables: Collection[Table], wanted: Callable[[Column | Register], bool] = lambda _: True
) -> list[External]:
    """The wanted globals and outside fields of these tables, oldest first. Scratch is left out."""
    found = []
    for thing in _alive():
        if isinstance(thing, Global):
            found.append(
                External(thing, register_of(thing), global_kind(thing), register_of(thing).name)
            )
            continue
        for table in (table for table in tables if issubclass(table.relation, thing.relation)):
            own = column_of(thing, table.relation)
            if own not in map(column_of, declared(table.relation).values()):
                found.append(External(thing, own, own.kind, field_name(thing)))
    found = [external for external in found if wanted(external.target)]
    _name_by_variables(found)  # which searches every module, unless there is nothing to name
    return [external for external in found if not _is_scratch(external.name)]


def _alive() -> list[Any]:
    things = (reference() for reference in slots.externals.valuerefs())
    return [thing for thing in things if thing is not None]


def _is_scratch(name: str) -> bool:
    return name == _CONDITION or name.rpartition(".")[2].lstrip("_").startswith("scratch")


def _name_by_variables(found: list[External]) -> None:
    """Name each after a module's variable that holds it, which is surer than a name that was
    guessed from a line of source."""
    variables_of: dict[int, dict[str, list[str]]] = {id(external.thing): {} for external in found}
    for name, module in list(sys.modules.items()) if found else ():
        if issubclass(type(module), ModuleType):  # asking a lazy module anything would load it
            members = object.__getattribute__(module, "__dict__")
            if variables_of.keys().isdisjoint(map(id, members.values())):
                continue
            for variable, value in members.copy().items():
                if id(value) in variables_of and variable.strip("_"):
                    variables_of[id(value)].setdefault(variable, []).append(name)
    for external in found:
        if variables := variables_of[id(external.thing)]:
            if external.name not in variables:
                external.name = next(iter(variables))
            external.modules = sorted(variables[external.name])


def in_use(storage: Storage) -> list[External]:
    found = existing(storage.tables, storage.uses)
    if all(external.modules for external in found):
        return found
    del found
    gc.collect()  # what a finished function left in a cycle could never be loaded
    return existing(storage.tables, storage.uses)


def match(
    entries: Sequence[tuple[Table | None, Record]],
    tables: Collection[Table],
    given: Sequence[object],
    storage: Storage,
) -> tuple[dict[Record, External], list[str]]:
    """Where each saved entry belongs, and the names of those that have no place."""
    if not entries and not given:
        return {}, []
    try:
        return _match(entries, existing(tables), given, storage)
    except _AmbiguousError:
        pass
    gc.collect()  # an earlier run's may only be waiting for the collector
    try:
        return _match(entries, existing(tables), given, storage)
    except _AmbiguousError as error:
        raise DataError(str(error)) from None


class _AmbiguousError(Exception):
    pass


def _match(
    entries: Sequence[tuple[Table | None, Record]],
    externals: list[External],
    given: Sequence[object],
    storage: Storage,
) -> tuple[dict[Record, External], list[str]]:
    groups: dict[tuple[Table | None, str], list[Record]] = {}
    for table, entry in entries:
        groups.setdefault((table, entry.get("name", str)), []).append(entry)
    places: dict[Record, External] = {}
    lost = []
    for (table, name), saved in groups.items():
        label = f"the field {name!r:.200} of {table}" if table else f"the global {name!r:.200}"
        namesakes = [o for o in externals if o.table is table and o.name == name]
        chosen = [o for o in namesakes if o.thing in given]
        found = {} if len(chosen) == len(saved) else _by_module(saved, namesakes)
        rest = [entry for entry in saved if entry not in found]
        free = [o for o in namesakes if o not in found.values()]
        types = {entry.get("type", str) for entry in rest}
        for candidates in (
            [o for o in free if o in chosen],
            [o for o in free if o.is_used(storage)],
            [o for o in free if spelled(o.kind) in types],
            free,
        ):
            if len(candidates) == len(rest):
                found.update(zip(rest, candidates, strict=True))
                break
        else:
            if len(free) > len(rest) > 0:
                raise _AmbiguousError(
                    f"{label} could be any of {len(free)} with that name, and {len(rest)} was "
                    "saved. Pass what is meant to load(), after the relations"
                )
            lost += [label] * bool(rest)
        for entry, external in found.items():
            check_type(label, entry, external.kind)
        places |= found
    for thing in given:
        if not any(external.thing is thing for external in places.values()):
            raise DataError(f"it holds nothing for {thing!r}")
    return places, lost


def _by_module(saved: list[Record], namesakes: list[External]) -> dict[Record, External]:
    found: dict[Record, External] = {}
    for entry in saved:
        modules = set(entry.items("modules", str))
        shared = {o: len(modules.intersection(o.modules)) for o in namesakes}
        best = [o for o in shared if 0 < shared[o] == max(shared.values())]
        if len(best) == 1 and best[0] not in found.values():
            found[entry] = best[0]
    return found


def check_type(label: str, entry: Record, kind: Kind) -> None:
    if entry.get("type", str) != spelled(kind):
        raise DataError(
            f"{label} holds {spelled(kind)} in the schema, but {entry.get('type', str):.200} in "
            "the checkpoint"
        )
