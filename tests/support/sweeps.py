"""Random stencil sweeps on one grid, which qualify for tiling in time."""

import contextlib

import numpy as np

from support.sources import import_source
from support.steps import Copy, Load, Swap

_NAMES = ("u", "v", "w")


class Sweeps:
    """`turn` has some kernels and swaps. `expected` repeats it in NumPy: the oracle is slow."""

    def __init__(self, rng, path, threads, axes=None):
        axes, radius = axes or rng.choice([1, 2, 2, 3, 3]), rng.randint(1, 3)
        self.periodic = tuple(rng.random() < 0.5 for _ in range(axes))
        self._size = rng.choice([1, 1, 2])
        kernels = [self._stencil(rng, radius) for _ in range(rng.randint(1, 3))]
        lines = radius * rng.randint(14, 20 + 14 * threads) + rng.randrange(radius)
        self.shape = (lines, *rng.choice([[()], [(1,), (5,), (130,)], [(2, 3), (3, 18)]][axes - 1]))
        if np.prod(self.shape[1:]) % 16:  # then a chunk is thicker, by up to a block
            self.shape = (lines * (2 + 15 // int(np.prod(self.shape[1:]))), *self.shape[1:])
        self.module = import_source(path, self._source(kernels))
        self.grid = self.module.Cells
        self.fields = [getattr(self.grid, name) for name in _NAMES]
        self._script = []
        for number, stencil in enumerate(kernels):
            self._script.append((number, stencil))
            moves = rng.choices(["swap", "copy"], [4, 1], k=rng.choice([0, 1, 1, 2]))
            self._script += [(move, rng.sample(range(3), 2)) for move in moves[: 4 - len(kernels)]]
        self._numbers = np.random.default_rng(rng.getrandbits(32))

    def _stencil(self, rng, radius):
        target, *sources = rng.sample(range(3), 3)
        rest = len(self.periodic) - 1
        firsts = [rng.choice([-radius, radius]), *rng.choices(range(-radius, radius + 1), k=2)]
        offsets = [(first, *rng.choices(range(-2, 3), k=rest)) for first in firsts]
        return target, [(rng.choice(sources), offset) for offset in offsets]

    def _source(self, kernels):
        kind = "Int32" if self._size == 1 else "Vec2i"
        lines = ["from __future__ import annotations", "from relalg import *"]
        lines += [f"class Cells(Grid{len(self.periodic)}, periodic={self.periodic}):"]
        lines += [f"    {name}: Field[Cells, {kind}]" for name in _NAMES]
        for number, (target, terms) in enumerate(kernels):
            total = " + ".join(f"c{offset}.{_NAMES[source]}" for source, offset in terms)
            lines += ["@kernel", f"def sweep{number}(c: Row[Cells], n: Int32) -> None:"]
            lines += [f"    c.{_NAMES[target]} = c.{_NAMES[target]} * 3 + {total} + n"]
        return "\n".join(lines) + "\n"

    def loads(self):
        shape = self.shape + (2,) * (self._size - 1)
        return [Load(f, self._numbers.integers(-99, 99, shape, np.int32)) for f in self.fields]

    def turn(self, store):
        self._run(store, self._script, store.all(self.grid))

    def _run(self, store, script, cells):
        for what, about in script:
            if what in ("swap", "copy"):
                (Swap if what == "swap" else Copy)(*(self.fields[i] for i in about))(store)
            else:
                getattr(self.module, f"sweep{what}")(cells, what + 1)

    def _shifted(self, array, offset):
        for axis, (step, wraps) in enumerate(zip(offset, self.periodic, strict=True)):
            indices = np.arange(self.shape[axis]) + step
            array = array.take(indices, axis, mode="wrap" if wraps else "clip")
        return array

    def expected(self, arrays, times):
        return self._after(arrays, self._script * times, np.True_)

    def _after(self, arrays, script, mask):
        arrays, mask = list(arrays), mask[..., None] if self._size > 1 else mask
        for what, (a, b) in script:
            if what == "swap":
                arrays[a], arrays[b] = arrays[b], arrays[a]
            elif what == "copy":
                arrays[b] = arrays[a]
            else:
                total = sum(self._shifted(arrays[source], offset) for source, offset in b)
                arrays[a] = np.where(mask, arrays[a] * 3 + total + (what + 1), arrays[a])
        return arrays


class Chains(Sweeps):
    """Longer bodies, with short loops and subsets, on a 3D grid that can be cut into columns."""

    def __init__(self, rng, path, threads):
        super().__init__(rng, path, threads, axes=3)
        self.shape = (min(self.shape[0], 200), rng.randint(5, 17), rng.choice([5, 14, 16, 30]))
        self.masks = {"most": self._numbers.random(self.shape) < 0.9}
        self.masks["rim"] = np.indices(self.shape)[1] % (self.shape[1] - 1) == 0
        self._loops = [
            (
                rng.choice([1, 1, 2, 3]),
                rng.choice([None, None, *self.masks]),
                self._script[a : a + 2],
            )
            for a in [*range(0, len(self._script), 2)] * rng.choice([2, 3, 5])
        ]

    def record(self, graph, store, subsets):
        for times, subset, script in self._loops:
            with graph.repeat(times) if times > 1 else contextlib.nullcontext():
                graph.call(self._run, store, script, subsets.get(subset, store.all(self.grid)))

    def expected(self, arrays, times):
        for count, subset, script in self._loops * times:
            arrays = self._after(arrays, script * count, self.masks.get(subset, np.True_))
        return arrays
