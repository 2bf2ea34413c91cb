"""What a join may not do is refused, with its lines, before any data changes."""

from __future__ import annotations

import inspect
import re

import pytest
from support.joins import TREE, Balls, Found, Others, Tiles, Touches, box, point, world

from relalg import (
    BVH,
    Box3,
    EffectError,
    Field,
    Float32,
    Global,
    Int32,
    Relation,
    Row,
    Scan,
    SchemaError,
    SpatialHash,
    StagingError,
    argmin,
    emit,
    join,
    kernel,
    maximum,
    merge,
    minimum,
    row_id,
)

total = Global(Int32)
best, second = Field(Balls, Float32), Field(Balls, Float32)


class Contacts(Relation, primary_key=("a", "b")):
    a: Field[Contacts, Row[Balls]]
    b: Field[Contacts, Row[Balls]]
    age: Field[Contacts, Int32]


class Bonds(Relation, primary_key=("a", "b")):
    a: Field[Bonds, Row[Balls]]
    b: Field[Bonds, Row[Balls]]


class Mixed(Relation, primary_key=("a", "b")):
    a: Field[Mixed, Row[Balls]]
    b: Field[Mixed, Row[Others]]


CASES = []


def refused(error, message):
    """The error must also quote each line that ends in `# !`."""

    def add(body):
        CASES.append(pytest.param(body, error, message, id=body.__name__))
        return body

    return add


@refused(EffectError, r"races on Balls\.count.*\+=")
def write_left(a, b):
    a.count = 1  # !


@refused(EffectError, r"races on Balls\.count")
def write_right(a, b):
    b.count = row_id(a)  # !


@refused(EffectError, r"races on Balls\.count")
def read_and_reduce(a, b):
    if b.count > 0:  # !
        a.count += 1  # !


@refused(EffectError, r"races on Balls\.count")
def read_and_reduce_one_row(a, b):
    a.count += 1  # !
    total.value += a.count  # !


@refused(EffectError, r"races on Balls\.count")
def two_operators(a, b):
    a.count += 1  # !
    b.count = maximum(b.count, 3)  # !


@refused(EffectError, "races on total")
def write_global(a, b):
    total.value = 1  # !


@refused(EffectError, "races on total")
def read_and_reduce_global(a, b):
    a.count += total.value  # !
    total.value += 1  # !


@refused(EffectError, "races on Touches")
def query_own_output(a, b):
    for t in a.firsts:  # !
        b.count += row_id(t.b)
    emit(Touches).a = a  # !


@refused(EffectError, "races on Contacts")
def emit_and_merge(a, b):
    if a == b:
        emit(Contacts)  # !
    else:
        merge(Contacts)  # !


@refused(EffectError, "at most once")
def merge_twice(a, b):
    merge(Contacts)  # !
    if a == b:
        merge(Contacts)  # !


@refused(EffectError, "at most once")
def merge_in_a_loop(a, b):
    for _ in range(a.count):
        merge(Contacts)  # !


@refused(EffectError, "at most once")
def emit_in_a_query_loop_with_a_primary_key(a, b):
    for _ in a.firsts:
        emit(Contacts)  # !


@refused(EffectError, "both Contacts and Bonds")
def merge_two_tables(a, b):
    merge(Contacts)
    merge(Bonds)


@refused(EffectError, r"Contacts\.a is part of a primary key")
def write_primary_key(a, b):
    merge(Contacts)[0].a = b  # !


@refused(SchemaError, "needs a primary key")
def merge_with_no_primary_key(a, b):
    merge(Touches)


@refused(SchemaError, r"Mixed\.b must hold Row\[Balls\]")
def primary_key_of_another_table(a, b):
    merge(Mixed)


@refused(EffectError, "runs over Balls")
def emit_into_an_input(a, b):
    emit(Balls)  # !


@refused(SchemaError, "Tiles is a grid")
def emit_into_a_grid(a, b):
    emit(Tiles)


@refused(StagingError, "no place in its table")
def id_of_a_new_row(a, b):
    a.count += row_id(emit(Found))  # !


@refused(StagingError, "returns nothing")
def give_a_value(a, b):
    return a.count


@refused(EffectError, r"races on .*best")
def read_the_least(a, b):
    if best[a] > 1:  # !
        with argmin(best, a, b.radius):  # !
            a.count = 1


