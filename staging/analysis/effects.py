"""Effect analysis: what a program reads, writes and reduces, and whether its rows race."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar, cast

from relalg.staging import ir
from relalg.staging.analysis.stencils import Stencil, Stencils
from relalg.staging.errors import EffectError
from relalg.staging.ir import dialects, markers, shaders
from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.source import Position

Mode: TypeAlias = Literal["read", "write", "invert"] | ir.Reduction
_AtRow: TypeAlias = ir.LoadField | ir.LoadFieldAt | ir.StoreField | ir.StoreFieldAt | ir.Claim
_T = TypeVar("_T")
_SPELLING = {"add": "+", "mul": "*", "and": "&", "or": "|", "xor": "^"}


@dataclass(frozen=True)
class Access:
    """One read, write or reduction of a field or a global, with the rows that it may reach."""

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
    """All that a program accesses, inverts and resizes."""

    accesses: tuple[Access, ...]
    own_inverses: tuple[Inverse, ...]  # taken at the kernel's own row
    far_inverses: tuple[Inverse, ...]  # taken at another, or within a query loop
    tables: tuple[Table, ...]  # every table whose rows or size it needs
    required: tuple[Column, ...]  # the keys that it uses, which must have been set
    resized: tuple[Table, ...] = ()  # those whose rows it makes or deletes
    scratch: tuple[Access, ...] = ()  # a kernel's, to the arrays of its auxiliary structures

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


class _Collector:
    """The effects found so far. Each method takes one sort of node: see `RULES`."""

    def __init__(self, program: ir.Program) -> None:
        self._row, self._stencils = program.row, Stencils(program)
        self.accesses: list[Access] = []
        self.loops: list[ir.ForEach] = []
        self.argmin_stores: list[dialects.ArgminStore] = []
        self.tables = [program.table]
        self.required: list[Column] = []
        self.resized: list[Table] = []

    def nothing(self, node: ir.Node) -> None:
        pass

    def at_row(self, node: _AtRow, *modes: Mode) -> None:
        row = node.args[0]
        own, stencil = row is self._row, self._stencils.of(row)
        self.accesses += (Access(node.column, x, own, stencil, node.position) for x in modes)

    def anywhere(self, node: ir.Node, target: Column | Register, mode: Mode) -> None:
        self.accesses.append(Access(target, mode, False, None, node.position))

    def for_each(self, node: ir.ForEach) -> None:
        self.loops.append(node)
        for column, _ in node.inverse.keys:
            self.anywhere(node, column, "invert")

    def require(self, node: ir.Require) -> None:
        if isinstance(node.args[0], ir.LoadField | ir.LoadFieldAt):
            self.required.append(node.args[0].column)

    def append(self, node: ir.Append) -> None:
        self.anywhere(node, node.column, "write")
        self.anywhere(node, node.counter, "add")

    def in_shader(self, node: ir.Node) -> None:
        raise AssertionError(f"a {type(node).__name__} touches bindings: see Shader.written")


_PURE = ir.Const, ir.Input, ir.Op, ir.Lookup, ir.RowId, ir.Coordinate, ir.Prefetch
_LOCAL = ir.Read, ir.Assign, ir.LoadElement, ir.StoreElement
_CONTROL = ir.If, ir.Scope, ir.Leave, ir.Loop, ir.For, ir.Spread, ir.Descent, ir.Pause
_REPORTS = ir.Print, ir.Fail, dialects.Abort, dialects.Result
# No one else sees a new row until the launch ends. An argmin's key has a `StoreField` of its own.
_NEW_ROWS = dialects.Fresh, dialects.IsNew, dialects.ReadBack, dialects.Write, dialects.Created
_TESTS = dialects.Wins, dialects.Opened, dialects.Before, shaders.Quotient
_BYTES = shaders.Fetch, shaders.Put, shaders.FetchAdd, shaders.Contribute

RULES: dict[type[ir.Node], Callable[[_Collector, Any], None]] = {
    **dict.fromkeys((*_PURE, *_LOCAL, *_CONTROL, *markers.MARKERS), _Collector.nothing),
    **dict.fromkeys((*_REPORTS, *_NEW_ROWS, *_TESTS), _Collector.nothing),
    **dict.fromkeys(_BYTES, _Collector.in_shader),
    ir.LoadField: lambda found, n: found.at_row(n, "read"),
    ir.StoreField: lambda found, n: found.at_row(n, n.reduction or "write"),
    ir.LoadFieldAt: lambda found, n: found.at_row(n, "read"),
    ir.StoreFieldAt: lambda found, n: found.at_row(n, n.reduction or "write"),
    ir.Claim: lambda found, n: found.at_row(n, "read", "add"),
    ir.LoadGlobal: lambda found, n: found.anywhere(n, n.register, "read"),
    ir.StoreGlobal: lambda found, n: found.anywhere(n, n.register, n.reduction or "write"),
    ir.Append: _Collector.append,
    ir.ForEach: _Collector.for_each,
    ir.Require: _Collector.require,
    ir.Cell: lambda found, n: found.tables.append(ir.table_of(n)),
    ir.Extent: lambda found, n: found.tables.append(n.table),
    dialects.ArgminStore: lambda found, n: found.argmin_stores.append(n),
    dialects.Emit: lambda found, n: found.resized.append(n.site.table),
    dialects.Create: lambda found, n: found.resized.append(n.table),
    dialects.Delete: lambda found, n: found.resized.append(ir.table_of(n.args[0])),
    dialects.Yield: lambda found, n: found.resized.append(n.view),
}


def effects_of(program: ir.Program, *, as_kernel: bool = False) -> Effects:
    """`as_kernel` is for a library's program that is launched as one, beside its scratch arrays."""
    as_kernel |= program.kind == "rows"
    found = _Collector(program)
    for node in ir.walk(program.body):
        RULES[type(node)](found, node)
    accesses, loops = [*found.accesses, *_argmin_writes(found.argmin_stores)], found.loops
    scratch = [a for a in accesses if as_kernel and _is_scratch(a.target)]
    accesses = [a for a in accesses if not _is_scratch(a.target)] if scratch else accesses
    tables = (access.target.table for access in accesses if isinstance(access.target, Column))
    nested = {node for loop in loops for node in ir.walk(loop.blocks[0])}
    return Effects(
        _distinct(accesses),
        _distinct(loop.inverse for loop in loops if loop.args[0] is program.row),
        _distinct(x.inverse for x in loops if x.args[0] is not program.row or x in nested),
        _distinct((*found.tables, *tables)),
        _distinct(found.required),
        _distinct(found.resized),
        _distinct(scratch),
    )


