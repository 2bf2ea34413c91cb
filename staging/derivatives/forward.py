"""Forward mode: computes tangents beside the values, for several directions at once."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from relalg.staging import ir
from relalg.staging.derivatives.partials import differentiable_operands, is_real, times_partial
from relalg.staging.derivatives.rules import rule_block
from relalg.staging.errors import StagingError
from relalg.staging.ir import dialects
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.markers import Output, Rule, Ruled, Stopped, Tangents
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Column, Register, Scalar
from relalg.staging.passes.descents import expand_descents
from relalg.staging.passes.pipeline import ir_pass

Shadows: TypeAlias = Mapping[Column | Register, Column | Register]

LOADS = ir.LoadField, ir.LoadFieldAt, ir.LoadGlobal, dialects.ReadBack
_STORES = ir.StoreField, ir.StoreFieldAt, ir.StoreGlobal, dialects.Write, dialects.ArgminStore
_CONTROL = ir.If, ir.Scope, ir.Loop, ir.ForEach, ir.Spread
_INERT = ir.Lookup, Stopped, ir.Leave, ir.Print, ir.Fail, dialects.Emit, dialects.Result
_STEEP = "sqrt", "cbrt", "pow", "asin", "acos"  # their slope can be infinite where they are not
_CHOICES = "min", "max", "minimum", "maximum"


@dataclasses.dataclass(frozen=True)
class Direction:
    """Where the tangents of one direction start.

    `instead` may give another rule for a marker, which counts whether or not the inputs vary.
    """

    seeds: Mapping[ir.Value, ir.Value] = dataclasses.field(default_factory=dict)
    shadows: Shadows = dataclasses.field(default_factory=dict)
    instead: Callable[[Ruled], Rule | None] = lambda _: None
    wanted: Collection[ir.Value] | None = None  # whose tangents are used, if not those of all
    is_bound: bool = False  # every term counts by its size, as in a bound on errors


def push_forward(
    block: ir.Block, directions: Sequence[Direction]
) -> tuple[ir.Block, list[Mapping[ir.Value, ir.Value]]]:
    """The block with the code for its tangents, and in each direction those that may not be zero.

    It keeps the block's own values, and each tangent is visible wherever its value is.
    """
    code = Builder()
    passes = [_Tangents(code, block, direction) for direction in directions]
    _copy(code, block, passes)
    return code.body, [each.of for each in passes]


@ir_pass
def tangent_program(program: ir.Program, *shadows: Shadows) -> ir.Program:
    """The program that also takes some shadows from the tangents before it to those after it.

    A field or a global with no shadow counts as constant. The markers are kept.
    """
    program = expand_descents(program)
    stored = [node.args[-1] for node in ir.walk(program.body) if isinstance(node, _STORES)]
    body, _ = push_forward(program.body, [Direction(shadows=x, wanted=stored) for x in shadows])
    return dataclasses.replace(program, body=without_dead_code(body))


def _copy(code: Builder, block: ir.Block, passes: Sequence[_Tangents]) -> None:
    for node in block:
        if not node.blocks:
            code.emit(node)
            for each in passes:
                each.follow(node)
            continue
        if not isinstance(node, _CONTROL):
            raise _refusal(node, f"a {type(node).__name__}")
        blocks = []
        for inner in node.blocks:
            with code.block() as nodes:
                _copy(code, inner, passes)
            blocks.append(tuple(nodes))
        is_unordered = isinstance(node, ir.Spread) and not node.is_ordered
        if (is_unordered or isinstance(node, ir.Descent)) and any(
            getattr(x, "variable", None) in each.active
            for x in ir.walk(node.blocks[0])
            for each in passes
        ):
            raise _refusal(node, "this search")
        code.emit(changed(node, node.args, tuple(blocks)))


def _refusal(node: ir.Node, what: str) -> StagingError:
    return StagingError(f"{what} has no derivative in forward mode\n{node.position.quote()}")


def _target(node: Any) -> Column | Register:
    found: Column | Register = node.register if hasattr(node, "register") else node.column
    return found


def _flows(node: ir.Node, direction: Direction) -> Iterator[tuple[object, object]]:
    """Pairs of a source and what depends on it differentiably. None is a source that varies."""
    if isinstance(node, ir.Op):
        yield from ((node.args[k], node) for k in differentiable_operands(node))
    elif isinstance(node, ir.Read | ir.LoadElement):
        yield node.variable if isinstance(node, ir.Read) else node.array, node
    elif isinstance(node, ir.Assign | ir.StoreElement):
        yield node.args[-1], node.variable if isinstance(node, ir.Assign) else node.array
    elif isinstance(node, Output):
        yield node.args[1], node
    elif isinstance(node, Ruled):
        inputs = [None] if direction.instead(node) else node.args[: node.inputs]
        yield from ((x, node) for x in inputs)
    elif isinstance(node, LOADS) and is_real(node.type) and _target(node) in direction.shadows:
        yield None, node


def active_in(block: ir.Block, direction: Direction) -> set[object]:
    """The values, variables and arrays that may have a tangent, and whose tangent is used."""
    users, sources = (
        defaultdict[object, list[object]](list),
        defaultdict[object, list[object]](list),
    )
    for node in ir.walk(block):
        for source, user in _flows(node, direction):
            users[source].append(user)
            sources[user].append(source)
    varied = _reached([None, *direction.seeds], users) - {None}
    return varied if direction.wanted is None else varied & _reached(direction.wanted, sources)


def _reached(start: Iterable[object], edges: Mapping[object, list[object]]) -> set[object]:
    found, pending = set[object](), [*start]
    while pending:
        if (thing := pending.pop()) not in found:
            found.add(thing)
            pending += edges.get(thing, ())
    return found


class _Tangents:
    """Writes the tangents of one direction.

    Where a choice may have taken a constant, a flag says whether the value moves at all. So
    `sqrt(max(x, 0))` has slope 0 below 0, and not zero times infinity. Unused flags are dead code.
    """

    def __init__(self, code: Builder, block: ir.Block, direction: Direction) -> None:
        self._code, self._direction = code, direction
        self.active = active_in(block, direction)
        self.of: dict[ir.Value, ir.Value] = dict(direction.seeds)
        self._moves: dict[ir.Value, ir.Value] = {}
        self._rules: dict[ir.Value, Tangents] = {}
        self._twins: dict[object, Any] = {}
        self._flags = defaultdict[ir.Variable, ir.Variable](lambda: ir.Variable(Scalar.BOOL))

    def _or_zero(self, value: ir.Value) -> ir.Value:
        return self.of.get(value) or self._code.const(0, value.type)

    def _sized(self, term: ir.Value) -> ir.Value:
        return self._code.op("abs", term) if self._direction.is_bound else term

    def _is_moving(self, value: ir.Value) -> ir.Value:
        return self._moves.get(value) or self._code.const(value in self.of, Scalar.BOOL)

    def _twin(self, state: ir.Variable | ir.LocalArray) -> Any:
        return self._twins.setdefault(state, dataclasses.replace(state))

    def follow(self, node: ir.Node) -> None:
        code = self._code
        if isinstance(node, ir.Assign):
            if node.variable in self.active:
                code.assign(self._twin(node.variable), self._or_zero(node.args[0]))
                code.assign(self._flags[node.variable], self._is_moving(node.args[0]))
        elif isinstance(node, ir.StoreElement):
            if node.array in self.active:
                code.set_element(self._twin(node.array), node.args[0], self._or_zero(node.args[1]))
        elif isinstance(node, _STORES):
            if is_real(node.args[-1].type) and _target(node) in self._direction.shadows:
                self._store(node)
        elif isinstance(node, ir.Value) and node in self.active:
            if node not in self._direction.seeds and (tangent := self._tangent(node)):
                self.of[node] = self._sized(tangent) if isinstance(node, Output) else tangent
        elif not isinstance(node, (*_INERT, *LOADS, ir.Op, ir.Read, ir.LoadElement, Output)):
            is_exact = isinstance(node, ir.Value) and not is_real(node.type)
            if not is_exact and any(x in self.of for x in node.args) | isinstance(node, ir.Value):
                raise _refusal(node, f"a {type(node).__name__}")

    def _shadowed(self, node: ir.Node, args: tuple[ir.Value, ...]) -> Any:
        shadow = self._direction.shadows[_target(node)]
        place: dict[str, Any] = {"register" if isinstance(shadow, Register) else "column": shadow}
        return self._code.emit(dataclasses.replace(node, args=args, **place))

    def _store(self, node: ir.Node) -> None:
        reduction = getattr(node, "reduction", None)
        if reduction not in (None, "add"):
            raise _refusal(node, f"a reduction by {reduction}")
        if reduction is None or node.args[-1] in self.of:
            self._shadowed(node, (*node.args[:-1], self._or_zero(node.args[-1])))

    def _tangent(self, node: ir.Value) -> ir.Value | None:
        code = self._code
        if isinstance(node, ir.Op):
            return self._operation(node)
        if isinstance(node, ir.Read) and node.variable in self.active:
            self._moves[node] = code.read(self._flags[node.variable])
            return code.read(self._twin(node.variable))
        if isinstance(node, ir.LoadElement) and node.array in self.active:
            return code.element(self._twin(node.array), node.args[0])
        if isinstance(node, Output) and node.args[1] in self._rules:
            return self._rules[node.args[1]][node.number]
        if isinstance(node, Ruled):
            self._apply(node)
        elif isinstance(node, LOADS) and _target(node) in self._direction.shadows:
            load: ir.Value = self._shadowed(node, node.args)
            return load
        return None

    def _apply(self, node: Ruled) -> None:
        inputs, other = node.args[: node.inputs], self._direction.instead(node)
        tangents = [self.of.get(x) for x in inputs]
        if other or any(tangents):
            block, results = rule_block(node, node.args, tangents, other)
            for inner in block:
                self._code.emit(inner)
            self._rules[node] = results

    def _operation(self, node: ir.Op) -> ir.Value | None:
        code, args = self._code, node.args
        places = [k for k in differentiable_operands(node) if args[k] in self.of]
        if not places:
            return None
        if node.name == "select":
            self._moves[node] = code.op("select", args[0], *map(self._is_moving, args[1:]))
            return code.op("select", args[0], *map(self._or_zero, args[1:]))
        total: ir.Value | None = None
        flags: list[ir.Value | None] = []
        for k in places:
            term = self.of[args[k]]
            if not (self._direction.is_bound and node.name in ("add", "sub", "neg", "abs")):
                term = self._sized(times_partial(code, node.name, k, term, node, args))
            moves = self._moves.get(args[k])
            if moves and node.name in _STEEP:
                term = code.op("select", moves, term, 0)
            elif node.name in _CHOICES:
                moves = code.op("and", code.op("eq", args[k], node), self._is_moving(args[k]))
            total = term if total is None else code.op("add", total, term)
            flags.append(moves)
        if all(flags):
            known = [flag for flag in flags if flag]
            self._moves[node] = known[0]
            for flag in known[1:]:
                self._moves[node] = code.op("or", self._moves[node], flag)
        return total
