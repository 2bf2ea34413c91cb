"""Stages an operation's function, and checks the rules that need no proof."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from relalg.constraints.orders import compare_rows
from relalg.frontend.parameters import Signature
from relalg.frontend.specialiser import Resolve
from relalg.frontend.static_arguments import ArgumentKey
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects, effects_of
from relalg.staging.errors import EffectError
from relalg.staging.ir.dialects import Abort, Create, Created, Delete
from relalg.staging.ir.types import Column, Table
from relalg.staging.passes.expand import expand_globals
from relalg.staging.source import Position, defined_at
from relalg.staging.stage import Staged, stage
from relalg.staging.tracing.forms import parts_of
from relalg.staging.tracing.symbols import Key, Symbol, key_of, node_of
from relalg.staging.tracing.trace import current
from relalg.typed.fields import column_of
from relalg.typed.relations import View

_Written: TypeAlias = dict[tuple[object, ...], ir.Node]


@dataclass(frozen=True, eq=False)
class StagedOperation:
    """One variant of an operation, as IR.

    Its loads and queries see the state before it, except that a new row reads as it was written.

    No `Store` has a reduction. Of two to one place in one run, the later is the one that lands.
    """

    staged: Staged
    position: Position
    names: Mapping[ir.Value, str]  # of its inputs
    nullable: frozenset[ir.Value]  # those that may be None

    @property
    def program(self) -> ir.Program:
        return self.staged.program

    @property
    def parts(self) -> list[Staged]:
        return [self.staged]

    @functools.cached_property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys((*self.staged.effects.tables, *self.resized)))

    @functools.cached_property
    def keys(self) -> list[Column]:
        used = self.staged.effects.columns
        return [each for each in used if any(isinstance(slot, Table) for slot in each.slots)]

    @property
    def resized(self) -> list[Table]:
        """The tables whose rows it may make or delete."""
        nodes = list(ir.walk(self.program.body))
        made = [node.table for node in nodes if isinstance(node, Create)]
        gone = [ir.table_of(node.args[0]) for node in nodes if isinstance(node, Delete)]
        return list(dict.fromkeys(made + gone))


def stage_operation(
    name: str,
    function: Callable[..., Any],
    signature: Signature,
    table: Table,
    shape: ArgumentKey,
    resolve: Resolve,
) -> StagedOperation:
    keys: dict[Key, str] = {}
    numbers: dict[ir.Value, str] = {}

    def arguments(declare: Any) -> tuple[list[Any], dict[str, Any]]:
        current().role = "operation"
        args, kwargs = signature.build(shape, declare)
        names = [p.name for p in signature.given][: len(args)]
        names += names[-1:] * (len(args) - len(names))
        keys.clear()
        numbers.clear()
        for argument, value in (*zip(names, args, strict=True), *kwargs.items()):
            _name(value, argument, keys, numbers)
        return args, kwargs

    staged = stage(name, function, table, arguments, resolve, _rules, forwards_keys=False)
    names = {staged.program.row: signature.row.name} | {key.node: x for key, x in keys.items()}
    nullable = frozenset(key.node for key in keys if key.nullable)
    return StagedOperation(staged, defined_at(function), names | numbers, nullable)


def _name(value: Any, name: str, keys: dict[Key, str], numbers: dict[ir.Value, str]) -> None:
    """Record the user's name for each row and number within an argument, for counter-examples."""
    if (key := key_of(value)) is not None:
        keys[key] = name
    elif isinstance(value, Symbol) and isinstance(node_of(value), ir.Input):
        numbers[node_of(value)] = name
    for i, part in value.items() if isinstance(value, dict) else enumerate(parts_of(value) or ()):
        _name(part, f"{name}[{i!r}]", keys, numbers)


def _rules(program: ir.Program) -> tuple[ir.Program, Effects]:
    program = compare_rows(expand_globals(program))
    _follow_writes(program.name, program.body, {}, {})
    for node in ir.walk(program.body):
        if isinstance(node, ir.StoreField):
            relation = node.column.table.relation
            primary = [column_of(vars(relation)[name]) for name in relation.__primary_key__]
            is_key = isinstance(node.column.slots[node.slot], Table)
            if node.column in primary or (is_key and issubclass(relation, View)):
                raise EffectError(
                    f"{program.name} writes {node.column}, which identifies its row and is fixed\n"
                    + node.position.quote()
                )
    return program, effects_of(program)


def _place(
    node: ir.LoadField | ir.StoreField | ir.LoadGlobal | ir.StoreGlobal,
) -> tuple[object, ...]:
    if isinstance(node, ir.LoadField | ir.StoreField):
        row = node.args[0]
        return node.column, node.slot, row.args[0] if isinstance(row, ir.Require) else row
    return node.register, node.slot, None


def _follow_writes(
    name: str, block: ir.Block, written: _Written, leaving: dict[ir.Label, _Written]
) -> _Written | None:
    """Refuse a read of a place that may have been written, by forward data flow. Return what may
    have been written at the block's end, or None if that is never reached."""
    written = dict(written)
    for node in block:
        if isinstance(node, ir.LoadField | ir.LoadGlobal) and (write := written.get(_place(node))):
            raise EffectError(
                f"{name} reads {_place(node)[0]} after writing it\n"
                f"{write.position.quote()}      writes it\n{node.position.quote()}      reads it\n"
                "An operation's writes land when it ends, so this would read the old value. Keep "
                "the new one in a local name, and write it once."
            )
        if isinstance(node, ir.StoreField | ir.StoreGlobal):
            written |= {} if isinstance(_place(node)[2], Created) else {_place(node): node}
        elif isinstance(node, ir.Leave):
            leaving[node.label] = leaving.get(node.label, {}) | written
        if isinstance(node, ir.Leave | ir.Fail | Abort):
            return None
        ends = [_follow_writes(name, inner, written, leaving) for inner in node.blocks]
        if isinstance(node, ir.Loop | ir.ForEach):
            anew = {*ir.walk(node.blocks[0]), getattr(node, "row", node)}
            carried = {p: n for p, n in (ends[0] or {}).items() if p[2] not in anew}
            ends = [written, _follow_writes(name, node.blocks[0], written | carried, leaving)]
        elif isinstance(node, ir.Scope):
            ends.append(leaving.pop(node.label, None))
        if ends and all(end is None for end in ends):
            return None
        for end in filter(None, ends):
            written |= end
    return written
