"""Random kernels over large values, each with a twin in plain Python and NumPy.

The oracle shares the front end with every device, so only the twin can show a fault of staging.
Both come from one text. In it, `<<x>>` is a value that is passed on, which the twin must copy.
All numbers are `Int32`s, which wrap alike everywhere.
"""

import copy
import random
import re
from types import SimpleNamespace

import numpy as np

from relalg import Store
from support.sources import import_source

ROWS, BINS, LINKS = 19, 37, 18

SCHEMA = """
from typing import Literal

from relalg import *

M = Mat[Literal[{n}], Literal[{n}], Int32]
V = Vec[Literal[{n}], Int32]
W = Vec[Literal[{w}], Int32]


class Item(Struct):
    count: Int32
    w: W


Items = Array[Literal[{n}], Item]


class Things(Relation):
    seed: "Field[Things, Int32]"
    out: "Field[Things, Int32]"
    given: "Field[Things, M]"
    m: "Field[Things, M]"
    v: "Field[Things, V]"
    items: "Field[Things, Items]"
    sums: "Field[Things, V]"
    links: "Field[Things, Array[Literal[{links}], Row[Things]]]"


bins, totals, table = Global(Array[Literal[{bins}], Int32]), Global(Items), Global(M)
row, column = Mat.row, Mat.column


def from_rows(lines):
    return M(*(lines * {n})[:{n}])


def from_columns(lines):
    return M.from_columns(*(lines * {n})[:{n}])
"""

BODY = """
def bumped(m, i, x):
    if x % 3 == 0:
        return <<m>>
    m[i, 0] += x
    return <<m>>


def body(e):
    s, t = e.seed, Int32(1)
    A, B, u, v, P = <<e.m>>, M(0), <<e.v>>, V(s), Items(Item(1, W(2)))
    listed = [s * k + 1 for k in range({n})]

    def reset(i, x):
        nonlocal v
        v = <<u * x>>

{statements}
    e.out = s + t + dot(u, v) + P[s % {n}].count + P[t % {n}].w[s % {w}]
    e.m = <<e.m + A * 3 - B>>
"""


class _Writer:
    def __init__(self, rng, n, w):
        self.rng, self.n, self.w = rng, n, w
        self.loops, self.turns = [], 1

    def pick(self, *choices):
        """One of some texts, in which each `{name}` is what that method writes."""
        text = self.rng.choice(choices)
        return re.sub(r"\{(\w+)\}", lambda found: str(getattr(self, found[1])()), text)

    def within(self, length):
        counted = [f"({a} + {b}) % {length}" for a in self.loops for b in ("1", *self.loops)]
        counted += [name for name in self.loops if length == self.n] * 4
        varying = [f"s % {length}", f"t % {length}", f"s % {length} - {length}"]
        return self.rng.choice([*counted, *varying, *[str(self.rng.randrange(length))] * 2])

    def i(self):
        return self.within(self.n)

    def k(self):
        return self.within(self.w)

    def link(self):
        return f"e.links[{self.within(LINKS)}]"

    def bin(self):
        return self.within(BINS)

    def M(self):  # noqa: N802
        return self.pick("A", "A", "B", "B", "e.m")

    def V(self):  # noqa: N802
        return self.pick("u", "v", "e.v")

    def P(self):  # noqa: N802
        return self.pick("P", "P", "e.items")

    def x(self):
        return self.pick(
            *("s", "t", "{M}[{i}, {i}]", "{M}[{i}, {i}]", "{V}[{i}]", "{x} + {x}", "listed[{i}]"),
            *("{P}[{i}].count", "{P}[{i}].w[{k}]", "{link}.seed", "table.value[{i}, {i}]"),
            *("dot({vector}, {V})", "sum({V})", "({matrix})[{i}, {i}]", "Int32({M} == {M})"),
        )

    def vector(self):
        return self.pick(
            *("{V}", "row({M}, {i})", "column({M}, {i})", "{M} @ {V}", "V({x})", "{V} * {V} + t"),
            *("V(listed)", "({V} if {test} else {V})"),
        )

    def matrix(self):
        return self.pick(
            *("{M}", "{M}", "{M}.T", "{M} + {M}.T", "{M} * s - {M}", "outer({V}, {V})", "M(0)"),
            *("{M} @ {M}", "{link}.given", "table.value", "bumped(<<{M}>>, {i}, {x})"),
            "select({test}, {M}, {M})",
            *("from_rows([{V}, {V}])", "from_columns([{V}, {vector}])"),
        )

    def test(self):
        return self.pick("s % 2 == 0", "t % 3 == 0", "({x}) % 5 < 2")

    def simple(self):
        return self.pick(
            *("s = s * 3 + {x}", "t += {x}", "A, B = B, A", "u, v = v, u", "reset({i}, {x})"),
            *("{M}[{i}, {i}] = {x}", "{M}[{i}, {i}] += {x}", "{M}[{i}, {i}] -= {x}"),
            *("{V}[{i}] = {x}", "{V}[{i}] += {x}", "{M} = <<{matrix}>>", "{V} = <<{vector}>>"),
            *("{M} += {matrix}", "{P}[{i}].w[{k}] += {x}", "{P}[{i}].count = {x}"),
            *("{P}[{i}] = <<{P}[{i}]>>", "{P}[{i}].w += W({x})", "{P} = <<{P}>>"),
            *("bins.value[{bin}] += {x}", "totals.value[{i}].w += {P}[{i}].w"),
            *("{link}.sums[{i}] += {x}", "{link}.sums += {vector}"),
        )

    def loop(self, depth):
        name = f"i{len(self.loops)}"
        spans = [f"range({self.n})", "range(2)", f"range({self.n - 1}, -1, -3)", "range(s % 3)"]
        span = self.rng.choice([*spans, *(f"range({outer})" for outer in self.loops)])
        turns = self.turns
        self.turns *= 2 if span in spans[1::2] else self.n
        self.loops.append(name)
        lines = self.block(depth + 1)
        self.loops.pop()
        self.turns = turns
        return [f"for {name} in {span}:", *lines]

    def statement(self, depth):
        draw = self.rng.random() if depth < 4 else 1
        if draw < 0.22 and self.turns * self.n < 150:
            return self.loop(depth)
        if draw < 0.3:
            other = ["else:", *self.block(depth + 1)] if self.rng.random() < 0.5 else []
            return [f"if {self.test()}:", *self.block(depth + 1), *other]
        if draw < 0.38 and self.loops:
            return [f"if {self.test()}:", "    " + self.pick("break", "continue")]
        return [self.simple()]

    def block(self, depth, count=None):
        count = count or self.rng.randint(1, 3)
        return ["    " + line for _ in range(count) for line in self.statement(depth)]


