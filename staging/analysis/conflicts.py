"""What the rows of a sweep conflict on, and where one row's paths may meet (alias analysis)."""

from __future__ import annotations

from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.analysis.effects import Effects
from relalg.staging.analysis.stencils import Follow, Path
from relalg.staging.ir.types import Column, Inverse, Table

LOOPS = ir.Loop, ir.ForEach, ir.Spread
STORES = ir.StoreField, ir.StoreFieldAt
_INDEXED = ir.LoadFieldAt, ir.StoreFieldAt
_ACCESSES = ir.LoadField, ir.LoadFieldAt, *STORES


class Conflict(NamedTuple):
    """The paths to a field that a sweep writes. Two rows conflict if they reach it on one row of
    `table`, and either of them writes."""

    table: Table
    writes: frozenset[Path]
    reads: frozenset[Path]


def conflicts_of(effects: Effects) -> list[Conflict]:
    """Fields with the same paths count once, and those that only the own row touches not at all."""
    found: dict[Conflict, None] = {}
    for column in effects.changed:
        accesses = [access for access in effects.accesses if access.target is column]
        writes = frozenset(path for a in accesses if a.mode == "write" for path in a.stencil or ())
        reads = frozenset(path for a in accesses for path in a.stencil or ()) - writes
        if writes and any(writes | reads):  # an adjoint may only reduce into a field
            found[Conflict(column.table, writes, reads)] = None
    return list(found)


def keys_of(conflicts: list[Conflict]) -> list[tuple[Column, int]]:
    """The slots that the paths follow or invert."""
    steps = {step for x in conflicts for path in x.writes | x.reads for step in path}
    found = {(step.column, step.slot) for step in steps if isinstance(step, Follow)}
    found |= {key for step in steps if isinstance(step, Inverse) for key in step.keys}
    return sorted(found, key=lambda key: (key[0].name, key[1]))


def aliased(program: ir.Program) -> set[Column]:
    """The fields that a sweep has to load and store in program order, since two of a row's paths
    to them may lead to one row. A field that is written on the own row alone, after all its reads
    on other rows, is not among them."""
    if not program.is_sweep:
        return set()
    stored, indexed, shared, found, reduced = (set[Column]() for _ in range(5))

    def visit(block: ir.Block) -> None:
        for node in block:
            if isinstance(node, LOOPS):  # a later turn follows all its stores
                stored.update(x.column for x in ir.walk(node.blocks[0]) if isinstance(x, STORES))
            if isinstance(node, STORES) and node.reduction:
                reduced.add(node.column)
            if isinstance(node, STORES):
                stored.add(node.column)
            if isinstance(node, _INDEXED):
                indexed.add(node.column)
            if isinstance(node, _ACCESSES) and node.args[0] is not program.row:
                (found if node.column in stored else shared).add(node.column)
            for inner in node.blocks:
                visit(inner)

    visit(program.body)
    return (found | (stored & indexed & shared)) - reduced
