"""Calls with wrong arguments, in the wrong place, from two threads, or cut short."""

from __future__ import annotations

import gc
import itertools
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.accounts import Accounts, Follows, Pairs, close, contents, fill, recruit

from relalg import (
    DataError,
    DeviceError,
    Field,
    Graph,
    Grid2,
    Int32,
    RelalgError,
    Row,
    StagingError,
    Store,
    abort,
    clone,
    delete,
    invariant,
    kernel,
    new,
    operation,
    viewdef,
)
from relalg.backends.memory import Buffer


class Cells(Grid2):
    pass


@operation
def favour(a: Row[Accounts], other: Row[Accounts]):
    a.best = other


def inside(body):
    return lambda s: operation(body)(s.all(Accounts)[0])


MISTAKES = [
    (lambda s: close(s.all(Accounts)), r"close\.each"),
    (lambda s: close(0), "one row"),
    (lambda s: close(None), "one row"),
    (lambda s: close(Accounts), "one row"),
    (lambda s: close(s.all(Follows)[0]), "row of Accounts, not of Follows"),
    (lambda s: close(s.all(Accounts)[0], 1), "close"),
    (lambda s: close.each(s.all(Accounts)[0]), "set of rows"),
    (lambda s: close.each(Accounts), r"store\.all"),
    (lambda s: close.each(s.all(Accounts).product(s.all(Accounts))), "rows of a table"),
    (lambda s: close.verify(s.all(Accounts)), "takes a store"),
    (lambda s: close.verify(Store()), "has no"),
    (lambda s: favour(s.all(Accounts)[0]), "other"),
    (lambda s: favour(s.all(Accounts)[0], None), "other"),
    (lambda s: favour(s.all(Accounts)[0], 1), "other"),
    (lambda s: favour(s.all(Accounts)[0], s.all(Follows)[0]), "other"),
    (lambda s: favour(s.all(Accounts)[0], fill().all(Accounts)[0]), "another store"),
    (lambda s: operation(3), "function"),
    (lambda s: operation(close), "function"),
    (lambda s: operation(lambda: None), "row"),
    (lambda s: viewdef(3), "function"),
    (lambda s: viewdef(close), "function"),
    (lambda s: invariant(kernel(favour.__wrapped__)), "function"),
    (lambda s: invariant(lambda a: None), "annotated"),
    (lambda s: invariant(favour.__wrapped__), "one row"),
    (lambda s: new(Accounts), "only in the body"),
    (lambda s: clone(s.all(Accounts)[0]), "only in the body"),
    (lambda s: delete(s.all(Accounts)[0]), "only in the body"),
    (lambda s: abort(), "only in the body"),
    (lambda s: kernel(lambda a: delete(a))(s.all(Accounts)), "only in the body"),
    (lambda s: operation(lambda a: delete(s.all(Accounts)[0]))(s.all(Accounts)[0]), "host"),
    (inside(lambda a: close(a)), "inside staged code"),
    (inside(lambda a: new(a)), "relation|Relation"),
    (inside(lambda a: new(Pairs)), "view"),
    (inside(lambda a: new(Cells)), "grid"),
    (inside(lambda a: clone(Accounts)), "row"),
    (inside(lambda a: delete(a.out)), "row"),
    (inside(lambda a: delete(None)), "row"),
    (inside(lambda a: a.score > 0), "return"),
    (lambda s: operation(lambda p: delete(p)).each(s.all(Pairs)), "view"),
]


@pytest.mark.parametrize(("mistake", "text"), MISTAKES)
def test_a_mistake_is_explained_and_changes_nothing(mistake, text):
    store = fill()
    before = contents(store)
    with pytest.raises(RelalgError, match=text):
        mistake(store)
    assert contents(store) == before


def test_a_row_from_the_host_must_be_an_argument():
    store = fill()
    row = store.all(Accounts)[3]
    with pytest.raises(StagingError, match="host"):
        operation(lambda a: delete(row))(row)


def test_a_table_that_the_store_lacks():
    store = Store()
    accounts = store.add(Accounts, 1)
    with pytest.raises(RelalgError, match="has no Follows"):
        recruit(accounts[0])
    store.add(Follows)
    assert recruit(accounts[0])


