"""A web of nodes and links, with views and operations, and the same again in plain Python."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from relalg import (
    Field,
    Global,
    Int32,
    Int64,
    KernelError,
    Query,
    Relation,
    Row,
    VerificationError,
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


class ModelError(Exception):
    """Has the class of the error that the store should raise, and some of its text."""


class Model:
    """Rows are numbers that only grow, so a dict's order is that of the ids.

    A method for each operation returns whether it went through.
    """

    def __init__(self):
        self.nodes, self.links, self.notes, self.made, self._last = {}, {}, {}, 0, 0

    def add(self, table, **fields):
        self._last += 1
        table[self._last] = SimpleNamespace(**fields)
        return self._last

    def links_of(self, n):
        return [k for k, link in self.links.items() if n in link.ends]

    def children(self, n):
        return [k for k, child in self.nodes.items() if child.parent == n]

    def arcs(self):
        parents = {(k, n.parent) for k, n in self.nodes.items() if n.parent}
        return parents | {link.ends for link in self.links.values()}

    def drop_notes(self):
        arcs = self.arcs() if self.notes else ()
        self.notes = {arc: note for arc, note in self.notes.items() if arc in arcs}

    def sprout(self, n, step):
        if (tag := (self.nodes[n].tag + step) % 97) % 7 == 0:
            return False
        child = self.add(self.nodes, tag=tag, parent=n, digest=0)
        self.add(self.links, ends=(child, n), weight=tag)
        self.made += 1
        return True

    def remove(self, n):
        parent = self.nodes.pop(n).parent
        for k in self.links_of(n):
            del self.links[k]
        for k in self.children(n):
            self.nodes[k].parent = None if parent == n else parent
        return True

    def adopt(self, n, parent):
        if self.nodes[n].tag % 11 == 3:
            raise ModelError(KernelError, "unlucky")
        self.nodes[n].parent = parent
        return True

    def subdivide(self, k):
        link = self.links[k]
        a, b = link.ends
        middle = self.add(self.nodes, **vars(self.nodes[a]))
        self.add(self.links, ends=(middle, b), weight=link.weight + 1)
        link.ends = a, middle
        return True

    def merge(self, arc):
        gone, kept = arc
        if gone == kept:
            return False
        del self.nodes[gone]
        for k in self.children(gone):
            self.nodes[k].parent = kept
        for k in self.links_of(gone):
            if kept in (ends := self.links[k].ends):
                del self.links[k]
            else:
                self.links[k].ends = tuple(kept if end == gone else end for end in ends)
        return True

    def squash(self, arc):
        gone, kept = arc
        links = self.links_of(gone)
        if gone == kept and not links and self.children(gone) == [gone]:
            self.remove(gone)
        elif any(kept in self.links[k].ends for k in links) or not self.merge(arc):
            raise ModelError(VerificationError, "still leads" if gone == kept else "ends_differ")
        self.made += 1
        return True

    def hash_queries(self, n):
        arcs = sorted(arc for arc in self.arcs() if arc[1] == n)
        terms = [(31, self.links[k].weight) for k in self.links_of(n)]
        terms += [(37, self.nodes[k].tag) for k in self.children(n)]
        terms += [(41, self.nodes[arc[0]].tag + self.notes.get(arc, 0)) for arc in arcs]
        total = 0
        for factor, term in terms:
            total = (total * factor + term) % 1_000_003
        self.nodes[n].digest = total
        return True

    def annotate(self, arc, note):
        self.notes[arc] = note
        return True

    def names(self, table):
        """In the order of their ids."""
        return (
            sorted(self.arcs())
            if table is Arcs
            else list(self.nodes if table is Nodes else self.links)
        )

    def each(self, verb, table, names, arguments, after_change):
        """The runs that go through, and a block that expects any error.

        `after_change` is called after each run, and gives the arcs.
        """
        count, waiting = 0, set(names)
        for name in names:
            if name in {Arcs: waiting, Nodes: self.nodes, Links: self.links}[table]:
                try:
                    count += getattr(self, verb)(name, *arguments)
                except ModelError as error:
                    match = f"row {self.names(table).index(name)} of .*{error.args[1]}"
                    return count, pytest.raises(error.args[0], match=match)
                waiting &= after_change()
        return count, contextlib.nullcontext()

    def expected(self):
        """Every field, as the store should give it."""
        nodes, links, arcs = self.nodes, self.links, sorted(self.arcs())
        ids = {None: -1} | {k: i for table in (nodes, links) for i, k in enumerate(table)}
        linked, families = {end for link in links.values() for end in link.ends}, {}
        for k, n in nodes.items():
            families.setdefault(n.parent, []).append(k)
        parents = ((k, nodes[link.ends[0]].parent) for k, link in links.items())
        elders = [(k, nodes[p].parent) for k, p in parents if p and nodes[p].parent]
        trios = [(p, a, b) for p, xs in families.items() if p for a in xs for b in xs if a < b]
        keys = {
            Nodes.parent: [n.parent for n in nodes.values()],
            Links.ends: [link.ends for link in links.values()],
            Arcs.tail: [tail for tail, _ in arcs],
            Arcs.head: [head for _, head in arcs],
            Elders.link: [link for link, _ in elders],
            Elders.elder: [elder for _, elder in elders],
            Siblings.trio: sorted(trios),
            Lonely.node: [k for k in nodes if linked.isdisjoint(families.get(k, ()))],
        }
        return {
            field: [[ids[k] for k in x] if isinstance(x, tuple) else ids[x] for x in values]
            for field, values in keys.items()
        } | {
            Nodes.tag: [n.tag for n in nodes.values()],
            Nodes.digest: [n.digest for n in nodes.values()],
            Links.weight: [link.weight for link in links.values()],
            Arcs.note: [self.notes.get(arc, 0) for arc in arcs],
        }


def fill(store, rng, count):
    model = Model()
    for _ in range(count):
        model.add(model.nodes, tag=int(rng.integers(97)), parent=None, digest=0)
    for _ in range(count):
        model.add(model.links, ends=(), weight=int(rng.integers(50)))
    store.add(Nodes, count), store.add(Links, count)
    for view in VIEWS:
        store.add(view)
    store[Nodes.tag] = [n.tag for n in model.nodes.values()]
    store[Links.weight] = [link.weight for link in model.links.values()]
    rewire(store, model, rng, 1)
    return model


def rewire(store, model, rng, share):
    """Load other keys for about this share of the rows."""
    names = list(model.nodes)
    for n in model.nodes.values():
        if rng.random() < share:
            n.parent = names[rng.integers(len(names))] if rng.random() < 0.7 else None
    for link in model.links.values():
        if rng.random() < share:
            link.ends = tuple(rng.choice(names, 2, replace=False).tolist())
    ids = {None: -1} | {k: i for i, k in enumerate(names)}
    store[Nodes.parent] = [ids[n.parent] for n in model.nodes.values()]
    ends = [[ids[k] for k in link.ends] for link in model.links.values()]
    store[Links.ends] = np.array(ends, int).reshape(-1, 2)
    len(store.all(Arcs))  # a view's data lasts by the states in which it was looked at
    model.drop_notes()


def assert_same(store, model):
    for field, values in model.expected().items():
        assert store[field].tolist() == values, field
    assert store[made] == model.made
