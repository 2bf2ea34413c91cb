"""Points and probes for tests of `Neighbours`, with the answer by brute force."""

import functools
from types import SimpleNamespace

import numpy as np

from relalg import (
    Field,
    Float32,
    Float64,
    Int32,
    Neighbours,
    Relation,
    Row,
    Vec2d,
    Vec2f,
    Vec3d,
    Vec3f,
    kernel,
    row_id,
)
from support.devices import eager_store


@functools.cache
def cloud_of(axes, dtype):
    is_single = dtype is np.float32
    vector = ((Vec2d, Vec2f), (Vec3d, Vec3f))[axes - 2][is_single]

    class Points(Relation):
        pos: Field["Points", vector]
        mark: Field["Points", Int32]
        seen: Field["Points", Int32]

    class Probes(Relation):
        pos: Field["Probes", vector]
        way: Field["Probes", vector]
        marks: Field["Probes", Int32]
        ids: Field["Probes", Int32]

    return SimpleNamespace(Points=Points, Probes=Probes, real=Float32 if is_single else Float64)


def brute_force(points, probes, radius, period=None):
    """For each probe and point: whether they are near, and the way from the probe if so."""
    lengths = period if isinstance(period, list) else [period] * points.shape[1]
    with np.errstate(all="ignore"):
        ways = points.astype(float) - probes[:, None]
        for axis, length in enumerate(lengths):
            if length:
                a, b = (np.fmod(x[:, axis].astype(float), length) for x in (points, probes))
                ways[..., axis] = a - b[:, None] - length * np.rint((a - b[:, None]) / length)
        near = (ways**2).sum(axis=2) < radius**2
    return near, np.where(near[..., None], ways, 0)


class Cloud:
    """A search with one loop that only reduces, and one that must go in order."""

    def __init__(self, device, schema, points, probes, radius, period=None, members=None):
        self.store, self.schema = store, _ = eager_store(device), schema
        rows, self.probes = store.add(schema.Points, points), store.add(schema.Probes, probes)
        if members is not None and not members.all():
            store[schema.Points.mark] = members
            rows = rows.where(lambda p: p.mark == 1)
        near = Neighbours(rows, lambda p: p.pos, radius, period=period)

        @kernel
        def look(p: Row[schema.Probes]) -> None:
            p.way, p.marks, p.ids = 0, 0, 0
            for b, r in near.around(p.pos):
                p.way += r
                p.marks += b.mark
            for b, _ in near.around(p.pos):
                p.ids += row_id(b) * row_id(b) + 1
                b.seen += 1

        self.look = look

    def check(self, points, probes, near, ways, what=""):
        store, found, asking = self.store, self.schema.Points, self.schema.Probes
        marks = np.random.default_rng(near.sum()).integers(1, 1 << 20, len(points))
        store[found.pos], store[found.mark], store[found.seen] = points, marks, 0
        store[asking.pos] = probes
        self.look(self.probes)
        assert (store[asking.marks] == near @ marks).all(), what
        assert (store[asking.ids] == near @ (np.arange(len(points)) ** 2 + 1)).all(), what
        assert (store[found.seen] == near.sum(axis=0)).all(), what
        assert (store[asking.way] == (ways * near[..., None]).sum(axis=1)).all(), what
