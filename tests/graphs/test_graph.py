"""What a graph records, what it freezes and what it refuses, on every device."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.devices import GPUS, eager_store
from support.items import (
    SIZE,
    Items,
    Ties,
    add,
    count,
    double,
    fill,
    flip,
    pull,
    tally,
    tick,
    total,
)

from relalg import (
    DataError,
    Field,
    Float64,
    Graph,
    KernelError,
    SchemaError,
    StagingError,
    Store,
    kernel,
)

RAMP = np.arange(SIZE, dtype=float)


@pytest.fixture
def store(device):
    store = eager_store(device)
    fill(store)
    return store


@pytest.fixture
def items(store):
    return store.all(Items)


@pytest.fixture
def graph(store):
    return Graph(store)


def test_a_function_is_called_once_and_its_steps_wait_for_the_run(store, items, graph):
    calls = []

    def step(amount):
        calls.append(amount)
        add(items, amount)
        store.copy(Items.x, Items.y)
        store[Items.x] = 7
        store.swap(Items.x, Items.y)
        store[count] = 3

    graph.call(step, amount=0.5)
    assert (store[Items.x] == RAMP).all()
    graph.run()
    graph.run()
    assert (store[Items.x] == RAMP + 1).all()
    assert (store[Items.y] == 7).all()
    assert (store[count], calls) == (3, [0.5])


def test_arguments_are_frozen_and_globals_are_not(store, items, graph):
    @kernel
    def mix(item, weights, other):
        item.x = weights[0] * item.y + weights[1] * total.value + other.y

    weights, data = [1.0, 10.0], RAMP.copy()
    graph.call(store.__setitem__, Items.y, data)
    graph.call(mix, items, weights, items[3])
    weights[0], data[:] = 5.0, 0
    for value in (1, 2):
        store[total] = value
        graph.run()
        assert (store[Items.x] == RAMP + 10 * value + 3).all()


def test_a_name_rebound_between_runs_is_seen(store, items, graph):
    settings = SimpleNamespace(step=1)

    @kernel
    def advance(item):
        item.y += settings.step

    def note():
        count.value += settings.step

    graph.call(advance, items)
    graph.scalar(note)
    graph.run()
    settings.step = 10
    graph.run()
    graph.scalar(tick)
    settings.step = 100
    graph.run()
    assert (store[Items.y][0], store[count]) == (111, 112)


def test_a_name_rebound_between_steps_has_a_value_for_each(store, graph):
    def append():
        count.value = count.value * 10 + digit

    for digit in (1, 2, 3):  # noqa: B007
        graph.scalar(append)
    for digit in (8, 9):  # noqa: B007
        graph.run()
    assert store[count] == 123123


def test_a_name_that_a_called_function_restores_keeps_its_value_there(store, items, graph):
    settings = SimpleNamespace(step=1)

    @kernel
    def advance(item):
        item.y += settings.step

    inner = Graph(store)
    inner.call(advance, items)

    def faster():
        settings.step = 10
        inner.run()
        settings.step = 1

    graph.call(faster)
    graph.run()
    inner.run()
    assert (store[Items.y] == 11).all()


def test_a_scalar_step_reads_and_writes_globals_freely(store, graph):
    def collatz():
        while count.value != 1:
            count.value = 3 * count.value + 1 if count.value % 2 else count.value // 2
            total.value += 1

    store[count] = 27
    graph.scalar(collatz)
    graph.scalar(tick)
    graph.run()
    assert (store[count], store[total]) == (2, 111)


def test_a_scalar_step_may_not_touch_a_field(items, graph):
    def peek():
        total.value = items[0].x

    with pytest.raises(StagingError, match=r"test_graph\.py"):
        graph.scalar(peek)


def test_blocks_nest(store, items, graph):
    with graph.repeat(5):
        graph.scalar(tick)
        with graph.when(lambda: count.value % 2 == 0), graph.repeat(3):
            graph.call(add, items, 1)
        with graph.otherwise():
            graph.call(add, items, 100)
        with graph.repeat(0):
            graph.call(add, items, 0.5)
    graph.run()
    assert (store[Items.x] == RAMP + 306).all()


def test_a_loop_may_use_all_of_its_limit_and_no_more(store, items, graph):
    with graph.loop_while(lambda: count.value < 3, limit=3):
        graph.scalar(tick)
        graph.swap(Items.x, Items.y)
    graph.call(add, items, 1)
    store[count] = -1
    with pytest.raises(KernelError, match=r"limit of 3 turns\n.*test_graph\.py"):
        graph.run()
    assert store[count] == 2
    assert (store[Items.y] == RAMP).all()
    assert not store[Items.x].any()
    store[count] = 0
    graph.run()
    assert (store[Items.x] == RAMP + 1).all()


def test_a_failure_keeps_earlier_steps_and_skips_later_ones(store, items, graph, device):
    """A GPU has been sent the later steps by then, and runs them."""

    @kernel
    def check(tie):
        tie.tail.q.x += 1
        assert count.value != 3 or tie.tail.y != 17

    with graph.repeat(5):
        graph.scalar(tick)
        graph.swap(Items.x, Items.y)
        graph.call(check, store.all(Ties))
        graph.call(tally, items)
    with pytest.raises(KernelError, match="in check, on row 17 of Ties"):
        graph.run()
    turns, sums = (5, 2) if device in GPUS else (3, 1)
    assert (store[count], store[total]) == (turns, sums * RAMP.sum())
    assert (store[Items.y] == RAMP).all()
    store[Items.q] = 0
    graph.run()
    assert (store[Items.q] == [5, 0, 0]).all()


DIRECT = {
    "launch": lambda store: double(store.all(Items)),
    "swap": lambda store: store.swap(Items.x, Items.y),
    "load": lambda store: store.__setitem__(Items.x, 0),
    "read": lambda store: store[Items.x],
    "read a global": lambda store: store[count],
    "read a row": lambda store: store.all(Items)[0].x,
    "where": lambda store: store.all(Items).where(lambda item: item.x > 0),
    "run": lambda store: Graph(store).run(),
}


@pytest.mark.parametrize("name", DIRECT)
def test_what_is_done_directly_in_a_block_is_refused(name, store, graph):
    with pytest.raises(StagingError, match="now"), graph.repeat(2):
        DIRECT[name](store)
    assert graph.draw() == ""
    assert (store[Items.x] == RAMP).all()


def test_a_call_that_fails_records_nothing(store, items, graph):
    def step():
        add(items, 1)
        return store[total]

    with pytest.raises(StagingError, match="cannot be part of a graph"):
        graph.call(step)
    graph.run()
    assert (store[Items.x] == RAMP).all()


def test_otherwise_must_follow_its_when(graph):
    def abandoned():
        with graph.when(lambda: count.value > 0):
            pass
        raise LookupError

    with graph.when(lambda: count.value > 0):
        pass
    with pytest.raises(LookupError):
        graph.call(abandoned)
    with pytest.raises(StagingError, match="straight after"), graph.otherwise():
        pass


def test_a_block_without_with_is_refused(store, items):
    for forget in (
        lambda graph: graph.repeat(10),
        lambda graph: graph.when(lambda: count.value > 0),
        lambda graph: graph.otherwise(),
        lambda graph: graph.loop_while(lambda: count.value > 0, limit=3),
    ):
        (graph := Graph(store)).run()
        forget(graph)
        with pytest.raises(StagingError, match=r"needs `with`\n.*lambda graph"):
            graph.run()


def test_bad_arguments_are_refused(store, items, graph):
    def lazy():
        yield add(items, 1)

    for times in (-1, 1.5, count, 2**63):
        with pytest.raises(DataError, match="times is a whole number"):
            graph.repeat(times)
    for misuse, message in [
        (lambda: graph.call(3), "calls kernels"),
        (lambda: graph.call(lazy), "runs none of it"),
        (lambda: graph.when(True), "function of no arguments"),
        (lambda: graph.when(lambda: None), "must return a Bool"),
        (lambda: graph.call(graph), "still being recorded"),
    ]:
        with pytest.raises(StagingError, match=message):
            misuse()
    with pytest.raises(SchemaError, match="only touch the store"):
        graph.call(double, fill(Store("python"))[0])
    with pytest.raises(SchemaError, match="one table and one type"):
        graph.swap(Items.x, Items.p)
    with pytest.raises(DataError, match="Keys count from 0"):
        graph.call(store.__setitem__, Ties.tail, SIZE)


def test_an_inner_graph_is_taken_as_it_is(store, items, graph):
    inner = Graph(store)
    with inner.when(lambda: count.value > 0):
        inner.call(add, items, 1)
    graph.call(inner)
    with inner.otherwise():
        inner.call(add, items, 10)
    graph.run()
    inner.run()
    assert (store[Items.x] == RAMP + 10).all()


def test_queries_follow_keys_that_change_during_a_run(store, items, graph):
    with graph.repeat(3):
        graph.call(pull, items)
        graph.swap(Items.x, Items.y)
        graph.call(flip, store.all(Ties))
    for turn in (1, 0):
        graph.run()
        assert (store[Items.x] == np.roll(RAMP, -turn)).all()


def test_a_key_may_be_set_by_the_graph_that_uses_it(store, items, graph):
    mate = Field(Items, Items)

    @kernel
    def pair(item, other):
        mate[item] = other

    @kernel
    def look(item):
        item.y += mate[item].x

    with graph.when(lambda: count.value > 0):
        graph.call(pair, items, items[5])
    graph.call(look, items)
    with pytest.raises(DataError, match="never loaded or written"):
        graph.run()
    store[count] = 1
    graph.run()
    graph.run()
    assert (store[Items.y] == 10).all()


def test_a_graph_that_follows_an_unset_key_leaves_that_step_undone(store, items, graph):
    mate = Field(Items, Items)

    @kernel
    def look(item):
        item.y = 1
        count.value += 1
        item.y += mate[item].x

    graph.call(look, items)
    with pytest.raises(DataError, match="never loaded or written"):
        graph.run()
    assert (store[Items.y].any(), store[count]) == (False, 0)


def test_a_borrowed_array_stays_in_step(store, items, graph):
    with graph.repeat(2):
        graph.call(add, items, 1)
    graph.run()
    with store.borrow(Items.x) as x:
        x *= 2
        graph.run()
        assert x.tolist() == (2 * RAMP + 6).tolist()


def test_a_graph_keeps_its_own_fields_alive(store, items, graph):
    def step():
        scratch = Field(Items, Float64)
        store.swap(Items.x, scratch)

    graph.call(step)
    graph.run()
    graph.run()
    assert (store[Items.x] == RAMP).all()


@pytest.mark.smoke
def test_a_warning_comes_once_after_a_run_in_which_its_test_held(store, graph):
    with graph.repeat(3):
        graph.scalar(tick)
        graph.warn(lambda: count.value < 3, lambda: f"now {store[count]}", RuntimeWarning)
        graph.warn(lambda: count.value == 8, "eight")
    with pytest.warns(RuntimeWarning, match="now 3") as caught:
        graph.run()
    assert len(caught) == 1
    graph.run()
    with pytest.warns(UserWarning, match="^eight$"):
        graph.run()
    with pytest.raises(StagingError, match="a class of warning"):
        graph.warn(lambda: count.value > 0, "odd", ValueError)


def test_prints_come_in_order(graph, capsys):
    with graph.repeat(3):
        graph.scalar(tick)
        graph.scalar(lambda: print("turn", count.value))
    graph.run()
    assert capsys.readouterr().out == "turn 1\nturn 2\nturn 3\n"
