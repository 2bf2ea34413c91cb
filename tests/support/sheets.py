"""A square sheet of triangles, and a communicator that counts messages, for tests on ranks."""

from __future__ import annotations

import numpy as np

from relalg import Field, Float64, Int32, Query, Relation, Row, Store, Vec2d, kernel


class Nodes(Relation):
    x: Field[Nodes, Float64]
    y: Field[Nodes, Float64]
    pos: Field[Nodes, Vec2d]
    count: Field[Nodes, Int32]
    parent: Field[Nodes, Row[Nodes] | None]
    links: Query[Nodes, Links] = Query(lambda link: link.tail)


class Links(Relation):
    head: Field[Links, Row[Nodes]]  # first, though a link must live with its tail
    tail: Field[Links, Row[Nodes]]
    weight: Field[Links, Float64]


@kernel
def spread(n: Row[Nodes], source: Field[Nodes, Float64], target: Field[Nodes, Float64]) -> None:
    target[n] = sum((source[link.head] for link in n.links), Float64(0))


@kernel
def count_heads(link: Row[Links]) -> None:
    link.head.count += 1


def links_of(side, seed=0):
    """The tails and heads of a sheet whose nodes and links are in a random order."""
    numbers = np.random.default_rng(seed)
    ids = numbers.permutation(side * side).reshape(side, side)
    sides = (ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1]), (ids[1:, 1:], ids[:-1, :-1])
    a, b = (np.concatenate([pair[i].ravel() for pair in sides]) for i in (0, 1))
    return numbers.permutation(np.stack([np.r_[a, b], np.r_[b, a]], axis=1)).T


def sheet(store, side=12):
    tails, heads = links_of(side)
    nodes, links = store.add(Nodes, side * side), store.add(Links, len(tails))
    store[Links.head], store[Links.tail] = heads, tails
    store[Nodes.x] = np.arange(side * side)
    return nodes, links


def both(comm, device="python"):
    """A store that the ranks share, and one for each alone."""
    return Store(device, comm=comm), Store("python")


def counting(comm):
    """A communicator whose `sent` lists the destination and the bytes of each message."""

    class Counting(type(comm)):
        sent = []  # noqa: RUF012

        def Isend(self, data, destination, tag):  # noqa: N802
            self.sent.append((destination, data.nbytes))
            return super().Isend(data, destination, tag)

    return Counting(comm.Dup())
