"""Tables that are in no schema."""

from relalg.staging.ir.types import Table
from relalg.staging.tracing.symbols import RowBase

UNIT = Table("a scalar step", RowBase)
"""It has one row, over which a graph's scalar steps run."""

TASKS = Table("the library's tasks", RowBase)
"""Each row is a long sequential task, for a thread of the CPU. It may read back what it writes."""

ITEMS = Table("the library's items", RowBase)
"""The table of every scratch array. A key to it is just a number."""
