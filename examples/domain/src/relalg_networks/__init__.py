"""Networks of pipes, wires or rivers. Subclass the two relations to add fields of your own."""

from __future__ import annotations

from os import PathLike
from typing import Any, Generic

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Field,
    Float32,
    Map,
    Query,
    Real,
    Relation,
    Row,
    Set,
    Store,
    Vec3,
    field,
    io,
    kernel,
    stored,
)
from relalg.domains import Domain, add_tables, check_schema, numeric_fields

__all__ = ["Links", "Network", "Nodes", "load"]

_N = TypeVar("_N", bound=Relation, covariant=True)
_L = TypeVar("_L", bound="Links[Any]", covariant=True)
_S = TypeVar("_S", bound=Real, default=Float32)
_F = TypeVar("_F", bound=Real)


class Links(Relation, Generic[_N]):
    @field
    def source(self) -> Row[_N]:
        return stored()

    @field
    def target(self) -> Row[_N]:
        return stored()


class Nodes(Relation, Generic[_L, _S]):
    leaving: Query[Nodes[_L, _S], _L] = Query(lambda link: link.source)
    arriving: Query[Nodes[_L, _S], _L] = Query(lambda link: link.target)

    @field
    def pos(self) -> Vec3[_S]:
        return stored()


_Ns = TypeVar("_Ns", bound=Nodes[Any, Any])
_Ls = TypeVar("_Ls", bound=Links[Any])


class Network(Domain, Generic[_Ns, _Ls]):
    """Adds a network's two tables to a store. Each row of `ends` is a source and a target."""

    nodes: Set[_Ns]
    links: Set[_Ls]
    feeds: Map[_Ns, _Ns]
    """From each node to those that its links lead to."""
    outlets: Set[_Ns]
    """The nodes that links reach, and none leaves."""
    groups: dict[str, Set[_Ls]]
    """The links that a file names."""

    def __init__(
        self, store: Store, schema: tuple[type[_Ns], type[_Ls]], points: ArrayLike, ends: ArrayLike
    ) -> None:
        check_schema(store, schema, (Nodes, Links))
        node, link = schema
        positions, pairs = np.asarray(points), np.asarray(ends)
        # Loads broadcast, so they would accept some wrong shapes.
        if positions.shape[1:] != (3,) or pairs.shape[1:] != (2,):
            raise DataError("a network needs points of shape (n, 3) and ends of shape (m, 2)")
        add_tables(
            store,
            {node: len(positions), link: len(pairs)},
            {node.pos: positions, link.source: pairs[:, 0], link.target: pairs[:, 1]},
        )
        self._store, self._schema, self.groups = store, schema, {}
        self.nodes, self.links = store.all(node), store.all(link)
        self.feeds = store.map(link.source).reverse().apply_range(store.map(link.target))
        self.outlets = self.feeds.range() - self.feeds.domain()

    def downstream(self, start: Set[_Ns]) -> Set[_Ns]:
        """These nodes, and all that can be reached from them."""
        reached = front = start
        while len(front):
            front = front.apply(self.feeds) - reached
            reached |= front
        return reached

    def balance(self, flow: Field[_Ls, _F], gain: Field[_Ns, _F]) -> None:
        """Set each node's `gain` to the flow that arrives, less the flow that leaves."""
        _balance(self.nodes, flow, gain)

    def data(self) -> io.MeshData:
        store, (node, link) = self._store, self._schema
        ends = np.stack([store[link.source], store[link.target]], axis=1)
        return io.MeshData(
            points=store[node.pos].astype(np.float64),
            cells={"line": ends.astype(np.int64)},
            groups={name: {"line": links.ids()} for name, links in self.groups.items()},
            point_data=numeric_fields(store, node, omit=("pos",)),
            cell_data={
                name: {"line": array} for name, array in numeric_fields(store, link).items()
            },
        )


def load(
    store: Store, schema: tuple[type[_Ns], type[_Ls]], path: str | PathLike[str]
) -> Network[_Ns, _Ls]:
    """Read the lines of any file that relalg reads."""
    data = io.read(path)
    if list(data.cells) != ["line"]:
        raise DataError(f"{path} is no network: its cells must be lines, and nothing else")
    points = np.pad(data.points, [(0, 0), (0, 3 - data.points.shape[1])])
    network = Network(store, schema, points, data.cells["line"])
    for name, members in data.groups.items():
        if "line" in members:
            network.groups[name] = network.links.where(
                np.isin(network.links.ids(), members["line"])
            )
    return network


@kernel
def _balance(node: Row[Nodes[Any, Any]], flow: Field[Any, Any], gain: Field[Any, Any]) -> None:
    gain[node] = sum(flow[link] for link in node.arriving) - sum(
        flow[link] for link in node.leaving
    )
