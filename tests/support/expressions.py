"""Random expressions whose values are the same on every device, to the bit.

Integers wrap, so any arithmetic on them is exact. Every float expression is *tame*: a multiple of
1/4 of size 33 at most. Products of two tame values, and sums of a hundred thousand, are exact in
single precision, so neither a fused multiply-add nor the order of a reduction can show.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from support.schemas import GRID_NAMES, INTEGERS, REALS, SCALARS, Kind, matrix, vector

PRELUDE = '''\
def tame(x):
    """Wraps, where clamping would soon make all values alike."""
    return type(x)(Int8(Int32(x * 4))) * 0.25'''


@dataclass(frozen=True)
class Scope:
    """What one block can name, and how often it runs in a launch, roughly."""

    rows: dict[str, str]  # a name, and its table
    trips: float
    variables: dict[str, Kind] = field(default_factory=dict)
    counters: tuple[str, ...] = ()
    in_loop: bool = False
    in_query: bool = False
    depth: int = 0

    def inner(self, **changes):
        copies = {"rows": dict(self.rows), "variables": dict(self.variables)}
        return replace(self, **copies | {"depth": self.depth + 1} | changes)


class Expressions:
    """`roles` says of each field and global: "own", "read", or the reduction that it takes."""

    def __init__(self, rng, schema, roles, features):
        self._rng, self._schema, self._roles, self._features = rng, schema, roles, features

    def readable(self, row, table):
        allowed = ("read", "own") if row == "r" else ("read",)
        return [f for f in self._schema.tables[table].fields if self._roles[f] in allowed]

    def keys(self, row, table, *, nullable):
        return [
            (f"{row}.{member.name}{leaf.path}", leaf.type)
            for member in self.readable(row, table)
            for leaf in member.kind.leaves
            if leaf.is_key and leaf.nullable == nullable
        ]

    def row(self, scope):
        """An expression for some row, and its table."""
        rng, followed = self._rng, 0
        names = list(scope.rows)
        row = names[-1] if rng.random() < 0.5 else rng.choice(names)
        table = scope.rows[row]
        for _ in range(rng.choice([0, 0, 1, 1, 1, 2, 3])):
            keys = self.keys(row, table, nullable=False)
            if self._schema.tables[table].periodic and (not keys or rng.random() < 0.8):
                row, table = self._neighbour(scope, row, table)
            elif keys:
                row, table = rng.choice(keys)
                followed += 1
        if followed:
            self._features.add("gather" if followed == 1 else "gather through several keys")
        return row, table

    def row_of(self, scope, wanted):
        """An expression for a row of one table, or None if none is in reach."""
        if self._schema.tables[wanted].periodic and self._rng.random() < 0.5:
            return self.locate(scope, wanted)
        tries = (self.row(scope) for _ in range(12))
        return next((row for row, table in tries if table == wanted), None)

    def locate(self, scope, grid):
        self._features.add("locate")
        axes = self._schema.tables[grid].shape
        parts = [self._small(scope, 3 * size) + f" - {size}" for size in axes]
        return f"locate({grid}, Vec({', '.join(parts)}))"

    def _neighbour(self, scope, cell, table):
        rng, grid = self._rng, self._schema.tables[table]
        if rng.random() < 0.2:
            self._features.add("affine")
            other = self._schema.tables[rng.choice(GRID_NAMES)]
            a = [[rng.choice([0, 0, 0, 0, 1, 2, -1]) for _ in grid.shape] for _ in other.shape]
            if rng.random() < 0.6:  # lines that map to lines take a path of their own
                for line in a:
                    line[-1] = int(line is a[-1])
            b = [rng.randint(-2, 2) for _ in other.shape]
            return f"affine({other.name}, {a}, {b}, {cell})", other.name
        offsets = [str(rng.choice([0, 0, 1, -1, 1, -1, 2, -3, 17, -40])) for _ in grid.shape]
        if rng.random() < 0.25:
            self._features.add("dynamic offset")
            varying = self._small(scope, 5) + " - 2"
            offsets[rng.randrange(len(offsets))] = rng.choice(["n", "-n", varying])
        self._features.add(f"offset in {len(offsets)}D")
        self._features.update("periodic axis" if p else "clamped axis" for p in grid.periodic)
        return f"{cell}({', '.join(offsets)})", table

    def _small(self, scope, limit):
        """From 0 up to `limit`, and built without new rows so that recursion ends."""
        name = self._rng.choice(list(scope.rows))
        extra = "".join(f" + Int32({counter})" for counter in scope.counters[-1:])
        return f"(row_id({name}) * {self._rng.choice([1, 3, 7, 11])}{extra}) % {limit}"

    def index(self, scope, limit):
        return f"{self.scalar(scope, 'Int32', 0)} % {limit}"

    def component(self, scope, kind, leaf):
        """A leaf's path, or now and then one that picks a component at run time."""
        if kind.shape and self._rng.random() < 0.25:
            self._features.add("dynamic index")
            return f"[{', '.join(self._small(scope, size) for size in kind.shape)}]"
        return leaf.path

    def _atom(self, scope):
        """Something that is read, and its type."""
        rng, chance = self._rng, self._rng.random()
        if chance < 0.06:
            self._features.add("parameter")
            return rng.choice([("Int32(n)", "Int32"), ("Float32(t)", "Float32")])
        if chance < 0.12 and scope.counters:
            return f"Int32({rng.choice(scope.counters)})", "Int32"
        row, table = self.row(scope)
        choices = [(f"{row}.{f.name}", f.kind) for f in self.readable(row, table)]
        if chance < 0.2:
            readable = [g for g in self._schema.globals if self._roles[g] == "read"]
            choices = [(f"{g.name}.value", g.kind) for g in readable]
            self._features.update(["global read"] * bool(choices))
        elif chance < 0.45 and scope.variables:
            choices = list(scope.variables.items())
        leaves = [(*c, leaf) for c in choices for leaf in c[1].leaves if not leaf.is_key]
        if leaves and chance < 0.92:
            text, kind, leaf = rng.choice(leaves)
            self._features.update([f"read {kind.family}", f"read {leaf.type}"])
            text += self.component(scope, kind, leaf)
            return (f"tame({text})" if leaf.type in REALS else text), leaf.type
        if self._schema.tables[table].periodic and rng.random() < 0.6:
            function = rng.choice(["index", "index", "grid_size"])
            self._features.add(function)
            axis = rng.randrange(len(self._schema.tables[table].shape))
            return f"{function}({row})[{axis}]", "Int32"
        self._features.add("row_id")
        return f"row_id({row})", "Int32"

    def converted(self, text, source, target):
        if source == target:
            return text
        if target == "Bool":
            return f"(Int32({text}) % 3 != 0)"
        if target in REALS and source in INTEGERS:
            return f"({target}(Int8({text})) * 0.25)"
        return f"{target}({text})"

    def scalar(self, scope, name, depth=2):
        rng = self._rng
        if depth <= 0 or rng.random() < 0.2:
            return self.converted(*self._atom(scope), name)
        if name == "Bool":
            return self._test(scope, depth)
        a, b, c = (self.scalar(scope, name, depth - 1 - i) for i in range(3))
        if rng.random() < 0.12:
            self._features.add("conditional expression")
            return f"({a} if {self._test(scope, 1)} else {b})"
        if rng.random() < 0.08:
            return self._product(scope, name)
        shared = [f"minimum({a}, {b})", f"max({a}, {b})", f"abs({a})", f"(-{a})"]
        if name in REALS:
            forms = [f"{a} * {b} + {c}", f"{a} - {b}", f"{a} + {b}", f"sqrt(abs({a}))"]
            forms += [f"{a} {sign} (abs({b}) + 1)" for sign in ("/", "%", "//")]
            return rng.choice([*(f"tame({form})" for form in forms), f"floor({a})", *shared])
        limits = np.iinfo(name.lower())
        literal = rng.choice([1, 2, 7, 100, limits.max, limits.min + 3])
        forms = [f"({a} {sign} {b})" for sign in "++--*^&|"]
        forms += [f"({a} {sign} ({b} | 1))" for sign in ("//", "%")]
        forms += [f"({a} {sign} ({b} & 7))" for sign in ("<<", ">>")]
        forms += [f"({a} {sign} {literal})" for sign in ("+", "*", "//", "%")]
        return rng.choice([*forms, f"(~{a})", *shared])

    def _product(self, scope, name):
        self._features.add("linear algebra")
        a, b = (self.value(scope, vector(2, name), 0) for _ in range(2))
        m = self.value(scope, matrix(2, 2, name), 0)
        text = self._rng.choice([f"dot({a}, {b})", f"({m} @ {a}).y", f"trace(outer({a}, {b}).T)"])
        return f"tame({text})" if name in REALS else text

    def _test(self, scope, depth):
        rng, chance = self._rng, self._rng.random()
        if chance < 0.3 and depth > 1:
            self._features.add("short circuit")
            a, b = self._test(scope, depth - 1), self._test(scope, depth - 1)
            return rng.choice([f"({a} and {b})", f"({a} or {b})", f"(not {a} or {b})"])
        if chance < 0.4:
            row, table = self.row(scope)
            if nullable := self.keys(row, table, nullable=True):
                return f"({rng.choice(nullable)[0]} is None)"
            if other := self.row_of(scope, table):
                self._features.add("keys compared")
                return f"({row} {rng.choice(['==', '!='])} {other})"
        if chance < 0.6:
            return self.scalar(scope, "Bool", 0)
        name = rng.choice(SCALARS[:-1])
        a, b = self.scalar(scope, name, depth - 1), self.scalar(scope, name, 0)
        return f"({a} {rng.choice(['<', '<=', '>', '>=', '!='])} {b})"

    def leaf(self, scope, leaf, depth):
        """None if the leaf is a key for which no row is in reach."""
        if not leaf.is_key:
            return self.scalar(scope, leaf.type, depth)
        row = self.row_of(scope, leaf.type)
        if leaf.nullable:
            return f"({row} if {self._test(scope, 1)} else None)" if row else "None"
        return row

    def value(self, scope, kind, depth=2):
        depth = depth if len(kind.leaves) == 1 else min(depth, int(len(kind.leaves) < 4))
        parts = [self.leaf(scope, leaf, depth) for leaf in kind.leaves]
        return None if None in parts else kind.template.format(*parts)
