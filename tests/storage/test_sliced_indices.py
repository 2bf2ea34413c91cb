"""Queries whose table cannot be put in their order, and scatters that become two gathers."""

from __future__ import annotations

import gc
import weakref

import numpy as np
import pytest
from support import degrees
from support.degrees import RESULTS, SHAPES, Arcs, Sites, graph, load, results, seen
from support.devices import cpu_store

from relalg import (
    Field,
    Float32,
    Graph,
    Int32,
    Int64,
    Query,
    Relation,
    Row,
    Store,
    export,
    kernel,
    maximum,
    operation,
)
from relalg.typed.fields import column_of

spare, other_end = Field(Arcs, Float32), Field(Arcs, Row[Sites])


@kernel
def exchange(arc, by: Int32):
    flow = arc.head.mark - arc.tail.mark + by
    arc.tail.count += flow
    arc.head.count -= flow
    if flow > 0:
        arc.head.other = maximum(arc.head.other, flow)
        arc.tail.total.y += Float32(flow)
        seen.value += Int64(flow)


@kernel
def weigh(arc):
    arc.tail.total += arc.push
    arc.head.total -= arc.push


@kernel
def look_back(v):
    v.count = sum(arc.tail.mark for arc in v.into)


@kernel
def turn_on(arc):
    arc.tail = arc.head.best or arc.tail


def copied(store, *, in_csr=False):
    storage = store._context.storage
    return sorted(str(c) for x in storage._indices for c, _ in storage.copies(x, in_csr=in_csr))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", list(reversed(SHAPES)))
def test_a_light_scatter_through_both_ends_needs_no_accumulator(shape):
    store, oracle = cpu_store(scatter="gather"), Store("python")
    for each in store, oracle:
        load(each, graph(shape))
        exchange(each.all(Arcs), 3)
    assert results(store) == results(oracle)
    said = exchange.explain(store.all(Arcs), 3)
    assert "by inverse of Arcs.tail and inverse of Arcs.head\n" in said
    assert "the rest by" in weigh.explain(store.all(Arcs))


def test_copies_of_a_key_follow_its_changes():
    store, rng = cpu_store(), np.random.default_rng(0)
    sites = load(store, values := graph("power"))
    degrees.tallies(sites)
    store[Sites.best] = rng.permutation(70)
    (steps := Graph(store)).call(turn_on, store.all(Arcs))
    (swaps := Graph(store)).swap(Arcs.tail, other_end)
    swaps.call(look_back, sites)
    store[other_end] = rng.permutation(values[Arcs.tail])
    changes = (
        swaps.run,
        lambda: store.__setitem__(Arcs.tail, rng.permutation(values[Arcs.tail])),
        lambda: degrees.sums(sites),
        lambda: store.append(Sites, 40),
        lambda: turn_on(store.all(Arcs)),
        steps.run,
        lambda: store.swap(Arcs.tail, Arcs.head),
    )
    look_back(sites)
    assert copied(store) == ["Arcs.tail"]
    for change in changes:
        change()
        if change != swaps.run:
            look_back(store.all(Sites))
        marks = store[Sites.mark]
        expected = np.bincount(store[Arcs.head], marks[store[Arcs.tail]], len(marks))
        assert np.array_equal(store[Sites.count], expected)
    assert "Arcs.tail keeps changing" in degrees.tallies.explain(store.all(Sites))


class Readers(Relation):
    count: Field[Readers, Int32]
    loans: Query[Readers, Loans] = Query(lambda loan: loan.ends[0])


class Books(Relation):
    count: Field[Books, Int32]
    loans: Query[Books, Loans] = Query(lambda loan: loan.ends[1])


class Loans(Relation):
    ends: Field[Loans, tuple[Row[Readers], Row[Books]]]


@kernel
def count_loans(row):
    row.count = Int32(len(row.loans))


def test_an_index_on_one_slot_outlasts_no_change_once_another_slots_target_has_grown():
    store, rng = cpu_store(), np.random.default_rng(0)
    _, books, _ = store.add(Readers, 20), store.add(Books, 20), store.add(Loans, 400)
    store[Loans.ends] = rng.integers(0, 20, (400, 2))
    for _ in range(2):
        count_loans(store.all(Readers)), count_loans(books)
        store.append(Readers, 3)
    count_loans(books)
    store[Loans.ends] = ends = rng.integers(0, 20, (400, 2))
    count_loans(books)
    assert np.array_equal(store[Books.count], np.bincount(ends[:, 1]))


@kernel
def add_sizes(v):
    v.total.x = sum(arc.size for arc in v.into)


@kernel
def grow(arc):
    arc.size += 1


@operation
def grow_one(arc: Row[Arcs]) -> None:
    arc.size += 1


def borrow_and_grow(store):
    with store.borrow(Arcs.size) as sizes:
        sizes += 1
        add_sizes(store.all(Sites))
        sizes += 1


def grow_in_a_graph(store):
    steps = Graph(store)
    with steps.repeat(2):
        steps.call(grow, store.all(Arcs))
        steps.call(add_sizes, store.all(Sites))
    steps.run()
    assert_sizes_are_added(store)


