"""What compiled code asks of the host when it is bound, and the answers that a store can give."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, TypeAlias

from relalg.backends.memory import Buffer, Data, plane_length


class Word(Enum):
    """A kind of argument that compiled code needs: a buffer or a number."""

    # A store's, which `in_store` finds.
    COLUMN = auto()
    REGISTER = auto()
    ROW_IDS = auto()
    MASKS = auto()
    SLICES = auto()
    INDEX = auto()  # an array of a sliced index
    COPY = auto()  # of a slot, in the order of an inverse's CSR or sliced index
    STARTS = auto()
    ENTRIES = auto()
    EXTENT = auto()
    PITCH = auto()
    PLANE = auto()  # the positions from one of a field's planes to the next
    # The CPU's own.
    RUNS = auto()  # the launch's rows: see `cpu/schedule.py`
    PARTS = auto()
    FAILURES = auto()  # each part's failure
    PARTIALS = auto()  # each part's share of the reductions into globals
    WINDOWS = auto()  # each part's rows of an accumulator
    FOLDS = auto()  # each copy's
    HUBS = auto()  # see `cpu/inner_loops/hubs.py`
    LOG = auto()
    # A GPU's own.
    STATUS = auto()
    BLOCKS = auto()  # the launch's rows: a block's number and its mask, for each 16 threads
    PRINTS = auto()
    OPERAND = auto()  # of a fixed shader, by number
    STEP = auto()  # how many positions, or lines, one step along the axis before this one skips
    MAGIC = auto()  # see `Quotient`
    SHIFT = auto()
    IS_SPARSE = auto()  # whether there are BLOCKS; otherwise each thread has its own position
    FIRST_SITE = auto()
    TURNS = auto()  # how many rows one thread runs in turn. BLOCKS then has their positions


Need: TypeAlias = tuple[Any, ...]  # a word, and what it is about


def in_store(data: Data, word: Word, *about: Any) -> Buffer | int | None:
    """Find an argument in a store.

    The result is None for a device's own word, and 0 for a buffer that the store does without.
    """
    match word:
        case Word.COLUMN:
            return data.places(about[0])[int(about[1])].buffer
        case Word.REGISTER:
            return data.register(*about)
        case Word.ROW_IDS:
            return data.rows(*about).row_ids or 0
        case Word.MASKS:
            return data.rows(*about).masks
        case Word.SLICES:
            return slices.words if (slices := data.slices(*about)) else 0
        case Word.INDEX:
            return index.arrays()[int(about[1])] if (index := data.sliced_index(about[0])) else 0
        case Word.COPY:
            return data.copies(about[0], in_csr=about[1])[about[2:]]
        case Word.STARTS:
            return data.csr(*about).starts
        case Word.ENTRIES:
            return data.csr(*about).entries
        case Word.EXTENT:
            return int(data.rows(about[0]).shape[about[1]])
        case Word.PITCH:
            return grid.pitch if (grid := data.rows(*about).grid) else 0
        case Word.PLANE:
            return plane_length(data.rows(*about).capacity)
    return None
