"""An index meets just the pairs that it promises to, once each, whatever plan it chooses.

Cells and boxes are loaded as data and the bodies test nothing, so every pair that is met shows.
"""

from __future__ import annotations

import functools

import numpy as np
import pytest
from support.devices import eager_store
from support.joins import mostly_long, rows_of
from support.seeds import seeds

from relalg import (
    BVH,
    Bool,
    Box3,
    Field,
    Global,
    Int32,
    Relation,
    Scan,
    SpatialHash,
    Vec,
    Vec3i,
    emit,
    join,
    row_id,
)

LEAST, MOST = -(2**31), 2**31 - 1


class Things(Relation):
    lo: Field[Things, Vec3i]
    hi: Field[Things, Vec3i]
    other_lo: Field[Things, Vec3i]
    other_hi: Field[Things, Vec3i]
    is_huge: Field[Things, Bool]
    box: Field[Things, Box3]
    label: Field[Things, Int32]
    sums: Field[Things, Int32]


class Met(Relation):
    a: Field[Met, Int32]
    b: Field[Met, Int32]


count = Global(Int32)


@join
def list_all(a, b):
    row = emit(Met)
    row.a, row.b = a.label, row_id(b)


@join
def count_all(a, b):
    a.sums += b.label
    b.sums += 1000
    count.value += 1


def check(store, pairs, indexes, left, right, meet):
    i, j = left.ids(), right.ids()
    meet = meet[i][:, j]
    a, b = np.nonzero(np.triu(meet) if left is right else meet)
    a, b, size = i[a], j[b], len(store.all(Things))
    store[Things.label], store[Things.sums], store[count] = np.arange(size), 0, 0
    pairs.using(*indexes)(left, right)
    if pairs is list_all:
        assert rows_of(store, Met.a, Met.b) == list(zip(a.tolist(), b.tolist(), strict=True))
    else:
        assert store[count] == len(a)
        sums = np.bincount(a, b, size) + 1000 * np.bincount(b, None, size)
        np.testing.assert_array_equal(store[Things.sums], sums)


@functools.cache
def index(kind, axes, is_range, *, other=False, bins=None):
    fields = (Things.other_lo, Things.other_hi) if other else (Things.lo, Things.hi)

    def cells(thing):
        ends = tuple(Vec(*list(field[thing])[:axes]) for field in fields)
        return ends if is_range else ends[0]

    return Scan(cells) if kind is Scan else kind(cells, bins=bins, huge=lambda t: t.is_huge)


def ranges(rng, centres):
    """Even and centred, even, much alike, or with a few far larger than the rest."""
    style, shape = rng.integers(5), centres.shape
    below = above = rng.integers(0, 3, 3)
    if style == 2:
        above = rng.integers(0, 3, 3)
    elif style == 3:
        below, above = rng.integers(0, 2, (2, *shape))
    elif style == 4:
        below, above = 0, rng.integers(0, 12, shape) * (rng.random((shape[0], 1)) < 0.1)
    ends = np.array([centres - below, centres + above])
    return ends.clip(LEAST, MOST) if rng.random() < 0.5 else ends.astype(np.int32).astype(int)


def scene(rng, size):
    origins = [0, -4, 1000, LEAST, LEAST + 2, MOST - 8, MOST - 4]
    places = rng.choice(origins, (rng.choice([1, 1, 3]), 3))
    centres = places[rng.integers(0, len(places), size)] + rng.integers(0, 5, (size, 3))
    others = centres if rng.random() < 0.7 else rng.permutation(centres)
    is_huge = rng.random(size) < rng.choice([0, 0, 0, 0.1, 1])
    return ranges(rng, centres), ranges(rng, others), is_huge


@pytest.mark.slow
@pytest.mark.parametrize("seed", mostly_long(seeds(6), [3]))
def test_a_hash_meets_the_pairs_that_share_a_cell(device, seed):
    rng = np.random.default_rng([seed, len(device)])
    axes, bins = 3 - seed % 3, rng.choice([None, None, None, 5])
    size, steps = (8, 3) if device == "python" else (int(rng.integers(30, 120)), 12)
    kinds = [(SpatialHash, SpatialHash), (Scan, SpatialHash), (SpatialHash, Scan)]
    kinds, are_ranges = kinds[rng.choice([0, 0, 1, 2])], rng.random(2) < 0.7
    sides = [index(kinds[i], axes, are_ranges[i], other=i == 1, bins=bins) for i in (0, 1)]
    is_shared = kinds[0] is SpatialHash and rng.random() < 0.4
    store = eager_store(device)
    things, _ = store.add(Things, size), store.add(Met)
    some = things.where(rng.random(size) < 0.7)
    sets = [(things, things), (some, some), (things, some)][rng.choice([0, 0, 1, 2])]
    for _ in range(steps):
        *ends, is_huge = scene(rng, size)
        (store[Things.lo], store[Things.hi]), (store[Things.other_lo], store[Things.other_hi]) = (
            ends
        )
        store[Things.is_huge], seen = is_huge, []
        for i in (0, 0 if is_shared else 1):
            lo, hi = ends[i][[0, int(are_ranges[i])], :, :axes]
            seen.append((lo, hi, (hi < lo).any(axis=1) | (is_huge & (kinds[i] is SpatialHash))))
        (lo, hi, escapes), (other_lo, other_hi, other_escapes) = seen
        meet = ((lo[:, None] <= other_hi) & (other_lo <= hi[:, None])).all(axis=2)
        meet |= escapes[:, None] | other_escapes
        indexes = (sides[0], sides[0]) if is_shared else sides
        check(store, (list_all, count_all)[seed // 3 % 2], indexes, *sets, meet)


TREE = BVH(lambda thing: thing.box)


@pytest.mark.parametrize("seed", mostly_long(seeds(2), []))
def test_a_tree_meets_the_pairs_that_overlap(device, seed):
    rng = np.random.default_rng([seed, len(device)])
    size, steps = (10, 3) if device == "python" else (int(rng.integers(30, 300)), 12)
    store = eager_store(device)
    things, _ = store.add(Things, size), store.add(Met)
    right = things if seed % 4 < 2 else things.where(rng.random(size) < 0.4)
    corners = rng.integers(0, 12, (size, 3))
    for _ in range(steps):
        corners += rng.integers(-1, 2, corners.shape)
        scale = 2.0 ** rng.choice([-100, 0, 0, 100])
        lo = (corners * scale).astype(np.float32)
        hi = ((corners + rng.integers(-1, 5, corners.shape)) * scale).astype(np.float32)
        for value in rng.choice([np.nan, np.inf, -np.inf, 3e38, -3e38], rng.choice([0, 3])):
            (lo, hi)[rng.integers(2)][rng.integers(size), rng.integers(3)] = value
        store[Things.box] = {"lo": lo, "hi": hi}
        escapes = ~np.isfinite([lo, hi]).all(axis=(0, 2))
        meet = ((lo[:, None] <= hi) & (lo <= hi[:, None])).all(axis=2) | escapes[:, None] | escapes
        check(store, (list_all, count_all)[seed % 2], (TREE, TREE), things, right, meet)
