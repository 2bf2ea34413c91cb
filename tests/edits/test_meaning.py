"""What an operation reads, and when its effects land."""

from __future__ import annotations

import types

import numpy as np
import pytest
from support.accounts import Accounts, Follows, Pairs, close, contents, fill, recruit, tally

from relalg import (
    DataError,
    EffectError,
    Field,
    Int32,
    KernelError,
    Relation,
    RestagingWarning,
    Row,
    StagingError,
    Store,
    abort,
    clone,
    delete,
    new,
    operation,
    row_id,
)

pytestmark = pytest.mark.devices("python", "cpu")


class Items(Relation):
    x: Field[Items, Int32]
    next: Field[Items, Row[Items] | None]


def items(device, count=4):
    store = Store(device)
    rows = store.add(Items, count)
    store[Items.x] = np.arange(count)
    return store, rows


def test_reads_see_the_state_before(device):
    @operation
    def edit(a: Row[Items], b: Row[Items]):
        last = b.next
        assert last is not None
        a.x = 50
        a.next = a
        delete(last)
        new(Items).x = b.x + 10 * sum(1 for _ in Items.next.inverse(b)) + 100 * last.x
        for other in Items.next.inverse(last):
            if other != a:
                other.next = None
        if b.next == a:
            abort()

    store, rows = items(device)
    store[Items.next] = [-1, 3, -1, -1]
    assert edit(rows[1], rows[1]) is True
    assert store[Items.x].tolist() == [0, 50, 2, 301]
    assert store[Items.next].tolist() == [-1, 1, -1, -1]


def test_a_new_row_reads_back_under_any_name(device):
    @operation
    def edit(a: Row[Items]):
        first, second = new(Items), new(Items)
        blank = first.x
        first.x = 7
        second.next = first if a.x == 0 else second
        second.next.x += 1
        third = clone(first)
        first.x *= 2
        third.x += blank + 100 * first.x

    store, rows = items(device, 2)
    assert edit.each(rows) == 2
    assert store[Items.x].tolist() == [0, 1, 16, 0, 1608, 14, 1, 1407]
    assert store[Items.next].tolist() == [-1, -1, -1, 2, -1, -1, 6, -1]


def straight(a):
    a.x = 1
    new(Items).x = a.x


def after_a_branch(a):
    if a.next is None:
        a.x = 1
    new(Items).x = a.x


def in_the_next_turn(a):
    for _ in Items.next.inverse(a):
        a.x += 1


def of_a_key(a):
    a.next = None
    new(Items).next = a.next


def through_a_key(a):
    other = a.next
    assert other is not None
    other.x = 1
    new(Items).x = other.x


def of_a_global(a):
    tally.value = 1
    a.x = tally.value


def twice(a):
    a.x += 1
    a.x += 1


@pytest.mark.parametrize(
    "body",
    [straight, after_a_branch, in_the_next_turn, of_a_key, through_a_key, of_a_global, twice],
)
def test_a_read_after_a_write_is_refused(body):
    store, rows = items("cpu")
    with pytest.raises(EffectError, match=r"after writing it\n.*writes it\n.*reads it"):
        operation(body)(rows[0])
    assert store[Items.x].tolist() == [0, 1, 2, 3]


def test_each_goes_in_order_over_the_rows_that_it_began_with(device):
    @operation
    def eat(a: Row[Items]):
        if a.x == 4:
            abort()
        tally.value = 10 * tally.value + a.x + 1
        new(Items).x = 9  # it takes the place of the last row that went
        if a.next is not None:
            delete(a.next)
            for other in Items.next.inverse(a.next):
                other.next = None

    store, rows = items(device, 7)
    store[Items.next] = [2, 5, -1, 0, -1, -1, -1]
    assert eat.each(rows) == 4
    assert store[tally] == 1247
    assert store[Items.x].tolist() == [1, 3, 4, 6, 9, 9, 9, 9]
    assert eat.each(rows.where(lambda a: a.x > 9)) == 0


