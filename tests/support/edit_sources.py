"""Random operations on a graph, as source text."""

import re

SCHEMA = """\
from __future__ import annotations
from relalg import Bool, Field, Relation, Row, View
from relalg import abort, clone, delete, emit, invariant, new, operation, row_id, viewdef

class Nodes(Relation):
    flag: Field[Nodes, Bool]
    {next}

class Links(Relation):
    src: Field[Links, Row[Nodes]]
    dst: Field[Links, Row[Nodes]]

class Pairs(View):
    tail: Field[Pairs, Row[Nodes]]
    head: Field[Pairs, Row[Nodes]]

"""
VIEWS = [
    "p = emit(Pairs); p.tail, p.head = f.src, f.dst",
    "if f.src != f.dst:\n        p = emit(Pairs); p.tail, p.head = f.dst, f.src",
    "for g in Links.src.inverse(f.dst):\n        p = emit(Pairs); p.tail, p.head = f.src, g.dst",
]
RULES = {
    "Links_loopless": "assert r.src != r.dst",
    "Links_single": "assert all(g == r or g.dst != r.dst for g in Links.src.inverse(r.src))",
    "Links_mutual": "assert any(g.dst == r.src for g in Links.src.inverse(r.dst))",
    "Links_ascending": "assert row_id(r.src) < row_id(r.dst)",
    "Links_flagged": "assert r.src.flag or not r.dst.flag",
    "Nodes_few": "assert len(Links.src.inverse(r)) <= 1",
    "Nodes_used": "assert any(True for _ in Links.dst.inverse(r))",
    "Nodes_onward": "assert r.next is None or r.next != r",
    "Pairs_oneway": "assert not any(q.head == r.tail for q in Pairs.tail.inverse(r.head))",
}

# Each is correct under its rules, and is a start for mutations.
CORRECT = {
    "merge": (
        ["Links_loopless"],
        """\
if a == b: abort()
delete(b)
for f in Links.src.inverse(b):
    if f.dst == a: delete(f)
    else: f.src = a
for f in Links.dst.inverse(b):
    if f.src == a: delete(f)
    else: f.dst = a""",
    ),
    "befriend": (
        ["Links_loopless", "Links_single", "Links_mutual"],
        """\
if a == b: abort()
if any(g.dst == b for g in Links.src.inverse(a)): abort()
f = new(Links)
f.src = a
f.dst = b
g = new(Links)
g.src = b
g.dst = a""",
    ),
    "subdivide": (
        ["Links_loopless", "Links_single", "Pairs_oneway"],
        """\
for f in Links.src.inverse(a):
    m = new(Nodes)
    g = clone(f)
    g.src = m
    f.dst = m""",
    ),
    "bypass": (
        ["Links_loopless"],
        """\
n, to = 0, a
for f in Links.src.inverse(a):
    n += 1
    to = f.dst
    delete(f)
if n != 1: abort()
for f in Links.dst.inverse(a):
    if f.src == to: delete(f)
    else: f.dst = to
delete(a)""",
    ),
    "unlink": (
        ["Nodes_onward"],
        """\
if len(Links.src.inverse(a)) > 0: abort()
if any(True for _ in Links.dst.inverse(a)): abort()
for x in Nodes.next.inverse(a):
    if x == a.next: x.next = None
    else: x.next = a.next
delete(a)""",
    ),
    "first": (
        ["Links_loopless", "Nodes_few"],
        """\
if any(True for _ in Links.src.inverse(b)): abort()
for f in Links.dst.inverse(a):
    if f.dst != b:
        f.src = b
        break""",
    ),
}
_SWAPS = {"src": "dst", "dst": "src", "a": "b", "b": "a", "==": "!=", "!=": "==", "any": "all"}
_SWAPS |= {"1": "2", "0": "1", "break": "continue", "abort()": "pass", "delete(f)": "pass"}
_SWAPS |= {"m": "a", "to": "b"}
_WORD = re.compile(r"abort\(\)|delete\(f\)|[=!]=|\w+")


def mutants(body):
    for match in _WORD.finditer(body):
        if match[0] in _SWAPS and not body[match.end() :].startswith(" = "):
            yield body[: match.start()] + _SWAPS[match[0]] + body[match.end() :]
    for line in re.finditer(r"(?m)^ *(\w+\.\w+ = .*|delete.*)$", body):
        yield body[: line.start(1)] + "pass" + body[line.end(1) :]


def definitions(rules, body, view=VIEWS[0], nullable=False):
    """All but the schema, which `with_schema` adds."""
    parts = [f"@viewdef\ndef pairs(f: Row[Links]):\n    {view}"]
    parts *= "Pairs" in body + str(rules)
    parts += [f"@invariant\ndef rule_{x}(r: Row[{x[:5]}]):\n    {RULES[x]}" for x in rules]
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    parts += [f"@operation\ndef edit(a: Row[Nodes], b: Row[Nodes]{' | None' * nullable}):\n{lines}"]
    return "\n\n".join(parts)


def with_schema(source):
    return SCHEMA.format(next="next: Field[Nodes, Row[Nodes] | None]" * ("next" in source)) + source


