"""Random kernels that read the cells round a computed one, as interpolation does."""

import itertools

import numpy as np

from support.sources import import_source

KINDS = {
    "Float32": [""],
    "Float64": [""],
    "Int16": [""],
    "UInt8": [""],
    "Bool": [""],
    "Vec2f": ["[0]", "[1]"],
    "Vec2d": ["[1]"],
    "Vec3f": ["[0]", "[2]"],
    "Vec[Literal[3], UInt8]": ["[0]", "[2]"],
}
# Ways to write the coordinate that lies `k` cells from `x`, on an axis of `n` cells.
FORMS = {
    "plain": "{x} + {k}",
    "min": "min({x} + {k}, {n} - 1)",
    "clamp": "clamp({x} + {k}, 1, 5)",
    "mod": "({x} + {k}) % {n}",
    "and": "({x} + {k}) & 7",
    "select": "(0 if {x} + {k} == 4 else {x} + {k})",
    "offset": None,
}
SPREADS = ("anywhere", "smooth", "extreme")


class Samples:
    """`sample` reads `Cells` round `at`, and sums what it finds, each with its own weight."""

    def __init__(self, seed, rng, path):
        self._rng, self._numbers = rng, np.random.default_rng(seed)
        self._axes = axes = rng.choice([1, 2, 2, 3, 3])
        self._shape = (*rng.choices([1, 2, 5], k=axes - 1), rng.choice([1, 2, 3, 16, 19, 40, 64]))
        self._is_level = seed % 4 in (2, 3)
        self._own_shape = (2, 131) if self._is_level else rng.choice([(70,), (2, 45)])
        self._kinds = [list(KINDS)[seed % len(KINDS)], rng.choice(list(KINDS))]
        self._form, self._spread = list(FORMS)[seed % len(FORMS)], SPREADS[seed // 2 % 3]
        periodic = (*(rng.random() < 0.5 for _ in range(axes - 1)), bool(seed % 2))
        lines = ["from __future__ import annotations", "from typing import Literal"]
        lines += ["from relalg import *", f"class Cells(Grid{axes}, periodic={periodic}):"]
        lines += [f"    f{i}: Field[Cells, {kind}]" for i, kind in enumerate(self._kinds)]
        lines += [f"class Points({'Grid2' if len(self._own_shape) == 2 else 'Relation'}):"]
        lines += [
            f"    at: Field[Points, Vec[Literal[{axes}], Int32]]",
            "    total: Field[Points, Float64]",
        ]
        lines += ["@kernel", "def sample(p: Row[Points]) -> None:", *self._body()]
        self.module = import_source(path, "\n".join(lines) + "\n")
        self.fields = [self.module.Cells.f0, self.module.Cells.f1]

    def _body(self):
        rng, at = self._rng, "p.at"
        if self._is_level:  # all the lanes read one line
            at = f"Vec({'index(p).x, ' * (self._axes - 1)}p.at[{self._axes - 1}])"
        lines = [f"    x, n = {at}, grid_size(Cells)", "    c = locate(Cells, x)"]
        last = rng.choice([(0, 1), (0, 1, 2), (-1, 0, 1, 2), (0, -1, 1), (2, 0, -5, 9)])
        outer = [rng.choice([(0, 1), (-1, 7), (1,)]) for _ in range(self._axes - 1)]
        indent = "    "
        for weight, steps in enumerate(itertools.product(*outer, last), 1):
            if rng.random() < 0.15:  # so that an anchor may be out of scope
                lines.append(f"    if x[0] % 3 != {weight % 3}:")
                indent = " " * 8
            elif rng.random() < 0.5:
                indent = "    "
            reads = [
                f"Float64({self._cell(steps)}.f{i}{slot}) * {weight + 31 * i + 7 * j}"
                for i, kind in enumerate(self._kinds)
                for j, slot in enumerate(KINDS[kind])
            ]
            lines.append(f"{indent}p.total += {' + '.join(reads)}")
        return lines

    def _cell(self, steps):
        if (form := FORMS[self._form]) is None:
            return f"c{steps}"
        parts = (form.format(x=f"x[{i}]", n=f"n[{i}]", k=k) for i, k in enumerate(steps))
        return f"locate(Cells, Vec({', '.join(parts)}))"

    def data(self):
        """The values to load, by field."""
        numbers, shape = self._numbers, (*self._own_shape, self._axes)
        at = numbers.integers(-3, np.add(self._shape, 3), shape)
        if self._spread == "smooth":  # most lanes follow their neighbours
            moves = numbers.integers(-2, 3, shape) * (numbers.random((*shape[:-1], 1)) < 0.08)
            moves[..., -1] += numbers.random(shape[:-1]) < 0.4
            at = moves.cumsum(-2) - 2
            at = at[..., ::-1, :] if numbers.random() < 0.5 else at
        elif self._spread == "extreme":
            ends = numbers.choice([2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31, 1000, -999], shape)
            at = np.where(numbers.random(shape) < 0.3, ends, at)
        found = {self.module.Points.at: at}
        for field, kind in zip(self.fields, self._kinds, strict=True):
            size = (2 if "2" in kind else 3,) if kind.startswith("Vec") else ()
            found[field] = numbers.integers(0, 2 if kind == "Bool" else 200, self._shape + size)
        return found

    def totals(self, store, data):
        """Run the kernel in a store that has the tables."""
        for field, values in data.items():
            store[field] = values
        self.module.sample(store.all(self.module.Points))
        return store[self.module.Points.total]

    def add_tables(self, store):
        store.add(self.module.Cells, self._shape)
        store.add(
            self.module.Points, self._own_shape[0] if len(self._own_shape) == 1 else self._own_shape
        )
        return store
