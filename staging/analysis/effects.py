"""What a program reads, writes and reduces, and the rule that keeps its rows from racing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, TypeVar

from relalg.staging import ir
from relalg.staging.analysis.stencils import Stencil, Stencils
from relalg.staging.errors import EffectError
from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.source import Position

Mode: TypeAlias = Literal["read", "write", "invert"] | ir.Reduction
_T = TypeVar("_T")
_SPELLING = {"add": "+", "mul": "*", "and": "&", "or": "|", "xor": "^"}


@dataclass(frozen=True)
class Access:
    target: Column | Register
    mode: Mode
    own: bool  # it is on the kernel's own row
    stencil: Stencil
    position: Position

    @property
    def changes(self) -> bool:
        return self.mode not in ("read", "invert")

    @property
    def reduces(self) -> bool:
        return self.changes and self.mode != "write"

    def __str__(self) -> str:
        where = "" if self.own or isinstance(self.target, Register) else " on another row"
        if self.mode == "invert":
            return "inverts it, which reads it on every row"
        if self.reduces:
            return f"reduces it with {_SPELLING.get(self.mode, self.mode)}{where}"
        return f"{self.mode}s it{where}"


@dataclass(frozen=True)
class Effects:
    accesses: tuple[Access, ...]
    own_inverses: tuple[Inverse, ...]  # taken at the kernel's own row
    far_inverses: tuple[Inverse, ...]  # taken at another
    tables: tuple[Table, ...]  # every table whose rows or size it needs
    required: tuple[Column, ...]  # the keys that it uses, which must have been set

    @property
    def inverses(self) -> tuple[Inverse, ...]:
        return _distinct(self.own_inverses + self.far_inverses)

    @property
    def columns(self) -> list[Column]:
        return list({a.target: None for a in self.accesses if isinstance(a.target, Column)})

    @property
    def registers(self) -> list[Register]:
        return list({a.target: None for a in self.accesses if isinstance(a.target, Register)})

    @property
    def changed(self) -> list[Column]:
        accesses = (access for access in self.accesses if access.changes)
        return list({a.target: None for a in accesses if isinstance(a.target, Column)})


def effects_of(program: ir.Program) -> Effects:
    stencils = Stencils(program)
    accesses: list[Access] = []
    loops: list[ir.ForEach] = []
    tables, required = [program.table], []
    for node in ir.walk(program.body):
        mode: Mode = "read"
        if isinstance(node, ir.StoreField | ir.StoreGlobal):
            mode = node.reduction or "write"
        if isinstance(node, ir.LoadField | ir.StoreField):
            row = node.args[0]
            own = row is program.row
            accesses.append(Access(node.column, mode, own, stencils.of(row), node.position))
        elif isinstance(node, ir.LoadGlobal | ir.StoreGlobal):
            accesses.append(Access(node.register, mode, False, None, node.position))
        elif isinstance(node, ir.ForEach):
            loops.append(node)
            for column, _ in node.inverse.keys:
                accesses.append(Access(column, "invert", False, None, node.position))
        elif isinstance(node, ir.Cell | ir.Extent):
            tables.append(node.table if isinstance(node, ir.Extent) else ir.table_of(node))
        elif isinstance(node, ir.Require) and isinstance(node.args[0], ir.LoadField):
            required.append(node.args[0].column)
    tables += [access.target.table for access in accesses if isinstance(access.target, Column)]
    return Effects(
        _distinct(accesses),
        _distinct(loop.inverse for loop in loops if loop.args[0] is program.row),
        _distinct(loop.inverse for loop in loops if loop.args[0] is not program.row),
        _distinct(tables),
        _distinct(required),
    )


def _distinct(items: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(items))


def check_races(name: str, effects: Effects) -> None:
    """Each field is touched only on the own row, or only read, or only reduced in one way."""
    by_target: dict[Column | Register, dict[tuple[Mode, bool], Access]] = {}
    for access in effects.accesses:
        by_target.setdefault(access.target, {}).setdefault((access.mode, access.own), access)
    for target, distinct in by_target.items():
        accesses = list(distinct.values())
        if all(access.own for access in accesses):
            continue
        pairs = [
            (a, b)
            for a, b in itertools.combinations(accesses, 2)
            if (a.changes or b.changes) and not (a.reduces and a.mode == b.mode)
        ]
        # An access to another row is the one to blame, where there is a choice.
        pairs.sort(key=lambda pair: pair[0].own and pair[1].own)
        alone = [(a,) for a in accesses if a.mode == "write"]
        for culprits in (*pairs, *alone):
            raise EffectError(_report(name, target, culprits))


def _report(name: str, target: Column | Register, culprits: tuple[Access, ...]) -> str:
    width = max(len(access.position.quote()) for access in culprits)
    if not all(access.changes for access in culprits):  # then `+=` on the own row is just a write
        culprits = tuple(replace(a, mode="write") if a.own and a.changes else a for a in culprits)
    lines = [f"{access.position.quote():{width}}      {access}" for access in culprits]
    if isinstance(target, Register):
        advice = "A kernel may only read a global, or only reduce it with one operator, as in "
        advice += "`g.value += x`, `g.value |= test` or `g.value = max(g.value, x)`. Split the "
        advice += "kernel in two, or set the global from the host."
    elif len(culprits) == 1:
        advice = "Several rows may write there at once. Reduce with += or minimum, or run the "
        advice += f"kernel over {target.table}."
    else:
        advice = "Split the kernel in two, or write to a second field and swap."
    return "\n".join([f"{name} races on {target}", *lines, advice])