def test_abort_narrows_none_and_so_does_assert(device):
    @operation
    def careful(a: Row[Items]):
        if (other := a.next) is None:
            abort()
        a.x = other.x

    @operation
    def careless(a: Row[Items]):
        new(Items)
        assert a.next is not None
        a.x = a.next.x + 1

    store, rows = items(device, 3)
    store[Items.next] = [2, -1, -1]
    assert [careful(row) for row in rows] == [True, False, False]
    with pytest.raises(KernelError, match=r"careless, on row 1 of Items: assert"):
        careless.each(rows)
    assert store[Items.x].tolist() == [3, 1, 2, 0]


def test_a_failure_changes_nothing(device):
    @operation
    def divide(a: Row[Items]):
        new(Items).x = a.x
        a.x = 6 // a.x

    store, rows = items(device)
    chosen = rows.where(lambda a: a.x == 0)
    with pytest.raises(KernelError, match="zero"):
        divide.each(chosen)
    assert len(chosen) == 1
    assert divide(rows[2])
    assert store[Items.x].tolist() == [0, 1, 3, 3, 2]


def test_a_deleted_row_is_never_another(device):
    @operation
    def favour(a: Row[Accounts], other: Row[Accounts]):
        a.best = other

    store = fill(Store(device))
    accounts = store.all(Accounts)
    kept, gone, pair = accounts[3], accounts[1], store.all(Pairs)[0]
    favour(kept, gone), recruit(kept), close(gone), recruit(kept)
    uses = (
        lambda: gone.score,
        lambda: pair.heat,
        lambda: close(gone),
        lambda: favour(kept, gone),
        lambda: row_id(gone),
        lambda: list(gone.out),
        lambda: favour.each(accounts, gone),
    )
    for use in (*uses, *uses):  # among the edits, and then after them
        with pytest.raises(DataError, match="deleted"):
            use()
    assert store[Accounts.score].tolist() == [10, 12, 13, 13, 13]
    assert (row_id(kept), kept.best) == (2, None)


def test_an_argument_may_go_in_the_middle_of_each(device):
    @operation
    def replace(a: Row[Accounts], model: Row[Accounts]):
        new(Accounts).score = model.score
        close.__wrapped__(a)

    store = fill(Store(device))
    with pytest.raises(DataError, match=r"row 0 of Accounts: its argument model .* deleted"):
        replace.each(store.all(Accounts), store.all(Accounts)[1])
    assert store[Accounts.score].tolist() == [12, 13, 11, 11]


def test_logs_and_tables_grow_in_mid_transaction_and_it_prints_once(device, capsys):
    @operation
    def burst(a: Row[Accounts], count: int):
        print("begin", a.score)
        for i in range(count):
            fan, f = new(Accounts), new(Follows)
            f.src, f.dst = fan, a
            if i % 50 == 0:
                print(i)
        print("end", count)

    store = fill(Store(device))
    before, accounts = contents(store), store.all(Accounts)
    assert burst.each(accounts.where(lambda a: a.score > 11), 101) == 2
    lines = [x for score in (12, 13) for x in (f"begin {score}", "0", "50", "100", "end 101")]
    assert capsys.readouterr().out.splitlines() == lines
    assert store[Pairs.src].tolist() == [0, 0, 1, *range(4, 206)]
    assert store[Pairs.dst].tolist() == [1, 2, 2] + [2] * 101 + [3] * 101
    close(accounts[3])
    assert len(store.all(Follows)) == 105
    assert store[Pairs.heat].tolist() == before[0][-1] + [0] * 101


def test_ids_may_only_be_compared(device):
    @operation
    def rank(a: Row[Items], b: Row[Items]):
        i, j, k = row_id(a), row_id(b), row_id(new(Items))
        tests = i < j, i <= j, i == j, i != j, i >= j, i > j, k > i
        a.x = sum(Int32(test) << bit for bit, test in enumerate(tests))

    store, rows = items(device, 3)
    rank.each(rows, rows[1])
    assert store[Items.x].tolist()[:3] == [0b1001011, 0b1010110, 0b1111000]
    with pytest.raises(StagingError, match="only be compared"):
        operation(lambda a: print(row_id(a)))(rows[0])


def test_rebinding_restages_and_often_warns():
    settings = types.SimpleNamespace(x=0)

    @operation
    def assign(a: Row[Items]):
        a.x = settings.x

    _, rows = items("python")
    with pytest.warns(RestagingWarning, match="assign is compiled again"):  # noqa: PT031
        for settings.x in range(10, 17):
            assign(rows[0])
            assert rows[0].x == settings.x
