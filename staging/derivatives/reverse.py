"""Reverse mode: the adjoint of a block.

The block is made structured, and runs forwards once. Its nodes then pass their adjoints to their
operands, from the last to the first. An adjoint is a list of terms until its value is reached. Only
one that comes out of a branch or a loop needs a variable.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from relalg.staging import ir
from relalg.staging.derivatives.activity import (
    EXTREMES,
    LINEAR,
    Activity,
    Load,
    Side,
    Store,
    divisor_of,
)
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.loops import Sweep
from relalg.staging.derivatives.partials import differentiable_operands, is_real, times_partial
from relalg.staging.derivatives.primal import Copy, Restored
from relalg.staging.derivatives.rules import rule_block
from relalg.staging.derivatives.structured import FALSE, TRUE, structured, zero
from relalg.staging.derivatives.terms import Guard, Term, counts, either, exact, holds, total
from relalg.staging.errors import StagingError
from relalg.staging.ir.liveness import without_dead_loops
from relalg.staging.ir.markers import Output, Ruled
from relalg.staging.ir.regions import Branch, Carried, Repeat
from relalg.staging.ir.types import Scalar

_PRODUCTS = "mul", "fma"


class Pullback(NamedTuple):
    body: ir.Block
    adjoints: list[ir.Value]
    values: list[ir.Value]


def pull_back(
    block: ir.Block,
    seeds: Sequence[tuple[ir.Value, ir.Value]],
    wrt: Sequence[ir.Value],
    keep: Sequence[ir.Value] = (),
) -> Pullback:
    """Code to stand in place of a block, with the adjoints of `wrt` and the values of `keep`.

    Each seed is a value and its adjoint. `wrt` are from outside the block. Everything else from
    outside is a constant, and the block must not change it.
    """
    for node in ir.walk(block):
        if isinstance(node, Store):
            raise StagingError(
                "a function that is differentiated may not write to a field or a global\n"
                + node.position.quote()
            )
    nodes, outputs = structured(block, [*(value for value, _ in seeds), *keep])
    outputs, kept = outputs[: len(seeds)], outputs[len(seeds) :]
    sweep = Sweep(Activity(nodes, wrt, outputs, kept), code := Draft())
    sweep.reports = True
    sweep.write(nodes, None)
    sweep.reports = False
    terms = [(x, Term(adjoint)) for x, (_, adjoint) in zip(outputs, seeds, strict=True)]
    found = Reversal(sweep).run(nodes, terms, wrt)
    adjoints = [exact(code, t) if t else zero(x.type) for x, t in zip(wrt, found, strict=True)]
    values = [sweep.get(x) for x in kept]
    return Pullback(without_dead_loops(code.finished(), adjoints + values), adjoints, values)


class Shadows(Protocol):
    """Where the adjoints of fields and globals lie. `place` is an access's row and indices."""

    def seed(self, copy: Copy, store: Store, place: Sequence[ir.Value]) -> Term:
        """The adjoint of the value that is stored."""

    def deposit(self, code: Draft, load: Load, place: Sequence[ir.Value], value: ir.Value) -> None:
        """Take in the adjoint of a value that was loaded."""


@dataclass
class _Sum:
    """The part of an adjoint that inner blocks add up in a variable."""

    variable: ir.Variable
    guards: list[Guard] = field(default_factory=list)
    has_origin: bool = False


class _Frame:
    """The adjoint of one block. It runs whenever `guard` holds, if that is known."""

    def __init__(self, copy: Copy, sweep: Sweep, guard: Guard | None, *, is_loop: bool) -> None:
        self.copy, self.sweep, self.guard, self.is_loop = copy, sweep, guard, is_loop
        self.code, self.start = copy.code, copy.code.gap()
        self.terms = defaultdict[Hashable, list[Term]](list)
        self.sums: dict[Hashable, _Sum] = {}
        self.flags: dict[Hashable, ir.Value] = {}  # to be read after the open branch or loop
        # The loads whose adjoints wait for all others from their row, by row and slot.
        self.loads = defaultdict[ir.Value | None, dict[Hashable, Load]](dict)


