"""Random sweeps on random meshes and grids, and the same text run row by row in plain Python."""

import numpy as np

from relalg.typed.fields import fields_of

# All values are whole numbers below 251, so that every device computes them exactly.
SHAPES = {"a": (), "f": (), "b": (), "v": (3,), "d": (2,), "w": (20,)}
_FIELDS = """\
    a: Field[{0}, Int32]
    f: Field[{0}, Float32]
    b: Field[{0}, UInt8]
    v: Field[{0}, Vec3i]
    d: Field[{0}, Vec2d]
    w: Field[{0}, Vec[Literal[20], Int32]]
"""
_CASTS = {"f": "Float32", "b": "UInt8", "d": "Float64"}
_HEAD = """\
from __future__ import annotations
from typing import Literal
from relalg import *
total = Global(Int32)
"""
MESH = f"""{_HEAD}
class Nodes(Relation):
{_FIELDS.format("Nodes")}
    peer: Field[Nodes, Row[Nodes] | None]
    out: Query[Nodes, Links] = Query(lambda link: link.tail)
    faces: Query[Nodes, Faces] = Query(lambda face: face.corners)
class Links(Relation):
{_FIELDS.format("Links")}
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]
class Faces(Relation):
{_FIELDS.format("Faces")}
    corners: Field[Faces, tuple[Row[Nodes], Row[Nodes], Row[Nodes]]]
"""


def grid_schema(periodic):
    return f"{_HEAD}class Cells(Grid{len(periodic)}, {periodic=}):\n{_FIELDS.format('Cells')}"


class Writer:
    """Writes the function `step`. A scope has the rows in reach, each with its table's name."""

    def __init__(self, rng, table, offsets=()):
        self._rng, self._names = rng, 0
        self._fields = rng.sample(list(SHAPES), rng.randint(1, 3))
        self._writes_own_only = rng.random() < 0.35
        scope = self._around("r", table) + [(f"r{offset}", table) for offset in offsets]
        lines = ["x = Int32(1)", *self._block(scope, 2), *self._store(scope)]
        lines += ["total.value += x"] * (rng.random() < 0.3)
        self.text = "\n    ".join(["def step(r):", *lines]) + "\n"

    def _around(self, row, table):
        if table == "Links":
            return [(row, table), (f"{row}.tail", "Nodes"), (f"{row}.head", "Nodes")]
        corners = [(f"{row}.corners[{i}]", "Nodes") for i in range(3) if table == "Faces"]
        return [(row, table), *corners]

    def _place(self, row):
        name = self._rng.choice(self._fields)
        if not SHAPES[name]:
            return name, f"{row}.{name}"
        (size,) = SHAPES[name]
        return name, f"{row}.{name}[{self._rng.choice([f'x % {size}', *range(min(size, 3))])}]"

    def _value(self, scope):
        terms = (self._place(self._rng.choice(scope)[0])[1] for _ in range(self._rng.randint(1, 3)))
        return f"({' + '.join(f'{i + 2} * Int32({x})' for i, x in enumerate(terms))} + x) % 251"

    def _store(self, scope):
        rng = self._rng
        (p, _), (q, _) = scope[0] if self._writes_own_only else rng.choice(scope), rng.choice(scope)
        name, place = self._place(p)
        if name in "vw" and rng.random() < 0.5:
            return [f"{p}.{name} = ({p}.{name} + 2 * {q}.{name} + x) % 251"]
        if name == "a" and rng.random() < 0.5:
            return [f"{p}.a += x", f"{p}.a %= 251"]
        if rng.random() < 0.2:
            return [f"{place} = {q}{place.removeprefix(p)}"]
        return [f"{place} = {_CASTS.get(name, 'Int32')}({self._value(scope)})"]

    def _block(self, scope, depth):
        return [line for _ in range(self._rng.randint(1, 3)) for line in self._step(scope, depth)]

    def _step(self, scope, depth):
        rng, self._names = self._rng, self._names + 1
        name, nodes = f"n{self._names}", [row for row, table in scope if table == "Nodes"]
        kinds = ["load", "store", "store", *["if", "range"] * bool(depth)]
        kind = rng.choice(kinds + ["query", "query", "peer"] * bool(depth and nodes))
        if kind in ("load", "store"):
            return self._store(scope) if kind == "store" else [f"x = {self._value(scope)}"]
        if kind == "query":
            query, table = rng.choice([("out", "Links"), ("faces", "Faces")])
            head, depth = [f"for {name} in {rng.choice(nodes)}.{query}:"], 1
            scope = scope + self._around(name, table)
        elif kind == "peer":
            head = [f"{name} = {rng.choice(nodes)}.peer", f"if {name} is not None:"]
            scope = [*scope, (name, "Nodes")]
        else:
            head = ["if x % 3:" if kind == "if" else f"for _ in range({rng.choice([2, 'x % 3'])}):"]
        return head + [f"    {line}" for line in self._block(scope, depth - 1)]


