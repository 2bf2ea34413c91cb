"""Loop unrolling, for counted loops with constant bounds, or that count up from zero."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable

from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.inlining import Inliner
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


@ir_pass
def unroll(program: ir.Program, factor_of: Callable[[ir.For, ir.For], int]) -> ir.Program:
    """Make each loop do several turns in one, from the inside out.

    `factor_of(original, copy)` says how many, or 0 for a loop that is to stay. The turns that are
    left over follow the loop.
    """
    uses = variable_uses(program.body)

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if not isinstance(node, ir.For) or not (node.numbers is not None or _is_from_zero(node)):
            return (node,)
        assert isinstance(original, ir.For)
        if not (factor := factor_of(original, node)):
            return (node,)
        inside = variable_uses(original.blocks[0])
        shared = {variable for variable, count in inside.items() if count < uses[variable]}
        code, kind, step = Builder(), node.number.type, node.step

        def turns(*ends: ir.Value) -> None:
            first = ir.Input(kind)
            with code.block() as body:
                for k in range(factor):
                    Turn(code, node, code.op("add", first, k * step), shared).block(node.blocks[0])
            usual = node.usual_turns // factor
            code.emit(ir.For(first, factor * step, usual, args=ends, blocks=(tuple(body),)))

        if (numbers := node.numbers) is None:
            start, stop = node.args
            middle = code.op("max", code.op("sub", stop, code.op("mod", stop, factor)), 0)
            turns(start, middle)
            return *code.body, dataclasses.replace(node, args=(middle, stop), usual_turns=1)
        rolled = len(numbers) // factor * factor if len(numbers) >= 2 * factor else 0
        if rolled:
            turns(code.const(numbers[0], kind), code.const(numbers[rolled - 1] + step, kind))
        for number in numbers[rolled:]:
            Turn(code, node, code.const(number, kind), shared).block(node.blocks[0])
        return code.body

    return rebuild(program, replace)


def _is_from_zero(loop: ir.For) -> bool:
    return loop.step == 1 and isinstance(loop.args[0], ir.Const) and not loop.args[0].value


def variable_uses(block: ir.Block) -> Counter[ir.Variable]:
    nodes = ir.walk(block)
    return Counter(x.variable for x in nodes if isinstance(x, ir.Read | ir.Assign | ir.Claim))


class Turn(Inliner):
    """Copies a loop's body for one number. It has its own labels, and its own variables but for
    the `shared` ones."""

    def __init__(
        self, code: Builder, loop: ir.For, number: ir.Value, shared: set[ir.Variable]
    ) -> None:
        nodes = list(ir.walk(loop.blocks[0]))
        super().__init__(code, {loop.number: number})
        inner = {node.label for node in nodes if isinstance(node, ir.Scope)}
        self._own |= {variable: variable for variable in shared}
        for node in nodes:
            if isinstance(node, ir.LoadElement | ir.StoreElement):
                self._own[node.array] = node.array
            elif isinstance(node, ir.Leave) and node.label not in inner:
                self._own[node.label] = node.label

    def get(self, value: ir.Value) -> Expr:
        return Expr(self.code, self.values.get(value, value))
