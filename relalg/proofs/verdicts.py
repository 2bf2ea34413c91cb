"""Keeps verdicts in memory and on disk, under a digest of all that they depend on."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relalg.backends import cache
from relalg.constraints.schema import Schema
from relalg.constraints.staged_operation import StagedOperation
from relalg.staging import ir
from relalg.staging.errors import VerificationError
from relalg.staging.ir import operations
from relalg.staging.ir.types import Column, Register, Table
from relalg.typed.schemas import is_view

_MOST_KEPT = 4096
_verdicts: dict[str, Any] = {}


def prove(script: StagedOperation, schema: Schema) -> str | None:
    """None if the operation keeps the schema whole, or why that is undecided. Else it raises."""
    programs = [x.program for x in (script.staged, *schema.viewdefs, *schema.invariants)]
    nodes = [node for program in programs for node in ir.walk(program.body)]
    key = cache.digest("proof", _prover(), _spelling(script, schema))
    verdict = _verdicts.get(key) or json.loads(cache.load(key) or b"null")
    if verdict is None:
        verdict = _decide(script, schema, nodes)
        cache.save(key, json.dumps(verdict).encode())
    if len(_verdicts) >= _MOST_KEPT:
        _verdicts.clear()
    _verdicts[key] = verdict
    if "refuted" in verdict:
        # A verdict has the numbers of nodes, not their lines, which may since have been edited.
        lines = (
            line if isinstance(line, str) else f"{nodes[line[0]].position.quote()}      {line[1]}"
            for line in verdict["refuted"]
        )
        raise VerificationError("\n".join(_unrepeated(lines)))
    reason: str | None = verdict["doubt"]
    return reason


def _unrepeated(lines: Iterable[str]) -> Iterator[str]:
    """One line of source is often several nodes."""
    return (line for line, _ in itertools.groupby(lines))


def _decide(script: StagedOperation, schema: Schema, nodes: list[ir.Node]) -> dict[str, Any]:
    from relalg.proofs.decide import decide  # z3 takes a while to load

    found = decide(script, schema)
    if not isinstance(found, list):
        return {"doubt": found}
    return {"refuted": [x if isinstance(x, str) else (nodes.index(x[0]), x[1]) for x in found]}


@functools.cache
def _prover() -> str:
    from importlib import metadata

    files = [*sorted(Path(__file__).parent.glob("*.py*")), Path(operations.__file__)]
    try:
        version = metadata.version("z3-solver")
    except metadata.PackageNotFoundError:
        version = ""
    return cache.digest(version, *(file.read_bytes().decode("latin-1") for file in files))


def _spelling(script: StagedOperation, schema: Schema) -> str:
    """The whole problem as text. Things are numbered as they appear, since names may repeat."""
    numbers: dict[object, int] = {}

    def spell(thing: Any) -> object:
        if isinstance(thing, tuple | list):
            return [spell(part) for part in thing]
        if isinstance(thing, np.generic):
            return thing.dtype.name, thing.tobytes()
        if not dataclasses.is_dataclass(thing) or isinstance(thing, type):
            return thing.__name__ if isinstance(thing, type) else thing
        if thing in numbers:
            return {numbers[thing]}
        numbers[thing] = len(numbers)
        return type(thing).__name__, spell(_parts(thing))

    definitions = [[x.program for x in group] for group in (schema.viewdefs, schema.invariants)]
    inputs = script.program.row, *script.program.parameters
    named = [(script.names.get(x), x in script.nullable) for x in inputs]
    views = list(schema.views.items())
    return repr(spell([schema.tables, schema.keys, views, definitions, script.program, named]))


def _parts(thing: Any) -> list[object]:
    if isinstance(thing, Table):
        return [thing.name, thing.periodic, is_view(thing), list(thing.relation.__primary_key__)]
    if isinstance(thing, Column):
        return [thing.name, thing.table, thing.slots]
    if isinstance(thing, Register):
        return [thing.name, thing.slots]
    fields = dataclasses.fields(thing)
    return [getattr(thing, x.name) for x in fields if x.name not in ("position", "born")]