class Reversal:
    """Writes the adjoint after a forward sweep."""

    def __init__(self, sweep: Sweep, shadows: Shadows | None = None) -> None:
        self._activity, self._flow, self._shadows = sweep.activity, sweep.activity.flow, shadows
        self._active = sweep.activity.active
        self._frames = [_Frame(sweep, sweep, (), is_loop=False)]
        self._depths: dict[Hashable, int] = {}  # of what has an adjoint but is no value
        self._arrays: dict[ir.LocalArray, ir.LocalArray] = {}
        self._updated = set(sweep.activity.updates.values())

    def run(
        self, block: ir.Block, seeds: Sequence[tuple[ir.Value, Term]], wrt: Sequence[ir.Value]
    ) -> list[Term | None]:
        for value, term in seeds:
            self._add(value, term)
        self._block(block, None)
        return [self._take(x) for x in wrt]

    @property
    def _frame(self) -> _Frame:
        return self._frames[-1]

    def _add(self, value: ir.Value, term: Term | None) -> None:
        if term and value in self._active:
            self._frame.terms[value].append(term)

    def _take(self, key: Hashable) -> Term | None:
        """The whole adjoint of something that belongs to the open block."""
        frame = self._frame
        terms = frame.terms.pop(key, [])
        if added := frame.sums.pop(key, None):
            value, guard = frame.code.read(added.variable), either(frame.code, added.guards)
            terms.append(Term(value, guard, origin=value if added.has_origin else None))
        return total(frame.code, terms) if terms else None

    def _block(self, block: ir.Block, side: Side | None) -> None:
        frame = self._frame
        for array in self._activity.arrays[side]:
            if array in self._active:
                self._arrays[array] = dataclasses.replace(array)
                frame.start.clear(self._arrays[array])
        for node in reversed(block):
            if isinstance(node, ir.Value) and node in frame.loads:
                self._deposit(node)
            if node in self._active:
                frame.code.position = node.position
                self._node(node)
        for row in list(frame.loads):
            self._deposit(row)

    def _node(self, node: ir.Node) -> None:
        copy, code = self._frame.copy, self._frame.code
        if isinstance(node, Branch | Repeat):
            self._branch(node) if isinstance(node, Branch) else self._repeat(node)
            for flag in self._frame.flags.values():
                code.emit(flag)
            self._frame.flags.clear()
        elif isinstance(node, Ruled):
            self._rule(node)
        elif isinstance(node, ir.StoreElement):
            array, index = self._arrays[node.array], copy.get(node.args[0])
            self._add(node.args[1], Term.stored(code.element(array, index)))
            if node not in self._activity.updates:
                code.set_element(array, index, zero(array.type))
        elif isinstance(node, Store):
            assert self._shadows
            place = [copy.get(x) for x in node.args[:-1]]
            self._add(node.args[-1], self._shadows.seed(copy, node, place))
        elif term := self._take(node):
            self._value(node, term)

    def _value(self, node: ir.Node, term: Term) -> None:
        frame, code = self._frame, self._frame.code
        if isinstance(node, ir.Op):
            terms = dict.fromkeys(differentiable_operands(node), term)
            if node.name in _PRODUCTS and node.args[0] is node.args[1]:
                terms[0] = term.scaled(code.op("add", term.value, term.value), keeps_zero=True)
                del terms[1]
            for k, each in terms.items():
                if node.args[k] in self._active:
                    self._add(node.args[k], self._by_operand(node, k, each))
        elif isinstance(node, Output):
            self._depths[key := (node.args[1], node.number)] = self._flow.depth(node.args[1])
            frame.terms[key].append(term)
        elif isinstance(node, Load):
            self._load(node, term)
        elif node not in self._updated:
            assert isinstance(node, ir.LoadElement)
            array, index = self._arrays[node.array], frame.copy.get(node.args[0])
            value = code.op("add", code.element(array, index), exact(code, term))
            code.set_element(array, index, value)

    def _by_operand(self, op: ir.Op, k: int, term: Term) -> Term:
        copy, code, name = self._frame.copy, self._frame.code, op.name
        if name == "select":
            return term.where(code, copy.get(op.args[0]), outcome=k == 1)
        if name == "add" or (name, k) in (("sub", 0), ("fma", 2)):
            return term
        result, args, divisor = copy.get(op), copy.args(op), divisor_of(op)
        if divisor and self._activity.divisors[divisor] > 1:  # they share a reciprocal
            factor = code.op("div", 1, copy.get(divisor))
            factor = code.op("mul", factor, code.const(0.5, op.type)) if name == "sqrt" else factor
            value = code.op("mul", term.value, factor)
            value = code.op("neg", code.op("mul", value, result)) if k else value
        else:
            value = times_partial(code, name, k, term.value, result, args)
        is_scaling = name in _PRODUCTS and isinstance(args[1 - k], ir.Const)
        scaled = term.scaled(value, keeps_zero=is_scaling or name in LINEAR + EXTREMES)
        if name not in EXTREMES:
            return scaled
        chosen = scaled.where(code, code.op("eq", args[k], result), outcome=True)
        return chosen._replace(is_masked=scaled.is_masked)

    # Fields and globals

    def _load(self, load: Load, term: Term) -> None:
        """All that goes to one slot of one row is summed first, in the block that finds the row."""
        frame = self._frame
        key: Hashable
        if isinstance(load, ir.LoadField):
            row, key = load.args[0], (load.column, load.slot, load.args[0])
        elif isinstance(load, ir.LoadGlobal) and not load.args:
            row, key = None, (load.register, load.slot, None)
        else:
            assert self._shadows
            value = exact(frame.code, term)
            self._shadows.deposit(frame.code, load, frame.copy.args(load), value)
            return
        self._depths[key] = depth = self._flow.depth(row) if row else 0
        self._frames[depth].loads[row][key] = load
        frame.terms[key].append(term)

    def _deposit(self, row: ir.Value | None) -> None:
        assert self._shadows
        frame, groups = self._frame, defaultdict[Guard, list[tuple[Load, Term]]](list)
        is_own = row is None or (isinstance(row, ir.Input) and row not in self._flow.sides)
        loads = frame.loads.pop(row)
        for key, load in sorted(loads.items(), key=lambda item: getattr(item[1], "slot", 0)):
            if term := self._take(key):
                groups[() if is_own else term.guard].append((load, term))
        place = [frame.copy.get(row)] if row else []
        for guard, group in groups.items():  # where the guard fails, there may be no such row
            code = Draft(frame.code) if guard else frame.code
            test = holds(frame.code, guard) if guard else None
            for load, term in group:
                value = exact(code, term._replace(guard=()) if guard else term)
                self._shadows.deposit(code, load, place, value)
            if test:
                frame.code.enclose(ir.If(args=(test,), position=code.position), code, Draft())

    # Control flow

    def _branch(self, branch: Branch) -> None:
        outer, frames = self._frame, list[_Frame]()
        seeds, (test,) = [self._take(x) for x in branch.results], outer.copy.args(branch)
        for k, block in enumerate(branch.blocks):
            code = Draft(outer.code)
            copy: Copy
            if sweep := outer.sweep.sides.get((branch, k)):
                copy = Restored(code, outer.copy, sweep, sweep.early)
            else:
                copy = sweep = Sweep(self._activity, code, outer.copy, branch)
                sweep.write(block, (branch, k))
            self._frames.append(_Frame(copy, sweep, ((test, k == 0),), is_loop=False))
            for value, seed in zip(branch.yields[k], seeds, strict=True):
                self._add(value, seed)
            self._block(block, (branch, k))
            frames.append(self._frames.pop())
        for key, terms in frames[0].terms.items():  # what both sides add needs no variable
            for term in list(terms):
                if term in (others := frames[1].terms.get(key, [])):
                    terms.remove(term)
                    others.remove(term)
                    outer.terms[key].append(term)
        for frame in frames:
            self._frames.append(frame)
            self._close()
        node = ir.If(args=(test,), position=branch.position)
        outer.code.enclose(node, *(frame.code for frame in frames))

    def _repeat(self, loop: Repeat) -> None:
        outer, sums = self._frame, list[tuple[Carried, Term | None]]()
        changing: dict[Carried, tuple[ir.Variable, ir.Variable | None]] = {}  # and if it counts
        has_origin = any(isinstance(x, ir.StoreElement) for x in ir.walk((loop,)))
        for carried in loop.carried:
            if carried.start in self._active or carried.result in self._active:
                seed = self._take(carried.result)
                has_origin |= bool(seed and seed.origin)
                if self._activity.is_sum(loop, carried):
                    sums.append((carried, seed))
                    continue
                first = exact(outer.code, seed) if seed else zero(carried.start.type)
                is_certain = bool(seed and seed.is_certain) and self._activity.always_uses(carried)
                flag = None if is_certain else outer.code.variable(counts(outer.code, seed))
                changing[carried] = outer.code.variable(first), flag

        def adjoint(code: Draft, carried: Carried) -> Term:
            variable, flag = changing[carried]
            value = code.read(variable)
            if flag is None:
                return Term(value)
            return Term(value, ((code.read(flag), True),), origin=value if has_origin else None)

        with outer.sweep.records[loop].turns(outer.copy) as turn:
            guard = () if loop.count or type(loop.head) is ir.Loop else None
            self._frames.append(_Frame(turn, turn, guard, is_loop=True))
            for carried, seed in (*sums, *((x, adjoint(turn.code, x)) for x in changing)):
                self._add(carried.end, seed)
            self._block(loop.blocks[0], (loop, 0))
            for carried, (variable, flag) in changing.items():
                term = self._take(carried.start)
                turn.code.assign(variable, exact(turn.code, term) if term else zero(variable.type))
                if flag:
                    turn.code.assign(flag, counts(turn.code, term))
            for carried, _ in sums:
                self._take(carried.start)
            self._close()
        for carried, seed in (*sums, *((x, adjoint(outer.code, x)) for x in changing)):
            self._add(carried.initial, seed)

    def _close(self) -> None:
        """End a block, and add what it has for outer values to their variables."""
        frame, code = self._frame, self._frame.code
        for key, terms in frame.terms.items():
            if not terms:
                continue
            depth = self._flow.depth(key) if isinstance(key, ir.Node) else self._depths[key]
            owner, between = self._frames[depth], self._frames[depth + 1 :]
            value = exact(code, term := total(code, terms))
            is_first = key not in owner.sums and not any(x.is_loop for x in between)
            if key not in owner.sums:
                owner.sums[key] = _Sum(owner.code.variable(zero(value.type)))
            added = owner.sums[key]
            value = value if is_first else code.op("add", code.read(added.variable), value)
            code.assign(added.variable, value)
            added.guards.append(self._guard(owner, between, term.guard))
            added.has_origin |= term.origin is not None
        self._frames.pop()

    def _guard(self, owner: _Frame, between: Sequence[_Frame], guard: Guard) -> Guard:
        """What tells the `owner` that the innermost block ran, and that a guard held there."""
        first, frame = between[0], between[-1]
        if not guard and first.guard is not None and all(x.guard == () for x in between[1:]):
            return first.guard
        if (frame, guard) not in owner.flags:
            variable, code = owner.code.variable(FALSE), frame.code
            test = holds(code, guard) if guard else TRUE
            if any(x.is_loop for x in between):  # in this form a query can still run in any order
                test = code.op("or", code.read(variable), test)
            code.assign(variable, test)
            owner.flags[frame, guard] = ir.Read(Scalar.BOOL, variable)
        return ((owner.flags[frame, guard], True),)

    def _rule(self, ruled: Ruled) -> None:
        """Transpose the rule. It is linear in its tangents, so any value of theirs will do."""
        frame, inputs = self._frame, ruled.args[: ruled.inputs]
        seeds = [self._take((ruled, k)) for k in range(len(ruled.args) - ruled.inputs)]
        tangents = [
            ir.Input(x.type) if x in self._active and is_real(x.type) else None for x in inputs
        ]
        block, results = rule_block(ruled, frame.copy.args(ruled), tangents)
        pairs = [(x, seed) for x, seed in zip(results, seeds, strict=True) if x and seed]
        nodes, outputs = structured(block, [x for x, _ in pairs])
        wrt = [x for x in tangents if x]
        sweep = Sweep(Activity(nodes, wrt, outputs), frame.code)
        sweep.values |= {x: zero(x.type) for x in wrt}
        sweep.write(nodes, None)
        terms = [(x, seed) for x, (_, seed) in zip(outputs, pairs, strict=True)]
        found = Reversal(sweep).run(nodes, terms, wrt)
        for value, term in zip(
            (x for x, t in zip(inputs, tangents, strict=True) if t), found, strict=True
        ):
            self._add(value, term)
