"""An operation that the prover cannot decide runs with checks, and is undone if it fails them."""

import numpy as np
import pytest
from support.accounts import Accounts, Follows, Pairs, close, contents, fill, recruit, tally

from relalg import (
    Field,
    Float32,
    Row,
    Store,
    VerificationError,
    abort,
    delete,
    new,
    operation,
    proofs,
)
from relalg.backends.tuning import Tuning
from relalg.runtime.context import context_of

pytestmark = pytest.mark.filterwarnings("ignore:.*neither proved nor refuted")


def dangle(a):
    delete(a.best)


def lead_to_a_deleted_new_row(a):
    a.best = other = new(Accounts)
    delete(other)


def leave_unset(a):
    new(Follows).src = a


def clash(a):
    for f in a.out:
        f.src.score = f.dst.score


def count_twice(a):
    for f in a.out:
        f.dst.score = max(f.dst.score, 20)


def clash_on_a_global(a):
    for f in a.out:
        tally.value = f.dst.score


def clash_between_turns(a):
    for f in a.out:
        if f.dst.score == 11:
            a.score = 1
    a.score = 2


def run_into_debt(a):
    a.score -= 11


def make_a_loop(a):
    for f in a.out:
        f.dst = a


FAULTS = {
    dangle: "still leads",
    lead_to_a_deleted_new_row: "still leads",
    leave_unset: "Follows.dst unset",
    clash: "conflict",
    count_twice: "conflict",
    clash_on_a_global: "conflict",
    clash_between_turns: "conflict",
    run_into_debt: "no_debt",
    make_a_loop: "no_loop",
}


def among_sound_changes(fault):
    def edit(a: Row[Accounts]):
        assert a.best is not None
        fan, follow = new(Accounts), new(Follows)
        follow.src, follow.dst = fan, a
        for f in Follows.src.inverse(a.best):
            delete(f)
        for p in Pairs.src.inverse(a):
            p.heat = 9
        if fault is not clash_on_a_global:
            tally.value += 1
        fault(a)

    return operation(edit)


def prepared(device="cpu"):
    store = fill(Store(device))
    store[Accounts.best] = [1, -1, -1, -1]
    return store


@pytest.fixture
def undecided(monkeypatch):
    monkeypatch.setattr(proofs, "prove", lambda script, schema: "it was not asked")


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_refuted_and_never_runs(fault):
    store, edit = prepared(), among_sound_changes(fault)
    before = contents(store)
    for _ in range(2):
        with pytest.raises(VerificationError, match="edit"):
            edit(store.all(Accounts)[3])
    assert contents(store) == before


def check_undone(device, fault, monkeypatch):
    store, untouched = prepared(device), prepared(device)
    first = store.all(Accounts)[0]
    with monkeypatch.context() as patch:
        patch.setattr(proofs, "prove", lambda script, schema: "it was not asked")
        edit = among_sound_changes(fault)
        for _ in range(2):
            with pytest.raises(VerificationError, match=f"row 0 of Accounts: .*{FAULTS[fault]}"):
                edit(first)
    assert contents(store) == contents(untouched)
    # These go by the lists and counts that were put back, which are not made anew.
    for each in (store, untouched):
        recruit(each.all(Accounts)[0])
        close(each.all(Accounts)[1])
    assert contents(store) == contents(untouched)
    assert store[Pairs.heat].tolist() == [2, 0]


@pytest.mark.sampled
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_with_no_proof_it_is_caught_and_undone(fault, monkeypatch):
    check_undone("python", fault, monkeypatch)


@pytest.mark.sampled
@pytest.mark.parametrize("fault", [dangle, clash, make_a_loop], ids=lambda fault: fault.__name__)
def test_compiled_code_undoes_it_too(fault, monkeypatch):
    check_undone("cpu", fault, monkeypatch)


@pytest.mark.devices("wgpu", "cuda")
def test_and_so_does_a_gpu_store(device, monkeypatch):
    check_undone(device, make_a_loop, monkeypatch)


@pytest.mark.usefixtures("undecided")
def test_it_warns_once_and_the_rows_before_a_fault_stand():
    @operation
    def charge(a: Row[Accounts]):
        a.score = 23 - 2 * a.score

    store = fill()
    with pytest.warns(UserWarning, match="charge could be neither") as seen:  # noqa: PT031
        charge(store.all(Accounts)[0])
        with pytest.raises(VerificationError, match="row 2 of Accounts"):
            charge.each(store.all(Accounts))
    assert [warning.filename for warning in seen] == [__file__]
    assert store[Accounts.score].tolist() == [17, 1, 12, 13]


level = Field(Accounts, Float32)


def overwrite_in_each_turn(a):
    for f in a.out:
        level[a] = Float32(f.dst.score)
        level[a] = 5


def overwrite_through_a_key(a):
    for f in a.out:
        level[f.src] = 1
        level[f.src] = 5


def agree_through_a_branch(a):
    value = Float32(1)
    if a.score == 10:
        value = Float32(5)
    for f in a.out:
        level[f.src] = value


def agree_on_nan(a):
    for f in a.out:
        level[f.src] = Float32(a.score - 10) / 0


def clash_on_a_row_that_goes(a):
    for f in a.out:
        f.dst = a
        delete(f)
    level[a] = 5


def clash_and_abort(a):
    if a.score == 11:
        delete(a)
        abort()
    level[a] = 5


@pytest.mark.parametrize(
    "body",
    [
        overwrite_in_each_turn,
        overwrite_through_a_key,
        agree_through_a_branch,
        agree_on_nan,
        clash_on_a_row_that_goes,
        clash_and_abort,
    ],
    ids=lambda body: body.__name__,
)
@pytest.mark.filterwarnings("error")
def test_the_checks_allow_what_the_prover_does(body):
    store = fill(Store("python"))
    context_of(store).storage.tuning = Tuning(checks_proved=True)
    assert operation(body)(store.all(Accounts)[0])
    np.testing.assert_array_equal(store[level], [np.nan if body is agree_on_nan else 5, 0, 0, 0])
