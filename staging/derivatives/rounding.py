"""Fixes how the values that decide a program's path are rounded, so that its adjoint follows it.

A product is fused into a sum only if it has no other use, and an adjoint drops some uses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from relalg.staging import ir
from relalg.staging.derivatives.activity import EXTREMES, Store, reached
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.partials import is_real
from relalg.staging.passes.fma import contract, is_product
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_WITH_KINKS = *EXTREMES, "abs", "copysign", "floor", "ceil", "trunc", "rint", "fmod"


@ir_pass
def with_fixed_rounding(program: ir.Program) -> ir.Program:
    """Fuse the sums that a device would, and write the others so that it cannot."""
    if not program.contracts or not (sums := _deciding_sums(program)):
        return program
    program = contract(program, sums)
    sums = _deciding_sums(program)

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if original not in sums:
            return (node,)
        assert isinstance(node, ir.Op)
        code, (a, b) = Draft(), node.args
        code.position = node.position
        if is_product(b):
            code.op("fma", b, 1 if node.name == "add" else -1, a)
        else:
            code.op("fma", a, 1, b if node.name == "add" else code.op("neg", b))
        return code.finished()

    return rebuild(program, replace)


def _deciding_sums(program: ir.Program) -> set[ir.Node]:
    """The sums with a product on which a test, an integer or an extreme depends."""
    operands, decisions = defaultdict[Hashable, list[Hashable]](list), list[Hashable]()
    for node in ir.walk(program.body):
        operands[node] += node.args
        homes = (getattr(node, name, None) for name in ("variable", "array", "column", "register"))
        if (home := next(filter(None, homes), None)) and isinstance(node, ir.Value):
            operands[node].append(home)
        elif home:
            operands[home].append(node)
        if isinstance(node, ir.Op):
            decisions += [node] if node.name in _WITH_KINKS or not is_real(node.type) else []
        elif isinstance(node, Store) and node.reduction not in (None, "add"):
            decisions.append(node)
    # A search knows its loop by the form of the test, whose sums are fused already.
    loops = (x for x in ir.walk(program.body) if isinstance(x, ir.For) and x.is_filtered)
    tests = (node for loop in loops for node in loop.blocks[0])
    sums = (x for x in reached(operands, decisions).difference(tests) if isinstance(x, ir.Op))
    return {x for x in sums if x.name in ("add", "sub") and any(map(is_product, x.args))}
