"""Tables that are in no schema."""

from relalg.staging.ir.types import RowBase, Table

UNIT = Table("a scalar step", RowBase)
"""It has one row, over which a graph's scalar steps run."""

ITEMS = Table("the library's items", RowBase)
"""The table of scratch arrays, and of programs over items and tasks. A key to it is a number."""
