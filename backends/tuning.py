"""The thresholds at which an optimisation starts to pay. None changes what a kernel means."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.backends.memory import BLOCK


@dataclass(frozen=True)
class Tuning:
    """The thresholds of one device, which its store follows."""

    large_table: int = 1 << 15  # rows: a smaller table stays in the caches in any order
    always_reorders: bool = False  # even if a table's keys already lead to nearby rows
    key_sweeps: int = 64  # this many sweeps through an unordered key cost as much as a reordering
    hash_searches: int = 16  # and so do this many searches of a hash whose rows are in no order
    tree_searches: int = 2  # for each row of a tree: they lose what median splits would cost
    hole_sweeps: int = 512  # this many sweeps over a table with holes cost as much as closing them
    rebind_rows: int = 1 << 15  # moving this many rows costs as much as binding the launches again
    always_tiles: bool = False  # even if the data fits the caches
    grouping_chunk: int = 1 << 13  # items: the least that is worth a task
    crowded_queries: int = 2048  # a join with fewer does not sort them, or try a filter
    overlap_rows: int = 2048  # with fewer, a second launch costs more than the halo's wait
    border_unit: int = BLOCK  # rows that join a rank's border together
    list_share: int = 16  # a worklist is a list up to one row in this many, times the threads
    mask_cost: int = 3  # operations: what each row of its table adds to a round with no list
    checks_proved: bool = False  # operations check even what the prover has proved


USUAL = Tuning()
EAGER = Tuning(
    large_table=2,
    always_reorders=True,
    key_sweeps=8,
    hash_searches=2,
    tree_searches=0,
    hole_sweeps=8,
    rebind_rows=0,
    always_tiles=True,
    grouping_chunk=16,
    crowded_queries=32,
    overlap_rows=1,
    border_unit=1,
    list_share=1,
    mask_cost=1 << 20,
)
"""For tests: it optimises the smallest tables too."""
