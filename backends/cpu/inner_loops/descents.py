"""Lowers a `Descent`: rows take turns, and the lanes hold a node's children or a leaf's entries.

So a search gathers nothing from its tree, and costs the same however its neighbours' searches go.
A child's key is its bound, as an integer, with its lane in the lowest bits: the least key names the
nearest child. The stack keeps a vector of keys for each open node.
"""

from __future__ import annotations

from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.arithmetic import element, operate
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.inner_loops.lane_sums import Spills
from relalg.backends.cpu.llvm import I1, I32, I64, LlvmValue, Type, constant, constants
from relalg.backends.cpu.uniform import UniformCode
from relalg.backends.device import SlowPath
from relalg.staging import ir
from relalg.staging.analysis.accumulation import uses_in
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Scalar, Table, stored_as
from relalg.staging.passes.descents import expand_descents
from relalg.staging.passes.expand import expand
from relalg.staging.passes.rebuild import rebuild

_DEEPEST = 16  # of a tree with 4 children to a node
_USUAL_TURNS = 256  # that one search counts as. A poll within it would cost registers
_PURE = ir.Op, ir.Read, ir.LoadField, ir.RowId, ir.Extent, ir.Coordinate, ir.Cell


def prepare_descents(program: ir.Program, width: int) -> tuple[ir.Program, list[SlowPath]]:
    """Hoist what is the same in all turns, and expand the searches whose lanes must stay rows."""
    if not any(isinstance(node, ir.Descent) for node in ir.walk(program.body)):
        return program, []
    program = rebuild(program, lambda _, x: _hoisted(x) if isinstance(x, ir.Descent) else [x])
    uses, slow = uses_in(program.body), list[SlowPath]()

    def is_refused(search: ir.Descent) -> bool:
        inside, why = uses_in(search.blocks[0]), None
        if any(isinstance(x, ir.LocalArray) and inside[x] < uses[x] for x in inside):
            why = "indexes a large value from outside it"
        elif any(isinstance(x, ir.ForEach | ir.Spread) for x in ir.walk(search.blocks[0])):
            why = "loops over rows"
        if why:
            text = f"this search tests one node or row at a time, since its function {why}"
            slow.append(SlowPath(search.position, text))
        return bool(why) or search.arity != width

    program = expand_descents(program, is_refused)
    is_uniform = Uniformity(program).is_uniform
    return expand(program, lambda x: isinstance(x, ir.For) and not is_uniform(x)), slow


def _hoisted(search: ir.Descent) -> list[ir.Node]:
    """The nodes that are the same in all turns, and then the search without them."""
    nodes = list(ir.walk(search.blocks[0]))
    bound = (x for node in (search, *nodes) for x in vars(node).values() if isinstance(x, ir.Input))
    varying, fixed = {*nodes, *bound}, dict[ir.Node, None]()
    assigned = {node.variable for node in nodes if isinstance(node, ir.Assign)}

    def is_guarded(node: ir.Node) -> bool:
        """Whether it loads at a number, which may be in range only under its branch."""
        key = node.args[0] if isinstance(node, ir.LoadField | ir.RowId) else None
        return key is not None and (
            not isinstance(key.type, Table) or (key in fixed and isinstance(key, ir.Op))
        )

    def rest(node: ir.Node) -> ir.Node:
        blocks = (tuple(rest(x) for x in block if x in varying) for block in node.blocks)
        return changed(node, node.args, tuple(blocks))

    for node in nodes:
        varies = getattr(node, "variable", None) in assigned or not varying.isdisjoint(node.args)
        if isinstance(node, _PURE) and not varies and not is_guarded(node):
            varying.remove(node)
            fixed[node] = None
    return [*fixed, rest(search)]


