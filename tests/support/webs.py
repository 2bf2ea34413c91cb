"""A web of nodes and links, with views and operations."""

from __future__ import annotations

from relalg import (
    Field,
    Global,
    Int32,
    Int64,
    Query,
    Relation,
    Row,
    View,
    abort,
    clone,
    delete,
    emit,
    invariant,
    kernel,
    new,
    operation,
    row_id,
    viewdef,
)


class Nodes(Relation):
    tag: Field[Nodes, Int32]
    parent: Field[Nodes, Row[Nodes] | None]
    digest: Field[Nodes, Int64]
    children: Query[Nodes, Nodes] = Query(lambda n: n.parent)
    links: Query[Nodes, Links] = Query(lambda link: link.ends)
    arcs: Query[Nodes, Arcs] = Query(lambda arc: arc.head)


class Links(Relation):
    ends: Field[Links, tuple[Row[Nodes], Row[Nodes]]]
    weight: Field[Links, Int32]


class Arcs(View):
    """Each link, and each node with its parent."""

    tail: Field[Arcs, Row[Nodes]]
    head: Field[Arcs, Row[Nodes]]
    note: Field[Arcs, Int32]


class Elders(View):
    """Each link, with the grandparent of its first end."""

    link: Field[Elders, Row[Links]]
    elder: Field[Elders, Row[Nodes]]


class Siblings(View):
    """A parent, and two of its children in order."""

    trio: Field[Siblings, tuple[Row[Nodes], Row[Nodes], Row[Nodes]]]


class Lonely(View):
    """The nodes none of whose children has a link."""

    node: Field[Lonely, Row[Nodes]]


VIEWS = Arcs, Elders, Siblings, Lonely
made = Global(Int32)


@viewdef
def along_links(link: Row[Links]):
    arc = emit(Arcs)
    arc.tail, arc.head = link.ends


@viewdef
def to_parents(n: Row[Nodes]):
    if (parent := n.parent) is not None:
        arc = emit(Arcs)
        arc.tail, arc.head = n, parent


@viewdef
def elders(link: Row[Links]):
    parent = link.ends[0].parent
    if parent is not None and parent.parent is not None:
        row = emit(Elders)
        row.link, row.elder = link, parent.parent


@viewdef
def siblings(n: Row[Nodes]):
    if (parent := n.parent) is not None:
        for other in parent.children:
            if row_id(n) < row_id(other):
                emit(Siblings).trio = parent, n, other


@viewdef
def lonely(n: Row[Nodes]):
    if not any(True for child in n.children for _ in child.links):
        emit(Lonely).node = n


@invariant
def ends_differ(link: Row[Links]):
    assert link.ends[0] != link.ends[1]


@operation
def sprout(n: Row[Nodes], step: int):
    child, link = new(Nodes), new(Links)
    child.tag = (n.tag + step) % 97
    child.parent = n
    link.ends, link.weight = (child, n), child.tag
    made.value += 1
    if child.tag % 7 == 0:
        abort()


@operation
def remove(n: Row[Nodes]):
    delete(n)
    for link in n.links:
        delete(link)
    for child in n.children:
        if n.parent == n:
            child.parent = None
        else:
            child.parent = n.parent


@operation
def adopt(n: Row[Nodes], parent: Row[Nodes] | None):
    n.parent = parent
    assert n.tag % 11 != 3, "unlucky"


@operation
def subdivide(link: Row[Links]):
    a, b = link.ends
    middle, rest = clone(a), clone(link)
    link.ends = a, middle
    rest.ends = middle, b
    rest.weight += 1


@operation
def merge(arc: Row[Arcs]):
    gone, kept = arc.tail, arc.head
    if gone == kept:
        abort()
    delete(gone)
    for child in gone.children:
        child.parent = kept
    for link in gone.links:
        a, b = link.ends
        if a == kept or b == kept:
            delete(link)
        else:
            link.ends = kept if a == gone else a, kept if b == gone else b


@operation
def squash(arc: Row[Arcs]):
    """A faulty merge: it leaves an arc's link as a loop, and an arc's one node dangling."""
    gone, kept = arc.tail, arc.head
    delete(gone)
    made.value += 1
    for child in gone.children:
        child.parent = kept
    for link in gone.links:
        a, b = link.ends
        link.ends = kept if a == gone else a, kept if b == gone else b


@operation
def hash_queries(n: Row[Nodes]):
    total = Int64(0)
    for link in n.links:
        total = (total * 31 + Int64(link.weight)) % 1_000_003
    for child in n.children:
        total = (total * 37 + Int64(child.tag)) % 1_000_003
    for arc in n.arcs:
        total = (total * 41 + Int64(arc.tail.tag + arc.note)) % 1_000_003
    n.digest = total


@operation
def annotate(arc: Row[Arcs], note: int):
    arc.note = note


@kernel
def gather(n: Row[Nodes]):
    n.tag = (n.tag + sum(link.weight for link in n.links)) % 97


@kernel
def weigh(link: Row[Links]):
    link.weight = link.ends[0].tag + link.ends[1].tag


@kernel
def turn(link: Row[Links]):
    a, b = link.ends
    link.ends = b, a
