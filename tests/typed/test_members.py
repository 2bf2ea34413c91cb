"""Fields and queries as the attributes of other objects, and `@query`."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any, Generic, NamedTuple, TypeVar

import pytest

from relalg import (
    Field,
    Float32,
    Int32,
    Query,
    Relation,
    Row,
    Rows,
    SchemaError,
    StagingError,
    Store,
    kernel,
    query,
    stored,
)

L = TypeVar("L", bound=Relation, covariant=True)


class Ends(Relation, Generic[L]):
    @query(lambda link: link.tail)
    def leaving(self) -> Rows[L]:
        return stored()


class Nodes(Ends["Links"]):
    a: Field[Nodes, Float32]
    b: Field[Nodes, Float32]
    n: Field[Nodes, Int32]
    arriving: Query[Nodes, Links] = Query(lambda link: link.head)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]


@dataclasses.dataclass
class Required:
    out: Field[Nodes, Float32]
    links: Query[Nodes, Links]


@dataclasses.dataclass
class Defaults:
    out: Field[Nodes, Float32] = Nodes.a
    links: Query[Nodes, Links] = Nodes.leaving
    same: Field[Nodes, Float32] = Nodes.a


@dataclasses.dataclass(frozen=True)
class Frozen:
    out: Field[Nodes, Float32] = dataclasses.field(default=Nodes.a)
    links: Query[Nodes, Links] = dataclasses.field(default=Nodes.leaving)


@dataclasses.dataclass(slots=True)
class Slotted:
    out: Field[Nodes, Float32] = Nodes.a
    links: Query[Nodes, Links] = Nodes.leaving


class Named(NamedTuple):
    out: Field[Nodes, Float32] = Nodes.a
    links: Query[Nodes, Links] = Nodes.leaving


class Plain:
    out = Nodes.a
    links = Nodes.leaving

    def __init__(self, *given):
        if given:
            self.out, self.links = given


@kernel
def count(v: Row[Nodes], holder: Any) -> None:
    holder.out[v] += 1 + len(v.leaving)


def network(device="python"):
    store = Store(device)
    nodes = store.add(Nodes, 3)
    store.add(Links, 3)
    store[Links.tail], store[Links.head] = [0, 0, 1], [1, 2, 2]
    return store, nodes


@pytest.mark.parametrize("holder", [Required, Defaults, Frozen, Slotted, Named, Plain])
def test_an_object_keeps_the_members_that_it_is_given(holder, device):
    store, nodes = network(device)
    given = holder(Nodes.b, Nodes.arriving)
    default = holder(Nodes.a, Nodes.leaving) if holder is Required else holder()
    assert store.map(given.links).pairs().tolist() == [[1, 0], [2, 1], [2, 2]]
    assert store.map(default.links).pairs().tolist() == [[0, 0], [0, 1], [1, 2]]
    for each in default, given, given:
        count(nodes, each)
    assert store[Nodes.a].tolist() == [3, 2, 1]
    assert store[Nodes.b].tolist() == [6, 4, 2]


@pytest.mark.parametrize("holder", [Defaults, Slotted, Plain])
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_kernel_follows_a_change_of_field(holder, is_argument):
    store, nodes = network()
    settings = holder()

    @kernel
    def closed(v: Row[Nodes]) -> None:
        settings.out[v] += 1 + len(v.leaving)

    for field in Nodes.a, Nodes.b, Nodes.b:
        settings.out = field
        count(nodes, settings) if is_argument else closed(nodes)
    assert store[Nodes.a].tolist() == [3, 2, 1]
    assert store[Nodes.b].tolist() == [6, 4, 2]


def test_one_field_is_the_default_of_two_attributes():
    settings = pickle.loads(pickle.dumps(Defaults(Nodes.b, None)))
    assert (settings.out, settings.same) == (Nodes.b, Nodes.a)


def test_a_decorated_query_cannot_be_assigned():
    @kernel
    def assign(v: Row[Nodes]) -> None:
        v.leaving = v.arriving

    with pytest.raises(StagingError, match=r"Nodes\.leaving is a query"):
        assign(network()[1])


def test_a_decorated_query_needs_its_key_and_its_rows():
    with pytest.raises(SchemaError, match="needs a return annotation"):
        query(lambda link: link.tail)(lambda self: stored())

    class Wrong(Relation):
        @query(lambda link: link.tail)
        def links(self) -> Links:
            return stored()

    with pytest.raises(SchemaError, match=r"return Rows\[SomeRelation\]"):
        Store("python").add(Wrong)
    with pytest.raises(SchemaError, match=r"@query\(lambda e: e\.tail\)"):

        class Keyless(Relation):
            @query
            def links(self) -> Rows[Links]:
                return stored()


def test_an_integer_power_of_fields(device):
    @kernel
    def power(v: Row[Nodes]) -> None:
        v.n = v.n**v.n

    store, nodes = network(device)
    store[Nodes.n] = [0, 3, 5]
    power(nodes)
    assert store[Nodes.n].tolist() == [1, 27, 3125]
