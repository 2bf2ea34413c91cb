"""Kernels that use a structure which the library keeps beside the fields."""

from __future__ import annotations

import contextlib

import numpy as np
import pytest

from relalg import (
    DataError,
    EffectError,
    Field,
    Graph,
    Int32,
    Relation,
    Row,
    StagingError,
    Store,
    join,
    kernel,
    row_id,
)
from relalg.primitives.arrays import integers
from relalg.primitives.workspace import Workspace
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.context import context_of
from relalg.staging import ir
from relalg.staging.analysis.effects import Access
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing.library_code import TraceBuilder
from relalg.staging.tracing.rows import RowLoop
from relalg.staging.tracing.symbols import node_of, typed
from relalg.staging.tracing.trace import cast, current, emit
from relalg.typed.fields import column_of

SORTED = integers("sorted")


class Items(Relation):
    value: Field[Items, Int32]
    other: Field[Items, Int32]
    found: Field[Items, Int32]


class Sorted(Auxiliary, RowLoop):
    """A field's values in ascending order."""

    def __init__(self, store, field):
        super().__init__(context_of(store), "Sorted")
        self.column, self.space = column_of(field), Workspace(self.context, "Sorted")

    def prepare(self):
        self.space.write(SORTED, np.sort(self.context.executor.read(self.column)))

    def summary(self):
        return "a sorted copy"

    def at(self, rank):
        current().use(self, [Access(self.column, "read", False, None, here())])
        index = cast(node_of(rank), Scalar.I32)
        return typed(emit(ir.LoadField(Scalar.I32, self.space.published(SORTED), 0, args=(index,))))

    @contextlib.contextmanager
    def __visit__(self, trace):
        trace.use(self, [Access(self.column, "read", False, None, here())])
        code = TraceBuilder(trace)
        with code.range(0, 50) as rank:
            yield typed(code.load(self.space.published(SORTED), rank).node)


def filled(device="cpu"):
    store, rng = Store(device), np.random.default_rng(0)
    items = store.add(Items, 50)
    store[Items.value], store[Items.other] = rng.integers(0, 1000, (2, 50))
    return store, items


def test_two_structures_of_one_kind_stay_apart_and_follow_their_fields(device):
    store, items = filled(device)
    values, others = Sorted(store, Items.value), Sorted(store, Items.other)

    @kernel
    def look(i: Row[Items]) -> None:
        i.found = values.at(row_id(i)) - others.at(row_id(i))

    @kernel
    def negate(i: Row[Items]) -> None:
        i.value = -i.value

    graph = Graph(store)
    graph.call(negate, items)
    graph.call(look, items)
    for run in (lambda: look(items), graph.run, graph.run):
        run()
        want = np.sort(store[Items.value]) - np.sort(store[Items.other])
        assert (store[Items.found] == want).all()
    assert "Sorted: a sorted copy" in look.explain(items)


def test_a_loop_that_the_library_writes_takes_breaks_and_sums(device):
    store, items = filled(device)
    values = Sorted(store, Items.value)

    @kernel
    def look(i: Row[Items]) -> None:
        below = 0
        for value in values:
            if value >= i.other:
                break
            below += value
        i.found = below + sum(value % 2 for value in values)

    look(items)
    value, other = store[Items.value], store[Items.other]
    assert (store[Items.found] == (value < other[:, None]) @ value + (value % 2).sum()).all()


def test_what_a_structure_reads_takes_part_in_the_race_check():
    store, items = filled()
    values = Sorted(store, Items.value)

    @kernel
    def sort_in_place(i: Row[Items]) -> None:
        i.value = values.at(row_id(i))

    with pytest.raises(EffectError, match=r"races on Items\.value"):
        sort_in_place(items)


def test_a_structure_is_refused_in_another_store_and_in_a_join():
    (store, items), (_, elsewhere) = filled(), filled()
    values = Sorted(store, Items.value)

    @kernel
    def look(i: Row[Items]) -> None:
        i.found = values.at(row_id(i))

    @join
    def pairs(a: Row[Items], b: Row[Items]) -> None:
        a.found += values.at(row_id(b))

    with pytest.raises(DataError, match="Sorted, which is of another store"):
        look(elsewhere)
    with pytest.raises(StagingError, match="Sorted works only in a kernel"):
        pairs(items, items)
