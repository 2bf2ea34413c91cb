"""Random kernels, as source text. They never race, fail or run for ever.

Before any statement is written, each field and global is given one role for the whole kernel:
touched on the own row, only read, or only reduced with one operator.
"""

import itertools

from support.expressions import Expressions, Scope
from support.schemas import GRID_NAMES, INTEGERS, REALS, SCALARS, query_name, scalar, vector

REDUCTIONS = {
    "+": (*INTEGERS, *REALS),
    "*": (*INTEGERS, *REALS),
    "minimum": (*INTEGERS, *REALS),
    "maximum": (*INTEGERS, *REALS),
    "&": (*INTEGERS, "Bool"),
    "|": (*INTEGERS, "Bool"),
    "^": (*INTEGERS, "Bool"),
}
_MOST_TRIPS = 2500  # of one statement in one launch; the oracle is slow
_DEEPEST = 3


def kernel_source(rng, schema, table, name, features):
    """A kernel `name(r, n: int, t: float)` over `table`. What it uses is added to `features`."""
    writer = _Writer(rng, schema, table, features)
    head = f"@kernel\ndef {name}(r: Row[{table.name}], n: int, t: float) -> None:"
    return "\n".join([head, *_indented(writer.body())])


def _indented(lines):
    return ["    " + line for line in lines]


def _reducible(member, sign):
    return [
        leaf for leaf in member.kind.leaves if leaf.assignable and leaf.type in REDUCTIONS[sign]
    ]


