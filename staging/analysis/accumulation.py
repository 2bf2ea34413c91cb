"""Finds the query loops whose turns may run in any order, because they only reduce."""

from __future__ import annotations

from collections import Counter

from relalg.staging import ir

Sums = dict[ir.Variable, ir.Reduction]
Uses = Counter[ir.Variable | ir.LocalArray]
_Owners = dict[ir.Variable | ir.Node, ir.Variable]

# For each operation, its reduction, and the operands that may be the running result. Python's `min`
# and `max` skip a NaN only on the right.
_STEPS: dict[str, tuple[ir.Reduction, tuple[int, ...]]] = {
    "add": ("add", (0, 1)),
    "sub": ("add", (0,)),
    "fma": ("add", (2,)),
    "mul": ("mul", (0, 1)),
    "minimum": ("minimum", (0, 1)),
    "maximum": ("maximum", (0, 1)),
    "min": ("minimum", (0,)),
    "max": ("maximum", (0,)),
    "and": ("and", (0, 1)),
    "or": ("or", (0, 1)),
    "xor": ("xor", (0, 1)),
}
PURE = (
    *(ir.Op, ir.Lookup, ir.Read, ir.LoadField, ir.LoadGlobal),
    *(ir.RowId, ir.Extent, ir.Coordinate, ir.Cell),
)
CONTROL = ir.Assign, ir.If, ir.Scope, ir.Leave, ir.Loop, ir.For, ir.ForEach


def uses_in(block: ir.Block) -> Uses:
    """Count the reads of each variable, and all accesses to each array."""
    return Counter(
        node.variable if isinstance(node, ir.Read) else node.array
        for node in ir.walk(block)
        if isinstance(node, ir.Read | ir.LoadElement | ir.StoreElement)
    )


def carried(body: ir.Block, uses: Uses) -> list[ir.Variable]:
    """The variables that a loop's body assigns, and that a later turn or later code may read.

    `uses` are those of the whole program.
    """
    early: set[ir.Variable] = set()
    _assigned_after(body, frozenset(), early, {})
    inside = uses_in(body)
    assigned = {node.variable: None for node in ir.walk(body) if isinstance(node, ir.Assign)}
    return [x for x in assigned if x in early or uses[x] > inside[x]]


_Assigned = frozenset[ir.Variable] | None  # None where no path leads


def _common(a: _Assigned, b: _Assigned) -> _Assigned:
    return b if a is None else a if b is None else a & b


def _assigned_after(
    block: ir.Block, sure: _Assigned, early: set[ir.Variable], exits: dict[ir.Label, _Assigned]
) -> _Assigned:
    """What every path through a block has assigned. Variables read before that go into `early`."""
    for node in block:
        if sure is None:
            break
        ends = [_assigned_after(inner, sure, early, exits) for inner in node.blocks]
        match node:
            case ir.Read() if node.variable not in sure:
                early.add(node.variable)
            case ir.Assign():
                sure |= {node.variable}
            case ir.If():
                sure = _common(*ends)
            case ir.Scope():
                sure = _common(ends[0], exits.get(node.label))
            case ir.Leave():
                exits[node.label], sure = _common(exits.get(node.label), sure), None
    return sure


def sums_of(loop: ir.ForEach | ir.For, uses: Uses) -> Sums | None:
    """How a loop reduces each variable that it carries, or None if the order of its turns matters
    to more than rounding."""
    nodes, inside = list(ir.walk(loop.blocks[0])), uses_in(loop.blocks[0])
    labels = {node.label for node in nodes if isinstance(node, ir.Scope)}
    for node in nodes:
        if isinstance(node, ir.LoadElement | ir.StoreElement):
            if inside[node.array] < uses[node.array]:
                return None
            continue
        reduces = (
            isinstance(node, ir.StoreField | ir.StoreFieldAt | ir.StoreGlobal) and node.reduction
        )
        escapes = isinstance(node, ir.Leave) and node.label not in labels
        if escapes or not (reduces or type(node) in (*PURE, *CONTROL, ir.LoadFieldAt)):
            return None
    variables = carried(loop.blocks[0], uses)
    owners, found = _running_results(nodes, variables), Sums()
    for node in nodes:
        sides = [i for i, arg in enumerate(node.args) if arg in owners]
        if isinstance(node, ir.Assign):
            if owners.get(node.variable) is not owners.get(node.args[0]):
                return None
        elif sides:
            owner, name = owners[node.args[sides[0]]], getattr(node, "name", "")
            if name == "select" and sides == [1, 2] and owners[node.args[2]] is owner:
                continue
            if name not in _STEPS or len(sides) > 1 or sides[0] not in _STEPS[name][1]:
                return None
            if found.setdefault(owner, _STEPS[name][0]) != _STEPS[name][0]:
                return None
    return found if len(found) == len(variables) else None


def _running_results(nodes: list[ir.Node], variables: list[ir.Variable]) -> _Owners:
    """The values and variables that are computed from a carried variable, each with one such."""
    owners: _Owners = {variable: variable for variable in variables}
    known = 0
    while known < len(owners):
        known = len(owners)
        for node in nodes:
            sources = [node.variable] if isinstance(node, ir.Read) else node.args
            for source in sources:
                if source in owners:
                    result = node.variable if isinstance(node, ir.Assign) else node
                    owners.setdefault(result, owners[source])
    return owners
