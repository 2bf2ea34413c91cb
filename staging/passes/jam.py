"""Unroll and jam: several turns of an outer loop share one run of the loops inside it.

Their sums then do not wait for each other, and what they all load is loaded once. Each sum still
adds its terms in the same order.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.indices import Form, Indices, reached
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import stored_as
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.passes.unroll import Turn, variable_uses

_InLoops: TypeAlias = tuple[ir.Node, tuple[ir.For, ...]]
_STRAIGHT = (
    *(ir.Op, ir.Lookup, ir.Read, ir.Assign, ir.LoadGlobal, ir.For),
    *(ir.LoadElement, ir.StoreElement, ir.LoadField, ir.LoadFieldAt, ir.StoreFieldAt),
)
_MOST_TURNS, _MOST_LEVELS = 4, 2  # that are jammed
_LONGEST = 1024  # turns: the test for independence lists every element
_MOST_NODES = 160  # in a nest that is jammed


@ir_pass
def jam(program: ir.Program, most_sums: int) -> ir.Program:
    """Jam loops from the inside out, until their inner loops carry `most_sums` registers."""
    for _ in range(_MOST_LEVELS):
        program = _jam_innermost(program, most_sums)
    return program


@ir_pass
def _jam_innermost(program: ir.Program, most_sums: int) -> ir.Program:
    """Jam each loop that it pays to, unless one inside it is jammed."""
    if not any(isinstance(x, ir.For) and _sums(x) for x in ir.walk(program.body)):
        return program
    uses, indices, done = variable_uses(program.body), Indices(program.body), set[ir.Node]()

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if not isinstance(node, ir.For) or abs(node.step) > 1 or not (numbers := node.numbers):
            return (node,)
        inside = variable_uses(original.blocks[0])
        shared = {variable for variable, count in inside.items() if count < uses[variable]}
        sums = _sums(node)
        factor = min(most_sums // sums, len(numbers[:_MOST_TURNS])) if sums else 1
        assert isinstance(original, ir.For)
        is_innermost = done.isdisjoint(ir.walk(original.blocks[0]))
        if (
            factor < 2
            or len(numbers[:_LONGEST]) == _LONGEST
            or not is_innermost
            or not _are_independent(original, shared, indices)
        ):
            return (node,)
        done.add(original)
        code, kind, step = Builder(), node.number.type, node.step
        rolled = len(numbers) // factor * factor

        def turns(numbers: Sequence[ir.Value]) -> None:
            _jammed(code, node.blocks[0], [Turn(code, node, x, shared) for x in numbers])

        ends = code.const(numbers[0], kind), code.const(numbers[rolled - 1] + step, kind)
        with code.counted(*ends, factor * step) as first:
            turns([code.op("add", first, k * step) for k in range(factor)])
        if numbers[rolled:]:
            turns([code.const(number, kind) for number in numbers[rolled:]])
        return code.body

    return rebuild(program, replace)


def _sums(loop: ir.For) -> int:
    """The most registers that one of the loops inside carries. 64 bits a lane take two."""
    inner = (x for x in ir.walk(loop.blocks[0]) if isinstance(x, ir.For))
    bodies = (x.blocks[0] for x in inner if not any(node.blocks for node in x.blocks[0]))
    sums = ({x.variable for x in body if isinstance(x, ir.Assign)} for body in bodies)
    return max((sum(1 + stored_as(x.type).bits // 64 for x in each) for each in sums), default=0)


def _jammed(code: Builder, block: ir.Block, turns: list[Turn]) -> None:
    straight: list[ir.Node] = []
    for node in (*block, None):
        if node is not None and not isinstance(node, ir.For):
            straight.append(node)
            continue
        for turn in turns:
            turn.block(tuple(straight))
        straight = []
        if node is not None:
            number = ir.Input(node.number.type)
            for turn in turns:
                turn.values[node.number] = number
            with code.block() as nodes:
                _jammed(code, node.blocks[0], turns)
            code.emit(dataclasses.replace(node, number=number, blocks=(tuple(nodes),)))


def _nested(block: ir.Block, loops: tuple[ir.For, ...]) -> Iterator[_InLoops]:
    for node in block:
        yield node, loops
        if isinstance(node, ir.For):
            yield from _nested(node.blocks[0], (*loops, node))


def _are_independent(loop: ir.For, shared: set[ir.Variable], indices: Indices) -> bool:
    """Whether the turns have inner loops of one length, and none touches what another writes."""
    nodes = list(_nested(loop.blocks[0], ()))
    inside = {loop.number, *(x.number if isinstance(x, ir.For) else x for x, _ in nodes)}
    accesses = defaultdict[object, list[_InLoops]](list)
    for node, loops in nodes:
        if (
            not isinstance(node, _STRAIGHT)
            or getattr(node, "reduction", None)
            or (isinstance(node, ir.Assign) and node.variable in shared)
            or (isinstance(node, ir.For) and not inside.isdisjoint(node.args))
        ):
            return False
        if owner := getattr(node, "array", None) or getattr(node, "column", None):
            accesses[owner].append((node, loops))
    written = (x for x in accesses.values() if not all(isinstance(n, ir.Value) for n, _ in x))
    return len(nodes) <= _MOST_NODES and all(_are_apart(loop, x, inside, indices) for x in written)


def _are_apart(
    loop: ir.For, accesses: list[_InLoops], inside: set[ir.Node], indices: Indices
) -> bool:
    """Whether each element of an array or a field is touched by one turn alone."""
    groups, offsets, stride = set[object](), set[int](), 0
    for node, loops in accesses:
        if isinstance(node, ir.LoadField):
            return False
        *row, index = node.args if isinstance(node, ir.Value) else node.args[:-1]
        terms, constant = indices.form(index)
        outer = frozenset(term for term in terms.items() if term[0] not in inside)
        inner = {x: size for x, size in terms.items() if x in inside and x is not loop.number}
        stride, found = terms.get(loop.number, 0), reached(Form(inner, constant), loops)
        if found is None or not inside.isdisjoint(row):
            return False
        groups.add((*row, getattr(node, "slots", None), outer, stride))
        offsets |= found
    slots = getattr(accesses[0][0], "slots", ())
    touched = Counter(x + stride * number for number in loop.numbers or () for x in offsets)
    return len(groups) == 1 and len(set(slots)) == len(slots) and max(touched.values()) == 1
