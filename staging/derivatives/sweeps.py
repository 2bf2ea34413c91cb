"""Makes one row of a sweep into a kernel, which only reads the fields that the sweep writes.

Each place that the row may write is held in variables, whose last values are the kernel's results.
Where two paths may lead to one row, a store sets the variables of both.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from relalg.staging import ir
from relalg.staging.analysis.conflicts import aliased
from relalg.staging.analysis.stencils import Affine, Follow, Path, Stencils
from relalg.staging.derivatives.partials import is_real
from relalg.staging.derivatives.structured import zero
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Inverse, Scalar, Table
from relalg.staging.passes.expand import expand
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild_block

Target = tuple[Table, bool]  # of a key, and whether it may be None


@dataclass(frozen=True, eq=False)
class Place:
    """Some slots of a field, on the row at the end of a path."""

    column: Column
    path: Path
    slots: tuple[int, ...]
    result: Column  # of the kernel, on its own row. It also serves as the log


class Writes:
    """The `places` that a sweep's row may write, and the `kernel` that gives their new values."""

    def __init__(self, program: ir.Program, target_of: Callable[[Follow], Target]) -> None:
        stores = (
            x for x in ir.walk(program.body) if isinstance(x, ir.StoreField | ir.StoreFieldAt)
        )
        written = {store.column for store in stores}
        program = expand(program, lambda x: getattr(x, "column", None) in written)
        self._row, self._target_of, self._stencils = program.row, target_of, Stencils(program)
        self.places = list(self._places(program))
        self.kernel = self._kernel(program)

    def _places(self, program: ir.Program) -> Iterator[Place]:
        paths, slots = dict[Column, set[Path]](), dict[Column, set[int]]()
        for node in (x for x in ir.walk(program.body) if isinstance(x, ir.StoreField)):
            stencil = self._stencils.of(node.args[0])
            if stencil is None or any(
                isinstance(step, Inverse) for path in stencil for step in path
            ):
                raise StagingError(
                    f"the sweep {program.name}, which writes {node.column} on the rows of a query, "
                    f"cannot be differentiated\n{node.position.quote()}\n"
                    "Sweep over those rows, and follow their keys"
                )
            paths.setdefault(node.column, set()).update(stencil)
            slots.setdefault(node.column, set()).add(node.slot)
        for column, each in paths.items():
            for path in sorted(each, key=_spelling):
                result = dataclasses.replace(column, name=f"log of {column}", table=program.table)
                yield Place(column, path, tuple(sorted(slots[column])), result)

    @contextlib.contextmanager
    def _at(self, c: Builder, path: Path) -> Iterator[Expr]:
        """A block that runs if the path leads to a row."""
        row: ir.Value = self._row
        with contextlib.ExitStack() as blocks:
            for step in path:
                if isinstance(step, Follow):
                    table, is_nullable = self._target_of(step)
                    row = c.emit(ir.LoadField(table, step.column, step.slot, args=(row,)))
                    if is_nullable:  # the colouring has checked that any other is set
                        blocks.enter_context(c.when(c.op("ne", row, zero(table))))
                else:
                    assert isinstance(step, Affine)
                    row = _cell(c, row, step)
            yield Expr(c, row)

    @ir_pass
    def _kernel(self, program: ir.Program) -> ir.Program:
        c, may_meet = Builder(), aliased(program)
        keys = {place: ir.Variable(place.column.table) for place in self.places}
        held = dict[tuple[Column, int], dict[Place, ir.Variable]]()
        for place in self.places:
            c.assign(keys[place], zero(place.column.table))
            own = {k: c.variable(zero(place.column.slots[k])) for k in place.slots}
            with self._at(c, place.path) as row:
                c.assign(keys[place], row.node)
                for k, variable in own.items():
                    held.setdefault((place.column, k), {})[place] = variable
                    c.assign(variable, c.load(place.column, row, k).node)

        def replace(original: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            if not isinstance(node, ir.LoadField | ir.StoreField):
                return [node]
            code, variables = Builder(), held.get((node.column, node.slot), {})
            stencil = self._stencils.of(original.args[0]) if variables else None
            certain = next((x for x in variables if stencil == frozenset([x.path])), None)

            def chosen(place: Place, then: ir.Value, otherwise: ir.Value) -> ir.Value:
                meets = code.op("eq", node.args[0], code.read(keys[place]))
                return code.op("select", meets, then, otherwise)

            if isinstance(node, ir.StoreField):
                for place, variable in variables.items():
                    new = node.args[1]
                    new = new if place is certain else chosen(place, new, code.read(variable))
                    code.assign(variable, new)
            elif certain:
                code.read(variables[certain])
            else:
                value: ir.Value = code.emit(node)
                for place in variables if node.column in may_meet else ():
                    value = chosen(place, code.read(variables[place]), value)
            return code.body

        for node in rebuild_block(program.body, replace):
            c.emit(node)
        for (_, k), variables in held.items():
            for place, variable in variables.items():
                c.emit(ir.StoreField(place.result, k, args=(self._row, c.read(variable))))
        return dataclasses.replace(program, body=c.body, is_sweep=False)

    def log(self, c: Builder) -> None:
        """Write the code that copies each place to the own row."""
        for place in self.places:
            values = {k: c.var(0, place.column.slots[k]) for k in place.slots}
            with self._at(c, place.path) as row:
                for k, value in values.items():
                    value.set(c.load(place.column, row, k))
            for k, value in values.items():
                c.store(place.result, Expr(c, self._row), value.get(), first=k)

    def undo(self, c: Builder) -> Iterator[tuple[Place, int, ir.Value]]:
        """Write the code that copies them back, and give the value of each slot."""
        for place in self.places:
            values = {k: c.load(place.result, Expr(c, self._row), k) for k in place.slots}
            yield from ((place, k, value.node) for k, value in values.items())
            with self._at(c, place.path) as row:
                for k, value in values.items():
                    c.store(place.column, row, value, first=k)

    def take(self, c: Builder, place: Place, parts: Sequence[Column]) -> list[tuple[int, ir.Value]]:
        """Sum the adjoints of a place's floats, and leave zeros for any path that meets it."""
        kinds = place.column.slots
        values = {k: c.var(0, kinds[k]) for k in place.slots if is_real(kinds[k])}
        with self._at(c, place.path) as row:
            for k, value in values.items():
                value.set(functools.reduce(operator.add, (c.load(x, row, k) for x in parts)))
            for part, k in itertools.product(parts, values):
                c.store(part, row, 0, first=k)
        return [(k, value.get().node) for k, value in values.items()]


def _spelling(path: Path) -> list[str]:
    return [f"{x.column} {x.slot}" if isinstance(x, Follow) else repr(x)[-200:] for x in path]


def _cell(c: Builder, source: ir.Value, step: Affine) -> ir.Value:
    indices = []
    for factors, offset in zip(step.matrix, step.offset, strict=True):
        index: Expr | None = None
        for axis, factor in enumerate(factors):
            if factor:
                term = c.compute(ir.Coordinate(Scalar.I32, axis, args=(source,)))
                term = term if factor == 1 else term * factor
                index = term if index is None else index + term
        indices.append(c.value(offset) if index is None else index + offset if offset else index)
    return c.emit(ir.Cell(step.table, args=tuple(x.node for x in indices)))
