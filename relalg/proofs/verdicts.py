"""Caches the prover's verdicts in memory and on disk, under a digest of all that they depend on."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relalg.constraints.schema import Schema
from relalg.constraints.staged_operation import StagedOperation
from relalg.staging import cache, ir
from relalg.staging.errors import VerificationError
from relalg.staging.ir import operations
from relalg.staging.ir.fingerprint import fingerprint
from relalg.typed.schemas import is_view

_MOST_KEPT = 4096
_verdicts: dict[str, Any] = {}


def prove(variant: StagedOperation, schema: Schema) -> str | None:
    """Return None if the operation preserves the schema, or the reason why that is undecided. Raise
    `VerificationError` if it is refuted."""
    programs = [x.program for x in (variant.staged, *schema.viewdefs, *schema.invariants)]
    nodes = [node for program in programs for node in ir.walk(program.body)]
    key = cache.digest("proof", _prover(), _problem(variant, schema))
    verdict = _verdicts.get(key) or json.loads(cache.load(key) or b"null")
    if verdict is None:
        verdict = _decide(variant, schema, nodes)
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
    """Drop consecutive repeats, since one line of source is often several nodes."""
    return (line for line, _ in itertools.groupby(lines))


def _decide(variant: StagedOperation, schema: Schema, nodes: list[ir.Node]) -> dict[str, Any]:
    from relalg.proofs.decide import decide  # z3 takes a while to load

    found = decide(variant, schema)
    if not isinstance(found, list):
        return {"doubt": found}
    return {"refuted": [x if isinstance(x, str) else (nodes.index(x[0]), x[1]) for x in found]}


@functools.cache
def _prover() -> str:
    """Give a digest of the prover's source and z3's version."""
    from importlib import metadata

    files = [*sorted(Path(__file__).parent.glob("*.py*")), Path(operations.__file__)]
    try:
        version = metadata.version("z3-solver")
    except metadata.PackageNotFoundError:
        version = ""
    return cache.digest(version, *(file.read_bytes().decode("latin-1") for file in files))


def _problem(variant: StagedOperation, schema: Schema) -> str:
    definitions = [[x.program for x in group] for group in (schema.viewdefs, schema.invariants)]
    inputs = variant.program.row, *variant.program.parameters
    named = [(variant.names.get(x), x in variant.nullable) for x in inputs]
    views = list(schema.views.items())
    parts = schema.tables, schema.keys, views, definitions, variant.program, named
    return fingerprint(*parts, about=lambda t: (is_view(t), list(t.relation.__primary_key__)))
