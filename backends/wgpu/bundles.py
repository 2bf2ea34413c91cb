"""Finds runs of like atomic reductions, which can be deferred and then done in one loop.

lavapipe inlines every call, and needs minutes to compile a hundred compare-and-swap loops. A GPU
is better off without this, since the waiting values would have to leave its registers.
"""

from __future__ import annotations

from collections import defaultdict

from relalg.staging import ir
from relalg.staging.ir.shaders import Fetch, FetchAdd, Put
from relalg.staging.ir.types import stored_as

FEWEST = 8


def bundles(body: ir.Block) -> list[list[Put]]:
    """Find the runs. No control flow stands within one, nor another use of its binding."""
    found: list[list[Put]] = []
    for block in (body, *(inner for node in ir.walk(body) for inner in node.blocks)):
        growing: dict[int, list[Put]] = defaultdict(list)
        for node in block:
            if node.blocks or isinstance(node, ir.Leave):
                growing.clear()
            elif (
                isinstance(node, Put) and node.reduction and stored_as(node.args[-1].type).is_float
            ):
                bundle = growing[node.address.binding]
                if not bundle or _operation(bundle[0]) != _operation(node):
                    bundle = growing[node.address.binding] = []
                    found.append(bundle)
                bundle.append(node)
            elif isinstance(node, Fetch | Put | FetchAdd):
                growing.pop(node.address.binding, None)
    return [bundle for bundle in found if len(bundle) >= FEWEST]


def _operation(put: Put) -> object:
    return put.reduction, put.args[-1].type
