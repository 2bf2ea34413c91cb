"""Queries and nullable keys, against the same graph made of Python objects."""

import pytest
from support.chains import over_nodes, plain_nodes
from support.scalars import Cases

from relalg import StagingError

AGREE, REFUSED = Cases(), Cases()


def ancestors(v):
    while (v := v.parent) is not None:
        yield v


def neighbours(v):
    for link in v.links:
        if link.head != v:
            yield link.head
    if v.parent:
        yield v.parent


@AGREE
def order_of_a_query(v):
    total = 0
    for i, link in enumerate(v.links, 1):
        total = total * 3 + i * link.length
    return total


@AGREE
def jumps(v):
    for link in v.links:
        if link.length < 0:
            continue
        for far in link.head.links:
            if far.length > 3:
                return far.length
            if far.length < 0:
                break
        else:
            continue
        break
    else:
        return -1
    return -2


@AGREE
def folds(v):
    lengths = sum([link.length for link in v.links if link.head.weight > 0])
    return lengths + 10 * len(v.links) + 100 * all(c.weight > 0 for c in v.children) + v.longest(9)


@AGREE
def truth_and_membership(v):
    return (1 if v.links else 2) + 4 * (v in (link.head for link in v.links)) + 8 * (not v.children)


@AGREE
def best_row(v):
    best = min(v.links, key=lambda link: link.length, default=None)
    return best.head.weight if best is not None else 0


@AGREE
def best_row_by_hand(v):
    best = None
    for link in v.links:
        if best is None or link.length > best.length:
            best = link
    if best is None:
        return 0
    return best.head.weight


@AGREE
def first_row(v):
    child = next((c for c in v.children if c.weight > 0), None)
    return child.weight if child else -1


@AGREE
def short_circuit_guards_a_key(v):
    above = v.parent is not None and v.parent.weight > 0
    return above + 2 * (v.parent is None or v.parent.weight > 1) + (v.parent or v).weight


@AGREE
def key_carried_round_a_loop(v):
    depth = 0
    while v.parent is not None:
        v, depth = v.parent, depth + 1
    return depth + v.weight


@AGREE
def generators_of_rows(v):
    return sum(a.weight for a in ancestors(v)) + 10 * sum(w.weight for w in neighbours(v))


@AGREE
def break_out_of_a_generator(v):
    total = 0
    for w in neighbours(v):
        if w.weight > 3:
            break
        total += w.weight
    else:
        total += 100
    return total


@AGREE
def property_that_gives_a_key(v):
    g = v.grandparent
    return 0 if g is None else g.weight


@AGREE
def closure_in_a_query(v):
    total = 0

    def add(link):
        nonlocal total
        total += link.length

    for link in v.links:
        add(link)
    return total


@AGREE
def match_on_none(v):
    match v.parent:
        case None:
            return 0
        case _:
            return v.parent.weight


@AGREE
def previous_row(v):
    total, previous = 0, None
    for link in v.links:
        if previous is not None:
            total += link.length - 2 * previous.length
        previous = link
    return total


@REFUSED.saying("may be None. Test it first")
def untested_key(v):
    return v.parent.weight


@REFUSED.saying("may be None. Test it first")
def wrongly_tested_key(v):
    return v.parent.weight if v.parent is not None or v.weight > 0 else 0


@REFUSED.saying("how many items there are depends on the row")
def list_of_a_query(v):
    links = [link for link in v.links if link.length > 0]
    return links[0].length


@REFUSED.saying("how many items there are")
def zip_of_a_query(v):
    return sum(k for k, _ in zip(range(2), v.links, strict=False))


@pytest.mark.sampled
@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    assert over_nodes(function, device) == [function(node) for node in plain_nodes()]


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        over_nodes(function, device)


def read_before_a_write(v):
    old = v.parent
    v.parent = v
    return (old if v.weight > 0 else v) is None


def cleared_by_an_earlier_turn(v):
    k = v
    if v.parent is not None:
        for i in range(int(v.weight) + 3):
            k = v.parent if i > 0 else v
            v.parent = None
    return k is None


def old_key_tested_after_a_write(v):
    old = v.parent
    v.parent = None
    k = v
    if old is not None:
        k = v.parent
    return k is None


def kept_while_it_is_cleared(v):
    if v.parent is None:
        return 0
    old = v.parent
    v.parent = None
    return old.weight


@pytest.mark.parametrize(
    "function",
    [
        read_before_a_write,
        cleared_by_an_earlier_turn,
        old_key_tested_after_a_write,
        kept_while_it_is_cleared,
    ],
)
def test_writing_a_key_undoes_its_test(function, device):
    assert over_nodes(function, device) == [function(node) for node in plain_nodes()]