@refused(EffectError, r"races on .*best")
def reduce_the_least(a, b):
    best[a] = minimum(best[a], 1)  # !
    with argmin(best, a, b.radius):  # !
        a.count = 1


@refused(EffectError, r"races on Balls\.count")
def two_argmins_write_one_field(a, b):
    with argmin(best, a, b.radius):
        a.count = 1  # !
    with argmin(second, a, -b.radius):
        a.count = 2  # !


@refused(EffectError, r"races on Balls\.count")
def sum_in_an_argmin(a, b):
    with argmin(best, a, b.radius):
        a.count += 1  # !


@refused(EffectError, "only write fields of its row")
def argmin_writes_the_other_row(a, b):
    with argmin(best, a, b.radius):  # !
        b.count = 1  # !


@refused(EffectError, "only write fields of its row")
def argmin_reduces_a_global(a, b):
    with argmin(best, a, b.radius):
        total.value += 1  # !


@refused(EffectError, "only write fields of its row")
def argmin_emits(a, b):
    with argmin(best, a, b.radius):
        emit(Found)  # !


@refused(EffectError, "only write fields of its row")
def argmin_writes_an_emitted_row(a, b):
    row = emit(Found)
    with argmin(best, a, b.radius):
        row.a = 1  # !


@refused(EffectError, "only write fields of its row")
def argmin_in_an_argmin(a, b):
    with argmin(best, a, b.radius), argmin(second, a, b.radius):  # !
        pass


@refused((EffectError, StagingError), "argmin")
def argmin_tells_who_won(a, b):
    won = 0
    with argmin(best, a, b.radius):
        won = 1
    total.value += won


@refused((EffectError, StagingError), "argmin")
def argmin_returns(a, b):
    with argmin(best, a, b.radius):
        return
    total.value += 1


@refused(StagingError, "one of the join's own two")
def argmin_through_a_key(a, b):
    for t in a.firsts:
        with argmin(best, t.b, b.radius):  # !
            pass


@refused(StagingError, "compares numbers")
def argmin_of_a_vector(a, b):
    with argmin(Balls.pos, a, b.pos):  # !
        pass


@refused(StagingError, "takes a field")
def argmin_of_a_value(a, b):
    with argmin(a.radius, a, b.radius):  # !
        pass


@refused(StagingError, r"Others\.radius")
def argmin_of_another_tables_field(a, b):
    with argmin(Others.radius, a, b.radius):  # !
        pass


@refused(StagingError, "Int32")
def argmin_of_another_type(a, b):
    with argmin(Balls.count, a, b.radius):  # !
        pass


@refused(StagingError, "with")
def argmin_with_no_block(a, b):
    argmin(best, a, b.radius)  # !


@refused((SchemaError, StagingError), "[Rr]elation")
def emit_a_field(a, b):
    emit(Found.a)  # !


def everything():
    store, balls = world("python", 3, Found, Touches, Contacts, Bonds, Mixed, Others)
    store.add(Tiles, (2, 2))
    return store, balls


def marked(*functions):
    lines = (line for function in functions for line in inspect.getsourcelines(function)[0])
    return [line.removesuffix("# !\n").strip() for line in lines if line.endswith("# !\n")]


@pytest.mark.parametrize(("body", "error", "message"), CASES)
def test_a_body_is_refused(body, error, message):
    store, balls = everything()
    with pytest.raises(error, match=re.compile(message, re.DOTALL)) as caught:
        join(body)(balls, balls | balls)
    assert [line for line in marked(body) if line not in str(caught.value)] == []
    assert not store[Balls.count].any()
    assert store[total] == 0


def test_one_merge_on_each_of_several_paths_is_allowed():
    @join
    def either(a, b):
        for i in range(b.count):
            if i == 1:
                merge(Contacts)[0].age = 2
                return
        merge(Contacts)[0].age = 1

    store, balls = everything()
    store[Balls.count] = [0, 5, 1]
    either(balls, balls)
    assert store[Contacts.age].tolist() == [1, 2, 1, 2, 1, 1]


def by_count(ball):
    return ball.count  # !


def box_by_count(ball):
    return Box3.around(ball.pos, margin=Float32(ball.count))  # !


