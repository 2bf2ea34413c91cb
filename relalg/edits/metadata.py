"""Names the edit metadata: the arrays that edit programs keep beside a store's fields.

No row moves during an edit phase. A row is known by its position and its stable id: a number that
is never used again in its table, and that orders rows as their ids do, except in a view.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from relalg.constraints.schema import Schema
from relalg.primitives.arrays import array, integers
from relalg.staging.ir.types import Column, Inverse, Scalar, Table

STABLE_ID, MARK, ROOTED = range(3)
"""A row's record. In a view, `MARK` counts the emits that make it. Elsewhere it is the number of
the transaction that deletes it. `ROOTED` is the number of the last search that listed it."""

# a table's counters; the first is the height of its free stack
TOP, NEXT_STABLE_ID, EDITS = range(3)
UNLINKED = -2
PAGE = 256  # rows that are marked as changed together

POSITION, WORK_STABLE_ID = range(2)
# the position and the stable id of each row to run for
WORK = array("work", Scalar.I32, Scalar.I64)
STATE = integers("state", 6)


class ControlWord(IntEnum):
    """The slots of `STATE`, through which an edit program and its caller communicate."""

    TRANSACTION = 0
    CURSOR = 1  # in the work
    APPLIED = 2
    STATUS = 3
    DETAIL = 4
    PRINTED = 5  # lines by this row's transaction, which is begun again if it lacks room


class StopReason(IntEnum):
    """Why a program stopped at its cursor, with that row's transaction undone."""

    DONE = 0
    LOG_FULL = 1
    TABLE_FULL = 2  # the detail is its number
    PROBLEM = 3  # the detail is its number


class Listing(NamedTuple):
    """An inverse, as a doubly linked list for each target. Its nodes are the referrers' slots."""

    inverse: Inverse
    target: Table
    is_sorted: bool  # by id
    # If it serves only to find a view's rows where this inverse's list is long, it has only those.
    stands_by: Inverse | None = None

    @property
    def shift(self) -> int:
        """The number of low bits in a node's number that say which key slot it is."""
        return (len(self.inverse.keys) - 1).bit_length()


@dataclass(frozen=True)
class Metadata:
    """The tables and inverses that have edit metadata, and the names of its arrays."""

    schema: Schema
    tables: tuple[Table, ...]
    listings: tuple[Listing, ...]

    def records(self, table: Table) -> Column:
        return array(f"records {self.tables.index(table)}", Scalar.I64, Scalar.I32, Scalar.I32)

    def counters(self, table: Table) -> Column:
        return array(f"counters {self.tables.index(table)}", Scalar.I32, Scalar.I64, Scalar.I64)

    def free(self, table: Table) -> Column:
        """The stack of a table's free positions."""
        return integers(f"free {self.tables.index(table)}")

    def changed(self, table: Table) -> Column:
        """A dirty flag for each page of a table's rows."""
        return array(f"changed {self.tables.index(table)}", Scalar.U8)

    def listing(self, inverse: Inverse) -> Listing:
        return next(listing for listing in self.listings if listing.inverse == inverse)

    def held_by(self, table: Table) -> list[Listing]:
        """The listings in which this table's rows are the referrers. One that stands by for another
        comes after that."""
        return [listing for listing in self.listings if listing.inverse.table is table]

    def ends(self, listing: Listing) -> Column:
        """Each target's first and last node."""
        return integers(f"ends {self.listings.index(listing)}", 2)

    def links(self, listing: Listing) -> Column:
        """Each node's next and previous. The latter is `UNLINKED` if it is in no list."""
        return integers(f"links {self.listings.index(listing)}", 2)
