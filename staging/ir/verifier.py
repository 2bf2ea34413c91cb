"""Checks that a program is well formed: scopes, labels, types, and the nodes that its kind allows.

A value out of scope raises `StagingError`, since a user can cause that. Any other fault is the
library's, and raises `AssertionError`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir import dialects, markers, shaders
from relalg.staging.ir.operations import ARITIES, COMPARISONS
from relalg.staging.ir.shaders import Shader
from relalg.staging.ir.types import Column, Scalar, Table, Type, stored_as
from relalg.staging.ir.unit import ITEMS, UNIT

_Types: TypeAlias = list[Type]
_Match: TypeAlias = Callable[..., bool]
_BOOL, _I32, _U32 = Scalar.BOOL, Scalar.I32, Scalar.U32


class Rule(NamedTuple):
    """Where a class of node may stand, and what it takes.

    `fits(node, types, match)` tests the types of the operands. `match(types, *expected)` compares
    types as the program's kind does: the library's own programs use keys and `Int32`s alike.
    """

    kinds: Collection[str]  # of program, and "shader"
    fits: Callable[[Any, _Types, _Match], bool]
    blocks: int = 0


def verify(program: ir.Program) -> None:
    table = {"items": ITEMS, "task": ITEMS, "scalar": UNIT}.get(program.kind)
    if (program.table is not table) if table else (program.table in (ITEMS, UNIT)):
        raise AssertionError(f"a program of the kind {program.kind!r} is over {program.table}")
    kinds = {program.kind}
    columns = (getattr(node, "column", None) for node in ir.walk(program.body))
    if program.kind == "rows" and any(column and column.table.is_internal for column in columns):
        kinds.add("items")  # it has the library's code for an auxiliary structure
    _Verifier(kinds, (program.row, *program.parameters)).block(program.body, frozenset())


def verify_runnable(program: ir.Program | Shader) -> None:
    """Also refuse the nodes of joins and edits, which no device knows."""
    if isinstance(program, Shader):
        _Verifier({"shader"}, (program.thread, *program.uniforms)).block(program.body, frozenset())
        return
    verify(program)
    for node in ir.walk(program.body):
        if type(node) in _LOWERED_FIRST:
            raise _fault(node, "must be lowered before a device sees it")


def _fault(node: ir.Node, problem: str) -> AssertionError:
    return AssertionError(f"the {type(node).__name__} from {node.position} {problem}")


def _exactly(types: Sequence[Type], *expected: Type) -> bool:
    return tuple(types) == expected


def _as_stored(types: Sequence[Type], *expected: Type) -> bool:
    return _exactly(types, *expected) or [*map(stored_as, types)] == [*map(stored_as, expected)]


class _Verifier:
    def __init__(self, kinds: AbstractSet[str], inputs: Sequence[ir.Input]) -> None:
        self._kinds, self._visible = kinds, set[ir.Node](inputs)
        self._match = _exactly if kinds.isdisjoint(_LIBRARY) else _as_stored
        if len(self._visible) < len(inputs):
            raise AssertionError("an input is bound twice")

    def block(self, nodes: ir.Block, labels: frozenset[ir.Label]) -> None:
        visible = self._visible
        for node in nodes:
            for value in node.args:
                if value not in visible and not isinstance(value, ir.Const):
                    raise StagingError(
                        "a value is used outside the branch, loop or kernel that computed it\n"
                        f"{value.position.quote()}      computes it\n"
                        f"{node.position.quote()}      uses it\n"
                        "Carry it out in a local name, or with the builders in a Var."
                    )
            self._node(node)
            if node.blocks:
                self._inside(node, labels)
            elif isinstance(node, ir.Value):
                visible.add(node)
            elif isinstance(node, ir.Leave) and node.label not in labels:
                raise _fault(node, "is outside the scope that it leaves")
        visible.difference_update(nodes)

    def _node(self, node: ir.Node) -> None:
        if type(node) not in RULES:
            raise _fault(node, "has no rule in the verifier")
        kinds, fits, blocks = RULES[type(node)]
        if self._kinds.isdisjoint(kinds):
            raise _fault(node, f"may not stand in a program of the kind {max(self._kinds)!r}")
        if len(node.blocks) != blocks:
            raise _fault(node, f"has {len(node.blocks)} blocks, not {blocks}")
        types = [value.type for value in node.args]
        if not fits(node, types, self._match):
            raise _fault(node, f"is ill typed, with operands ({', '.join(map(str, types))})")

    def _inside(self, node: ir.Node, labels: frozenset[ir.Label]) -> None:
        bound = set[ir.Node]()
        if isinstance(node, ir.Scope):
            labels |= {node.label}
        elif isinstance(node, ir.ForEach):
            bound = {node.row}
        elif isinstance(node, ir.For):
            bound = {node.number}
        elif isinstance(node, ir.Spread):
            bound, labels = {node.number}, labels if node.is_ordered else frozenset()
        elif isinstance(node, ir.Descent):
            bound, labels = {*node.inputs}, frozenset()
        self._visible |= bound
        for inner in node.blocks:
            self.block(inner, labels)
        self._visible -= bound


def _is_bare(_: ir.Node, types: _Types, match: _Match) -> bool:
    return not types


def _takes_any(_: ir.Node, types: _Types, match: _Match) -> bool:
    return True


def _is_key(types: _Types, match: _Match) -> bool:
    return len(types) == 1 and (isinstance(types[0], Table) or match(types, ITEMS))


def _is_slot(kind: Type, column: Column, slot: int) -> bool:
    """Whether a slot holds this type.

    Keys are compared as stored, since a column declares one table for a key, and a store may take
    that to mean another.
    """
    return 0 <= slot < len(column.slots) and stored_as(kind) is stored_as(column.slots[slot])


def _op(op: ir.Op, types: _Types, match: _Match) -> bool:
    if op.name == "cast":
        return len(types) == 1 and all(match([x], stored_as(x)) for x in (types[0], op.type))
    if op.name == "select":
        return match(types, _BOOL, op.type, op.type)
    if op.name in COMPARISONS:
        return op.type is _BOOL and len(types) == 2 and match(types[:1], types[1])
    return op.name in ARITIES and match(types, *[op.type] * ARITIES[op.name])


def _stores(node: ir.StoreField | dialects.ArgminStore, types: _Types, match: _Match) -> bool:
    column = node.column
    return (
        len(types) == 2 and match(types[:1], column.table) and _is_slot(types[1], column, node.slot)
    )


def _indexes(node: ir.LoadFieldAt | ir.StoreFieldAt, types: _Types, match: _Match) -> bool:
    """`types` are those of the row, the index and the value."""
    return (
        len(types) == 3
        and match(types[:2], node.column.table, _I32)
        and bool(node.slots)
        and all(_is_slot(types[2], node.column, slot) for slot in node.slots)
    )


def _counts(node: ir.For, types: _Types, match: _Match) -> bool:
    kind = node.number.type
    return kind in (_I32, Scalar.I64) and node.step != 0 and match(types, kind, kind)


def _in_global(node: ir.LoadGlobal | ir.StoreGlobal, types: _Types, match: _Match) -> bool:
    """`types` are those of the indices, and then of the value."""
    slots, reached = node.register.slots, ir.slots_reached(node.slot, node.axes)
    if not reached or min(reached) < 0 or max(reached) >= len(slots):
        return False
    kind = slots[node.slot]
    return match(types, *[_I32] * len(node.axes), kind) and all(slots[x] is kind for x in reached)


def _cell(node: ir.Cell, types: _Types, _: _Match) -> bool:
    is_grid = isinstance(node.type, Table) and node.type.axes == len(types)
    return is_grid and set(map(stored_as, types)) <= {_I32, Scalar.I64}


def _coordinate(node: ir.Coordinate, types: _Types, _: _Match) -> bool:
    return len(types) == 1 and isinstance(types[0], Table) and node.axis < types[0].axes


def _shows(node: ir.Print | ir.Fail, types: _Types, _: _Match) -> bool:
    return len(types) == sum(not isinstance(part, str) for part in node.template)


def _indices(node: shaders.Fetch | shaders.Put | shaders.FetchAdd) -> _Types:
    return [_I32] * len(node.address.scales)


_LIBRARY = ("items", "task")
_PROGRAMS = ("rows", "scalar", *_LIBRARY)
_ALL = (*_PROGRAMS, "shader")
_JOIN, _EDIT, _SHADER = ("items",), ("rows",), ("shader",)

# Each lambda takes a node `n`, the types `t` of its operands, and the match `m`: see `Rule`.
_LOWERED_FIRST: Mapping[type[ir.Node], Rule] = {
    dialects.Emit: Rule(_JOIN + _EDIT, _is_bare),  # kernels and viewdefs emit too
    dialects.Fresh: Rule(_JOIN + _EDIT, lambda n, t, m: not t and n.type is n.site.table),
    dialects.IsNew: Rule(_JOIN, lambda n, t, m: not t and n.type is _BOOL),
    dialects.ReadBack: Rule(
        _JOIN + _EDIT, lambda n, t, m: not t and _is_slot(n.type, n.column, n.slot)
    ),
    dialects.Write: Rule(
        _JOIN + _EDIT, lambda n, t, m: len(t) == 1 and _is_slot(t[0], n.column, n.slot)
    ),
    dialects.Wins: Rule(
        _JOIN, lambda n, t, m: m([n.type, *t], _BOOL, n.column.table, n.column.slots[0])
    ),
    dialects.Opened: Rule(_JOIN, lambda n, t, m: [*map(type, n.args)] == [dialects.Wins]),
    dialects.ArgminStore: Rule(_JOIN, _stores),
    dialects.Result: Rule(_JOIN, _takes_any),
    dialects.Create: Rule(_EDIT, lambda n, t, m: not t or m(t, n.table)),
    dialects.Created: Rule(_EDIT, lambda n, t, m: not t and isinstance(n.type, Table)),
    dialects.Delete: Rule(_EDIT, lambda n, t, m: _is_key(t, m)),
    dialects.Abort: Rule(_EDIT, _is_bare),
    dialects.Before: Rule(
        _EDIT, lambda n, t, m: _is_key(t[:1], m) and m([n.type, *t[1:]], _BOOL, t[0])
    ),
    markers.Ruled: Rule(_PROGRAMS, lambda n, t, m: n.inputs < len(t)),
    markers.Output: Rule(_PROGRAMS, lambda n, t, m: m(t, n.type, _BOOL)),
    markers.Stopped: Rule(_PROGRAMS, lambda n, t, m: m(t, n.type)),
    dialects.Yield: Rule(_EDIT, lambda n, t, m: all(isinstance(x, Table) for x in t)),
}

RULES: Mapping[type[ir.Node], Rule] = {
    ir.Const: Rule((), _is_bare),  # these two are only ever operands
    ir.Input: Rule((), _is_bare),
    ir.Op: Rule(_ALL, _op),
    ir.Lookup: Rule(_ALL, lambda n, t, m: len(t) == 1 and stored_as(t[0]).is_integer),
    ir.Read: Rule(_ALL, lambda n, t, m: m([n.type, *t], n.variable.type)),
    ir.Assign: Rule(_ALL, lambda n, t, m: m(t, n.variable.type)),
    ir.If: Rule(_ALL, lambda n, t, m: m(t, _BOOL), blocks=2),
    ir.Scope: Rule(_ALL, _is_bare, blocks=1),
    ir.Loop: Rule(_ALL, _is_bare, blocks=1),
    ir.For: Rule(_ALL, _counts, blocks=1),
    ir.LoadElement: Rule(_ALL, lambda n, t, m: m([n.type, *t], n.array.type, _I32)),
    ir.StoreElement: Rule(_ALL, lambda n, t, m: m(t, _I32, n.array.type)),
    ir.Leave: Rule(_ALL, _is_bare),
    ir.LoadGlobal: Rule(_PROGRAMS, lambda n, t, m: _in_global(n, [*t, n.type], m)),
    ir.StoreGlobal: Rule(_PROGRAMS, _in_global),
    ir.Print: Rule(_PROGRAMS, _shows),
    ir.Fail: Rule(_PROGRAMS, _shows),
    # A scalar step can reach a grid's cell. The graph refuses it later if it touches a field there.
    ir.Extent: Rule(_PROGRAMS, _is_bare),
    ir.Cell: Rule(_PROGRAMS, _cell),
    ir.Coordinate: Rule(_PROGRAMS, _coordinate),
    ir.RowId: Rule(_PROGRAMS, lambda n, t, m: len(t) == 1 and isinstance(t[0], Table)),
    ir.Require: Rule(_PROGRAMS, lambda n, t, m: _is_key(t, m) and m(t, n.type)),
    ir.LoadField: Rule(
        _PROGRAMS, lambda n, t, m: m(t, n.column.table) and _is_slot(n.type, n.column, n.slot)
    ),
    ir.StoreField: Rule(_PROGRAMS, _stores),
    ir.LoadFieldAt: Rule(_PROGRAMS, lambda n, t, m: _indexes(n, [*t, n.type], m)),
    ir.StoreFieldAt: Rule(_PROGRAMS, _indexes),
    ir.ForEach: Rule(_PROGRAMS, lambda n, t, m: _is_key(t, m), blocks=1),
    ir.Claim: Rule(
        _LIBRARY,
        lambda n, t, m: m(
            [*t, n.column.slots[n.slot], n.variable.type], n.column.table, _I32, _I32
        ),
    ),
    ir.Prefetch: Rule(_LIBRARY, lambda n, t, m: m(t, n.column.table)),
    ir.Append: Rule(("items",), lambda n, t, m: m(t, _I32, _I32, *n.column.slots)),
    ir.Spread: Rule(
        ("items",), lambda n, t, m: bool(t) and m(t, *[_I32, _I32] * (len(t) // 2)), blocks=1
    ),
    ir.Descent: Rule(("rows",), lambda n, t, m: m(t, _I32, _I32), blocks=1),
    ir.Pause: Rule(("task",), _is_bare),
    **_LOWERED_FIRST,
    shaders.Fetch: Rule(_SHADER, lambda n, t, m: t == _indices(n)),
    shaders.Put: Rule(_SHADER, lambda n, t, m: bool(t) and t[:-1] == _indices(n)),
    shaders.FetchAdd: Rule(_SHADER, lambda n, t, m: m([n.type, *t], _I32, *_indices(n), _I32)),
    shaders.Quotient: Rule(_SHADER, lambda n, t, m: m([n.type, *t], _I32, _I32, _I32, _U32, _U32)),
    shaders.Contribute: Rule(_SHADER, lambda n, t, m: m(t, n.total.type)),
}