def is_counted(ball):
    return ball.count > 0  # !


@pytest.mark.parametrize(
    ("left", "right", "reader"),
    [
        (BVH(box_by_count), TREE, box_by_count),
        (TREE, Scan(box_by_count), box_by_count),
        (SpatialHash(point(1)), SpatialHash(by_count), by_count),
        (SpatialHash(point(), huge=is_counted), Scan(point()), is_counted),
    ],
)
def test_what_an_index_reads_is_among_the_effects(left, right, reader):
    def count(a, b):
        a.count += 1  # !

    store, balls = everything()
    for _ in range(2):
        with pytest.raises(EffectError, match=r"races on Balls\.count") as caught:
            join(count).using(left, right)(balls, balls)
    assert all(line in str(caught.value) for line in marked(count, reader))
    assert not store[Balls.count].any()


def test_so_are_a_hashs_globals_and_an_indexs_queries():
    @join
    def count(a, b):
        total.value += 1
        emit(Touches)

    _, balls = everything()
    salted = SpatialHash(point(1), hash=lambda cell: cell + total.value)
    with pytest.raises(EffectError, match="races on total"):
        count.using(salted, salted)(balls, balls)
    queried = SpatialHash(lambda ball: sum(row_id(t) for t in ball.firsts))
    with pytest.raises(EffectError, match="races on Touches"):
        count.using(queried, queried)(balls, balls)


def test_an_index_may_only_read():
    def greedy(ball):
        ball.count += 1  # !
        return box(ball)

    _, balls = everything()
    with pytest.raises(EffectError, match=r"may only read.*Balls\.count") as caught:
        join(lambda a, b: None).using(BVH(greedy), TREE)(balls, balls)
    assert marked(greedy)[0] in str(caught.value)


def counts_and_merges(a, b):
    a.count += 1
    merge(Contacts)


def _moves_its_key(contact):
    contact.b = contact.a
    return True


def _writes_a_side(contact):
    contact.a.radius = 0
    return True


@pytest.mark.parametrize(
    ("test", "error", "message"),
    [
        (lambda contact: contact.a.count > 0, EffectError, r"races on Balls\.count"),
        (_writes_a_side, EffectError, r"races on Balls\.radius"),
        (_moves_its_key, EffectError, "primary key"),
        (lambda contact: None, StagingError, "must return a Bool"),
        (lambda contact: emit(Found).a > 0, StagingError, "only in the body of a @join"),
        (lambda contact, other: True, StagingError, "argument|parameter"),
    ],
)
def test_keep_if_is_refused(test, error, message):
    track = join(counts_and_merges)
    track.keep_if(test)
    _, balls = everything()
    with pytest.raises(error, match=message):
        track(balls, balls)


def test_keep_if_needs_a_merge():
    touch = join(lambda a, b: setattr(emit(Found), "a", 1))
    touch.keep_if(lambda row: True)
    _, balls = everything()
    with pytest.raises(StagingError, match="has no merge"):
        touch(balls, balls)


@pytest.mark.parametrize("when", ["before", "after", "outside"])
def test_no_key_may_lead_into_an_output(when):
    class Notes(Relation):
        about: Field[Notes, Row[Found] | None]

    @join
    def touch(a, b):
        emit(Found)

    outside = Field(Balls, Row[Found])
    store, balls = everything()
    if when != "before":
        touch(balls, balls)
    with pytest.raises(SchemaError, match="no key may lead"):  # noqa: PT012
        if when == "outside":
            store[outside] = 5
        else:
            store.add(Notes, 2)
        touch(balls, balls)
    assert len(store.all(Found)) == 6 * (when != "before")


@pytest.mark.parametrize("verb", [emit, merge, lambda _: argmin(best, None, 0).__enter__()])
def test_the_verbs_work_only_in_a_join(verb):
    _, balls = everything()
    with pytest.raises(StagingError, match="only in the body of a @join"):
        verb(Contacts)
    with pytest.raises(StagingError, match="only in the body of a @join"):
        balls.where(lambda ball: verb(Contacts) and None)
    if verb is not emit:
        with pytest.raises(StagingError, match="only in the body of a @join"):
            kernel(lambda ball: verb(Contacts) and None)(balls)
