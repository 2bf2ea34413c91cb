"""Query loops at any distribution of degrees, against the oracle."""

from __future__ import annotations

import functools
import re

import numpy as np
import pytest
from support import degrees
from support.degrees import KERNELS, SHAPES, Arcs, Sites, graph, load, results
from support.devices import EACH_WIDTH, GPUS, cpu_store, eager_store

from relalg import Float32, Graph, Int32, KernelError, Store, kernel, row_id
from relalg.backends.memory import SHORT_ROW, SliceForm
from relalg.typed.fields import column_of


@functools.cache
def expected(step, shape):
    store = Store("python")
    step(load(store, graph(shape)))
    return results(store)


def form_of(store):
    slicings = list(store._context.storage.slicings.values())
    return slicings[0].slices.form if slicings else None


def unsteady(store):
    store._context.storage.expect_changes([column_of(Arcs.tail), column_of(Arcs.head)])


@pytest.mark.slow
@pytest.mark.devices(*EACH_WIDTH, *GPUS)
@pytest.mark.parametrize("order", ["sliced", "csr"])
@pytest.mark.parametrize("step", KERNELS, ids=lambda step: step.__name__)
def test_every_kind_of_loop_at_every_distribution(device, step, order):
    for shape in SHAPES:
        store = eager_store(device)
        sites = load(store, graph(shape))
        if order == "csr":
            unsteady(store)
        step(sites)
        assert results(store) == expected(step, shape), shape


@pytest.mark.parametrize(
    ("step", "shape", "form", "shares"),
    [
        (degrees.sums, "even", SliceForm.PLAIN, False),
        (degrees.sums, "hubs", SliceForm.TAILED, True),
        (degrees.search, "hubs", SliceForm.TAILED, False),
        (degrees.frontier, "one hub", SliceForm.GROUPED, True),
    ],
)
def test_the_layout_and_the_threads_follow_the_degrees(step, shape, form, shares):
    store = cpu_store(threads=5)
    step(sites := load(store, graph(shape)))
    assert results(store) == expected(step, shape)
    assert form_of(store) is form
    said = step.explain(sites)
    assert ("share the longest rows" in said) == shares
    assert ("one at a time" in said) == (step is degrees.search)


def test_a_loop_over_all_rows_has_a_grouped_table_sliced_for_good():
    store = cpu_store()
    degrees.frontier(sites := load(store, graph("hubs")))
    degrees.sums(sites)
    orders = store._context.storage.epoch
    for _ in range(2):
        degrees.frontier(sites), degrees.sums(sites)
    assert form_of(store) is SliceForm.TAILED
    assert store._context.storage.epoch <= orders + 1


@kernel
def add_up(v):
    total = Float32(0)
    for arc in v.out:
        total += arc.size
    v.total.x = total


def rounding_sizes(shape):
    values = graph(shape)
    values[Arcs.size] = np.random.default_rng(1).lognormal(0, 4, 900).astype(np.float32)
    return values


@pytest.mark.parametrize("is_steady", [True, False])
def test_a_short_rows_floats_are_summed_in_order(is_steady):
    values, totals = rounding_sizes("hubs"), []
    for store in Store("python"), cpu_store():
        sites = load(store, values)
        if not is_steady:
            unsteady(store)
        add_up(sites)
        totals.append(store[Sites.total][:, 0])
    is_short = np.bincount(values[Arcs.tail], minlength=70) <= SHORT_ROW
    assert np.array_equal(totals[0][is_short], totals[1][is_short])
    assert not np.array_equal(*totals)
    np.testing.assert_allclose(*totals, rtol=1e-5)


@kernel
def add_on(v):
    for arc in v.out:
        v.total.x += arc.size


def test_a_long_sum_of_negative_zeros_keeps_its_sign():
    sites = load(store := cpu_store(), graph("hubs"))
    store[Sites.total], store[Arcs.size] = -0.0, -0.0
    add_on(sites)
    assert np.signbit(store[Sites.total]).all()


@kernel
def count_twice(v):
    for _ in v.out:
        v.count += 1
    for _ in v.out:
        v.other += v.count


def test_a_hub_is_not_shared_if_a_loop_needs_anothers_sum():
    count_twice(load(store := cpu_store(), values := graph("hubs")))
    assert np.array_equal(store[Sites.other], np.bincount(values[Arcs.tail], minlength=70) ** 2)


@pytest.mark.parametrize("first", [add_up, degrees.frontier])
def test_a_checkpoint_keeps_the_tails(first, tmp_path):
    store, other = cpu_store(), cpu_store()
    first(sites := load(store, rounding_sizes("hubs")))
    store.save(tmp_path / "saved")
    other.load(tmp_path / "saved", Sites, Arcs)
    assert form_of(other) is form_of(store) is not SliceForm.PLAIN
    add_up(sites), add_up(other.all(Sites))
    assert np.array_equal(store[Sites.total], other[Sites.total])


def test_threads_share_a_hub_in_a_graph():
    store, oracle = cpu_store(), Store("python")
    for each in store, oracle:
        sites, steps = load(each, graph("one hub")), Graph(each)
        with steps.repeat(2):
            steps.call(add_up, sites)
            steps.call(degrees.sums, sites)
        steps.run()
    assert results(store) == results(oracle)


@kernel
def insist(v, bad: int):
    for arc in v.out:
        assert row_id(arc) != bad, f"{row_id(arc)} of {v.mark}"


def test_a_failure_in_a_tail_names_its_row():
    values = graph("one hub")
    hub = values[Arcs.tail][0]
    with pytest.raises(KernelError, match=f"(?s)row {hub} .*700 of {values[Sites.mark][hub]}"):
        insist(load(cpu_store(), values), 700)


@kernel
def many_loops(v):
    for k in tuple(range(13)):
        for arc in (v.best or v).out:
            v.count += arc.head.mark >> k


@pytest.mark.slow
def test_a_kernel_with_many_loops_has_one_way_through_each():
    store = cpu_store()
    many_loops(sites := load(store, graph("hubs", arcs=200)))
    assert "waits for the longest" in many_loops.explain(sites)
    assert "cttz" not in many_loops.explain(sites, code="llvm")
    many_loops(load(oracle := Store("python"), graph("hubs", arcs=200)))
    assert results(store) == results(oracle)


@kernel
def two_loops(v):
    v.count = Int32(sum(arc.head.mark for arc in v.out))
    v.other = Int32(sum(arc.head.mark for arc in (v.best or v).out))


def test_innermost_loops_leave_the_poll_to_the_code_round_them():
    sites = load(cpu_store(), graph("hubs"))
    polls = [
        len(re.findall(r"call i32 %", step.explain(sites, code="llvm")))
        for step in (add_up, two_loops)
    ]
    assert polls == [2, 2]  # after a vector of rows, and after a run of them
