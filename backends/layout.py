"""The facts about the data's layout that compiled code depends on, on any device."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from relalg.backends.grid import ANY_PITCH
from relalg.backends.memory import Data, Packing, SliceForm
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.passes.elide_key_checks import can_stop

_FIELDS = ir.LoadField, ir.LoadFieldAt, ir.StoreField, ir.StoreFieldAt
_TOUCHING = *_FIELDS, ir.Claim, ir.Append, ir.Prefetch
_KINDS = *_TOUCHING, ir.ForEach, ir.RowId
_found = weakref.WeakKeyDictionary[ir.Program, list[ir.Node]]()


def _touching(program: ir.Program) -> list[ir.Node]:
    """The nodes that depend on the layout, cached since edits have large programs bound often."""
    if program not in _found:
        _found[program] = [node for node in ir.walk(program.body) if isinstance(node, _KINDS)]
    return _found[program]


@dataclass(frozen=True)
class Layout:
    """The packing and order that a program is compiled for. Exact sizes are no part of it."""

    slots: tuple[tuple[Column, tuple[tuple[int, Packing, int], ...]], ...]  # buffer, packing, count
    sliced: frozenset[tuple[Inverse, SliceForm]]
    renumbered: frozenset[Table]
    pitches: range = ANY_PITCH  # how long the stored lines of the program's own grid may be
    is_large: bool = False  # the launch is over so much of a grid that some comes from memory
    outgrows_caches: bool = False  # so what it writes will have left them before it is read
    in_turn: bool = False  # as the task's
    indexed: frozenset[Inverse] = frozenset()  # their slices are a `SlicedIndex`
    # The slots that are copied into the order of an inverse's CSR, or else of its index.
    copies: frozenset[tuple[Inverse, bool, Column, int]] = frozenset()

    def form_of(self, inverse: Inverse) -> SliceForm | None:
        return dict(self.sliced).get(inverse)

    def copies_for(self, inverse: Inverse, entries: Need) -> dict[tuple[Column, int], Need]:
        """The slots that are copied into the order of these entries of an inverse."""
        order = inverse, entries[0] is Word.ENTRIES
        return {x[2:]: (Word.COPY, *x) for x in self.copies if x[:2] == order}

    @classmethod
    def of(cls, program: ir.Program, data: Data, *, names_rows: bool = False) -> Layout:
        """The present layout of what a program uses.

        With `names_rows`, the code itself finds the id of a row that fails or prints.
        """
        nodes, numbers = _touching(program), dict[int, int]()
        columns = {node.column: None for node in nodes if isinstance(node, _TOUCHING)}
        slots = tuple(
            (
                column,
                tuple(
                    (numbers.setdefault(id(p.buffer), len(numbers)), p.packing, p.neighbours)
                    for p in data.places(column)
                ),
            )
            for column in columns
        )
        loops = [node for node in nodes if isinstance(node, ir.ForEach)]
        copies = frozenset(
            (inverse, in_csr, column, slot)
            for inverse in {loop.inverse for loop in loops}
            for in_csr in (False, True)
            for column, slot in data.copies(inverse, in_csr=in_csr)
            if column in columns
        )
        inverses = {loop.inverse for loop in loops if loop.args[0] is program.row}
        indices = {x: index for x in inverses if (index := data.sliced_index(x))}
        found = {x: indices[x].slices if x in indices else data.slices(x) for x in inverses}
        tables = [ir.table_of(node.args[0]) for node in nodes if isinstance(node, ir.RowId)]
        if names_rows and can_stop(program):
            tables.append(program.table)
        return cls(
            slots,
            frozenset((x, slices.form) for x, slices in found.items() if slices),
            frozenset(table for table in tables if data.rows(table).row_ids is not None),
            indexed=frozenset(indices),
            copies=copies,
        )
