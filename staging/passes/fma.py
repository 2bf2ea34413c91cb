"""Contraction: decides which products are added without being rounded first.

Back ends fuse each `fma` that this makes, and forbid their compilers to fuse anything else.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

from relalg.staging import ir
from relalg.staging.ir.types import stored_as
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


@ir_pass
def contract(program: ir.Program, sums: Container[ir.Node] | None = None) -> ir.Program:
    """Make an `fma` of each sum, or each of `sums`, and its first operand that is a product."""
    fused = dict(_fused_operands(program)) if program.contracts else {}

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if original not in fused or (sums is not None and original not in sums):
            return [node]
        assert isinstance(node, ir.Op)
        i, is_difference, made = fused[original], node.name == "sub", list[ir.Node]()

        def op(name: str, *args: ir.Value) -> ir.Value:
            made.append(value := ir.Op(node.type, name, args=args, position=node.position))
            return value

        term, c = node.args[i], node.args[1 - i]
        is_negated = _is(term, "neg")
        a, b = (term.args[0] if is_negated else term).args
        if is_negated != (is_difference and i == 1):
            a = op("neg", a)
        op("fma", a, b, op("neg", c) if is_difference and i == 0 else c)
        return made

    return eliminate_dead_code(rebuild(program, replace)) if fused else program


def _is(node: ir.Node, *names: str) -> bool:
    return isinstance(node, ir.Op) and node.name in names and stored_as(node.type).is_float


def is_product(value: ir.Value) -> bool:
    """Whether it is one of floats, negated or not."""
    return _is(value.args[0] if _is(value, "neg") else value, "mul")


def _fused_operands(program: ir.Program) -> Iterator[tuple[ir.Node, int]]:
    """Yield each sum that fuses, with the number of the operand that it takes in.

    A product with another use is rounded for all of them, so `p - floor(p)` is never negative. But
    a join's body is copied into many programs over items, each with some of its uses dropped. All
    copies must round alike to find the same pairs, so there the other uses do not count.
    """
    nodes = list(ir.walk(program.body))
    uses = Counter(arg for node in nodes for arg in node.args if program.kind != "items")
    uniform: set[ir.Node] = set(program.parameters)  # computed once a launch, outside every loop
    for node in nodes:
        if (isinstance(node, ir.LoadGlobal | ir.Extent) and not node.args) or (
            isinstance(node, ir.Op)
            and all(isinstance(arg, ir.Const) or arg in uniform for arg in node.args)
        ):
            uniform.add(node)
        elif _is(node, "add", "sub"):
            for i, term in enumerate(node.args):
                product = term.args[0] if _is(term, "neg") else term
                is_shared = uses[term] > 1 or uses[product] > 1
                if is_product(term) and product not in uniform and not is_shared:
                    yield node, i
                    break
