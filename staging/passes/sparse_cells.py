"""Lowers the cells of sparse grids to loads from their page tables, so that no device knows them.

A cell becomes its coordinates, since an inactive one has no position of its own. Cells a few steps
apart share the lookups of their blocks. A cell at a fixed offset from the kernel's own needs none,
as it follows a link from its block.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from relalg.staging import ir
from relalg.staging.analysis.sparse import (
    FARTHEST,
    Offset,
    displaced,
    fixed_offsets,
    interior,
    is_sparse,
)
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.sparse import ACTIVATE, BITS, IS_ACTIVE, Geometry, arrays_of
from relalg.staging.ir.types import NO_ROW, Scalar, Table
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass

_T = TypeVar("_T")
Choice: TypeAlias = tuple[Expr | None, _T, _T]
"""A test, with what holds where it passes and where it fails. With no test, the first holds."""


@ir_pass
def lower_sparse_cells(
    program: ir.Program, shapes: Mapping[Table, Geometry], lanes: int, *, at_walls: bool
) -> ir.Program:
    """`lanes` rows run side by side. Unless `at_walls`, all blocks are in the `interior`."""
    c, table = Builder(), program.table
    offsets = fixed_offsets(program) if table.is_sparse else {}

    def write(offsets: Mapping[ir.Value, Offset]) -> ir.Block:
        with c.block() as nodes:
            _Lowering(c, program, shapes, offsets, lanes).block(program.body)
        return tuple(nodes)

    if at_walls:
        block, tests = Expr(c, program.row).to(Scalar.I32) >> BITS, list[Expr]()
        for axis, (low, high) in interior(program, shapes[table]).items():
            origin = c.load(arrays_of(table).origins, block, axis)
            tests += origin >= low, origin <= high
        c.emit(ir.If(args=(c.every(tests).node,), blocks=(write(offsets), write({}))))
    lowered = dataclasses.replace(program, body=c.body if at_walls else write(offsets))
    return eliminate_dead_code(eliminate_common_values(lowered))


def _chosen(choices: Sequence[Choice[_T]], leaf: Callable[..., Expr], *taken: _T) -> Expr:
    """What `leaf` gives for the things that the choices lead to."""
    if not choices:
        return leaf(*taken)
    (test, a, b), *rest = choices
    first = _chosen(rest, leaf, *taken, a)
    return first if test is None else test.pick(first, _chosen(rest, leaf, *taken, b))


class _Found(NamedTuple):
    block: Expr
    entry: Expr  # the last on the way to it that exists


@dataclasses.dataclass(eq=False)
class _Cell:
    table: Table
    coordinates: list[Expr]
    corners: list[Choice[ir.Value]]  # for each axis, a coordinate in the same block
    position: Expr
    is_active: Expr


class _Lowering(Inliner):
    """Writes all that might be wanted of each cell. What is not is dropped as dead code."""

    def __init__(
        self,
        code: Builder,
        program: ir.Program,
        shapes: Mapping[Table, Geometry],
        offsets: Mapping[ir.Value, Offset],
        lanes: int,
    ) -> None:
        inputs = program.row, *program.parameters
        super().__init__(code, {x: x for x in inputs})
        self._shapes, self._offsets, self._lanes = shapes, offsets, lanes
        self._own_row, self._row = program.row, Expr(code, program.row).to(Scalar.I32)
        self._known: dict[Hashable, Any] = {}
        self._states: dict[object, list[Any]] = {}
        self._fitted: set[tuple[ir.Value, Table, int]] = set()
        self._waiting: dict[_Cell, None] = {}  # to be marked
        self._steps = defaultdict[Hashable, set[int]](set)
        for node in ir.walk(program.body):
            if isinstance(node, ir.Cell) and node not in offsets:
                for axis, (root, step) in enumerate(map(displaced, node.args)):
                    self._steps[node.type, axis, root].add(step)
        self._cells: dict[ir.Value, _Cell] = {}
        self._cells |= {x: self._at_position(x) for x in inputs if is_sparse(x.type)}

    def _once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]  # type: ignore[no-any-return]

    def block(self, nodes: ir.Block) -> None:
        outer, self._known = self._known, dict(self._known)
        super().block(nodes)
        self._mark()
        self._known = outer

    def node(self, node: ir.Node) -> bool:
        if node.blocks or isinstance(node, ir.Leave | ir.Fail):
            self._mark()
        if isinstance(node, ir.Value) and is_sparse(node.type):
            self._cells[node] = self._cell(node)
            self.values[node] = self._cells[node].position.node
        elif isinstance(node, ir.Value) and (value := self._value(node)) is not None:
            self.values[node] = value.node
        elif isinstance(node, ir.StoreField) and node.column is ACTIVATE:
            self._activate(node.args[0])
        elif isinstance(node, ir.Assign | ir.StoreElement) and is_sparse(node.args[-1].type):
            index = [self.get(x).node for x in node.args[:-1]]
            states = self._state(node.variable if isinstance(node, ir.Assign) else node.array)
            for state, x in zip(states, self._coordinates(node.args[-1]), strict=True):
                self.code.emit(type(node)(state, args=(*index, x.node)))
        else:
            return super().node(node)
        return True

    def _value(self, node: ir.Value) -> Expr | None:
        c = self.code
        match node:
            case ir.Extent(table=table) if table.is_sparse:
                return c.value(self._shapes[table].shape[node.axis])
            case ir.Coordinate(args=(cell,)) if is_sparse(cell.type):
                return self._coordinates(cell)[node.axis]
            case ir.LoadField(args=(cell,)) if node.column is IS_ACTIVE:
                return self._cell_of(cell).is_active
            case ir.Op(name="cast", args=(cell,)) if is_sparse(cell.type):
                position = self._cell_of(cell).position.to(Scalar.I32)
                return (self._coordinates(cell)[0] < 0).pick(NO_ROW, position).to(node.type)
            case ir.Op(name="eq" | "ne", args=(a, b)) if is_sparse(a.type):
                same = c.every(list(map(Expr.eq, self._coordinates(a), self._coordinates(b))))
                return same if node.name == "eq" else ~same
        return None

    def _state(self, owner: ir.Variable | ir.LocalArray) -> list[Any]:
        """What holds each coordinate, in place of something that holds cells."""
        assert isinstance(owner.type, Table)
        fresh = [dataclasses.replace(owner, type=Scalar.I32) for _ in range(owner.type.axes)]
        return self._states.setdefault(owner, fresh)

    def _coordinates(self, cell: ir.Value) -> list[Expr]:
        if isinstance(cell, ir.Const):
            return [self.code.value(NO_ROW)] * ir.table_of(cell).axes
        return self._cells[cell].coordinates

    def _cell_of(self, cell: ir.Value) -> _Cell:
        return self._cells.get(cell) or self._anywhere(ir.table_of(cell), self._coordinates(cell))

    def _cell(self, node: ir.Value) -> _Cell:
        c, table = self.code, ir.table_of(node)
        match node:
            case ir.Cell():
                inside = [self._fit(table, axis, self.get(x)) for axis, x in enumerate(node.args)]
                if not any(self._offsets.get(node, (1,))):
                    return self._cells[self._own_row]
                if node in self._offsets:
                    return self._by_links(table, inside, self._offsets[node])
                axes = enumerate(zip(node.args, inside, strict=True))
                corners = [self._corner(table, axis, *pair) for axis, pair in axes]
                return self._by_pages(table, inside, corners)
            case ir.Op(name="select", args=(test, a, b)):
                ends = self._coordinates(a), self._coordinates(b)
                return self._anywhere(table, list(map(self.get(test).pick, *ends)))
            case ir.Read():
                states = self._state(node.variable)
                return self._anywhere(table, [Expr(c, c.read(x)) for x in states])
            case ir.LoadElement(args=(index,)):
                states, at = self._state(node.array), self.get(index).node
                return self._anywhere(table, [Expr(c, c.element(x, at)) for x in states])
        super().node(node)
        return self._at_position(self.values[node])

    def _fit(self, table: Table, axis: int, x: Expr) -> Expr:
        """Clamp a coordinate to its axis, or wrap it if the axis is periodic."""
        if (x.node, table, axis) in self._fitted:
            return x
        size = max(self._shapes[table].shape[axis], 1)
        if table.periodic[axis]:
            x = x % size if size & (size - 1) else x & (size - 1)
        else:
            x = x.max(0).min(size - 1)
        x = Expr(self.code, self.code.cast(x.node, Scalar.I32))
        self._fitted.add((x.node, table, axis))
        return x

    def _corner(self, table: Table, axis: int, given: ir.Value, x: Expr) -> Choice[ir.Value]:
        """A short run of coordinates lies in the blocks of its two ends."""
        geometry, (root, step) = self._shapes[table], displaced(given)
        low, high = (end(self._steps[table, axis, root]) for end in (min, max))
        is_ragged = table.periodic[axis] and geometry.shape[axis] % geometry.side
        if high - low > geometry.side or is_ragged or max(-low, high) >= FARTHEST or low == high:
            return None, x.node, x.node
        start = self.get(root)
        first, last = (self._fit(table, axis, start + k if k else start) for k in (low, high))
        if step in (low, high):
            end = (first if step == low else last).node
            return None, end, end
        return (x ^ first) < geometry.side, first.node, last.node

    def _find(self, table: Table, *corner: ir.Value) -> _Found:
        def walk() -> _Found:
            geometry, coordinates = self._shapes[table], [Expr(self.code, x) for x in corner]
            number, last = geometry.top_page(coordinates), None
            for level in range(geometry.top, 0, -1):
                entry = (number << BITS) | geometry.place(coordinates, level)
                last = entry if last is None else number.ne(0).pick(entry, last)
                number = self.code.load(arrays_of(table).pages, entry)
            assert last is not None
            return _Found(number, last)

        return self._once((table, corner), walk)

    def _by_pages(self, table: Table, at: list[Expr], corners: list[Choice[ir.Value]]) -> _Cell:
        block = _chosen(corners, lambda *corner: self._find(table, *corner).block)
        position = (block << BITS) | self._shapes[table].place(at, 0)
        return _Cell(table, at, corners, position.to(table), self._bit(table, position))

    def _anywhere(self, table: Table, at: list[Expr]) -> _Cell:
        """The cell with coordinates that are fitted already, or else those of None."""
        inside = [x.max(0) for x in at]
        cell = self._by_pages(table, inside, [(None, x.node, x.node) for x in inside])
        return dataclasses.replace(cell, coordinates=at)

    def _at_position(self, key: ir.Value) -> _Cell:
        c, table = self.code, ir.table_of(key)
        position = self._row if key is self._own_row else Expr(c, key).to(Scalar.I32)
        origin = c.loads(arrays_of(table).origins, position >> BITS)
        at = list(map(operator.or_, origin, self._shapes[table].digits(position)))
        self._fitted |= {(x.node, table, axis) for axis, x in enumerate(at)}
        corners: list[Choice[ir.Value]] = [(None, x.node, x.node) for x in at]
        if key is self._own_row:
            own = self._by_links(table, at, (0,) * table.axes)
            return dataclasses.replace(own, position=Expr(c, key))
        return _Cell(table, at, corners, Expr(c, key), self._bit(table, position))

    def _bits_from(self, table: Table, position: Expr) -> Expr:
        return self.code.load(arrays_of(table).masks, position >> 5) >> (position & 31)

    def _bit(self, table: Table, position: Expr) -> Expr:
        return (self._bits_from(table, position) & 1).ne(0)

    def _by_links(self, table: Table, at: list[Expr], offset: Offset) -> _Cell:
        """The rows that run side by side make a tile. Their neighbours lie in up to two tiles
        along each axis, which are the same for all lanes, and at lanes that are constants."""
        c, bits, low = self.code, self._shapes[table].bits, self._lanes.bit_length() - 1
        own_lane, own_tile = self._row & (self._lanes - 1), self._row >> low
        lane, tiles = c.value(0), list[Choice[int]]()
        fields = []  # for each axis, where its digit lies in a tile's number, and its length
        for shift, step in zip(reversed(range(0, BITS, bits)), offset, strict=True):
            length = min(max(low - shift, 0), bits)
            digit, carries = _plus(own_lane >> shift, step, length)
            lane |= digit << shift
            tiles.append(carries)
            fields.append((max(shift - low, 0), bits - length))

        def tile(*steps: int) -> Expr:
            place, blocks = c.value(0), list[Choice[int]]()
            for (shift, length), step in zip(fields, steps, strict=True):
                digit, carries = _plus(own_tile >> shift, step, length)
                place |= digit << shift
                blocks.append(carries)
            return (_chosen(blocks, linked) << (BITS - low)) | place

        def linked(*step: int) -> Expr:
            block, link = self._row >> BITS, arrays_of(table).link
            return self._once(step, lambda: c.load(link(step), block)) if any(step) else block

        position = (_chosen(tiles, tile) << low) | lane
        masks = _chosen(tiles, lambda *steps: self._bits_from(table, tile(*steps) << low))
        corners: list[Choice[ir.Value]] = [(None, x.node, x.node) for x in at]
        return _Cell(table, at, corners, position.to(table), ((masks >> lane) & 1).ne(0))

    def _activate(self, key: ir.Value) -> None:
        cell = self._cell_of(key)
        if key not in self._offsets:
            self._waiting[cell] = None
            return
        self._mark()
        with self.code.when(~cell.is_active):  # a link shows that much, with no lookup
            self._waiting[cell] = None
            self.block(())

    def _mark(self) -> None:
        """Mark the waiting cells, with one update for each corner where that makes fewer."""
        cells, self._waiting = self._waiting, {}
        shared = defaultdict[tuple[Any, ...], list[list[Expr]]](list)
        masks = {cell: self._mask(cell) for cell in cells}
        for cell, mask in masks.items():
            for corner, part in _parts(cell.corners, mask):
                shared[cell.table, *corner].append(part)
        if len(shared) < len(cells):
            for (table, *at), parts in shared.items():
                words = (functools.reduce(operator.or_, each) for each in zip(*parts, strict=True))
                self._reduce(table, self._find(table, *at).entry, words)
            return
        for cell, mask in masks.items():
            entry = _chosen(cell.corners, lambda t, *at: self._find(t, *at).entry, cell.table)
            self._reduce(cell.table, entry, mask)

    def _mask(self, cell: _Cell) -> list[Expr]:
        """A cell's bit, in the two words of its block."""
        place = self._shapes[cell.table].place(cell.coordinates, 0)
        bit = 1 << (place & 31)
        first = (place < 32).pick(bit, 0)
        return [first, bit ^ first]

    def _reduce(self, table: Table, entry: Expr, words: Iterable[Expr]) -> None:
        arrays = arrays_of(table)
        key = entry.to(arrays.entries)
        for slot, word in enumerate(words):
            self.code.reduce(arrays.marks, slot, "or", key, word)


def _plus(number: Expr, step: int, length: int) -> tuple[Expr, Choice[int]]:
    """Add a step to the lowest `length` bits of a number. Give the new digit, and the carry."""
    size = 1 << length
    carry, rest = divmod(step, size)
    digit = number & (size - 1)
    if not rest:
        return digit, (None, carry, carry)
    return (digit + rest) & (size - 1), (digit < size - rest, carry, carry + 1)


def _parts(
    corners: Sequence[Choice[ir.Value]], mask: list[Expr]
) -> list[tuple[tuple[ir.Value, ...], list[Expr]]]:
    """Each corner that a cell may go by, with its mask where it does and with zeros elsewhere."""
    if not corners:
        return [((), mask)]
    (test, a, b), *rest = corners
    ours = mask if test is None else [test.pick(word, 0) for word in mask]
    sides = [(a, ours)] + ([] if test is None else [(b, list(map(operator.xor, mask, ours)))])
    return [((x, *corner), part) for x, side in sides for corner, part in _parts(rest, side)]
