"""Random kernels of floats, as source text, whose derivatives finite differences can check.

Values stay near 1, and ties are unlikely. Loops carry scalars, vectors and local arrays.
"""

import itertools
import random

import numpy as np

NODES, LINKS, WIDE = 19, 45, 40
_MOST_TRIPS = 150

_SCHEMA = f"""\
from __future__ import annotations

from typing import Literal

from relalg import *

Real = REAL
Small, Wide = Vec3[Real], Vec[Literal[{WIDE}], Real]


class Nodes(Relation):
    given: Field[Nodes, Small]
    long: Field[Nodes, Wide]
    own: Field[Nodes, Real]
    small: Field[Nodes, Small]
    wide: Field[Nodes, Wide]
    total: Field[Nodes, Small]
    most: Field[Nodes, Real]
    product: Field[Nodes, Real]
    next: Field[Nodes, Row[Nodes]]
    maybe: Field[Nodes, Row[Nodes] | None]


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]
    weight: Field[Links, Real]


gains, sums, least, loss = Global(Small), Global(Small), Global(Real), Global(Real)


# These two are much quicker to compile than a sine and a cosine.
def odd(x):
    return 2 * x / (1 + x * x)


def even(x):
    return 1 / (1 + x * x)


def early(x, y):
    if x > 0.3:
        return sqrt(x) * y
    for _ in range(Int32(2 + 2 * odd(40 * y) ** 2)):
        if x * y < -0.2:
            return x - y
        x = odd(x + y)
    return x


@kernel
def measure(r: Row[Nodes]) -> None:
    k = Real(row_id(r))
    mix = Small(sin(k), cos(k), sin(2 * k))
    loss.value += dot(r.small + 0.3 * r.total + 0.1 * sums.value, mix) + r.own * cos(3 * k)
    loss.value += r.most * mix.x + r.product * mix.y + 0.1 * least.value
    for i in range({WIDE}):
        loss.value += r.wide[i] * sin(k + i)
"""


def source(seed, real):
    """A module with the kernels `work` and `measure`, in floats of the type named `real`."""
    body = _Writer(random.Random(seed)).body()
    lines = ["@kernel", "def work(r: Row[Nodes]) -> None:", *_indented(body)]
    return _SCHEMA.replace("REAL", real) + "\n\n" + "\n".join(lines) + "\n"


def data(module, seed):
    """The keys, and the floats to differentiate by. The latter are exact in single precision."""
    rng, nodes, links = np.random.default_rng(seed), module.Nodes, module.Links
    keys = {
        nodes.next: rng.integers(0, NODES, NODES),
        nodes.maybe: np.maximum(rng.integers(-NODES, NODES, NODES), -1),
        links.tail: (rng.random(LINKS) ** 2 * NODES).astype(int),
        links.head: rng.integers(0, NODES, LINKS),
    }
    shapes = {links.weight: LINKS, module.gains: 3, module.sums: 3, module.least: ()}
    shapes |= dict.fromkeys([nodes.own, nodes.most, nodes.product], NODES)
    shapes |= dict.fromkeys([nodes.given, nodes.small, nodes.total], (NODES, 3))
    shapes |= dict.fromkeys([nodes.long, nodes.wide], (NODES, WIDE))
    floats = {x: rng.uniform(-1, 1, shape).astype("f").astype("d") for x, shape in shapes.items()}
    return keys, floats


def _indented(lines):
    return ["    " + line for line in lines]


