"""Pins, and layouts that swaps, loans and kernels pull different ways."""

import numpy as np
import pytest
from support.devices import COMPILED, eager_store
from support.items import SIZE, Items, Ties, fill, lift, measure

from relalg import DataError, Field, Graph, SchemaError, Vec3f, kernel

pytestmark = pytest.mark.devices(*COMPILED)

POINTS = np.arange(3.0 * SIZE).reshape(SIZE, 3) ** 2
WORDS = {"soa": "an array a slot", "aos": "records", "blocks": "lane blocks"}


@pytest.fixture
def store(device):
    store = eager_store(device)
    fill(store)
    store[Items.p] = POINTS
    return store


def layout(store):
    """That of `Items.p`."""
    return lift.explain(store.all(Items)).split("layout        Items.p: ")[1].splitlines()[0]


def test_the_compiler_chooses_by_use(store):
    assert layout(store) == "lane blocks"
    measure(store.all(Ties))
    assert layout(store) == "records"


@pytest.mark.parametrize("name", WORDS)
def test_a_pin_outlasts_kernels_and_loans(store, name):
    store.pin_layout([Items.p, Items.x], name)
    measure(store.all(Ties))
    with store.borrow(Items.p, order="storage") as points:
        points += 1
    assert layout(store) == WORDS[name] + ", with Items.x" * (name != "soa") + " (pinned)"
    assert (store[Items.p] == POINTS + 1).all()
    assert (store[Ties.w] == np.roll(POINTS[:, 0], -1) - POINTS[:, 0]).all()


def test_a_field_that_leaves_a_group_is_no_longer_named_in_it(store):
    store.pin_layout([Items.p, Items.x, Items.y], "aos")
    store.pin_layout(Items.x, "soa")
    assert layout(store) == "records, with Items.y (pinned)"


def test_a_pinned_table_covers_fields_added_later(store):
    store.pin_layout(Items, "soa")
    extra = Field(Items, Vec3f)

    @kernel
    def keep(item):
        extra[item] = item.p

    assert keep.explain(store.all(Items)).count("an array a slot (pinned)") == 2


def test_bad_pins_are_refused(store):
    with pytest.raises(DataError, match="a layout is"):
        store.pin_layout(Items, "rows")
    for group in ([], [Items.x, Ties.w]):
        with pytest.raises(SchemaError, match="fields of one table"):
            store.pin_layout(group, "aos")
    with store.borrow(Items.x), pytest.raises(DataError, match="is borrowed"):
        store.pin_layout(Items, "aos")


def test_a_layout_converges_between_a_pinned_partner_and_a_kernel(store):
    store.pin_layout(Items.q, "blocks")
    store.pin_layout(Items.r, "soa")
    store[Items.q], store[Items.r] = -POINTS, 2 * POINTS
    graph = Graph(store)
    graph.swap(Items.p, Items.q)
    graph.call(measure, store.all(Ties))
    graph.swap(Items.p, Items.r)
    graph.run()
    assert (store[Ties.w] == POINTS[:, 0] - np.roll(POINTS[:, 0], -1)).all()
    for field, factor in (Items.p, 2), (Items.q, 1), (Items.r, -1):
        assert (store[field] == factor * POINTS).all()


def test_a_loan_survives_the_renumbering_of_a_neighbouring_key(store):
    store.pin_layout(Ties, "aos")
    store[Ties.head] = np.random.default_rng(0).permutation(SIZE)
    with store.borrow(Ties.w, order="storage") as w:
        assert "Items: renumbered" in measure.explain(store.all(Ties))
        w[:] = 5
    assert (store[Ties.w] == 5).all()
