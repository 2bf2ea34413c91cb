"""Each way of running a reducing join is taken where it should be, is right, and is explained."""

from __future__ import annotations

import re

import numpy as np
import pytest
from support.devices import EACH_WIDTH, eager_store
from support.pair_bodies import (
    INDEXES,
    REACH,
    Effect,
    Motes,
    Specks,
    Teams,
    check,
    join_of,
    scatter,
    tally,
)

from relalg import (
    DataError,
    DeviceError,
    Field,
    Float64,
    Global,
    Int8,
    Int32,
    KernelError,
    Relation,
    Row,
    SpatialHash,
    Store,
    dot,
    emit,
    exp,
    floor,
    join,
    row_id,
    sqrt,
)


def world(device="cpu", count=400, specks=0, per_cell=8, **options):
    store, rng = eager_store(device), np.random.default_rng(count)
    store.add(Teams, 5)
    sets = store.add(Motes, count), store.add(Specks, specks)
    for relation in Motes, Specks:
        scatter(store, relation, rng, per_cell, **options)
    return store, *sets


def cell_of(mote):
    return floor(mote.pos / REACH).astype(Int32)


def both(place, term, guard=lambda a, b: True):
    return [Effect(role, place, term, guard) for role in (0, 1)]


def topics(report):
    found = {}
    for line in report.splitlines()[1:]:
        topic = line[:16].strip() or next(reversed(found))
        found[topic] = f"{found.get(topic, '')}{line[16:]}\n"
    return found


def run(store, effects, indexes, *sets):
    """Check a join, and give its report."""
    relations = [Motes if rows is store.all(Motes) else Specks for rows in sets]
    way, pair = join_of(effects, relations), INDEXES[indexes]()
    way = way.using(*pair) if pair else way
    check(store, way, effects, sets, relations)
    return topics(way.explain(*sets))


PULL = both("total", lambda a, b: (a.weight + b.weight) * (a.x - b.x))
NEAREST = both("best", lambda a, b: (a.x - b.x) * (a.x - b.x) + 1, lambda a, b: a.id != b.id)


@pytest.mark.sampled
@pytest.mark.parametrize("width", EACH_WIDTH)
def test_a_crowd_shares_its_candidates_and_meets_each_pair_once(width):
    store, motes, _ = world(width, per_cell=20)
    found = run(store, PULL, "cells3", motes, motes)
    assert "from one end" in found["search"]
    assert "summed over neighbouring searches" in found["pairs"]
    assert "slow" not in found


@pytest.mark.sampled
@pytest.mark.parametrize("width", EACH_WIDTH)
def test_few_hits_are_filtered_and_many_are_not(width):
    effects = [*PULL, Effect(0, "team", lambda a, b: b.weight, lambda a, b: a.id % 3 != 0)]
    store, motes, _ = world(width, 3000, per_cell=0.4)
    assert "filtered" in run(store, effects, "cells3", motes, motes)["pairs"]
    store[Motes.pos] = store[Motes.pos] // 8
    found = run(store, effects, "cells3", motes, motes)
    assert "filtered" not in found["pairs"]
    assert "not seen to treat its rows alike" in found["slow"]


@pytest.mark.slow
@pytest.mark.parametrize("indexes", ["cells3", "cells2", "ranges"])
def test_strays_leave_the_lines_of_cells_in_one_loop(indexes):
    store, motes, _ = world(count=1100, has_strays=True)
    found = run(store, PULL, indexes, motes, motes)
    assert "hashed bins" in found["indexes"]
    assert "too little of the box" in found["slow"]
    code = join_of(PULL, [Motes] * 2).using(*INDEXES[indexes]()).explain(motes, motes, code="ir")
    assert "loop" not in code


@pytest.mark.sampled
@pytest.mark.parametrize("indexes", ["cells3", "scan", "tree", "huge"])
def test_a_self_joins_argmins_take_one_search(indexes):
    store, motes, _ = world()
    found = run(store, [*NEAREST, *both("tally", lambda a, b: a.weight)], indexes, motes, motes)
    assert "argmins take one search" in found["pairs"]
    assert ("are huge, so each is tried against every row" in found.get("slow", "")) == (
        indexes == "huge"
    )
    assert not any(name.endswith("mingle: sort") for name in store.profile())


@pytest.mark.sampled
@pytest.mark.parametrize("width", EACH_WIDTH)
def test_a_scan_of_a_set_with_itself_has_a_version_with_no_mask(width):
    @join
    def pull(a, b):
        a.total += sqrt(b.weight * b.weight + 0 * a.weight)
        b.total += 100 * a.weight

    store, motes, _ = world(width, 101)
    pull(motes, motes)
    weights = store[Motes.weight]
    wanted = np.cumsum(weights[::-1])[::-1] + 100 * np.cumsum(weights)
    np.testing.assert_array_equal(store[Motes.total], wanted)
    assert len(re.findall(r"= call .*@llvm\.sqrt", pull.explain(motes, motes, code="llvm"))) == 2


@pytest.mark.parametrize("role", [0, 1])
def test_few_rows_against_many(role):
    """The few take tiles of the many, if they are what changes."""
    store, *sets = world(count=4500, specks=5, per_cell=2000)
    found = run(store, [NEAREST[role], PULL[role]], "scan", *sets)
    assert ("a tile at a time" in found["search"]) == bool(role)
    assert ("another its pair" in found.get("slow", "")) == bool(role)


