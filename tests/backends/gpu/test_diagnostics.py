"""Errors and printed lines reach the host, though no launch waits for them."""

import numpy as np
import pytest
from support.devices import GPUS, eager_store
from support.items import SIZE, Items, Ties, add, count, fill, pull, tick

from relalg import DataError, Field, Graph, Int64, KernelError, Relation, Store, kernel, row_id
from relalg.algebra.sets import data_of

pytestmark = pytest.mark.devices(*GPUS)
RAMP = np.arange(SIZE, dtype=float)


@kernel
def below(item, limit: float):
    assert item.x < limit, f"x is {item.x}"


LINE = below.__wrapped__.__code__.co_firstlineno + 2


def borrow(store, _):
    with store.borrow(Items.y):
        pass


READS = {
    "synchronize": lambda store, _: store.synchronize(),
    "a field": lambda store, _: store[Items.x],
    "a field that no kernel used": lambda store, _: store[Ties.w],
    "a global": lambda store, _: store[count],
    "a row": lambda store, _: store.all(Items)[0].x,
    "a filter": lambda store, _: len(store.all(Items).where(lambda item: item.x > 0)),
    "a loan": borrow,
    "a checkpoint": lambda store, path: store.save(path),
}


@pytest.mark.parametrize("read", READS)
def test_the_next_read_raises_the_error_once(store, items, read, tmp_path):
    below(items, 17)
    with pytest.raises(
        KernelError, match=rf"(?s)below, on row 17 .*x is 17.*diagnostics\.py:{LINE}\b"
    ):
        READS[read](store, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    add(items, 1)
    assert (store[Items.x] == RAMP + 1).all()


def test_a_synchronous_store_raises_it_in_the_launch(device):
    items, _ = fill(Store(device, synchronous=True))
    with pytest.raises(KernelError, match="row 17 "):
        below(items, 17)


@pytest.mark.parametrize("lowest", [0, 31, 64_000, 99_999])
def test_of_many_rows_that_fail_the_lowest_is_named(device, lowest):
    store = Store(device)
    items = store.add(Items, 100_000)
    store[Items.x] = np.arange(100_000)
    below(items, lowest)
    with pytest.raises(KernelError, match=f"row {lowest} .*x is {lowest}"):
        store.synchronize()


def test_the_lowest_row_is_that_of_the_host_in_a_reordered_table(device):
    @kernel
    def light(tie):
        assert tie.w < 1

    store, rng = eager_store(device, synchronous=False), np.random.default_rng(0)
    items, ties = fill(store)
    store[Ties.tail] = rng.permutation(SIZE)
    pull(items)
    assert data_of(ties).rows.order is not None
    for _ in range(5):
        store[Ties.w] = heavy = rng.random(SIZE) < 0.3
        light(ties)
        with pytest.raises(KernelError, match=f"row {heavy.argmax()} of Ties"):
            store.synchronize()


def test_the_first_launch_to_fail_is_named(store, items):
    @kernel
    def later(item):
        assert item.x < 0

    later.explain(items)
    add(items, 0)
    below(items, 30)
    later(items)
    with pytest.raises(KernelError, match="in below, on row 30 "):
        store.synchronize()
    store.synchronize()


def test_an_error_stays_in_its_own_store(store, items, device):
    other = Store(device)
    below(items, 5)
    below(fill(other)[0], SIZE)
    assert (other[Items.x] == RAMP).all()
    with pytest.raises(KernelError, match="row 5 "):
        store.synchronize()


@pytest.mark.parametrize("how", ["launch", "graph"])
def test_an_unset_key_is_found_at_once_and_changes_nothing(store, items, how):
    mate, graph = Field(Items, Items), Graph(store)

    @kernel
    def look(item):
        count.value += 1
        item.x = -1
        item.x += mate[item].y

    graph.call(look, items)
    add(items, 1)
    with pytest.raises(DataError, match="never loaded"):
        look(items) if how == "launch" else graph.run()
    assert (store[Items.x].tolist(), store[count]) == ((RAMP + 1).tolist(), 0)


def test_a_failure_ends_a_loop_that_would_not_end(store, items):
    graph = Graph(store)
    with graph.loop_while(lambda: count.value >= 0, limit=2**62):
        graph.scalar(tick)
        graph.call(add, items, 1)
        graph.call(below, items, SIZE + 20)
    with pytest.raises(KernelError, match="in below"):
        graph.run()


def test_values_of_every_kind_are_printed_as_the_oracle_does(device, capsys):
    big = Field(Items, Int64)

    @kernel
    def tell(item):
        if row_id(item) % 9 == 0:
            print("größe {%s}", row_id(item), item.x / 3, item.p, item.x > 9, big[item])
            print(f"{item.x:8.2f}|", end="")

    texts = []
    for store in (Store("python"), Store(device)):
        items, _ = fill(store)
        store[big], store[Items.p] = -(2**62) - np.arange(SIZE), [0.1, -np.inf, np.nan]
        tell(items)
        store.synchronize()
        texts.append(capsys.readouterr().out)
    assert texts[0].count("größe") == 5
    assert texts[1] == texts[0]


def test_lines_come_by_launch_and_then_by_row(device, capsys):
    class Many(Relation):
        pass

    @kernel
    def tell(row, turn: int):
        print(turn, row_id(row))

    rows = Store(device).add(Many, 3000)
    for turn in range(2):
        tell(rows, turn)
    lines = [f"{turn} {row}" for turn in range(2) for row in range(3000)]
    assert capsys.readouterr().out.splitlines() == lines


def test_what_a_row_printed_before_it_failed_is_shown(device, capsys):
    @kernel
    def complain(item):
        if row_id(item) == 3:
            print("about to fail")
        assert row_id(item) != 3

    items, _ = fill(Store(device, synchronous=True))
    with pytest.raises(KernelError, match="row 3 "):
        complain(items)
    assert capsys.readouterr().out == "about to fail\n"