def test_no_edit_under_a_loan_or_in_a_graph():
    store = fill()
    first = store.all(Accounts)[0]
    recruit(first)
    with store.borrow(Accounts.score), pytest.raises(DataError, match="borrowed"):
        recruit(first)
    with pytest.raises(StagingError, match="graph"):
        Graph(store).call(recruit, first)
    with pytest.raises(StagingError, match="graph"):
        Graph(store).call(recruit.each, store.all(Accounts))
    assert len(store.all(Accounts)) == 5


def test_threads_take_turns():
    store = fill()
    rows = list(store.all(Accounts))

    def work(row):
        for i in range(100):
            recruit(row)
            if i % 10 == 0:
                assert all(fan.src.score == row.score for fan in row.fans if fan.src not in rows)
                assert store[Pairs.dst].max() < 4

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, rows[2:]))
    finally:
        sys.setswitchinterval(interval)
    assert np.bincount(store[Pairs.dst]).tolist() == [0, 1, 102, 100]


def assert_whole(store):
    """Whatever number of recruits there are, all of each is there, and edits go on."""
    count = len(store.all(Accounts))
    follows = set(zip(store[Follows.src].tolist(), store[Follows.dst].tolist(), strict=True))
    assert list(zip(store[Pairs.src], store[Pairs.dst], strict=True)) == sorted(follows)
    assert store[Follows.src].tolist()[4:] == list(range(4, count))
    assert store[Pairs.heat].tolist()[:3] == [1, 2, 3]
    for row in list(store.all(Accounts))[:4]:
        close(row)
    assert store[Follows.dst].tolist() == [i - 4 for _, i in sorted(follows) if i >= 4]
    assert len(store.all(Pairs)) == len(store.all(Follows))


def crowded(device):
    """Its tables must grow in the next `each`."""
    store = fill(Store(device))
    close.each(store.all(Accounts) - store.all(Accounts))
    first = store.all(Accounts)[0]
    for _ in range(9):
        recruit(first)
    return store


def interrupting(after):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == after:
            signal.raise_signal(signal.SIGINT)
        return trace

    return trace, lines


@pytest.mark.slow
@pytest.mark.devices("python", "cpu")
def test_ctrl_c_at_any_moment_leaves_a_whole_store(device):
    def run(after):
        store, (trace, lines) = crowded(device), interrupting(after)
        chosen, outer = store.all(Accounts).where(np.arange(13) < 4), sys.gettrace()
        sys.settrace(trace)
        try:
            recruit.each(chosen)
            store.synchronize()
        except KeyboardInterrupt:
            assert after >= 0
        finally:
            sys.settrace(outer)
        count = len(store.all(Accounts))
        assert_whole(store)
        return next(lines), count

    run(-1)
    moments = np.linspace(0, run(-1)[0], 10 if device == "python" else 30, dtype=int)
    counts = {run(after)[1] for after in moments}
    assert {13, 17} <= counts
    assert device == "cpu" or len(counts) > 2


def test_ctrl_c_stops_an_endless_operation():
    @operation
    def spin(a: Row[Accounts], last: int):
        recruit.__wrapped__(a)
        while a.score > last:
            pass

    store = fill()
    spin(store.all(Accounts)[0], 11)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        spin.each(store.all(Accounts), 11)
    timer.join()
    assert len(store.all(Accounts)) == 7
    assert_whole(store)


@pytest.mark.slow
def test_memory_may_run_out_at_any_allocation(monkeypatch):
    allocate = Buffer.allocate
    for successes in itertools.count():
        store, calls = crowded("cpu"), itertools.count(successes, -1)

        def failing(buffer, size, calls=calls):
            if not next(calls):
                raise DeviceError("injected")
            allocate(buffer, size)

        with monkeypatch.context() as patch:
            patch.setattr(Buffer, "allocate", failing)
            try:
                recruit.each(store.all(Accounts))
                store.synchronize()
            except DeviceError:
                pass
        assert_whole(store)
        if next(calls) >= 0:
            break
    assert successes > 10


def test_a_dropped_store_or_field_frees_its_memory():
    store, extra = fill(), Field(Accounts, Int32)
    store[extra] = 1
    recruit.each(store.all(Accounts)), close(store.all(Accounts)[0])
    field, rest = (weakref.ref(store._column(x).buffers[0]) for x in (extra, Pairs.heat))
    del extra
    recruit.each(store.all(Accounts))
    store.synchronize()
    gc.collect()
    assert field() is None
    del store
    gc.collect()
    assert rest() is None
