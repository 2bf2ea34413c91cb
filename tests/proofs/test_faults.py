"""Each kind of fault, beside the nearest operation that is free of it."""

from __future__ import annotations

import pytest
from support.proofs import refutation, verdict

from relalg import (
    Field,
    Float32,
    Global,
    Int32,
    Relation,
    Row,
    Vec3f,
    View,
    abort,
    clone,
    delete,
    emit,
    invariant,
    length,
    new,
    operation,
    viewdef,
)


class Accounts(Relation):
    credit: Field[Accounts, Int32]
    weight: Field[Accounts, Float32]
    home: Field[Accounts, Vec3f]


class Follows(Relation):
    src: Field[Follows, Row[Accounts]]
    dst: Field[Follows, Row[Accounts]]


class Tanks(Relation):
    level: Field[Tanks, Int32]
    mass: Field[Tanks, Float32]


class Beads(Relation):
    after: Field[Beads, Row[Beads] | None]


class Pipes(Relation):
    tank: Field[Pipes, Row[Accounts] | None]


class Served(View):
    who: Field[Served, Row[Accounts]]


latest = Global(Int32)


@invariant
def no_follow_yourself(f: Row[Follows]):
    assert f.src != f.dst


@invariant
def in_bounds(t: Row[Tanks]):
    assert 0 <= t.level <= 100
    assert t.mass >= 0


@viewdef
def served(p: Row[Pipes]):
    assert p.tank is not None
    emit(Served).who = p.tank


def careless_merge(a1: Row[Accounts], a2: Row[Accounts]):
    delete(a2)
    for f in Follows.src.inverse(a2):
        f.src = a1
    for f in Follows.dst.inverse(a2):
        f.dst = a1


def merge(a1: Row[Accounts], a2: Row[Accounts]):
    delete(a2)
    for f in Follows.src.inverse(a2):
        if f.dst == a1:
            delete(f)
        else:
            f.src = a1
    for f in Follows.dst.inverse(a2):
        if f.src == a1:
            delete(f)
        else:
            f.dst = a1


def test_the_careless_merge_is_refuted_with_two_accounts_and_one_follow():
    message = refutation(operation(careless_merge))
    assert "Accounts: 2 rows" in message
    assert "Follows: 1 row\n" in message


def test_the_message_quotes_the_lines_and_names_the_rows():
    @operation
    def reroute(old: Row[Accounts], instead: Row[Accounts]):
        for f in Follows.src.inverse(old):
            f.src = instead

    lines = refutation(reroute).splitlines()
    assert lines[0] == "reroute can break the invariant no_follow_yourself"
    assert lines[1].endswith("   assert f.src != f.dst      fails on Follows[0]")
    assert lines[2].endswith("   f.src = instead      writes Follows.src on Follows[0]")
    assert lines[3] == "A smallest case is reroute(old=Accounts[0], instead=Accounts[1]), on"
    assert "    Follows[0]: src = Accounts[0], dst = Accounts[1]" in lines


def test_the_corrected_merge_must_not_merge_an_account_with_itself():
    message = refutation(operation(merge))
    assert "merge(a1=Accounts[0], a2=Accounts[0])" in message
    assert "leading to a deleted row" in message

    @operation
    def guarded(a1: Row[Accounts], a2: Row[Accounts]):
        if a1 == a2:
            abort()
        merge(a1, a2)

    assert verdict(guarded) is None


PROVED, REFUTED, UNDECIDED = [], [], []


def refuted(*phrases):
    return lambda body: REFUTED.append(pytest.param(body, phrases, id=body.__name__))


@refuted("leave Follows.dst unset", "new(Follows).src = a      makes the row")
def half_set(a: Row[Accounts]):
    new(Follows).src = a


@PROVED.append
def unset_but_deleted(a: Row[Accounts]):
    delete(new(Follows))


@refuted("Follows.src leading to a deleted row", "deletes a new row of Accounts")
def new_row_deleted(f: Row[Follows]):
    f.src = fresh = new(Accounts)
    delete(fresh)


@refuted("Beads.after leading to a deleted row")
def clone_keeps_its_key(b: Row[Beads]):
    for other in Beads.after.inverse(b):
        clone(other)
        other.after = None
    delete(b)


@PROVED.append
def clone_reads_what_was_written(a: Row[Accounts]):
    f = new(Follows)
    f.src, f.dst = a, new(Accounts)
    g = clone(f)
    g.src, g.dst = g.dst, g.src


@refuted("b=None", "Beads.after leading to a deleted row")
def forgets_none(a: Row[Beads], b: Row[Beads] | None):
    if b is None:
        delete(a)


@refuted("write Accounts.credit twice", "a=Accounts[0], b=Accounts[0]")
def transfer(a: Row[Accounts], b: Row[Accounts]):
    a.credit, b.credit = a.credit - 1, b.credit + 1


@PROVED.append
def transfer_between_two(f: Row[Follows]):
    f.src.credit, f.dst.credit = f.src.credit - 1, f.dst.credit + 1


@refuted("write Accounts.credit twice", "Follows: 2 rows")
def lost_update(a: Row[Accounts]):
    for f in Follows.src.inverse(a):
        f.dst.credit += 1


@PROVED.append
def the_same_value_twice(a: Row[Accounts]):
    for f in Follows.src.inverse(a):
        f.dst.weight = length(f.dst.home - a.home)


@refuted("write Accounts.weight twice")
def other_values(a: Row[Accounts]):
    for f in Follows.src.inverse(a):
        a.weight = length(f.dst.home)


