"""Lets reverse mode see a filtered loop as a loop over its hits.

A search's loop is traced as a test of every entry, and is later made to try only a few. So each
loop that the adjoint makes of it must be filtered too, and none may count or retrace the misses.
"""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.ir.regions import Hits
from relalg.staging.ir.types import Inverse
from relalg.staging.passes.substitute import copied
from relalg.staging.passes.unmark import unmarked


def filtered(hits: Hits) -> ir.For:
    """The inverse of `hits_of`."""
    values = {**dict(zip(hits.outer, hits.args, strict=True)), hits.loop.number: hits.row}
    ends = tuple(values.get(x, x) for x in hits.loop.args)
    *test, guard = copied(hits.loop.blocks[0], values)
    guard = ir.If(args=guard.args, blocks=(*hits.blocks, ()), position=guard.position)
    blocks = ((*test, guard),)
    return ir.For(hits.row, is_filtered=True, args=ends, blocks=blocks, position=hits.position)


def hits_of(loop: ir.For) -> Hits:
    *before, guard = loop.blocks[0]
    *nodes, empty = unmarked((*before, ir.If(args=guard.args, blocks=((), ()))))
    test, needed = [empty], dict.fromkeys((*loop.args, *empty.args))
    for node in reversed(nodes):
        if node in needed:
            test.insert(0, node)
            needed |= dict.fromkeys(node.args)
    outer = tuple(
        x for x in needed if x not in test and x is not loop.number and not isinstance(x, ir.Const)
    )
    bare = ir.For(loop.number, args=loop.args, blocks=(tuple(test),))
    blocks = ((*before, *guard.blocks[0]),)
    return Hits(
        Inverse(()), loop.number, bare, outer, args=outer, blocks=blocks, position=loop.position
    )
