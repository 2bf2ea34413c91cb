"""Random joins that reduce and take argmins, and what NumPy makes of them.

Every value is a small whole number, so sums are exact in any order.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from relalg import (
    BVH,
    Box3,
    Field,
    Float32,
    Float64,
    Global,
    Int16,
    Int32,
    Int64,
    Relation,
    Row,
    Scan,
    SpatialHash,
    Vec,
    Vec3f,
    argmin,
    dot,
    floor,
    join,
    maximum,
    minimum,
    row_id,
)

REACH = 4  # a pair acts only if it is nearer than this, which is a cell's width


class Teams(Relation):
    score: Field[Teams, Int32]


class Mote(Relation):
    pos: Field[Mote, Vec3f]
    weight: Field[Mote, Float32]
    team: Field[Mote, Row[Teams] | None]
    total: Field[Mote, Float32]
    wide: Field[Mote, Float64]
    low: Field[Mote, Int16]
    high: Field[Mote, Int64]
    best: Field[Mote, Float64]
    winner: Field[Mote, Int32]


class Motes(Mote):
    pass


class Specks(Mote):
    pass


tally = Global(Int64)
STARTS = {"total": 3, "wide": -1, "low": 20, "high": -5, "best": 9, "winner": -1}
_KINDS = {"total": Float32, "wide": Float64, "low": Int16, "high": Int64}
_TERMS = (
    lambda a, b: a.x - b.x,
    lambda a, b: (a.weight + b.weight) * (b.y - a.y),
    lambda a, b: a.weight * 2 - b.weight,
    lambda a, b: b.weight,
    lambda a, b: a.weight * b.weight + (a.x - b.x) * (a.x - b.x),
    lambda a, b: a.weight * 0 + 1,
)
_GUARDS = (
    lambda a, b: True,
    lambda a, b: a.id != b.id,
    lambda a, b: a.weight < b.weight,
    lambda a, b: a.id % 3 != 0,
)


class Effect(NamedTuple):
    """Under `guard(own, other)`, `term(own, other)` is reduced into a place of one side's row."""

    role: int
    place: str
    term: Callable
    guard: Callable


def random_effects(rng, *, is_self):
    """Half of the time, each effect has its mirror image. An argmin in a self-join always does."""
    places = [*_KINDS, "team", "tally", *["best"] * int(rng.choice([0, 0, 6]))]
    is_mirrored, effects, roles = rng.random() < 0.5, [], [[0], [1], [0, 1]][rng.integers(3)]
    for place in dict.fromkeys(rng.choice(places, rng.integers(1, 5)).tolist()):
        term, guard = (each[rng.integers(len(each))] for each in (_TERMS, _GUARDS))
        is_both = is_mirrored or (is_self and place == "best")
        effects += [Effect(r, place, term, guard) for r in ((0, 1) if is_both else roles)]
        roles = roles if len(roles) == 1 else [int(rng.integers(2))]
    return effects


def _view(row):
    return SimpleNamespace(x=row.pos.x, y=row.pos.y, weight=row.weight, id=row_id(row))


def join_of(effects, relations):
    @join
    def mingle(a, b):
        if dot(b.pos - a.pos, b.pos - a.pos) < REACH**2:
            for role, place, term, guard in effects:
                own, other = (a, b)[role], (b, a)[role]
                if guard(_view(own), _view(other)):
                    _reduce(relations[role], own, other, place, term(_view(own), _view(other)))

    return mingle


def _reduce(relation, own, other, place, value):
    if place == "best":
        with argmin(relation.best, own, Float64(value)):
            own.winner = row_id(other)
    elif place == "tally":
        tally.value += Int64(value)
    elif place == "team":
        if own.team is not None:
            own.team.score += Int32(value)
    elif place == "low":
        own.low = minimum(own.low, Int16(value))
    elif place == "high":
        own.high = maximum(own.high, Int64(value))
    else:
        getattr(relation, place)[own] += _KINDS[place](value)


