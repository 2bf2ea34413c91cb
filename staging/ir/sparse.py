"""How a sparse grid lies in memory, for the pass that lowers its cells and for its storage.

Cells come in blocks of 64, which are 4 x 4 x 4, 8 x 8 or a line. A cell's position is 64 times the
number of its block, plus its place there in C order. Block 0 stands for every absent one, and holds
zeros.

A multi-level page table leads from coordinates to blocks. A page has 64 entries, which are arranged
as a block's cells are. An entry holds the number of a page one level down, or at the lowest level
that of a block. Page 0 stands for every absent one, and the pages of the top level follow it.
"""

from __future__ import annotations

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any

from relalg.staging.ir.types import Column, RowBase, Scalar, Table
from relalg.staging.ir.unit import ITEMS

BITS = 6
SIZE = 1 << BITS  # cells in a block, and entries in a page
_MOST_TOP_PAGES = 512

# Staged code reaches these at a cell, and the pass replaces them. Effects count them as scratch.
ACTIVATE = Column("activate", ITEMS, (Scalar.BOOL,), "records")
IS_ACTIVE = Column("is_active", ITEMS, (Scalar.BOOL,), "records")


@dataclass(frozen=True)
class Geometry:
    """The arithmetic of a page table, on NumPy's integers or on the builder's."""

    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        """How many bits of each coordinate a block takes, and each level of pages."""
        return BITS // len(self.shape)

    @property
    def side(self) -> int:
        return 1 << self.bits

    def pages_across(self, level: int) -> list[int]:
        """How many pages of a level span each axis. Blocks are level 0."""
        return [((max(size, 1) - 1) >> self.bits * (level + 1)) + 1 for size in self.shape]

    @functools.cached_property
    def top(self) -> int:
        """The highest level, all of whose pages exist."""
        level = 1
        while math.prod(self.pages_across(level)) > _MOST_TOP_PAGES:
            level += 1
        return level

    def top_page(self, coordinates: Any) -> Any:
        number, *others = (x >> self.bits * (self.top + 1) for x in coordinates)
        for x, count in zip(others, self.pages_across(self.top)[1:], strict=True):
            number = number * count + x
        return number + 1

    def place(self, coordinates: Any, level: int) -> Any:
        """Where a cell is within its block, or within its page of a level."""
        number, *others = ((x >> self.bits * level) & (self.side - 1) for x in coordinates)
        for digit in others:
            number = (number << self.bits) | digit
        return number

    def digits(self, place: Any) -> list[Any]:
        """The coordinates of a place within its block or page. Higher bits are ignored."""
        shifts = reversed(range(0, BITS, self.bits))
        return [(place >> shift) & (self.side - 1) for shift in shifts]


class Arrays:
    """The names of the arrays through which lowered code finds a sparse grid's cells."""

    def __init__(self, table: Table) -> None:
        self._name = table.name
        self.pages = self._integers("pages")
        self.origins = self._integers("origins", table.axes)  # of each block
        self.masks = self._integers("masks")  # two for each block, with a bit for each active cell
        self._links: dict[tuple[int, ...], Column] = {}
        # For each entry, the cells to be activated in its block. Above the lowest level, a mark
        # only asks for the absent page.
        self.entries = Table(f"the page table of {table}", RowBase)
        self.marks = Column(f"marks of {table}", self.entries, (Scalar.I32,) * 2, None)

    def _integers(self, name: str, count: int = 1) -> Column:
        return Column(f"{name} of {self._name}", ITEMS, (Scalar.I32,) * count, "records")

    def link(self, step: tuple[int, ...]) -> Column:
        """For each block, the number of the one that is so many blocks away."""
        return self._links.setdefault(step, self._integers(f"links by {step}"))

    def step_of(self, column: Column) -> tuple[int, ...] | None:
        return next((step for step, link in self._links.items() if link is column), None)


_arrays = weakref.WeakKeyDictionary[Table, Arrays]()


def arrays_of(table: Table) -> Arrays:
    """All stores use the same names, and so the same compiled code."""
    if table not in _arrays:
        _arrays[table] = Arrays(table)
    return _arrays[table]