class Descents(UniformCode):
    """The part of the vector lowering that handles `Descent`."""

    _runs: dict[ir.Value, Positions]
    _invariant: set[ir.Value]

    def _descent(self, node: ir.Descent) -> None:
        fn, lanes = self._fn, self._lanes
        outer = self._values, self._runs, self._cells, self._owner
        inside = set(ir.walk(node.blocks[0]))
        used = {x: None for each in ir.walk((node,)) for x in each.args if x not in inside}
        given = {x: self._values[x] for x in used if x in self._values and x not in self._invariant}
        kept = {x: self._held(x) for x in (node.limit, node.least, node.rank)}
        spilled = Spills(lanes, [*given.values(), *kept.values()])
        self._runs, self._cells = {}, VectorCells(lanes)
        with lanes.each(lanes.bits(self._mask)) as lane, lanes.memory.scope(afresh=True):
            self._owner = self._owner or lane
            splats = spilled.splats(lane)
            self._values = self._values | {x: splats[vector] for x, vector in given.items()}
            for variable, vector in kept.items():
                fn.store(splats[vector], self._place(variable))
            self._search(node)
            for variable, vector in kept.items():
                fn.store(fn.extract(self._held(variable), 0), spilled.address(vector, lane))
            poll(lanes, self._services.budget, _USUAL_TURNS)
        for variable, vector in kept.items():
            fn.store(spilled.whole(vector), self._place(variable))
        self._values, self._runs, self._cells, self._owner = outer

    def _held(self, variable: ir.Variable) -> LlvmValue:
        return self._fn.load(element(variable.type).times(self._lanes.width), self._place(variable))

    def _least(self, vector: LlvmValue, kind: Scalar) -> LlvmValue:
        """The least of some numbers, none of which is NaN, in all lanes."""
        fn, lanes = self._fn, range(self._lanes.width)
        for bit in range(lanes[-1].bit_length()):
            others = fn.shuffle(vector, vector, [lane ^ (1 << bit) for lane in lanes])
            vector = operate(fn, "min", kind, vector, others)
        return vector

    def _search(self, node: ir.Descent) -> None:
        """Go through the tree for one row, whose values are in all lanes."""
        fn, lanes, last = self._fn, self._lanes, node.arity - 1
        first_leaf, entries = (fn.cast("zext", self._scalar(x), I64) for x in node.args)
        leaves = fn.binary("udiv", fn.binary("add", entries, last), node.arity)
        total, word = fn.binary("add", first_leaf, leaves), Scalar.I32
        if node.bound.type is Scalar.F64:
            word = Scalar.I64
        kind, size = element(word).times(lanes.width), word.dtype.itemsize * lanes.width
        stack, starts = fn.variable(kind, _DEEPEST), fn.variable(I64, _DEEPEST)
        waiting, start, depth = fn.variable(kind), fn.variable(I64), fn.variable(I64)
        visit, choose, leaf, pop, done = (fn.label() for _ in range(5))
        fn.store(constant(I64, 0), start)
        fn.store(constant(I64, 0), depth)

        fn.fall_into(visit)
        fn.jump_unless(fn.compare("slt", first := fn.load(I64, start), total), pop)
        self._turn_of(node, node.child, first, constant(lanes.bit, 1))
        keys = fn.binary("and", fn.cast("bitcast", self._held(node.bound), kind), ~last)
        fn.store(fn.binary("or", keys, constants(Type(kind.element), range(node.arity))), waiting)

        fn.fall_into(choose)
        keys, first, top = fn.load(kind, waiting), fn.load(I64, start), fn.load(I64, depth)
        limit = fn.binary("or", fn.cast("bitcast", self._held(node.limit), kind), last)
        near = lanes.bits(fn.compare("sle", keys, limit))
        fn.jump_unless(fn.compare("ne", near, 0), pop)
        chosen = fn.variable(I64)
        fn.store(fn.intrinsic("cttz", near, constant(I1, 1)), chosen)
        with fn.when(fn.compare("ne", fn.binary("and", near, fn.binary("sub", near, 1)), 0)):
            least = self._least(keys, word)
            fn.store(fn.cast("zext", fn.binary("and", fn.extract(least, 0), last), I64), chosen)
            is_taken = fn.compare("eq", keys, least)
            others = fn.select(is_taken, constant(kind, word.highest), keys)
            fn.store(others, fn.offset(stack, top, size))
            fn.store(first, fn.offset(starts, top, 8))
            fn.store(fn.binary("add", top, 1), depth)
        child = fn.binary("add", first, fn.load(I64, chosen))
        fn.store(fn.binary("mul", fn.binary("add", child, 1), node.arity), start)
        fn.branch(fn.compare("slt", child, first_leaf), visit, leaf)

        fn.begin(leaf)
        first = fn.binary("mul", fn.binary("sub", child, first_leaf), node.arity)
        fn.jump_unless(fn.compare("slt", first, entries), pop)
        self._leaf(node, first, entries)

        fn.fall_into(pop)
        top = fn.binary("sub", fn.load(I64, depth), 1)
        fn.jump_unless(fn.compare("sge", top, 0), done)
        fn.store(top, depth)
        fn.store(fn.load(kind, fn.offset(stack, top, size)), waiting)
        fn.store(fn.load(I64, fn.offset(starts, top, 8)), start)
        fn.jump(choose)
        fn.begin(done)

    def _turn_of(self, node: ir.Descent, number: ir.Input, first: LlvmValue, on: LlvmValue) -> None:
        self._runs[number], self._mask = self._lanes.consecutive(first), on
        self._values[number] = self._runs[number].vector
        with self._lanes.memory.scope():
            self._block(node.turn(is_entry=number is node.entry))

    def _leaf(self, node: ir.Descent, first: LlvmValue, entries: LlvmValue) -> None:
        """Try a leaf's entries, and leave the best result in all lanes."""
        fn, lanes, before = self._fn, self._lanes, self._held(node.rank)
        on = fn.compare("slt", lanes.counting(first), lanes.splat(fn.cast("trunc", entries, I32)))
        self._turn_of(node, node.entry, first, on)

        def keep_least(variable: ir.Variable, vector: LlvmValue) -> LlvmValue:
            fn.store(least := self._least(vector, stored_as(variable.type)), self._place(variable))
            return least

        with fn.when(fn.any(fn.compare("ne", ranks := self._held(node.rank), before))):
            keep_least(node.limit, self._held(node.limit))
            values = self._held(node.least)
            ties = fn.compare("oeq", values, keep_least(node.least, values))
            keep_least(node.rank, fn.select(ties, ranks, Scalar.I32.highest))
