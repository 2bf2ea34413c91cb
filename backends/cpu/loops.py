"""Chooses the forms of counted loops and computed indices that suit vector code."""

from __future__ import annotations

from relalg.backends.cpu import scatter
from relalg.staging import ir
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.passes.expand import expand

_FEW = 8  # places: to select among them costs less than one access for each lane
_INDEXED = ir.For, ir.LoadElement, ir.StoreElement, ir.LoadFieldAt, ir.StoreFieldAt


def prepare(program: ir.Program) -> ir.Program:
    if not any(isinstance(node, _INDEXED) for node in ir.walk(program.body)):
        return program
    return _expanded(program)


def _expanded(program: ir.Program) -> ir.Program:
    """Expand what varies from lane to lane, where that is the better way or the only one."""
    is_uniform = Uniformity(program).is_uniform
    short = {
        node.array
        for node in ir.walk(program.body)
        if isinstance(node, ir.LoadElement | ir.StoreElement)
        if node.array.length <= _FEW and not is_uniform(node.args[0])
    }

    def is_wanted(node: ir.Node) -> bool:
        match node:
            case ir.LoadElement() | ir.StoreElement():
                return node.array in short
            case ir.StoreFieldAt() if node.reduction:
                return isinstance(node.args[1], ir.Const) or scatter.step_of(node) is None
            case ir.LoadFieldAt(args=(row, index, *_)) | ir.StoreFieldAt(args=(row, index, *_)):
                is_short = row is program.row and len(node.slots) <= _FEW
                return isinstance(index, ir.Const) or (is_short and not is_uniform(index))
        return not is_uniform(node)

    return expand(program, is_wanted)
