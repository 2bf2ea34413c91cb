"""Random meshes with kernels that only scatter, and so qualify for every strategy.

Values are small whole numbers, so that sums are exact in any order.
"""

import numpy as np

from support.sources import import_source
from support.steps import Launch, Load, Swap

_SCHEMA = """\
from __future__ import annotations

from relalg import *


class Verts(Relation):
    pos: Field[Verts, Vec3f]
    old: Field[Verts, Vec3f]
    force: Field[Verts, Vec3f]
    mass: Field[Verts, Float64]
    low: Field[Verts, Int32]
    bits: Field[Verts, UInt8]
    twin: Field[Verts, Row[Verts]]


class Cells(Relation):
    a: Field[Cells, Row[Verts]]
    b: Field[Cells, Row[Verts]]
    spare: Field[Cells, Row[Verts]]
    maybe: Field[Cells, Row[Verts] | None]
    pair: Field[Cells, tuple[Row[Verts], Row[Verts]]]
    w: Field[Cells, Float32]


total = Global(Float64)


@kernel
def move(v: Row[Verts], n: Int32) -> None:
    v.pos = floor(v.force + v.pos + n) % 7


@kernel
def relax(v: Row[Verts], n: Int32) -> None:
    v.force = v.old - v.force % 5
    total.value += Float64(v.pos.x)


@kernel
def rewire(c: Row[Cells], n: Int32) -> None:
    c.a, c.b = c.b.twin, c.a
"""
_KEYS = ("c.a", "c.b", "c.pair[0]", "c.pair[1]", "c.b.twin")
_UPDATES = (
    "{to}.force += c.w * {other}.pos - {to}.pos",
    "{to}.force.y -= c.w + n",
    "{to}.mass += Float64({other}.pos.z) + row_id({to})",
    "{to}.low = minimum({to}.low, row_id(c) - row_id({other}) - n)",
    "{to}.bits ^= UInt8(row_id(c) % 200)",
)


def _scatter(rng, name):
    def update(to):
        return rng.choice(_UPDATES).format(to=to, other=rng.choice(_KEYS))

    lines = [update("c.a")]
    for _ in range(rng.randint(0, 3)):
        lines += rng.choice(
            [
                [update(rng.choice(_KEYS))],
                ["if c.w > 0:", "    " + update(rng.choice(_KEYS))],
                ["if c.maybe is not None:", "    " + update("c.maybe")],
                ["if c.w == 1:", "    return", update("c.a")],
                ["for _ in range(row_id(c) % 3):", "    " + update(rng.choice(_KEYS))],
            ]
        )
    head = f"\n\n@kernel\ndef {name}(c: Row[Cells], n: Int32) -> None:\n"
    return head + "".join(f"    {line}\n" for line in lines)


class Mesh:
    def __init__(self, rng, path):
        self._rng, self._numbers = rng, np.random.default_rng(rng.getrandbits(32))
        text = _SCHEMA + _scatter(rng, "first") + _scatter(rng, "second")
        self.module = m = import_source(path, text)
        self.scatters = [m.first, m.second]
        verts = [m.Verts.pos, m.Verts.old, m.Verts.force, m.Verts.mass, m.Verts.low, m.Verts.bits]
        self._keys = [m.Cells.a, m.Cells.b, m.Cells.spare, m.Cells.maybe, m.Cells.pair]
        self.tables = {m.Verts: [*verts, m.Verts.twin], m.Cells: [*self._keys, m.Cells.w]}
        self.members = [*self.tables[m.Verts], *self.tables[m.Cells], m.total]
        self.resized()

    def resized(self):
        """Choose the sizes and the data anew."""
        m = self.module
        self._verts, self._cells = self._rng.choice([(40, 70), (97, 130), (150, 100), (33, 200)])
        self._loads = [
            *map(self._load_keys, self._keys),
            Load(m.Verts.twin, np.arange(self._verts)[::-1]),
            Load(m.Verts.pos, self._numbers.integers(-4, 5, (self._verts, 3))),
            Load(m.Cells.w, self._numbers.integers(-2, 3, self._cells)),
        ]
        return self

    def _load_keys(self, field):
        """Keys into a band of vertices, which is narrow or wide and starts anywhere."""
        cells, numbers = self.module.Cells, self._numbers
        near = np.arange(self._cells) * self._verts // self._cells + self._rng.choice([0, 0, 20])
        jitter = numbers.integers(0, self._rng.choice([2, 9, self._verts]), (2, self._cells))
        keys = (near + jitter) % self._verts
        if field is cells.maybe:
            keys[0, numbers.random(self._cells) < 0.4] = -1
        return Load(field, keys.T if field is cells.pair else keys[0])

    def fill(self, store):
        store.add(self.module.Verts, self._verts)
        store.add(self.module.Cells, self._cells)
        for load in self._loads:
            load(store)
        return store

    def scatter(self, kernel, mask=None):
        return Launch(kernel, self.module.Cells, (self._rng.randint(0, 3),), mask)

    def updates(self):
        """Launches on the own row alone, which fuse with each other and with some gathers."""
        m = self.module
        return [Launch(kernel, m.Verts, (self._rng.randint(0, 3),)) for kernel in (m.move, m.relax)]

    def rekey(self):
        m = self.module
        load = self._load_keys(self._rng.choice(self._keys))
        rewire = Launch(m.rewire, m.Cells, (0,))
        return self._rng.choice([load, Swap(m.Cells.a, m.Cells.spare), rewire])

    def step(self):
        m, rng = self.module, self._rng
        choices = [
            self.scatter(rng.choice(self.scatters)),
            self.scatter(rng.choice(self.scatters), self._numbers.random(self._cells) < 0.6),
            rng.choice(self.updates()),
            Swap(m.Verts.pos, m.Verts.old),
            self.rekey(),
        ]
        return rng.choices(choices, [4, 1, 3, 1.5, 0.5])[0]
