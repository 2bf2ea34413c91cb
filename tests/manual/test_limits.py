"""Each row of docs/limits.md gives the code's own figure, and the error for going past it."""

import contextlib
import functools
import re
from typing import Literal

import pytest
from support import pages

import relalg
from relalg import Array, Field, Float32, Graph, Grid2, Relation, Row, SpatialHash, Store, kernel
from relalg.arguments import MAX_DEPTH, MAX_ITEMS
from relalg.devices import MAX_THREADS
from relalg.graphs import graph
from relalg.joins import indexes
from relalg.staging import trace
from relalg.staging.capture import loops
from relalg.storage.tables import MAX_POSITIONS
from relalg.typed.generic import MAX_SLOTS
from relalg.typed.grids import MAX_EXTENT

TEXT = pages.text_of("limits.md")
ROWS = re.findall(r"^\| (.*) \| ([\d,]+) \| `(\w+)` \|$", TEXT, re.MULTILINE)


class Things(Relation):
    x: Field["Things", Float32]


class Cells(Grid2): ...


def launch(function, *arguments):
    kernel(function)(Store("python").add(Things, 1), *arguments)


def pass_on(argument):
    launch(lambda t, anything: None, argument)


def nest_argument(depth):
    pass_on(functools.reduce(lambda inner, _: (inner,), range(depth), 1.0))


def nest_branches(depth):
    def descend(t, left):
        if left and t.x > left:
            descend(t, left - 1)

    def body(t: Row[Things]):
        descend(t, depth)

    launch(body)


def unroll(count):
    def body(t: Row[Things]):
        x = t.x
        for _ in [None] * count:
            x = x * x
        t.x = x

    launch(body)


def nest_blocks(depth):
    steps = Graph(Store("python"))
    with contextlib.ExitStack() as stack:
        for _ in range(depth):
            stack.enter_context(steps.repeat(1))


# By the start of a row: its figure, and what asks for a given amount.
LIMITS = {
    "Rows in": (MAX_POSITIONS, lambda n: Store().add(Things, n)),
    "Cells along": (MAX_EXTENT, lambda n: Store().add(Cells, (1, n))),
    "Pairs that": (MAX_POSITIONS, None),  # it would take 8 GiB of keys
    "Scalars in": (MAX_SLOTS, lambda n: Field(Things, Array[Literal[n], Float32])),
    "Items in": (MAX_ITEMS, lambda n: pass_on([1.0] * n)),
    "Bins of": (indexes._MOST_BINS, lambda n: SpatialHash(lambda t: 0, bins=n)),
    "Threads of": (MAX_THREADS, lambda n: Store("python", threads=n)),
    "Operations in": (trace.MAX_NODES, unroll),
    "Nested branches": (trace.MAX_DEPTH, nest_branches),
    "Nested tuples": (MAX_DEPTH, nest_argument),
    "Nested blocks": (graph._MAX_DEPTH, nest_blocks),
}


@pytest.mark.parametrize("start", LIMITS)
def test_the_limit_is_as_stated(start):
    ((_, stated, error),) = (row for row in ROWS if row[0].startswith(start))
    most, ask = LIMITS[start]
    assert stated == f"{most:,}"
    if ask is None:
        return
    if ask is not unroll:  # a kernel has some operations besides
        ask(most)
    with pytest.raises(getattr(relalg, error), match=f"{most}|{most:,}"):
        ask(most + 1)


def test_no_figure_is_left_out():
    assert len(ROWS) == len(LIMITS)
    assert f"over {loops.LONG_RANGE} turns" in TEXT
    assert f"over {loops._MANY_COPIES} copies" in TEXT