class _Writer:
    """Each statement's method returns its lines, or None if it has nothing to work on."""

    def __init__(self, rng, schema, table, features):
        self._rng, self._schema, self._table, self._features = rng, schema, table, features
        self._roles = {member: self._role(member) for member in schema.fields + schema.globals}
        self._roles[rng.choice(table.fields[:5])] = "own"
        self._make = Expressions(rng, schema, self._roles, features)
        self._numbers = itertools.count()
        self._left = rng.choice([2, 6, 10, 14])

    def _role(self, member):
        rng, has_keys = self._rng, any(leaf.is_key for leaf in member.kind.leaves)
        if member.table == self._table.name and rng.random() < (0.2 if has_keys else 0.4):
            return "own"
        signs = [sign for sign in ("+", *REDUCTIONS) if _reducible(member, sign)]
        share = 0.35 if member.table else 0.7
        return rng.choice(signs) if signs and not has_keys and rng.random() < share else "read"

    def _name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def body(self):
        rng, scope = self._rng, Scope({"r": self._table.name}, self._table.count)
        # Everything may feed the checksum, so that little of what is computed is dead.
        lines = ["check = row_id(r)"]
        scope.variables["check"] = scalar("Int32")
        while self._left > 0:
            lines += self._statement(scope)
        own = [f for f in self._table.fields[:5] if self._roles[f] == "own"]
        kind = (member := rng.choice(own)).kind
        parts = [self._make.converted("check", "Int32", leaf.type) for leaf in kind.leaves]
        return [*lines, f"r.{member.name} = {kind.template.format(*parts)}"]

    def _block(self, scope):
        lines = [line for _ in range(self._rng.randint(1, 2)) for line in self._statement(scope)]
        if scope.in_loop and self._rng.random() < 0.5:
            lines += self._mix(scope)
        return _indented(lines)

    def _statement(self, scope):
        self._left -= 1
        weights = {
            self._mix: 2,
            self._declare: 1.5,
            self._assign: 1.5,
            self._write: 3,
            self._scatter: 3,
            self._total: 1.5,
            self._locate: 0.4,
            self._leave: 2.5 if scope.in_loop else 0.4,
        }
        if scope.depth < _DEEPEST and self._left > 0:
            weights |= {self._branch: 2, self._follow: 1.5, self._query: 5}
            if 3 * scope.trips < _MOST_TRIPS:
                weights |= {self._while: 1, self._for: 1}
        while True:
            if lines := self._rng.choices(list(weights), list(weights.values()))[0](scope):
                return lines

    def _mix(self, scope):
        """Depends on the order of its turns, as a sum would not."""
        name = self._rng.choice(SCALARS)
        value = self._make.scalar(scope, name)
        value = f"{value} * 4" if name in REALS else value
        return [f"check = check * 31 + Int32({value})"]

    def _declare(self, scope):
        rng, name = self._rng, self._name("x")
        row, table = self._make.row(scope)
        whole = [f for f in self._make.readable(row, table) if not f.kind.leaves[-1].is_key]
        if whole and rng.random() < 0.4:
            kind = (member := rng.choice(whole)).kind
            value = f"{row}.{member.name}"
        else:
            kind = rng.choice([scalar(rng.choice(SCALARS)), vector(3, rng.choice(SCALARS[:-1]))])
            value = self._make.value(scope, kind)
        scope.variables[name] = kind
        return [f"{name} = {value}"]

    def _assign(self, scope):
        choices = [item for item in scope.variables.items() if item[0] != "check"]
        return choices and self._store(scope, *self._rng.choice(choices))

    def _write(self, scope):
        member = self._rng.choice([f for f in self._table.fields if self._roles[f] == "own"])
        lines = self._store(scope, f"r.{member.name}", member.kind)
        if lines:
            self._features.add(f"write {member.kind.family}")
            self._features.update(f"write {x.type}" for x in member.kind.leaves if not x.is_key)
        return lines

    def _store(self, scope, place, kind):
        rng, leaf = self._rng, self._rng.choice(kind.leaves)
        if not leaf.assignable or rng.random() < 0.4:
            value = self._make.value(scope, kind)
            return value and [f"{place} = {value}"]
        value = self._make.leaf(scope, leaf, 2)
        sign = rng.choice(["=", "+=", "-="]) if leaf.type in REDUCTIONS["+"] else "="
        return value and [f"{place}{self._make.component(scope, kind, leaf)} {sign} {value}"]

    def _scatter(self, scope):
        row, table = self._make.row(scope)
        choices = [f for f in self._schema.tables[table].fields if self._roles[f] in REDUCTIONS]
        if not choices:
            return None
        member, name = self._rng.choice(choices), self._name("k")
        if row != "r":
            self._features.add(f"scatter {self._roles[member]}")
        return [f"{name} = {row}", self._reduce(scope, f"{name}.{member.name}", member)]

    def _total(self, scope):
        choices = [g for g in self._schema.globals if self._roles[g] in REDUCTIONS]
        if not choices:
            return None
        member = self._rng.choice(choices)
        self._features.add(f"global {self._roles[member]}")
        return [self._reduce(scope, f"{member.name}.value", member)]

    def _reduce(self, scope, place, member):
        rng, sign, kind = self._rng, self._roles[member], member.kind
        leaf = rng.choice(_reducible(member, sign))
        if kind.family == "vector" and sign not in "&|^" and rng.random() < 0.6:
            value = kind.template.format(*(self._term(scope, sign, x.type) for x in kind.leaves))
        else:
            place, value = place + leaf.path, self._term(scope, sign, leaf.type)
        if sign.isalpha():
            return f"{place} = {sign}({', '.join(rng.sample([place, value], 2))})"
        forms = [f"{place} {sign}= {value}", f"{place} = {value} {sign} {place}"]
        return rng.choice(forms + [f"{place} -= {value}"] * (sign == "+"))

    def _term(self, scope, sign, name):
        """Products must neither round nor all end at zero."""
        if sign == "*" and name in REALS:
            return f"({name}(-1) if {self._make.scalar(scope, 'Bool', 1)} else {name}(1))"
        value = self._make.scalar(scope, name, 1)
        return f"({value} | 1)" if sign == "*" else value

    def _locate(self, scope):
        name, grid = self._name("k"), self._rng.choice(GRID_NAMES)
        line = f"{name} = {self._make.locate(scope, grid)}"
        scope.rows[name] = grid
        return [line]

    def _leave(self, scope):
        word = self._rng.choice(["break", "continue"] * 2 * scope.in_loop + ["return"])
        self._features.add(f"{word} in a query" if scope.in_query else word)
        return [f"if {self._make.index(scope, 3)} == 1:", f"    {word}"]

    def _branch(self, scope):
        self._features.add("nested branch" if scope.depth else "branch")
        lines = []
        for word in self._rng.choice([["if"], ["if", "else"], ["if", "elif", "else"]]):
            test = "" if word == "else" else " " + self._make.scalar(scope, "Bool")
            lines += [f"{word}{test}:", *self._block(scope.inner())]
        return lines

    def _follow(self, scope):
        keys = self._make.keys(*self._make.row(scope), nullable=True)
        if not keys:
            return None
        self._features.add("nullable key followed")
        (key, table), name = self._rng.choice(keys), self._name("k")
        test = self._rng.choice([name, f"{name} is not None"])
        inner = scope.inner(rows=scope.rows | {name: table})
        return [f"{name} = {key}", f"if {test}:", *self._block(inner)]

    def _counted(self, scope, name):
        counters = (*scope.counters, name)
        return scope.inner(counters=counters, trips=3 * scope.trips, in_loop=True, in_query=False)

    def _while(self, scope):
        self._features.add("while")
        name, walker = self._name("i"), self._name("k")
        row, table = self._make.row(scope)
        before = [f"{name} = Int32(0)"]
        head = [f"while {name} < {self._make.index(scope, 5)}:", f"    {name} += 1"]
        steps = [k for k, to in self._make.keys(walker, table, nullable=False) if to == table]
        if steps:
            self._features.add("key carried round a loop")
            before.append(f"{walker} = {row}")
            head.append(f"    {walker} = {self._rng.choice(steps)}")
            scope.rows[walker] = table
        return [*before, *head, *self._block(self._counted(scope, name))]

    def _for(self, scope):
        name, fixed = self._name("i"), self._rng.random() < 0.3
        self._features.add("fixed range" if fixed else "dynamic range")
        stop = 2 if fixed else self._make.index(scope, 5)
        return [f"for {name} in range({stop}):", *self._block(self._counted(scope, name))]

    def _query(self, scope):
        rng, tables = self._rng, self._schema.tables
        own = not scope.in_query and rng.random() < 0.6
        row, table = ("r", self._table.name) if own else self._make.row(scope)
        choices = self._inverses(row, table)
        if not choices:
            return None
        member, rows = rng.choice(choices)
        referrers = tables[member.table].count * len(member.kind.leaves)
        degree = referrers / max(tables[table].count, 1)
        # Another row is likely to be a hub, since hubs are what most keys lead to.
        trips = scope.trips * max(degree, 1, 0 if row == "r" else referrers / 8)
        if trips > _MOST_TRIPS:
            return None
        self._features.add(f"query on a {member.kind.family}")
        self._features.add("query on the own row" if row == "r" else "query on another row")
        if scope.in_query:
            self._features.add("nested query")
        if rng.random() < 0.2:
            second = self._inverses(*self._make.row(scope))
            if second := [text for other, text in second if other.table == member.table]:
                self._features.add("intersected query")
                rows += f" & {rng.choice(second)}"
        name = self._name("q")
        known = scope.rows | {name: member.table}
        inner = scope.inner(rows=known, trips=trips, in_loop=True, in_query=True)
        return [f"for {name} in {rows}:", *self._block(inner)]

    def _inverses(self, row, table):
        found = []
        for member in self._schema.fields:
            for leaf in member.kind.leaves:
                if leaf.type == table and self._roles[member] == "read":
                    whole = member.kind.family != "struct" and self._rng.random() < 0.6
                    inverse = f"{member.table}.{member.name}.inverse({row})"
                    found.append(
                        (member, inverse if whole else f"{row}.{query_name(member, leaf)}")
                    )
        return found
