"""A small graph in a store, and the same graph as plain Python objects."""

from __future__ import annotations

from types import SimpleNamespace

from relalg import Field, Float64, Query, Relation, Row, kernel
from support.devices import waiting_store

WEIGHTS = [1.0, -2.0, 0.5, 4.0, 3.0, -1.5]
PARENTS = [-1, 0, 0, 2, 3, -1]
TAILS = [2, 0, 0, 2, 4, 2, 1, 0]
HEADS = [0, 1, 2, 3, 4, 5, 0, 3]
LENGTHS = [0.5, 2.0, -1.0, 3.0, 1.5, 0.25, 4.0, 2.0]


class Nodes(Relation):
    weight: Field[Nodes, Float64]
    out: Field[Nodes, Float64]
    parent: Field[Nodes, Row[Nodes] | None]
    links: Query[Nodes, Links] = Query(lambda link: link.tail)
    children: Query[Nodes, Nodes] = Query(lambda node: node.parent)

    @property
    def grandparent(self):
        return self.parent and self.parent.parent

    def longest(self, default):
        return max((link.length for link in self.links), default=default)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]
    length: Field[Links, Float64]


def chain_store(device):
    store = waiting_store(device)
    store.add(Nodes, len(WEIGHTS))
    store.add(Links, len(TAILS))
    store[Nodes.weight], store[Nodes.parent] = WEIGHTS, PARENTS
    store[Links.tail], store[Links.head], store[Links.length] = TAILS, HEADS, LENGTHS
    return store


def over_nodes(function, device):
    @kernel
    def apply(v):
        v.out = Float64(function(v))

    store = chain_store(device)
    apply(store.all(Nodes))
    return store[Nodes.out].tolist()


class PlainNode:
    grandparent, longest = Nodes.grandparent, Nodes.longest

    def __init__(self, weight):
        self.weight, self.parent, self.links, self.children = weight, None, [], []


def plain_nodes():
    nodes = [PlainNode(weight) for weight in WEIGHTS]
    for node, parent in zip(nodes, PARENTS, strict=True):
        if parent >= 0:
            node.parent = nodes[parent]
            node.parent.children.append(node)
    for tail, head, length in zip(TAILS, HEADS, LENGTHS, strict=True):
        link = SimpleNamespace(tail=nodes[tail], head=nodes[head], length=length)
        nodes[tail].links.append(link)
    return nodes