class _Writer:
    def __init__(self, rng):
        self._rng, self._numbers = rng, itertools.count()
        self._left, self._has_arrays = rng.choice([4, 8, 12, 16]), rng.random() < 0.5
        self._rows, self._links, self._counters, self._trips = ["r"], [], [], 1

    def body(self):
        lines = ["a, b, c = r.given", "v = r.next.given", *["w = 0.5 * r.long"] * self._has_arrays]
        while self._left > 0:
            lines += self._statement(0)
        return [*lines, "r.own += a + odd(b) * c + v.x * v.z", *["r.wide += w"] * self._has_arrays]

    def _index(self, limit):
        rng = self._rng
        parts = [f"row_id({rng.choice(self._rows)})", *self._counters, str(rng.randrange(limit))]
        return f"({' + '.join(rng.sample(parts, rng.randint(1, 2)))}) % {limit}"

    def _place(self):
        places = [*"aabbc", "v.y", f"v[{self._index(3)}]", "r.own", "r.small.x"]
        if self._has_arrays:
            places += [f"w[{self._index(WIDE)}]"] * 3
            places += [f"r.wide[{self._index(WIDE)}]", f"r.small[{self._index(3)}]"]
        return self._rng.choice(places)

    def _input(self):
        row = self._rng.choice(self._rows) + self._rng.choice(["", "", ".next"])
        inputs = [f"{row}.given.y", f"{row}.given[{self._index(3)}]", "gains.value.x"]
        inputs += [f"gains.value[{self._index(3)}]", f"{row}.long[{self._index(WIDE)}]"]
        return self._rng.choice(inputs + [f"{link}.weight" for link in self._links] * 2)

    def _value(self, depth=2):
        rng = self._rng
        if depth == 0 or rng.random() < 0.2:
            return self._place() if rng.random() < 0.55 else self._input()
        x, y = self._value(depth - 1), self._value(depth - 1)
        forms = [f"odd({x} * {y})", f"odd({x} - 0.7 * {y})", f"odd({x}) / (2 + {y} ** 2)"]
        forms += [f"maximum(odd({x}), 0.9 * even({y}))", f"(sqrt({x}) / 2 if {x} > 0.21 else {y})"]
        return f"({rng.choice([*forms, f'early(odd({x}), even({y}))'])})"

    def _test(self):
        return self._rng.choice([f"{self._index(3)} == 1", f"{self._value(1)} > 0.137"])

    def _block(self, depth):
        count = self._rng.randint(1, 3)
        return _indented([line for _ in range(count) for line in self._statement(depth + 1)])

    def _statement(self, depth):
        self._left -= 1
        kinds = [self._assign] * 5 + [self._reduce] * 2 + [self._leave] * (depth > 0)
        if depth < 3 and self._left > 0:
            kinds += [self._branch, self._branch, self._follow]
            kinds += [self._for, self._while, self._query] * 2 * (5 * self._trips < _MOST_TRIPS)
        return self._rng.choice(kinds)(depth)

    def _assign(self, _):
        place, value = self._place(), self._value()
        forms = [f"{place} = {value}", f"{place} *= even({value})", f"{place} += 0.1 * {value}"]
        forms += [f"{place} -= 0.1 * {self._input()}", f"{place} = 0.6 * {place} + 0.3 * {value}"]
        forms += ["a, b = b, a", "v = Small(v.z, a * v.x / 2, v.y)"]
        forms += [f"w = odd(w * {self._input()} + 0.3)"] * (self._has_arrays and self._trips < 9)
        return [self._rng.choice(forms)]

    def _reduce(self, _):
        row, value = self._rng.choice(self._rows) + ".next", self._value(1)
        forms = [f"{row}.total.y += {value}", f"{row}.total[{self._index(3)}] -= {value}"]
        forms += [f"sums.value[{self._index(3)}] += {value}", f"sums.value += v * {value}"]
        forms += [f"{row}.most = maximum({row}.most, {value})"]
        forms += [f"least.value = minimum(least.value, {value} - 0.7)"]
        return [self._rng.choice([*forms, f"{row}.product *= 1 + 0.02 * odd({value})"])]

    def _leave(self, _):
        word = self._rng.choice(["break", "continue"] * 2 * (self._trips > 1) + ["return"])
        return [f"if {self._test()}:", f"    {word}"]

    def _branch(self, depth):
        lines = []
        for word in self._rng.choice([["if"], ["if", "else"], ["if", "elif", "else"]]):
            lines += ["else:" if word == "else" else f"{word} {self._test()}:", *self._block(depth)]
        return lines

    def _follow(self, depth):
        name = f"k{next(self._numbers)}"
        head = [f"{name} = {self._rng.choice(self._rows)}.maybe", f"if {name} is not None:"]
        return head + self._inside(depth, 1, rows=[name])

    def _for(self, depth):
        name, rng = f"i{next(self._numbers)}", self._rng
        ranges = [(self._index(6), 4), (f"{self._index(7)}, -1, -2", 3), ("row_id(r) // 4", 3)]
        ranges += [("2", 2), *[(str(WIDE), WIDE), ("3 * row_id(r)", 30)] * (self._trips < 4)]
        bounds, trips = rng.choice(ranges)
        return [f"for {name} in range({bounds}):", *self._inside(depth, trips, counters=[name])]

    def _while(self, depth):
        name, row = f"i{next(self._numbers)}", f"k{next(self._numbers)}"
        test = f"{name} < {self._index(7)}" + self._rng.choice(["", " and a < 0.83"])
        head = [f"{name}, {row} = Int32(0), r", f"while {test}:"]
        head += [f"    {name}, {row} = {name} + 1, {row}.next"]
        return head + self._inside(depth, 4, counters=[name], rows=[row])

    def _query(self, depth):
        name = f"q{next(self._numbers)}"
        head = f"for {name} in Links.tail.inverse({self._rng.choice(self._rows)}):"
        return [head, *self._inside(depth, 4, rows=[f"{name}.head"], links=[name])]

    def _inside(self, depth, trips, rows=(), links=(), counters=()):
        outer = self._rows, self._links, self._counters, self._trips
        self._rows, self._links = [*self._rows, *rows], [*self._links, *links]
        self._counters, self._trips = [*self._counters, *counters], self._trips * trips
        lines = self._block(depth)
        self._rows, self._links, self._counters, self._trips = outer
        return lines
