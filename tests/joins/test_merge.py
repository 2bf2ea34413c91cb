"""`merge` and `keep_if`, against a dictionary."""

from __future__ import annotations

import numpy as np
import pytest
from support.joins import (
    UNIT,
    USUAL,
    Balls,
    Found,
    brute_force,
    on_cpu,
    renumber,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    DataError,
    Field,
    Float32,
    Global,
    Int32,
    KernelError,
    Relation,
    Row,
    dot,
    emit,
    join,
    kernel,
    merge,
    row_id,
)


class Contacts(Relation, primary_key=("a", "b")):
    a: Field[Contacts, Row[Balls]]
    b: Field[Contacts, Row[Balls]]
    age: Field[Contacts, Int32]
    idle: Field[Contacts, Int32]
    impulse: Field[Contacts, Float32]  # which no join names


def _track(a, b):
    if touching(a, b):
        contact, is_new = merge(Contacts)
        contact.age = 1 if is_new else contact.age + 1


track, linger = join(_track), join(_track)


@linger.keep_if
def nearly_touches(contact):
    contact.idle += 1
    step, reach = contact.b.pos - contact.a.pos, contact.a.radius + contact.b.radius + 2 * UNIT
    return dot(step, step) <= reach * reach


@kernel
def solve(contact):
    contact.impulse += 0.5


def table(store):
    return rows_of(store, Contacts.a, Contacts.b, Contacts.age, Contacts.idle, Contacts.impulse)


def merged(store, left, right, *, keeps):
    """What the table should hold after a join."""
    old = {(a, b): rest for a, b, *rest in table(store)}
    balls = store.all(Balls)
    near = set(brute_force(store, balls, balls | balls, 2 * UNIT)) if keeps else set()
    new = {pair: (age, idle + 1, x) for pair, (age, idle, x) in old.items() if pair in near}
    for pair in brute_force(store, left, right):
        age, idle, impulse = old.get(pair, (0, 0, 0))
        new[pair] = age + 1, idle, impulse
    return [(*pair, *new[pair]) for pair in sorted(new)]


def with_old_rows(device, pairs):
    store, balls = world(device, 16)
    store.add(Contacts, len(pairs))
    store[Contacts.a], store[Contacts.b] = np.transpose(pairs)
    store[Contacts.age] = np.arange(len(pairs)) + 10
    return store, balls


@pytest.mark.sampled
@pytest.mark.long
@pytest.mark.parametrize("keeps", [False, True])
def test_rows_persist_through_motion_and_a_change_of_traversal(device, keeps):
    count, rng = 14 if device == "python" else 200, np.random.default_rng(3)
    store, balls = world(device, count, Contacts)
    for step, traversal in enumerate(("scan", *USUAL, "scan") if keeps else ("scan",) * 3):
        store[Balls.pos] = store[Balls.pos] + rng.integers(-1, 2, (count, 3)) * UNIT
        if step == 4:
            renumber(store, Balls)
        expected = merged(store, balls, balls, keeps=keeps)
        using(linger if keeps else track, traversal)(balls, balls)
        assert table(store) == expected
        solve(store.all(Contacts))
    assert store[Contacts.impulse].max() > 1
    assert store[Contacts.idle].any() == keeps


def test_loaded_rows_may_come_in_any_order_and_either_way_round(device):
    rng = np.random.default_rng(0)
    store, balls = with_old_rows(device, [divmod(n, 16) for n in rng.permutation(256)[:150]])
    expected = merged(store, balls, balls, keeps=True)
    linger(balls, balls)
    assert table(store) == expected
    assert any(a > b for a, b, *_ in expected)


@pytest.mark.long
def test_a_repeated_primary_key_is_refused_and_changes_nothing(device):
    store, balls = with_old_rows(device, [(3, 4), (0, 0), (9, 2), (0, 0), (3, 4)])
    before = table(store)
    for _ in range(2):
        with pytest.raises(DataError, match="row 3 of Contacts repeats"):
            linger(balls, balls)
        assert table(store) == before
    store[Contacts.b] = [4, 0, 2, 1, 5]
    expected = merged(store, balls, balls, keeps=True)
    linger(balls, balls)
    assert table(store) == expected