class _Int(np.ndarray):
    """An array that compares as a whole, and that `+=` does not change in place."""

    __hash__ = None

    def __eq__(self, other):
        return np.array_equal(self, other)

    def __iadd__(self, other):
        return self + other


def _array(values, *shape):
    return np.array(np.broadcast_to(values, shape), np.int32).view(_Int)


def _items(counts, ws):
    return [SimpleNamespace(count=c, w=_array(w, len(w))) for c, w in zip(counts, ws, strict=True)]


class Case:
    def __init__(self, seed, folder):
        rng = random.Random(seed)
        self.n, self.w = n, w = rng.choice([3, 5, 7, 9, 11, 18]), rng.choice([2, 5, 17])
        statements = "\n".join(_Writer(rng, n, w).block(1, 6))
        self.text = BODY.format(n=n, w=w, statements=statements)
        source = SCHEMA.format(n=n, w=w, bins=BINS, links=LINKS) + re.sub("<<|>>", "", self.text)
        self.module = import_source(folder / f"large_{seed}.py", source)
        self.kernel = self.module.kernel(self.module.body)
        draw = np.random.default_rng(seed).integers
        shapes = {"seed": (), "given": (n, n), "m": (n, n), "v": (n,), "count": (n,), "w": (n, w)}
        self.data = {name: draw(-99, 99, (ROWS, *s), np.int32) for name, s in shapes.items()}
        self.links, self.table = draw(ROWS, size=(ROWS, LINKS)), draw(-9, 9, (n, n), np.int32)

    def fill(self, store: Store):
        module, data = self.module, self.data
        things, rows = module.Things, store.add(module.Things, ROWS)
        for name in ("seed", "given", "m", "v"):
            store[getattr(things, name)] = data[name]
        items = store[things.items].copy()
        items["count"], items["w"] = data["count"], data["w"]
        store[things.items], store[things.links], store[module.table] = (
            items,
            self.links,
            self.table,
        )
        return rows

    def check(self, store: Store):
        module, things = self.module, self.module.Things
        found = {name: store[getattr(things, name)] for name in ("out", "m", "v", "sums")}
        items, totals = store[things.items], store[module.totals]["w"]
        found |= {"count": items["count"], "w": items["w"]}
        found |= {"bins": store[module.bins], "totals": totals}
        for name, expected in self.expected().items():
            assert np.array_equal(found[name], expected), f"{name} differs in\n{self.text}"

    def expected(self):
        n, w, data = self.n, self.w, self.data
        rows = [
            SimpleNamespace(
                **{
                    name: _array(data[name][k], *data[name].shape[1:])
                    for name in ("given", "m", "v")
                },
                seed=data["seed"][k],
                items=_items(data["count"][k], data["w"][k]),
                sums=_array(0, n),
            )
            for k in range(ROWS)
        ]
        for row, links in zip(rows, self.links, strict=True):
            row.links = [rows[k] for k in links]
        bins, totals = _array(0, BINS), _items([0] * n, np.zeros((n, w)))
        names = {
            "copied": copy.deepcopy,
            "Int32": np.int32,
            "M": lambda x: _array(x, n, n),
            "V": lambda x: _array(x, n),
            "W": lambda x: _array(x, w),
            "Item": lambda count, w: SimpleNamespace(count=np.int32(count), w=w),
            "Items": lambda item: [copy.deepcopy(item) for _ in range(n)],
            "row": lambda m, i: m[i].copy(),
            "column": lambda m, j: m[:, j].copy(),
            "from_rows": lambda lines: _array((lines * n)[:n], n, n),
            "from_columns": lambda lines: _array((lines * n)[:n], n, n).T,
            "outer": lambda a, b: a[:, None] * b,
            "dot": lambda a, b: np.int32(np.dot(a, b)),
            "select": lambda test, a, b: a if test else b,
            "bins": SimpleNamespace(value=bins),
            "totals": SimpleNamespace(value=totals),
            "table": SimpleNamespace(value=_array(self.table, n, n)),
        }
        exec(self.text.replace("<<", "copied(").replace(">>", ")"), names)
        with np.errstate(over="ignore"):
            for row in rows:
                names["body"](row)
        found = {name: [getattr(row, name) for row in rows] for name in ("out", "m", "v", "sums")}
        for name in ("count", "w"):
            found[name] = [[getattr(item, name) for item in row.items] for row in rows]
        return found | {"bins": bins, "totals": [item.w for item in totals]}
