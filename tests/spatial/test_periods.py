"""Spatial hashes whose cells wrap round."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED, eager_store
from support.seeds import seeds

from relalg import (
    DataError,
    DeviceError,
    Field,
    Float32,
    Int32,
    Int64,
    Relation,
    Row,
    Scan,
    SpatialHash,
    StagingError,
    Store,
    Vec3f,
    Vec3i,
    VerificationError,
    dot,
    floor,
    join,
    rint,
    row_id,
)
from relalg.export import Module

SIDE = 6.0


class Boxes(Relation):
    low: Field[Boxes, Vec3i]
    high: Field[Boxes, Vec3i]
    met: Field[Boxes, Int32]
    ids: Field[Boxes, Int32]


class Atoms(Relation):
    pos: Field[Atoms, Vec3f]
    near: Field[Atoms, Float32]


@join
def meet(a: Row[Boxes], b: Row[Boxes]) -> None:
    a.met += 1
    b.met += 1
    a.ids += row_id(b)
    b.ids += row_id(a)


@join
def count(a: Row[Atoms], b: Row[Atoms]) -> None:
    r = b.pos - a.pos
    r -= SIDE * rint(r / SIDE)
    if a != b and dot(r, r) < 1:
        a.near += 1
        b.near += 1


def point(box):
    return box.low


def span(box):
    return box.low, box.high


def cell(atom):
    return floor(atom.pos).astype(Int32)


def block(atom):
    return cell(atom) - 1, cell(atom) + 1


def sharing(left, right, period):
    """Whether each range on the left shares a cell with each on the right."""
    (a, b), (c, d) = (np.array(left)[:, :, None], np.array(right)[:, None])
    lengths = np.array([n or 2**40 for n in period])
    return (((c - a) % lengths <= b - a) | ((a - c) % lengths <= d - c)).all(axis=2)


def indexes(kind, period):
    options = {"bins": 13} if kind == "few bins" else {}
    ours = SpatialHash(span, period=period, **options)
    if kind == "points":
        return (SpatialHash(point, period=period), point), (Scan(span), span)
    return (ours, span), ((Scan(point), point) if kind == "probes" else (ours, span))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize(
    ("kind", "period"),
    [
        ("ranges", (7, 3, 5)),
        ("ranges", (None, 2**30, 1)),
        ("points", (2, None, 9)),
        ("probes", (4, 2, None)),
        ("few bins", (3, None, 8)),
    ],
    ids=str,
)
def test_a_pair_is_met_once_if_it_shares_a_cell(kind, period, device):
    store = eager_store(device)
    boxes = store.add(Boxes, 36)
    (left, of_left), (right, of_right) = indexes(kind, period)
    searching, is_first = meet.using(left, right), np.arange(36) < 20
    halves = boxes.where(is_first), boxes.where(~is_first)
    for seed in seeds(3):  # ranges are even, uneven, and too large to be entered at a corner
        rng = np.random.default_rng(seed)
        low = rng.integers(-4, 4, (36, 3))
        low += [n or 0 for n in period] * rng.integers(-1, 2, (36, 3))
        high = low + [(1, 2, 1), rng.integers(0, 3, (36, 3)), rng.integers(0, 6, (36, 3))][seed % 3]
        store[Boxes.low], store[Boxes.high] = low, high
        shared = sharing(*((low, high if f is span else low) for f in (of_left, of_right)), period)
        for sides, tried in (
            (halves, is_first[:, None] & ~is_first),
            ((boxes, boxes), np.triu(np.ones((36, 36), bool))),
        ):
            store[Boxes.met] = store[Boxes.ids] = 0
            searching(*sides)
            met = (shared & tried).astype(int) + (shared & tried).T
            assert np.array_equal(store[Boxes.met], met.sum(axis=1))
            assert np.array_equal(store[Boxes.ids], met @ np.arange(36))


@pytest.mark.slow("python")
def test_atoms_meet_across_the_walls_of_a_periodic_box(device):
    store, rng = eager_store(device), np.random.default_rng(0)
    atoms = store.add(Atoms, 100)
    store[Atoms.pos] = pos = rng.integers(-400, 400, (100, 3)) / 16
    with pytest.raises(VerificationError):
        count.using(SpatialHash(cell), Scan(block), verify=True)(atoms, atoms)
    count.using(SpatialHash(cell, period=6), Scan(block), verify=True)(atoms, atoms)
    r = (pos - pos[:, None] + SIDE / 2) % SIDE - SIDE / 2
    want = ((r**2).sum(axis=2) < 1).sum(axis=1) - 1
    assert want.sum() > 100
    assert np.array_equal(store[Atoms.near], want)


@pytest.mark.parametrize("period", [0, -3, 2.5, True, "6", (4, 0), 2**31, [[2]]], ids=str)
def test_a_period_is_a_count_of_cells(period):
    with pytest.raises(DataError, match="a period, in cells, is a whole number"):
        SpatialHash(cell, period=period)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (SpatialHash(block), "must have the same period"),
        (SpatialHash(block, period=(6, 6)), "3 coordinates, but its period has 2"),
        (Scan(lambda a: cell(a).astype(Int64)), "must fit Int32, but .* are of Int64"),
    ],
)
def test_the_two_sides_must_wrap_alike(other, message):
    atoms = Store("python").add(Atoms, 2)
    with pytest.raises(StagingError, match=message):
        count.using(SpatialHash(cell, period=6), other)(atoms, atoms)


def test_a_period_is_refused_in_export(tmp_path):
    store = Store()
    atoms, module = store.add(Atoms, 2), Module("atoms", store)
    module.join("count", count.using(SpatialHash(cell, period=6), Scan(block)), atoms, atoms)
    with pytest.raises(DeviceError, match=r"SpatialHash\(cell\) has a period"):
        module.write(tmp_path)
