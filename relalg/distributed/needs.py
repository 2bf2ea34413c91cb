"""Finds which other rows a program needs: its stencils, as a tree of steps from a few roots.

It goes further than `staging.analysis.stencils` can. A cell that is found by `locate` is a root of
its own, and so is a row that is given as an argument, or that a search or a loop over a set finds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.stencils import Affine, Follow, affine_steps
from relalg.staging.errors import DeviceError
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.ir.unit import ITEMS

Step: TypeAlias = Follow | Inverse | Affine
_MOST_PATHS = 1 << 16


@dataclass(eq=False)
class PathEnd:
    """A node of the tree: the rows at the end of one path, and the fields that are used there.
    Dicts keep the order, which must be alike on all ranks."""

    table: Table
    steps: dict[Step, PathEnd] = field(default_factory=dict)
    reads: dict[Column, None] = field(default_factory=dict)
    reduces: dict[Column, None] = field(default_factory=dict)

    def every(self) -> Iterator[PathEnd]:
        pending = [self]
        while pending:
            yield (end := pending.pop())
            pending += end.steps.values()


class HaloNeeds:
    """A program's trees. Their roots are its `own` row, the rows that it is `given`, one of the
    `windows` for each grid in which it locates cells, and the rows `found` in each table."""

    def __init__(self, program: ir.Program, shape_of: Callable[[Table], tuple[int, ...]]) -> None:
        self._program, self._shape_of = program, shape_of
        self.own = PathEnd(program.table)
        self.given = {
            i: PathEnd(p.type)
            for i, p in enumerate(program.parameters)
            if isinstance(p.type, Table)
        }
        self.windows: dict[Table, PathEnd] = {}  # by grid
        self.found: dict[Table, PathEnd] = {}
        self.located: list[ir.Cell] = []
        self.inverted: dict[Column, None] = {}
        self.reductions: dict[Column, tuple[ir.Reduction, dict[int, None]]] = {}
        self._loops: dict[ir.Value, ir.ForEach] = {}
        self._copies: dict[object, list[ir.Value]] = {}
        self._affine: dict[ir.Value, list[tuple[ir.Value, Affine]]] = {}
        self._ends: dict[ir.Value, list[PathEnd]] = {program.row: [self.own]}
        self._ends |= {program.parameters[i]: [end] for i, end in self.given.items()}
        self._count = 0
        self._find_copies(program.body, None)
        nodes = list(ir.walk(program.body))
        for cell in (node for node in nodes if isinstance(node, ir.Cell)):
            self._affine[cell] = self._steps_to(cell)
        self._affine |= {cell: [] for cell in self._affine if self._is_carried(cell)}
        for node in nodes:
            self._note(node)

    @property
    def roots(self) -> list[PathEnd]:
        return [self.own, *self.given.values(), *self.windows.values(), *self.found.values()]

    def found_in(self, table: Table) -> PathEnd:
        return self.found.setdefault(table, PathEnd(table))

    def _find_copies(self, block: ir.Block, loop: list[ir.Node] | None) -> None:
        """Note whose value each variable, and each key that the kernel writes, may have."""
        for node in block:
            if isinstance(node, ir.Assign):
                self._copies.setdefault(node.variable, []).append(node.args[0])
            elif isinstance(node, ir.StoreField) and isinstance(node.args[1].type, Table):
                self._copies.setdefault((node.column, node.slot), []).append(node.args[1])
            elif isinstance(node, ir.LoadField) and isinstance(node.type, Table):
                self._copies[node] = list(self._copies.get((node.column, node.slot), ()))
                if loop is not None:
                    loop.append(node)
            elif isinstance(node, ir.ForEach):
                self._loops[node.row] = node
            loads = (
                list[ir.Node]() if loop is None and isinstance(node, ir.Loop | ir.ForEach) else None
            )
            for inner in node.blocks:
                self._find_copies(inner, loop if loads is None else loads)
            for load in loads or ():  # it may see a store that comes later in the loop
                assert isinstance(load, ir.LoadField)
                self._copies[load] = list(self._copies.get((load.column, load.slot), ()))

    def _steps_to(self, cell: ir.Cell) -> list[tuple[ir.Value, Affine]]:
        """The affine steps that lead to a cell. There are none if only running the kernel will
        tell."""
        found = affine_steps(cell) or []
        for source, step in found:
            shape = self._shape_of(ir.table_of(source))
            for factors, offset in zip(step.matrix, step.offset, strict=True):
                span = sum(abs(k) * size for k, size in zip(factors, shape, strict=True))
                if span + abs(offset) >= 2**31:  # the kernel's arithmetic may wrap
                    return []
        return found

    def _alike(self, key: ir.Value) -> list[ir.Value]:
        """The values that this one may be a copy of."""
        match key:
            case ir.Read():
                return self._copies[key.variable]
            case ir.Require():
                return list(key.args)
            case ir.Op(name="select"):
                return list(key.args[1:])
        return self._copies.get(key, [])

    def _moves(self, key: ir.Value) -> list[tuple[ir.Value, Step]]:
        """The values that this one may be a step away from."""
        if isinstance(key, ir.LoadField):
            return [(key.args[0], Follow(key.column, key.slot))]
        if key in self._loops:
            return [(self._loops[key].args[0], self._loops[key].inverse)]
        return list(self._affine.get(key, ()))

    def _is_carried(self, key: ir.Value) -> bool:
        """Whether its step can be taken again from where it leads."""
        seen, pending = set[ir.Value](), [source for source, _ in self._moves(key)]
        while pending and key not in seen:
            if (value := pending.pop()) not in seen and value not in self._ends:
                seen.add(value)
                pending += [*self._alike(value), *(source for source, _ in self._moves(value))]
        return key in seen

    def ends(self, key: ir.Value) -> list[PathEnd]:
        """The nodes of the trees at which a key's row may be."""
        if key not in self._ends:
            seen, pending, found = set[ir.Value](), [key], dict[PathEnd, None]()
            while pending:
                if (value := pending.pop()) not in seen:
                    seen.add(value)
                    known = self._ends.get(value)
                    found |= dict.fromkeys(self._made(value) if known is None else known)
                    pending += self._alike(value) if known is None else ()
            self._ends[key] = list(found)
        return self._ends[key]

    def _made(self, key: ir.Value) -> Iterator[PathEnd]:
        if isinstance(key, ir.Const):
            return
        table = ir.table_of(key)
        if isinstance(key, ir.Cell) and not self._affine[key]:
            yield self.windows.setdefault(table, PathEnd(table))
        if isinstance(key, ir.Op) and key.name == "cast":
            yield self.found_in(table)
        if self._is_carried(key):
            raise self._refusal(key, "carries a key round a loop, so it may walk any distance")
        for source, step in self._moves(key):
            for end in self.ends(source):
                if step not in end.steps:
                    end.steps[step], self._count = PathEnd(table), self._count + 1
                    if self._count > _MOST_PATHS:
                        raise self._refusal(key, f"reaches rows by over {_MOST_PATHS:,} paths")
                yield end.steps[step]

    def _refusal(self, key: ir.Value, what: str) -> DeviceError:
        return DeviceError(
            f"{self._program.name} {what}\n{self._loops.get(key, key).position.quote()}\n"
            "Such walks run on one rank for now. Use a query or a fixed number of steps, or a "
            "store without `comm`"
        )

    def _note(self, node: ir.Node) -> None:
        if isinstance(node, ir.Cell) and not self._affine[node]:
            self.located.append(node)
        if isinstance(node, ir.Value) and isinstance(node.type, Table):
            self.ends(node)  # a row must be held even if only its key is looked at
        if isinstance(node, ir.ForEach):
            self.ends(node.row)
            self.inverted |= {column: None for column, _ in node.inverse.keys}
        elif isinstance(node, ir.LoadField) and node.column.table is not ITEMS:
            for end in self.ends(node.args[0]):
                end.reads[node.column] = None
        elif isinstance(node, ir.StoreField) and node.reduction:
            self.reductions.setdefault(node.column, (node.reduction, {}))[1][node.slot] = None
            for end in self.ends(node.args[0]):
                end.reduces[node.column] = None
