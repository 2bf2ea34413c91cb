"""Keeps verdicts in memory and on disk, under a digest of all that they depend on."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relalg.backends import cache
from relalg.constraints.schema import Schema
from relalg.constraints.staged_operation import StagedOperation
from relalg.staging import ir
from relalg.staging.errors import VerificationError
from relalg.staging.ir import operations
from relalg.staging.ir.fingerprint import fingerprint
from relalg.typed.schemas import is_view

_MOST_KEPT = 4096
_verdicts: dict[str, Any] = {}


def prove(script: StagedOperation, schema: Schema) -> str | None:
    """None if the operation keeps the schema whole, or why that is undecided. Else it raises."""
    programs = [x.program for x in (script.staged, *schema.viewdefs, *schema.invariants)]
    nodes = [node for program in programs for node in ir.walk(program.body)]
    key = cache.digest("proof", _prover(), _problem(script, schema))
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


def _problem(script: StagedOperation, schema: Schema) -> str:
    definitions = [[x.program for x in group] for group in (schema.viewdefs, schema.invariants)]
    inputs = script.program.row, *script.program.parameters
    named = [(script.names.get(x), x in script.nullable) for x in inputs]
    views = list(schema.views.items())
    parts = schema.tables, schema.keys, views, definitions, script.program, named
    return fingerprint(*parts, about=lambda t: (is_view(t), list(t.relation.__primary_key__)))