def swap_in_a_graph(store):
    (steps := Graph(store)).swap(Arcs.size, spare)
    steps.call(add_sizes, store.all(Sites))
    steps.run()
    assert_sizes_are_added(store)


def assert_sizes_are_added(store):
    expected = np.bincount(store[Arcs.head], store[Arcs.size], 70)
    assert np.array_equal(store[Sites.total][:, 0], expected)


CHANGES = {
    "a kernel": lambda store: grow(store.all(Arcs)),
    "a load": lambda store: store.__setitem__(Arcs.size, store[Arcs.size] + 1),
    "a fill": lambda store: store.__setitem__(Arcs.size, store[Arcs.size][0] + 1),
    "a swap": lambda store: store.swap(Arcs.size, spare),
    "a loan": borrow_and_grow,
    "an edit": lambda store: grow_one(store.all(Arcs)[5]),
    "a graph": grow_in_a_graph,
    "a graph's swap": swap_in_a_graph,
}


@pytest.mark.parametrize("how", CHANGES)
def test_copies_of_numbers_follow_their_changes_or_are_given_up(how):
    degrees.tallies(sites := load(store := cpu_store(), graph("power")))
    add_sizes(sites)
    assert copied(store) == ["Arcs.size"]
    for _ in range(3):
        CHANGES[how](store)
        add_sizes(sites)
        assert_sizes_are_added(store)
    assert how == "an edit" or not copied(store)


@kernel
def add_up(v, field):
    v.total.x = sum(field[arc] for arc in v.into)


def test_a_dropped_field_is_freed_with_its_copy():
    degrees.tallies(sites := load(store := cpu_store(), graph("power")))
    store[field := Field(Arcs, Float32)] = 2
    add_up(sites, field)
    add_sizes(sites)
    assert len(copied(store)) == 2
    data = weakref.ref(store._context.storage.column(column_of(field)))
    del field
    gc.collect()
    assert data() is None
    assert copied(store) == ["Arcs.size"]
    grow(store.all(Arcs)), add_sizes(sites)
    assert_sizes_are_added(store)


def test_a_kernel_has_no_part_in_the_copies_that_it_does_not_read():
    degrees.tallies(sites := load(store := cpu_store(), graph("power")))
    look_back(sites), look_back(sites)
    code = look_back.explain(sites, code="llvm")
    add_sizes(sites)
    for _ in range(3):
        grow(store.all(Arcs)), look_back(sites)
    assert copied(store) == ["Arcs.size", "Arcs.tail"]  # so none was made again for nothing
    assert look_back.explain(sites, code="llvm") == code


@pytest.mark.slow
def test_another_rows_query_has_copies_of_its_keys():
    store, oracle = cpu_store(), Store("python")
    for each in store, oracle:
        degrees.two_steps(sites := load(each, graph("power")))
        each[Arcs.head] = each[Arcs.head][::-1]
        degrees.two_steps(sites)
    assert copied(store, in_csr=True) == ["Arcs.head"]
    assert results(store) == results(oracle)


@pytest.mark.slow
def test_a_library_has_its_own_indices(tmp_path):
    example = cpu_store(scatter="gather")
    sites, module = load(example, graph("even")), export.Module("indexed", example)
    module.name(seen=seen)
    module.kernel("exchange", exchange, example.all(Arcs), 0)
    module.kernel("both_ways", degrees.both_ways, sites)
    library = export.load(module.write(tmp_path))
    store, oracle = library.store({"Sites": 70, "Arcs": 900}, threads=3), Store("python")
    sites = load(oracle, graph("even"))
    for seed, shape in enumerate(SHAPES):
        for field, array in graph(shape, seed=seed).items():
            if field is not Arcs.head or not seed:
                store[column_of(field).name] = oracle[field] = array
        store.run("exchange", 3), store.run("both_ways")
        exchange(oracle.all(Arcs), 3), degrees.both_ways(sites)
        found = [store[column_of(field).name].tolist() for field in RESULTS[:3]]
        assert [*found, store["seen"]] == [*results(oracle)[:3], oracle[seen]], shape
        store["Arcs.size"] = oracle[Arcs.size] = oracle[Arcs.size] + 1  # and no key changes
        store.run("both_ways"), degrees.both_ways(sites)
        assert np.array_equal(store["Sites.total"], oracle[Sites.total])


@pytest.mark.slow
def test_a_library_has_no_copy_that_only_its_example_needed(tmp_path):
    degrees.tallies(sites := load(example := cpu_store(), values := graph("power")))
    add_up(sites, spare)
    (module := export.Module("fewer", example)).kernel("look_back", look_back, sites)
    store = export.load(module.write(tmp_path)).store({"Sites": 70, "Arcs": 900})
    for field in Arcs.tail, Arcs.head, Sites.mark:
        store[column_of(field).name] = values[field]
    store.run("look_back")
    expected = np.bincount(values[Arcs.head], values[Sites.mark][values[Arcs.tail]], 70)
    assert np.array_equal(store["Sites.count"], expected)
    assert not any("spare" in path.read_text() for path in tmp_path.rglob("*.[ch]"))