def _is_scratch(target: Column | Register) -> bool:
    return isinstance(target, Column) and target.table.is_internal


def with_accesses(
    effects: Effects, more: Iterable[Access], listed: Iterable[Table] = ()
) -> Effects:
    """The effects of a program that counts as making these accesses too, and using these tables."""
    accesses = _distinct((*effects.accesses, *more))
    tables = (access.target.table for access in accesses if isinstance(access.target, Column))
    return replace(
        effects, accesses=accesses, tables=_distinct((*effects.tables, *tables, *listed))
    )


def _argmin_writes(nodes: list[dialects.ArgminStore]) -> list[Access]:
    """The writes under the argmins of one key count as one kind of reduction."""
    modes: dict[Column, str] = {}
    for key in _distinct(node.key for node in nodes):
        mode = f"argmin of {key}"  # two outside fields may have one name
        modes[key] = f"{mode} (number {len(modes) + 1})" if mode in modes.values() else mode
    return [Access(n.column, cast("Mode", modes[n.key]), False, None, n.position) for n in nodes]


def _distinct(items: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(items))


def check_races(name: str, effects: Effects, *, may_sweep: bool = False) -> None:
    """Raise `EffectError` on a race.

    Each field must be touched only on the own row, or only read, or only reduced in one way.
    With `may_sweep`, the error suggests a sweep if the code could be one.
    """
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
            report = _report(name, target, culprits)
            if may_sweep and isinstance(target, Column) and _could_sweep(effects):
                report += "\nTo update it in place, one row after another, make this a @sweep."
            raise EffectError(report)


def check_sweep(name: str, effects: Effects) -> None:
    """Raise `EffectError` unless the rows that a sweep conflicts on are known before it runs.

    Globals follow a kernel's rules.
    """
    for column in effects.changed:
        accesses = [access for access in effects.accesses if access.target is column]
        write = next(access for access in accesses if access.changes)
        if any(isinstance(slot, Table) for slot in column.slots):
            raise EffectError(
                f"the sweep {name} changes {column}, which holds keys\n{write.position.quote()}\n"
                "Its order follows from the keys, so change them in a kernel"
            )
        for access in accesses:
            if access.stencil is None:
                raise EffectError(
                    f"the sweep {name} writes {column}, and reaches it on a row that is known only "
                    f"when it runs\n{access.position.quote()}      {access}\n"
                    "Its order follows from the keys. In a kernel before it, store that row in a "
                    "key, or copy the field to read it there"
                )
    of_globals = tuple(a for a in effects.accesses if isinstance(a.target, Register))
    check_races(name, replace(effects, accesses=of_globals))


def _could_sweep(effects: Effects) -> bool:
    try:
        check_sweep("", effects)
    except EffectError:
        return False
    return not effects.resized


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
