"""Checks that a program is well formed: scopes, labels and types."""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.operations import COMPARISONS, OPERATIONS
from relalg.staging.ir.types import Scalar, Table, Type, stored_as


def verify(program: ir.Program) -> None:
    """Raise `StagingError` for a value out of scope, the one fault that a user can cause."""
    _block(program.body, {program.row, *program.parameters}, frozenset())


def _block(block: ir.Block, visible: set[ir.Value], labels: frozenset[ir.Label]) -> None:
    for node in block:
        for value in node.args:
            if value not in visible and not isinstance(value, ir.Const):
                raise StagingError(
                    "a value is used outside the branch, loop or kernel that computed it\n"
                    f"{value.position.quote()}      computes it\n"
                    f"{node.position.quote()}      uses it\n"
                    "Carry it out in a local name, or with the builders in a Var."
                )
        if not _well_typed(node) or (isinstance(node, ir.Leave) and node.label not in labels):
            raise AssertionError(f"ill-formed {type(node).__name__} from {node.position}")
        bound = {node.row} if isinstance(node, ir.ForEach) else set()
        visible |= bound
        for inner in node.blocks:
            _block(inner, visible, labels | {node.label} if isinstance(node, ir.Scope) else labels)
        visible -= bound
        if isinstance(node, ir.Value):
            visible.add(node)
    visible.difference_update(block)


def _well_typed(node: ir.Node) -> bool:
    types = [value.type for value in node.args]
    match node:
        case ir.Op():
            return _operands_fit(node, types)
        case ir.LoadField(type=kind, column=column, slot=slot):
            return types == [column.table] and stored_as(kind) is stored_as(column.slots[slot])
        case ir.StoreField(column=column, slot=slot):
            return types[0] is column.table and stored_as(types[1]) is stored_as(column.slots[slot])
        case ir.StoreGlobal(register=register, slot=slot):
            return types == [register.slots[slot]]
        case ir.Assign(variable=variable):
            return types == [variable.type]
        case ir.If():
            return types == [Scalar.BOOL] and len(node.blocks) == 2
        case ir.Cell(type=Table(periodic=axes)):
            return len(types) == len(axes) and set(types) <= {Scalar.I32, Scalar.I64}
        case ir.RowId() | ir.Coordinate() | ir.Require() | ir.ForEach():
            return len(types) == 1 and isinstance(types[0], Table)
    return not isinstance(node, ir.Const | ir.Input)


def _operands_fit(op: ir.Op, types: list[Type]) -> bool:
    if op.name == "cast":
        return isinstance(types[0], Scalar) and isinstance(op.type, Scalar)
    if op.name == "select":
        return types == [Scalar.BOOL, op.type, op.type]
    if op.name in COMPARISONS:
        return op.type is Scalar.BOOL and types[0] is types[1]
    return op.name in OPERATIONS and set(types) == {op.type}
