"""The race rule, its messages, and effects as data."""

from __future__ import annotations

import pytest
from support.chains import HEADS, WEIGHTS, Links, Nodes, chain_store
from support.scalars import Cases, staged

from relalg import EffectError, Float64, Global, Vec3d, kernel, maximum

total = Global(Float64)
corner = Global(Vec3d)
RACES = Cases()


@RACES.saying("(?s)races on Nodes.weight.*writes it on another row.*Reduce with")
def scattered_write(link):
    link.head.weight = 1


@RACES.saying(r"(?s)reduces it with \+ on another row.*reduces it with \*")
def two_operators(link):
    link.head.weight += 1
    link.tail.weight *= 2


@RACES.saying(r"(?s)reads it on another row.*reduces it with \+")
def read_and_reduce(link):
    link.head.weight += link.tail.weight


@RACES.saying("races on Nodes.weight")
def earlier_value_used_twice(link):
    link.head.weight += link.head.weight


@RACES.saying("races on Nodes.weight")
def earlier_value_subtracted(link):
    link.head.weight = 1 - link.head.weight


@RACES.saying("races on Nodes.weight")
def mixed_chain(link):
    link.head.weight = link.head.weight * 2 + 1


@RACES.saying("races on Nodes.weight")
def stale_earlier_value(link):
    link.head.weight, link.tail.weight = link.head.weight + 1, link.tail.weight + 1


@RACES.saying("races on Nodes.weight")
def earlier_value_from_before_a_loop(link):
    before = link.head.weight
    for _ in link.head.links:
        link.head.weight = before + 1


@RACES.saying("(?s)races on total.*only read a global")
def written_global(link):
    total.value = link.length


@RACES.saying("races on total")
def compared_global(link):
    if link.length > total.value:
        total.value = maximum(total.value, link.length)


@RACES.saying("races on corner")
def two_operators_on_components(link):
    corner.value.x += link.length
    corner.value.y *= link.length


@RACES.saying("(?s)races on Links.tail.*inverts it")
def inverted_key(link):
    for other in link.head.links:
        link.tail = other.head


@pytest.mark.parametrize("body", RACES)
def test_a_race_is_refused_before_any_data_changes(body, device):
    store = chain_store(device)
    with pytest.raises(EffectError, match=body.message):
        kernel(body)(store.all(Links))
    assert store[Nodes.weight].tolist() == WEIGHTS
    assert store[Links.head].tolist() == HEADS


def test_the_message_quotes_both_lines(device):
    def smooth(v):
        mean = sum(link.head.weight for link in v.links)
        v.weight += mean

    with pytest.raises(EffectError) as caught:
        kernel(smooth)(chain_store(device).all(Nodes))
    line = smooth.__code__.co_firstlineno
    assert [" ".join(text.split()) for text in str(caught.value).splitlines()] == [
        "smooth races on Nodes.weight",
        (
            f"test_effects.py:{line + 1} mean = sum(link.head.weight for link in v.links) "
            "reads it on another row"
        ),
        f"test_effects.py:{line + 2} v.weight += mean writes it",
        "Split the kernel in two, or write to a second field and swap.",
        "To update it in place, one row after another, make this a @sweep.",
    ]


def test_a_row_in_a_tuple_is_still_the_own_row(device):
    def count(v):
        rows = (v,)
        for _ in v.links:
            rows[0].out = rows[0].out * 2 + 1

    store = chain_store(device)
    kernel(count)(store.all(Nodes))
    assert store[Nodes.out].tolist() == [7, 1, 7, 0, 1, 0]


def test_effects_are_data():
    def body(v):
        for link in v.links:
            v.out += link.head.weight
        total.value += 1

    effects = staged(body, Nodes).effects
    assert {(str(a.target), a.mode, a.own) for a in effects.accesses} == {
        ("Links.tail", "invert", False),
        ("Links.head", "read", False),
        ("Nodes.weight", "read", False),
        ("Nodes.out", "read", True),
        ("Nodes.out", "write", True),
        ("total", "add", False),
    }
    assert list(map(str, effects.changed)) == ["Nodes.out"]
