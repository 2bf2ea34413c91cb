"""Hash grids and BVHs are built and traversed with no join."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import eager_store

from relalg import BVH, Box2, Field, Int32, Relation, Scan, SpatialHash, Vec2f, floor
from relalg.algebra.sets import data_of
from relalg.primitives.arrays import array, integers, twin
from relalg.primitives.workspace import Workspace
from relalg.spatial.indexes import index_specialiser
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Scalar

MEETINGS = integers("meetings")


class Tiles(Relation):
    low: Field[Tiles, Vec2f]
    high: Field[Tiles, Vec2f]


def box(tile):
    return Box2(tile.low, tile.high)


def cells(tile):
    return floor(tile.low).astype(Int32), floor(tile.high).astype(Int32)


def meetings(index, queries, rows):
    """How many times each row, as a query, meets each row of the index."""
    data, count, kind = data_of(rows), len(rows), index_specialiser(index).builds
    target, query = (index_specialiser(each).state(data, kind) for each in (index, queries))
    query.staged.meet(target.staged, data.context.storage.resolve)
    target.refresh(), query.refresh()
    search = target.search(query, 0, is_half=False)

    space = Workspace(data.context, "meetings")
    for ours, theirs in {**search.arrays, search.entries: search.entries}.items():
        space.share(ours, target.space.places(theirs))
    items = search.entries
    if search.held:
        c, items = Builder(), array("items", Scalar.I32, *search.held.slots)
        handle = c.load(search.entries, c.item)
        c.store(items, c.item, handle, *c.loads(search.held, handle))
        space.share(search.held, target.space.places(search.held))
        space.reserve(items, search.count)
        space.run(c.program("gather"), search.count)

    c, described = Builder(), twin(query.staged.described, "the query's")
    with search.walk(c, c.loads(described, c.item), items) as entry:
        c.claim(MEETINGS, c.item * count + c.load(search.entries, entry))  # adds one

    space.share(described, query.space.places(query.staged.described))
    space.write(MEETINGS, np.zeros(count * count, np.int32))
    space.run(c.program("meet"), count, *search.numbers)
    return space.read(MEETINGS, count * count)[0].reshape(count, count)


@pytest.mark.sampled
@pytest.mark.parametrize("structure", ["tree", "dense grid", "hashed grid"])
def test_a_program_meets_each_overlapping_row_once(structure, device):
    store, random = eager_store(device), np.random.default_rng(5)
    tiles, queries = store.add(Tiles, 40), Scan(box if structure == "tree" else cells)
    bins = 7 if structure == "hashed grid" else None
    index = BVH(box) if structure == "tree" else SpatialHash(cells, bins=bins)
    low = random.uniform(-6, 6, (40, 2)).astype(np.float32)
    for _ in range(2):  # a tree is refitted the second time
        low += random.uniform(-0.5, 0.5, low.shape).astype(np.float32)
        high = low + random.uniform(0, 2.5, low.shape).astype(np.float32)
        store[Tiles.low], store[Tiles.high] = low, high
        a, b = (low, high) if structure == "tree" else (np.floor(low), np.floor(high))
        overlaps = ((a[:, None] <= b[None]) & (a[None] <= b[:, None])).all(axis=2)
        assert 2 * len(tiles) < overlaps.sum() < overlaps.size // 2
        assert np.array_equal(meetings(index, queries, tiles), overlaps)
