"""Relations, fields, queries and globals."""

from __future__ import annotations

from typing import Any, Generic

import pytest
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Query,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Struct,
    field,
    kernel,
    row_id,
    stored,
)

S = TypeVar("S", default=Float32)


class Tree(Relation):
    parent: Field[Tree, Row[Tree] | None]
    size: Field[Tree, Int32]
    children: Query[Tree, Tree] = Query(lambda t: t.parent)

    @property
    def is_root(self):
        return self.parent is None


class Oak(Tree):
    pass


class Elm(Tree):
    pass


class Points(Relation, Generic[S]):
    @field
    def x(self) -> S:
        return stored()


class Ends(Struct):
    first: Row[Nodes]
    rest: tuple[Row[Nodes] | None, Row[Nodes] | None]


class Nodes(Relation):
    digits: Field[Nodes, Int32]
    paths: Query[Nodes, Paths] = Query(lambda p: p.ends)
    starts: Query[Nodes, Paths] = Query(lambda p: p.ends.first)


class Paths(Relation):
    ends: Field[Paths, Ends]


def test_sibling_subclasses_have_their_own_fields_keys_and_queries(store):
    @kernel
    def count(t: Row[Tree]):
        t.size = 10 * t.is_root + sum(1 for _ in t.children)

    oaks, elms = store.add(Oak, 3), store.add(Elm, 2)
    store[Oak.parent], store[Elm.parent] = [-1, 0, 0], [1, -1]
    count(oaks)
    count(elms)
    assert (store[Oak.size].tolist(), store[Elm.size].tolist()) == ([12, 0, 0], [0, 11])
    assert list(elms[1].children) == [elms[0]]
    with pytest.raises(SchemaError, match="subclass"):
        store.add(Tree)


def test_a_field_from_outside_is_one_field_under_every_name(store):
    class Base(Relation):
        pass

    Base.mass, charge = Field(Base, Float32), Field(Base, Float32)

    class Sub(Base):
        q = charge

    @kernel
    def fill(row):
        Base.mass[row], charge[row] = 1, 2

    fill(store.add(Sub, 1))
    assert [store[f].item() for f in (Sub.mass, Base.mass, Sub.q, charge)] == [1, 1, 2, 2]


def test_queries_see_keys_in_structs_and_follow_changes(store):
    @kernel
    def note(n: Row[Nodes]):
        n.digits = 0
        for p in n.paths:
            n.digits = 10 * n.digits + row_id(p) + 1

    @kernel
    def cut(p: Row[Paths]):
        p.ends.rest = None, None

    nodes, paths = store.add(Nodes, 3), store.add(Paths, 3)
    store[Paths.ends] = [(1, (1, 1)), (0, (None, 1)), (1, (0, None))]
    note(nodes)
    assert store[Nodes.digits].tolist() == [23, 123, 0]
    assert list(Paths.ends.inverse(nodes[0]) & nodes[1].starts) == [paths[2]]
    cut(paths)
    note(nodes)
    assert store[Nodes.digits].tolist() == [2, 13, 0]


def test_a_key_that_was_never_set_is_a_data_error(store):
    @kernel
    def follow(p: Row[Paths]):
        p.ends.first.digits += 1

    store.add(Nodes, 1)
    with pytest.raises(DataError, match="never"):
        follow(store.add(Paths, 1))


def test_awkward_names_stay_names(store):
    class Odd(Relation):
        float: Field[Odd, Float32]
        größe: Field[Odd, Float32]
        __x: Field[Odd, Float32]

        def hidden(self):
            return self.__x

    @kernel
    def fill(o):
        o.größe = o.float + o.__x + o.hidden()

    rows = store.add(Odd, 1)
    store[Odd.float], store[Odd.__x] = 1, 2
    fill(rows)
    assert store[Odd.größe].tolist() == [5]


def test_a_row_shows_only_its_schema():
    row = Store("python").add(Oak, 1)[0]
    assert [n for n in dir(row) if not n.startswith("__")] == [
        "children",
        "is_root",
        "parent",
        "size",
    ]


def test_type_arguments_are_never_dropped():
    with pytest.raises(SchemaError, match="Declare one"):
        Store("python").add(Points[Float64])
    assert Field(Points[Any], Float32).relation is Points


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ("Float32", "declare a field as"),
        ("Field[Nodes, Float32]", "field of Nodes"),
        ("Field[Any, float]", "Float32 or Float64"),
        ("Field[Any, Float32 | None]", "may be a union"),
        ("Field[Any, tuple[Float32, ...]]", "cannot be stored"),
        ("Query[Any, Paths]", "with its key"),
    ],
)
def test_a_bad_annotation_shows_when_the_table_is_added(annotation, message):
    bad = type("Bad", (Relation,), {"__annotations__": {"x": annotation}, "__module__": __name__})
    with pytest.raises(SchemaError, match=rf"Bad\.x: .*{message}"):
        Store("python").add(bad)


def test_bad_class_bodies_are_refused():
    with pytest.raises(SchemaError, match="takes no default"):

        class Default(Relation):
            x: Field[Default, Float32] = 1.0

    with pytest.raises(SchemaError, match="field of Nodes"):

        class Borrower(Relation):
            x = Nodes.digits


def test_the_host_only_reads_rows_and_reaches_globals_through_a_store():
    row = Store("python").add(Oak, 1)[0]
    with pytest.raises(StagingError, match="for reading"):
        row.size = 1
    with pytest.raises(StagingError, match="no field 'sise'"):
        row.sise = 1
    with pytest.raises(StagingError, match="store"):
        _ = Global(Float32).value
    with pytest.raises(SchemaError, match="cannot hold a key"):
        Global(Row[Oak])
