"""Random joins that only reduce or take argmins give brute force's results, by every way."""

import numpy as np
import pytest
from support.devices import DEVICES, EACH_WIDTH, eager_store
from support.joins import mostly_long
from support.pair_bodies import (
    INDEXES,
    Motes,
    Specks,
    Teams,
    check,
    join_of,
    random_effects,
    scatter,
)
from support.seeds import seeds

from relalg.joins import traversal


def check_random_join(store, indexes, rng, count, monkeypatch):
    monkeypatch.setattr(traversal, "TILE", 50)
    store.add(Teams, 5)
    motes = store.add(Motes, count)
    specks = store.add(Specks, int(rng.choice([3, count // 2, 2 * count])))
    some = motes.where(rng.random(count) < 0.7)
    choices = [(motes, motes)] * 3 + [(some, some), (motes, some), (motes, specks), (specks, motes)]
    sets = choices[rng.integers(len(choices))]
    relations = [Specks if rows is specks else Motes for rows in sets]
    effects = random_effects(rng, is_self=sets[0] is sets[1])
    way = join_of(effects, relations)
    way = way.using(*indexes) if indexes else way
    for per_cell, has_strays in (12, False), (0.7, False), (3, True), (3, False):
        for relation in Motes, Specks:
            scatter(store, relation, rng, per_cell, has_strays=has_strays)
        if rng.random() < 0.5:  # the cost model must not be all that keeps a way from being wrong
            gains = (float(rng.choice([-1, 1])), 0.0, 0.0)
            monkeypatch.setattr("relalg.joins.filtering._gains", lambda *_, gains=gains: gains)
        check(store, way, effects, sets, relations)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize("indexes", INDEXES)
def test_each_index_at_any_width(indexes, seed, monkeypatch):
    rng = np.random.default_rng([seed, list(INDEXES).index(indexes)])
    store = eager_store(EACH_WIDTH[rng.integers(3)], threads=int(rng.integers(1, 6)))
    check_random_join(store, INDEXES[indexes](), rng, int(rng.integers(150, 700)), monkeypatch)


@pytest.mark.slow
@pytest.mark.devices("python", "wgpu", "cuda")
@pytest.mark.parametrize("seed", mostly_long(seeds(len(INDEXES)), [0, 1]))
def test_the_other_devices(device, seed, monkeypatch):
    rng, make = np.random.default_rng([seed, DEVICES.index(device)]), [*INDEXES.values()][seed % 7]
    count = 12 if device == "python" else 150
    check_random_join(eager_store(device), make(), rng, count, monkeypatch)