def _cell(axes):
    return lambda row: Vec(*list(floor(row.pos / REACH).astype(Int32))[:axes])


def _near(axes):
    return lambda row: (_cell(axes)(row) - 1, _cell(axes)(row) + 1)


def _covered(row):
    return tuple(floor((row.pos + x) / REACH).astype(Int32) for x in (-REACH / 2, REACH / 2))


def _box(row):
    return Box3.around(row.pos, margin=REACH / 2)


INDEXES = {
    "scan": lambda: (),
    "cells3": lambda: (SpatialHash(_cell(3)), SpatialHash(_near(3))),
    "cells2": lambda: (SpatialHash(_near(2)), SpatialHash(_cell(2))),
    "ranges": lambda: (SpatialHash(_covered),) * 2,
    "huge": lambda: (SpatialHash(_covered, huge=lambda row: row.weight == 0),) * 2,
    "probes": lambda: (Scan(_near(3)), SpatialHash(_cell(3))),
    "tree": lambda: (BVH(_box),) * 2,
}


def scatter(store, relation, rng, per_cell, *, has_strays=False):
    """Load rows at a density. Strays make the box round them too large for a bin to each cell."""
    count = len(store.all(relation))
    side = max(REACH * (count / per_cell) ** (1 / 3), 2)
    pos = rng.integers(-side // 2, side // 2, (count, 3))
    if has_strays:
        pos += 5000 * rng.integers(-1, 2, (count, 3)) * (rng.random((count, 1)) < 0.2)
    store[relation.pos], store[relation.weight] = pos, rng.integers(0, 9, count)
    store[relation.team] = rng.integers(-1, len(store.all(Teams)), count)


def check(store, way, effects, sets, relations):
    """Run a way of `join_of(effects)`, and compare with NumPy."""
    fields = [getattr(relation, name) for relation in relations for name in STARTS]
    for relation in relations:
        for name, start in STARTS.items():
            store[getattr(relation, name)] = start
    store[Teams.score], store[tally] = 0, 0
    wanted = {field: store[field].copy() for field in (*fields, Teams.score)}
    wanted[tally] = _brute_force(store, effects, sets, relations, wanted)
    way(*sets)
    for field, values in wanted.items():
        np.testing.assert_array_equal(store[field], values, str(field))


def _brute_force(store, effects, sets, relations, wanted):
    ids = [rows.ids() for rows in sets]
    p, q = (store[relation.pos][i] for relation, i in zip(relations, ids, strict=True))
    near = ((p[:, None] - q) ** 2).sum(axis=2) < REACH**2
    pairs, views, total, bids = np.nonzero(np.triu(near) if sets[0] is sets[1] else near), [], 0, {}
    for relation, i, k in zip(relations, ids, pairs, strict=True):
        x, y, _ = store[relation.pos][i[k]].T
        views.append(SimpleNamespace(x=x, y=y, weight=store[relation.weight][i[k]], id=i[k]))
    for role, place, term, guard in effects:
        own, other, relation = views[role], views[1 - role], relations[role]
        holds = np.broadcast_to(guard(own, other), own.id.shape)
        rows, values = own.id[holds], term(own, other)[holds].astype(int)
        if place == "tally":
            total += values.sum()
        elif place == "team":
            teams = store[relation.team][rows]
            np.add.at(wanted[Teams.score], teams[teams >= 0], values[teams >= 0])
        elif place == "best":
            bids.setdefault(relation, []).extend(zip(values, other.id[holds], rows, strict=True))
        else:
            how = {"low": np.minimum, "high": np.maximum}.get(place, np.add)
            how.at(wanted[getattr(relation, place)], rows, values)
    for relation, each in bids.items():
        for value, winner, row in sorted(each):
            if value < wanted[relation.best][row]:
                wanted[relation.best][row], wanted[relation.winner][row] = value, winner
    return total