def random_keys(rng, nodes, links, faces):
    """With self-loops, repeated corners, and sometimes a hub."""
    draw, hub = np.random.default_rng(rng.randrange(999)), rng.choice([0, 0, 0.4])

    def keys(*shape):
        found = draw.integers(0, nodes, shape)
        return np.where(draw.random(shape) < hub, 0, found)

    tail, corners = keys(links), keys(faces, 3)
    corners[::4, 2] = corners[::4, 0]
    head = np.where(draw.random(links) < 0.2, tail, keys(links))
    peer = np.where(draw.random(nodes) < 0.3, -1, keys(nodes))
    peer[::5] = np.arange(nodes)[::5]
    return {"tail": tail, "head": head, "corners": corners, "peer": peer}


class Model:
    """Plain Python objects for the rows of some tables, over NumPy arrays."""

    def __init__(self, store, relations, seed):
        self._store, self._draw = store, np.random.default_rng(seed)
        self.values, self.rows, self.value = {}, {}, 0
        for relation in relations:
            count = len(store.all(relation))
            members = {name: self._member(relation, name, count) for name in SHAPES}
            cls = type(relation.__name__, (), members)
            self.rows[relation.__name__] = rows = [cls() for _ in range(count)]
            for i, row in enumerate(rows):
                row.id = i

    def _member(self, relation, name, count):
        field = getattr(relation, name)
        values = self.values[field] = self._draw.integers(0, 251, (count, *SHAPES[name]))
        self._store[field] = values.reshape(self._store[field].shape)
        return property(lambda row: values[row.id], lambda row, x: values.__setitem__(row.id, x))

    def link(self, module, keys):
        for relation in module.Nodes, module.Links, module.Faces:
            for name in keys.keys() & vars(relation).keys():
                self._store[getattr(relation, name)] = keys[name]
        nodes, links, faces = (self.rows[name] for name in ("Nodes", "Links", "Faces"))
        for node, peer in zip(nodes, keys["peer"], strict=True):
            node.peer, node.out, node.faces = None if peer < 0 else nodes[peer], [], []
        for link, tail, head in zip(links, keys["tail"], keys["head"], strict=True):
            link.tail, link.head = nodes[tail], nodes[head]
            link.tail.out.append(link)
        for face, corners in zip(faces, keys["corners"], strict=True):
            face.corners = [nodes[i] for i in corners]
            for node in set(face.corners):
                node.faces.append(face)

    def lay_out(self, shape, periodic):
        cells = self.rows["Cells"]

        def neighbour(cell, *offset):
            at = np.add(np.unravel_index(cell.id, shape), offset)
            modes = ["wrap" if wraps else "clip" for wraps in periodic]
            return cells[np.ravel_multi_index(at, shape, modes)]

        type(cells[0]).__call__ = neighbour

    def run(self, text, table, order):
        names = dict.fromkeys(["Int32", *_CASTS.values()], int) | {"total": self}
        exec(text, names)
        for i in order:
            names["step"](self.rows[table][i])

    def differences(self):
        found = {x: self._store[x].reshape(values.shape) for x, values in self.values.items()}
        return [x for x, values in self.values.items() if not np.array_equal(found[x], values)]


def fields(*relations):
    return {relation: fields_of(relation) for relation in relations}