@pytest.mark.slow
def test_an_argmin_on_the_side_that_is_searched():
    store, *sets = world(specks=300)
    assert "two searches" in run(store, NEAREST[1:], "probes", *sets)["pairs"]
    assert "one search" in run(store, NEAREST[1:], "cells3", *sets)["pairs"]


@pytest.mark.slow
def test_indexes_that_do_not_mirror_each_other():
    store, motes, _ = world()
    wider = SpatialHash(lambda m: (cell_of(m) - 1, cell_of(m) + 2))
    for effects in PULL, NEAREST:
        way = join_of(effects, [Motes] * 2).using(SpatialHash(cell_of), wider)
        check(store, way, effects, (motes, motes), [Motes] * 2)
        assert "not seen to mirror" in way.explain(motes, motes)


@pytest.mark.sampled
@pytest.mark.parametrize("width", EACH_WIDTH)
def test_values_of_every_size_wait_in_a_queue(width):
    total = Global(Float64)

    @join
    def weigh(a, b):
        far, small, is_odd = (
            Float64(a.pos.x) / 3 - Float64(b.pos.x),
            Int8(-b.weight),
            row_id(b) % 2 == 1,
        )
        if far * small * (2 if is_odd else 1) > 9:
            total.value += (
                exp(exp(far / 99)) * exp(Float64(small)) * (exp(far / 9) if is_odd else 1)
            )

    store, *sets = world(width, 90, 70)
    weigh(*sets)
    far = store[Motes.pos][:, :1].astype(float) / 3 - store[Specks.pos][:, 0]
    small, is_odd = -store[Specks.weight].astype(float), np.arange(70) % 2 == 1
    terms = np.exp(np.exp(far / 99) + small + is_odd * far / 9)
    assert store[total] == pytest.approx(terms[far * small * (1 + is_odd) > 9].sum(), rel=1e-12)
    assert "ctpop" in weigh.explain(*sets, code="llvm")


@pytest.mark.slow
@pytest.mark.parametrize("per_cell", [0.3, 30])
def test_a_failure_names_the_lower_row_first(per_cell):
    @join
    def fragile(a, b):
        if dot(b.pos - a.pos, b.pos - a.pos) < REACH**2:
            assert a.weight + b.weight != 200 or a == b
            a.total += 1
            b.total += 1

    store, motes, _ = world(per_cell=per_cell)
    for step in (1, -1):
        pos, weight = store[Motes.pos].copy(), store[Motes.weight].copy()
        pos[[7, 300]], weight[[7, 300]] = [[0, 0, -1], [0, 0, 0]][::step], 100
        store[Motes.pos], store[Motes.weight] = pos, weight
        with pytest.raises(KernelError, match=r"Motes\[7\] and Motes\[300\]"):
            fragile.using(*INDEXES["cells3"]())(motes, motes)


def test_joins_that_share_an_index_share_its_build():
    store, motes, _ = world()
    indexes, count = INDEXES["cells3"](), both("tally", lambda a, b: a.weight * 0 + 1)
    ways = [join_of(effects, [Motes] * 2).using(*indexes) for effects in (PULL, count)]
    for way in ways:
        way(motes, motes)
    store[Motes.pos] = store[Motes.pos] + 1
    ways[0](motes, motes)
    store.profile(reset=True)
    check(store, ways[1], count, (motes, motes), [Motes] * 2)
    assert not any(name.startswith("SpatialHash") for name in store.profile())


class Links(Relation):
    number: Field[Links, Int32]


@join
def count_all(a: Row[Motes], b: Row[Motes], step: int) -> None:
    tally.value += step
    a.total += b.weight


def test_explain_runs_nothing_and_is_laid_out_like_a_kernels(device):
    store, motes, _ = world(device, 20)
    report = count_all.explain(motes, motes)
    assert report.startswith(f"count_all over 20 rows of Motes and themselves, on {device}\n")
    assert "Motes.weight: reads it\n" in topics(report)["effects"]
    assert topics(report)["indexes"] == "none\n"
    assert "spread" in count_all.explain(motes, motes, 3, code="ir")
    form = {"cpu": "llvm", "cuda": "cuda", "wgpu": "wgsl"}.get(device, "ir")
    assert count_all.explain(motes, motes, code=form)
    assert store[tally] == 0
    assert "no pair can meet" in count_all.explain(motes, motes - motes)
    with pytest.raises(DataError, match="code is"):
        count_all.explain(motes, motes, code="c")
    with pytest.raises(DeviceError, match="no code of the form"):
        count_all.explain(motes, motes, code="wgsl" if device != "wgpu" else "llvm")


def test_explain_gives_the_reasons_for_a_list_and_for_a_large_scan():
    @join
    def link(a, b):
        if a.weight > b.weight:
            emit(Links).number = 1

    store = Store()
    motes, _ = store.add(Motes, 20_000), store.add(Links)
    found = topics(link.explain(motes, motes))
    assert "Links: emits its rows" in found["effects"]
    assert "all 200,010,000 pairs are tried" in found["slow"]
    assert (
        f"test_ways.py:{link.__wrapped__.__code__.co_firstlineno + 3}: emit gives" in found["slow"]
    )