class Writer:
    """Statements over x (a node), n (a count), ok (a Bool), and m and k (new rows)."""

    def __init__(self, dice):
        self.dice, self.serial = dice, 0
        self.has = {name: dice.random() < 0.3 for name in ("flag", "next", "view", "m", "k")}

    def source(self):
        dice = self.dice
        edits = dice.random() < 0.6
        nodes, links = ["a", "b", "x", "x"] + ["m"] * self.has["m"], ["k"] * self.has["k"]
        lines = ["x, n, ok = a, 0, False", *["m = new(Nodes)"] * self.has["m"]]
        lines += ["k = new(Links)", "k.src, k.dst = a, b"] * self.has["k"]
        for _ in range(dice.randint(1, 2)):
            lines += self.loop(nodes, links, 1, edits)
            lines += self.block(nodes, links, 0, edits) if dice.random() < 0.4 else []
        if not edits:  # it is then proved only if this cannot be reached
            tests = (self.test(nodes, links) for _ in range(dice.randint(2, 3)))
            lines.append(f"if {' and '.join(tests)}: new(Links)")
        allowed = [x for x in RULES if all(self.has[y] for y in ("flag", "next") if y in RULES[x])]
        rules = dice.sample(allowed, dice.choice([0, 1, 1, 2]))
        nullable = dice.random() < 0.15
        return definitions(
            rules,
            "\n".join(["if b is None: b = a"] * nullable + lines),
            dice.choice(VIEWS),
            nullable,
        )

    def node(self, nodes, links):
        return self.dice.choice(nodes + [f"{f}.{end}" for f in links for end in ("src", "dst")])

    def query(self, nodes, links):
        ends = self.dice.sample(["src", "dst"], self.dice.choice([1, 1, 1, 2]))
        return " & ".join(f"Links.{end}.inverse({self.node(nodes, links)})" for end in ends)

    def test(self, nodes, links):
        dice, p, q = self.dice, self.node(nodes, links), self.node(nodes, links)
        sign, query = dice.choice(["==", "!="]), self.query(nodes, links)
        count = f"{dice.choice(['==', '!=', '>', '<'])} {dice.randint(0, 3)}"
        tests = [f"{p} {sign} {q}", f"x {sign} {q}", f"n {count}", f"n {count}", "ok", "not ok"]
        tests += [
            f"{dice.choice(['any', 'all', 'not any'])}(h.dst {sign} {p} for h in {query})"
        ] * 2
        tests += [f"len({query}) {count}", f"row_id({p}) < row_id({q})"]
        tests += [f"{p}.flag", f"not {p}.flag"] * self.has["flag"]
        tests += [f"{p}.next is None", f"{p}.next {sign} {q}"] * self.has["next"]
        return dice.choice(tests)

    def loop(self, nodes, links, depth, edits):
        self.serial += 1
        row, kind = f"r{self.serial}", self.dice.random()
        if self.has["view"] and kind < 0.5:
            head = f"Pairs.{self.dice.choice(['tail', 'head'])}.inverse({self.node(nodes, links)})"
            nodes = [*nodes, f"{row}.tail", f"{row}.head"]
        elif self.has["next"] and kind < 0.7:
            head, nodes = f"Nodes.next.inverse({self.node(nodes, links)})", [*nodes, row, row]
        elif kind > 0.92:
            head = self.dice.choice(["range(2)", "range(n)"])
        else:
            head, links = self.query(nodes, links), [*links, row]
        return [f"for {row} in {head}:", *_indent(self.block(nodes, links, depth, edits))]

    def block(self, nodes, links, depth, edits):
        dice, lines = self.dice, []
        for _ in range(dice.randint(1, 3)):
            kind, p, q = dice.random(), self.node(nodes, links), self.node(nodes, links)
            simple = ["n += 1", "n += 1", f"x = {p}", f"x = {p}", "ok = True", "ok = not ok"]
            if kind < 0.15 and depth == 1:
                lines += self.loop(nodes, links, 2, edits)
            elif kind < 0.35:
                leave = dice.choice(
                    ["abort()", "return", *["break", "break", "continue"] * (depth > 0)]
                )
                before = dice.sample(simple, dice.randint(0, 1))
                lines += [f"if {self.test(nodes, links)}:", *_indent([*before, leave])]
            elif kind < 0.45 and edits:
                self.serial += 1
                row = f"c{self.serial}"
                if links and dice.random() < 0.6:
                    lines += [f"{row} = clone({dice.choice(links)})", f"{row}.dst = {p}"]
                    links = [*links, row]
                else:
                    lines.append(f"{row} = {dice.choice(['new(Nodes)', f'clone({p})'])}")
                    nodes = [*nodes, row, row]
            else:
                if edits and dice.random() < 0.6:
                    simple = [f"delete({p})", f"e = new(Links); e.src, e.dst = {p}, {q}"]
                    simple += [
                        x
                        for f in links
                        for x in (f"delete({f})", f"{f}.src = {p}", f"{f}.dst = {p}")
                    ]
                    simple += [f"{p}.flag = ok", f"{p}.flag = True"] * self.has["flag"]
                    simple += [f"{p}.next = {q}", f"{p}.next = None"] * self.has["next"]
                guard = f"if {self.test(nodes, links)}: " * (dice.random() < 0.4)
                lines.append(guard + dice.choice(simple))
        return lines


def _indent(lines):
    return [f"    {line}" for line in lines]