@on_cpu
def test_a_repeat_is_noticed_after_a_merge_too(device):
    store, balls = world(device, 30, Contacts)
    track(balls, balls)
    store[Contacts.b] = store[Contacts.a]
    with pytest.raises(DataError, match="repeats"):
        track(balls, balls)


@on_cpu
def test_old_rows_need_their_keys(device):
    store, balls = world(device, 5)
    store.add(Contacts, 2)
    store[Contacts.a] = 0
    with pytest.raises(DataError, match=r"Contacts\.b"):
        track(balls, balls)
    assert len(store.all(Contacts)) == 2


@on_cpu
def test_rows_outside_the_sets_are_left_to_keep_if(device):
    store, balls = world(device, 60, Contacts)
    odd, low, none = (
        balls.where(m) for m in (balls.ids() % 2 == 1, balls.ids() < 25, balls.ids() < 0)
    )
    for left, right in (balls, balls), (odd, low), (none, low), (odd, odd):
        expected = merged(store, left, right, keeps=True)
        using(linger, "ranges3")(left, right)
        assert table(store) == expected != []
    track(none, none)
    assert table(store) == []


def test_a_merge_beside_emits_and_reductions(device):
    dropped = Global(Int32)

    @join
    def events(a, b):
        if touching(a, b):
            if a == b:
                merge(Contacts)
                return
            contact, is_new = merge(Contacts)
            contact.age += 1
            for n in range(2 if is_new else 0):
                row = emit(Found)
                row.a, row.b = row_id(contact.a), row_id(b) + 100 * n

    @events.keep_if
    def never(contact):
        dropped.value += 1
        contact.a.count += 1
        return False

    store, balls = world(device, 20, Contacts, Found)
    events(balls, balls)
    before = brute_force(store, balls, balls)
    store[Balls.pos] = store[Balls.pos] + np.random.default_rng(5).integers(-2, 3, (20, 3)) * UNIT
    events(balls, balls)
    after = brute_force(store, balls, balls)
    ages = [(a, b, (a != b) * (1 + ((a, b) in before))) for a, b in after]
    assert rows_of(store, Contacts.a, Contacts.b, Contacts.age) == ages
    new = [(a, b + n) for a, b in after if (a, b) not in before for n in (0, 100)]
    assert rows_of(store, Found.a, Found.b) == new != []
    gone = [a for a, b in before if (a, b) not in after]
    assert store[dropped] == len(gone) > 0
    np.testing.assert_array_equal(store[Balls.count], np.bincount(gone, minlength=20))


@pytest.mark.long
def test_a_pair_that_acts_but_does_not_merge_is_left_to_keep_if(device):
    @join
    def choosy(a, b, parity: int):
        a.count += 1
        if row_id(a) % 2 == parity:
            merge(Contacts)[0].age += 1

    choosy.keep_if(lambda contact: row_id(contact.b) > 1)
    store, balls = world(device, 3, Contacts)
    for parity in (0, 0, 1):
        choosy(balls, balls, parity)
    expected = [(0, 2, 2), (1, 1, 1), (1, 2, 1), (2, 2, 2)]
    assert rows_of(store, Contacts.a, Contacts.b, Contacts.age) == expected
    assert store[Balls.count].tolist() == [9, 6, 3]


@pytest.mark.long
def test_a_failure_in_keep_if_names_the_pair_and_keeps_the_table(device):
    fussy = join(_track)

    @fussy.keep_if
    def young(contact):
        assert contact.age < 11, "too old"
        return True

    store, balls = with_old_rows(device, [(5, 2), (7, 1)])
    before = table(store)
    with pytest.raises(KernelError, match=r"Balls\[7\] and Balls\[1\].*too old"):
        fussy(balls, balls)
    assert table(store) == before


@on_cpu
def test_keep_if_may_be_given_after_the_first_call(device):
    late = join(_track)
    store, balls = with_old_rows(device, [(5, 2)])
    indexed = using(late, "box3")
    indexed(balls, balls)
    late.keep_if(lambda contact: True)
    before = rows_of(store, Contacts.a, Contacts.b)
    store[Balls.pos] = np.arange(16)[:, None]
    indexed(balls, balls)
    assert rows_of(store, Contacts.a, Contacts.b) == before
    assert len(before) > 16