@PROVED.append
def overwrite(f: Row[Follows]):
    f.src = f.dst
    f.src = new(Accounts)


@refuted("no_follow_yourself")
def overwrite_only_at_times(f: Row[Follows]):
    f.src = f.dst
    if f.dst.credit > 0:
        f.src = new(Accounts)


@refuted("twice in one place", "Follows: 2 rows")
def global_in_a_loop(a: Row[Accounts]):
    for f in Follows.src.inverse(a):
        latest.value = f.dst.credit


@PROVED.append
def global_once(a: Row[Accounts]):
    for f in Follows.src.inverse(a):
        latest.value = f.dst.credit
        break


@refuted("no_follow_yourself", "with Accounts[0]: home[0] = ")
def behind_a_metric_test(f: Row[Follows]):
    if 0 < length(f.src.home - f.dst.home) < 0.01:
        f.src = f.dst


@PROVED.append
def equal_computations_agree(f: Row[Follows], g: Row[Follows]):
    if f == g and length(f.src.home) > 2 and not length(g.src.home) > 1:
        f.src = f.dst


@refuted("weight = nan")
def forgets_nan(f: Row[Follows]):
    if not (f.src.weight < 0 or f.src.weight >= 0):
        f.src = f.dst


@UNDECIDED.append
def true_only_by_arithmetic(t: Row[Tanks]):
    t.mass = t.mass / 2


@refuted("in_bounds", "assert t.mass >= 0")
def false_by_arithmetic(t: Row[Tanks]):
    t.mass = t.mass - 1


@refuted("leave Follows.src unset")
def a_doubt_hides_no_fault(t: Row[Tanks], u: Row[Tanks], v: Row[Tanks]):
    t.mass = t.mass / 2
    if t != u and u != v and t != v:
        new(Follows)


@PROVED.append
def fill(t: Row[Tanks], amount: Int32):
    if 0 <= amount <= 100 - t.level:
        t.level += amount


@refuted("in_bounds", "other arguments")
def fill_wraps(t: Row[Tanks], amount: Int32):
    if amount >= 0 and t.level + amount <= 100:
        t.level += amount


@refuted("make the viewdef served fail")
def view_of_none(p: Row[Pipes]):
    if p.tank is not None and len(Served.who.inverse(p.tank)) > 0:
        p.tank = None


@PROVED.append
def cut_after_the_last(b: Row[Beads]):
    last = b
    while last.after is not None:
        last = last.after
    for other in Beads.after.inverse(last):
        other.after = None
    delete(last)


@refuted("Beads.after leading to a deleted row", "Beads: 4 rows")
def faulty_far_along(b: Row[Beads]):
    last, steps = b, 0
    while last.after is not None:
        last, steps = last.after, steps + 1
    if steps == 3:
        delete(last)


@PROVED.append
def chain_made_in_a_loop(b: Row[Beads]):
    head = b
    for _ in Beads.after.inverse(b):
        fresh = new(Beads)
        fresh.after = head
        head = fresh


@refuted("no_follow_yourself", "Follows: 2 rows")
def writes_a_row_of_an_earlier_turn(a: Row[Accounts]):
    previous = None
    for f in Follows.src.inverse(a):
        if previous is not None:
            previous.dst = a
        previous = clone(f)


@refuted("Follows.src unset", "Follows: 2 rows")
def sees_an_earlier_turn(a: Row[Accounts]):
    previous = a
    for f in Follows.src.inverse(a):
        if previous != a:
            new(Follows)
        previous = f.dst


@refuted("Follows.src unset", "Follows: 2 rows")
def breaks_with_turns_left(a: Row[Accounts]):
    for f in Follows.src.inverse(a):
        if any(g != f for g in Follows.src.inverse(a)):
            new(Follows)
        break


@refuted("leading to a deleted row", "Beads: 3 rows")
def break_skips_the_rest(b: Row[Beads]):
    delete(b)
    for other in Beads.after.inverse(b):
        other.after = None
        if other != b:
            break


@PROVED.append
def counts_before_it_breaks(b: Row[Beads]):
    if len(Beads.after.inverse(b)) > 1:
        abort()
    delete(b)
    for other in Beads.after.inverse(b):
        other.after = None
        break


@refuted("Follows.src unset", "Follows: 5 rows")
def counts_past_what_is_told_apart(a: Row[Accounts]):
    count = 0
    for _ in Follows.src.inverse(a):
        if count == 4:
            new(Follows)
        count += 1  # noqa: SIM113


@refuted("no_follow_yourself", "Follows: 2 rows")
def the_last_turn_wins(a: Row[Accounts], b: Row[Accounts]):
    found = a
    for f in Follows.src.inverse(a):
        found = f.dst
    if found != b and any(f.dst == b for f in Follows.src.inverse(a)):
        g = new(Follows)
        g.src, g.dst = b, b


@UNDECIDED.append
def faulty_only_when_large(a: Row[Accounts]):
    if len(Follows.src.inverse(a)) == 50:
        delete(a)


@pytest.mark.parametrize("body", PROVED)
def test_proved(body):
    assert verdict(operation(body)) is None


@pytest.mark.sampled
@pytest.mark.parametrize(("body", "phrases"), REFUTED)
def test_refuted(body, phrases):
    message = refutation(operation(body))
    for phrase in phrases:
        assert phrase in message


@pytest.mark.slow
@pytest.mark.parametrize("body", UNDECIDED)
def test_undecided(body):
    assert "could not tell whether it can" in verdict(operation(body))
