"""Loops and branches with swaps in them, however they are cut into command lists."""

import contextlib

import numpy as np
import pytest
from support.devices import GPUS
from support.items import SIZE, Items, count, fill, tick

from relalg import Field, Float64, Global, Graph, Int32, KernelError, Store, kernel

pytestmark = pytest.mark.devices(*GPUS)
RAMP = np.arange(SIZE, dtype=float)
third, inner = Field(Items, Float64), Global(Int32)
FIELDS = Items.x, Items.y, third


@kernel
def mix(item):
    item.y = (3 * item.x + item.y + 1) % 1009


def turn(graph, items, cycle):
    """The fields come back to their places after `cycle` turns."""
    graph.call(mix, items)
    graph.swap(Items.x, Items.y)
    if cycle == 3:
        graph.swap(Items.y, third)


def turned(state, times, cycle):
    x, y, z = state
    for _ in range(times):
        x, y = (3 * x + y + 1) % 1009, x
        y, z = (z, y) if cycle == 3 else (y, z)
    return x, y, z


def state(store):
    return [store[field] for field in FIELDS]


@pytest.mark.parametrize("cycle", [2, 3])
@pytest.mark.parametrize("times", [0, 1, 2, 7, 170, 171, 256, 257, 515, 4501])
def test_a_repeat_of_any_length(store, items, times, cycle):
    graph, expected = Graph(store), state(store)
    with graph.repeat(times):
        turn(graph, items, cycle)
    for _ in range(2):
        graph.run()
        mix(items)
        x, y, z = turned(expected, times, cycle)
        expected = x, (3 * x + y + 1) % 1009, z
    np.testing.assert_array_equal(state(store), expected)


@pytest.mark.parametrize("cycle", [2, 3])
@pytest.mark.parametrize("each", [1, 2, 301])
def test_a_loop_may_end_after_any_turn(store, items, cycle, each):
    graph, expected = Graph(store), state(store)
    with graph.loop_while(lambda: count.value < 0, limit=17):
        graph.scalar(tick)
        with graph.repeat(each):
            turn(graph, items, cycle)
    for turns in (0, 1, 2, 3) if each > 2 else (0, 1, 2, 7, 8, 9, 15, 16, 17, 18):
        store[count] = -turns
        with pytest.raises(KernelError, match="limit") if turns > 17 else contextlib.nullcontext():
            graph.run()
        expected = turned(expected, min(turns, 17) * each, cycle)
        np.testing.assert_array_equal(state(store), expected, f"{turns} turns")


@pytest.mark.smoke
@pytest.mark.parametrize("cycle", [2, 3])
@pytest.mark.parametrize(("first", "second"), [(1, 0), (1, 2), (2, 3), (0, 1), (301, 1)])
def test_either_arm_of_a_branch_may_swap(store, items, cycle, first, second):
    graph, expected = Graph(store), state(store)
    with graph.when(lambda: count.value > 0), graph.repeat(first):
        turn(graph, items, cycle)
    with graph.otherwise(), graph.repeat(second):
        turn(graph, items, cycle)
    turn(graph, items, cycle)
    for holds in (1, 0, 0, 1, 1):
        store[count] = holds
        graph.run()
        expected = turned(expected, 1 + (first if holds else second), cycle)
    np.testing.assert_array_equal(state(store), expected)


@pytest.mark.parametrize("layout", ["soa", "aos"])
@pytest.mark.parametrize("outer", ["repeat", "loop"])
def test_loops_and_branches_nest_as_on_the_oracle(device, layout, outer):
    def wind():
        inner.value = count.value

    def unwind():
        inner.value -= 1

    def run(store):
        (items, _), graph = fill(store), Graph(store)
        store.pin_layout(Items, layout)
        is_loop = outer == "loop"
        with graph.loop_while(lambda: count.value < 11, limit=11) if is_loop else graph.repeat(11):
            graph.scalar(tick)
            with graph.when(lambda: count.value % 2 == 0):
                turn(graph, items, 3)
                with graph.when(lambda: count.value % 3 == 0):
                    turn(graph, items, 2)
                with graph.otherwise():
                    graph.swap(Items.x, third)
            with graph.otherwise():
                graph.scalar(wind)
                with graph.loop_while(lambda: inner.value > 1, limit=10):
                    graph.scalar(unwind)
                    with graph.when(lambda: inner.value != 4):
                        turn(graph, items, 2)
        graph.run()
        return state(store)

    np.testing.assert_array_equal(run(Store(device)), run(Store("python")))


def test_a_branch_keeps_to_the_condition_that_it_began_with(store, items):
    graph = Graph(store)
    with graph.when(lambda: count.value == 0):
        graph.scalar(tick)
        turn(graph, items, 2)
    with graph.otherwise():
        graph.call(store.__setitem__, Items.x, -1)
    graph.run()
    np.testing.assert_array_equal(state(store), turned((RAMP, 0 * RAMP, 0 * RAMP), 1, 2))


def test_a_graph_follows_swaps_made_between_its_runs(store, items):
    """There are more arrangements of five buffers than a graph keeps lists for."""
    fields, rng = [*FIELDS, Field(Items, Float64), Field(Items, Float64)], np.random.default_rng(0)
    graph, expected = Graph(store), [store[field] for field in fields]
    turn(graph, items, 3)
    for _ in range(60):
        a, b = rng.choice(5, 2, replace=False)
        store.swap(fields[a], fields[b])
        graph.run()
        expected[a], expected[b] = expected[b], expected[a]
        expected[:3] = turned(expected[:3], 1, 3)
    np.testing.assert_array_equal([store[field] for field in fields], expected)
