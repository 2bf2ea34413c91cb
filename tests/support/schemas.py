"""Random schemas: plain descriptions of tables, fields and globals, and their source text."""

import itertools
import math
from dataclasses import dataclass, field

INTEGERS = tuple(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
GRID_NAMES = ("Line", "Plane", "Space")
REALS = ("Float32", "Float64")
SCALARS = (*INTEGERS, *REALS, "Bool")


@dataclass(frozen=True)
class Leaf:
    """One scalar or key of a value. `type` names a scalar or a table."""

    path: str
    type: str
    nullable: bool = False
    assignable: bool = True

    @property
    def is_key(self):
        return self.type not in SCALARS


@dataclass(frozen=True)
class Kind:
    """A type of value. `template` builds one from an expression for each leaf."""

    family: str
    annotation: str
    template: str
    leaves: tuple[Leaf, ...]
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Member:
    """A field, or a global if it has no table."""

    table: str | None
    name: str
    kind: Kind


@dataclass
class Table:
    name: str
    shape: tuple[int, ...]
    periodic: tuple[bool, ...] = ()
    fields: list[Member] = field(default_factory=list)

    @property
    def count(self):
        return math.prod(self.shape)


def scalar(name):
    return Kind("scalar", name, "{}", (Leaf("", name),))


def key(table, *, nullable=False):
    annotation = f"Row[{table}]" + " | None" * nullable
    return Kind(
        "nullable key" if nullable else "key", annotation, "{}", (Leaf("", table, nullable),)
    )


def vector(size, name):
    annotation = f"Vec{size}[{name}]"
    leaves = tuple(Leaf(f".{axis}", name) for axis in "xyzw"[:size])
    return Kind("vector", annotation, f"{annotation}({', '.join(['{}'] * size)})", leaves, (size,))


def matrix(rows, columns, name):
    annotation = f"Mat[Literal[{rows}], Literal[{columns}], {name}]"
    cells = itertools.product(range(rows), range(columns))
    template = f"{annotation}({', '.join([str(['{}'] * columns)] * rows)})".replace("'", "")
    leaves = tuple(Leaf(f"[{i}, {j}]", name) for i, j in cells)
    return Kind("matrix", annotation, template, leaves, (rows, columns))


def tuple_of(*parts):
    leaves = tuple(
        Leaf(f"[{i}]{leaf.path}", leaf.type, leaf.nullable, assignable=False)
        for i, part in enumerate(parts)
        for leaf in part.leaves
    )
    return Kind(
        "tuple of keys" if leaves[0].is_key else "tuple",
        f"tuple[{', '.join(part.annotation for part in parts)}]",
        f"({', '.join(part.template for part in parts)})",
        leaves,
    )


class Schema:
    """Three relations and three grids. Only nullable keys lead to Items, so it may be empty."""

    def __init__(self, rng):
        self._rng = rng
        self._structs = []
        nodes = rng.choice([0, 1, 3, 15, 16, 17, 33, 47, 64, 71, 83, 90, 275])
        links = rng.choice([0, 1, 31, 65, 97, 130, 161, 203, 320]) if nodes else 0
        items = rng.choice([0, 1, 5, 18, 49, 81]) if nodes else 0
        plane = rng.choice([(1, 1), (1, 37), (7, 1), (2, 16), (3, 50), (5, 19), (2, 131), (4, 33)])
        space = rng.choice([(1, 1, 1), (2, 3, 5), (3, 2, 17), (1, 2, 129), (4, 3, 1), (2, 2, 36)])
        line = rng.choice([(1,), (2,), (7,), (16,), (45,), (128,), (147,)])
        tables = [
            Table("Nodes", (nodes,)),
            Table("Links", (links,)),
            Table("Items", (items,)),
            Table("Plane", plane, tuple(rng.random() < 0.5 for _ in plane)),
            Table("Space", space, tuple(rng.random() < 0.5 for _ in space)),
            Table("Line", line, (rng.random() < 0.5,)),
        ]
        self.tables = {table.name: table for table in tables}
        for table in tables:
            kinds = [self._value() for _ in range(4)]
            keys = self._keys(table.name)
            # Two fields of one kind can be swapped and copied.
            kinds += [kinds[0], *keys, keys[0]]
            table.fields = [Member(table.name, f"f{i}", kind) for i, kind in enumerate(kinds)]
        self.globals = [Member(None, f"g{i}", self._plain()) for i in range(5)]

    @property
    def fields(self):
        return [member for table in self.tables.values() for member in table.fields]

    def _plain(self):
        rng = self._rng
        number = rng.choice(REALS if rng.random() < 0.5 else INTEGERS)
        return rng.choices(
            [
                scalar(number),
                scalar("Bool"),
                vector(rng.randint(2, 4), number),
                matrix(rng.randint(2, 3), rng.randint(2, 3), number),
            ],
            [5, 1, 4, 1],
        )[0]

    def _value(self):
        rng = self._rng
        if rng.random() < 0.7:
            return self._plain()
        parts = [scalar(rng.choice(SCALARS)) for _ in range(rng.randint(1, 3))] + [self._plain()]
        rng.shuffle(parts)
        return self._struct(*parts) if rng.random() < 0.7 else tuple_of(*parts)

    def _struct(self, *parts):
        name = f"Record{len(self._structs)}"
        lines = [f"    m{i}: {part.annotation}" for i, part in enumerate(parts)]
        self._structs.append("\n".join([f"class {name}(Struct):", *lines]))
        leaves = tuple(
            Leaf(f".m{i}{leaf.path}", leaf.type, leaf.nullable)
            for i, part in enumerate(parts)
            for leaf in part.leaves
        )
        return Kind("struct", name, f"{name}({', '.join(p.template for p in parts)})", leaves)

    def _keys(self, table):
        rng, node, maybe_node = self._rng, key("Nodes"), key("Nodes", nullable=True)
        if table == "Nodes":
            return [node, key("Items", nullable=True), key(rng.choice(GRID_NAMES))]
        if table == "Links":
            return [node, rng.choice([node, maybe_node]), key("Items", nullable=True)]
        if table == "Items":
            corners = tuple_of(*[rng.choice([node, node, maybe_node])] * rng.randint(2, 4))
            return [corners, self._struct(scalar(rng.choice(SCALARS)), node), key("Plane")]
        return [rng.choice([maybe_node, *map(key, GRID_NAMES)])]

    def source(self):
        blocks = list(self._structs)
        for table in self.tables.values():
            base = f"Grid{len(table.shape)}, periodic={table.periodic}"
            lines = [f"class {table.name}({base if table.periodic else 'Relation'}):"]
            lines += [f"    {f.name}: Field[{f.table}, {f.kind.annotation}]" for f in table.fields]
            for member in self.fields:
                for leaf in member.kind.leaves:
                    if leaf.type == table.name:
                        lines.append(
                            f"    {query_name(member, leaf)}: Query[{table.name}, {member.table}]"
                            f" = Query(lambda x: x.{member.name}{leaf.path})"
                        )
            blocks.append("\n".join(lines))
        blocks.append("\n".join(f"{g.name} = Global({g.kind.annotation})" for g in self.globals))
        return "\n\n\n".join(blocks)


def query_name(member, leaf):
    return f"{member.table.lower()}_{member.name}_{member.kind.leaves.index(leaf)}"
