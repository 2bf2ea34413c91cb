"""Networks of pipes, wires or rivers. Subclass the two relations to add fields of your own."""

from __future__ import annotations

from os import PathLike
from typing import Generic, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

from relalg import (
    DataError,
    Field,
    FieldOf,
    Float32,
    Linear,
    Map,
    Real,
    Relation,
    Row,
    Rows,
    Set,
    Store,
    Vec,
    field,
    io,
    kernel,
    length,
    query,
    stored,
    zero,
)
from relalg.domains import Domain, add_tables, check_schema, numeric_fields

__all__ = ["Link", "Links", "Network", "Node", "Nodes", "load"]

_D = TypeVar("_D", bound=int)
_T = TypeVar("_T", bound=Real)
_X = TypeVar("_X", bound=Linear)
_R_co = TypeVar("_R_co", bound=Relation, covariant=True)


class Links(Relation, Generic[_R_co]):
    @field
    def source(self) -> Row[_R_co]:
        return stored()

    @field
    def target(self) -> Row[_R_co]:
        return stored()


Link: TypeAlias = Links[Relation]
_L = TypeVar("_L", bound=Link)
_L_co = TypeVar("_L_co", bound=Link, covariant=True)
_D_co = TypeVar("_D_co", bound=int, covariant=True, default=Literal[3])
_T_co = TypeVar("_T_co", bound=Real, covariant=True, default=Float32)


class Nodes(Relation, Generic[_L_co, _D_co, _T_co]):
    @field
    def pos(self) -> Vec[_D_co, _T_co]:
        return stored()

    @query(lambda link: link.source)
    def leaving(self) -> Rows[_L_co]:
        return stored()

    @query(lambda link: link.target)
    def arriving(self) -> Rows[_L_co]:
        return stored()


Node: TypeAlias = Nodes[Link, int, Real]
_N = TypeVar("_N", bound=Node)
_N_co = TypeVar("_N_co", bound=Node, covariant=True)


@kernel
def _direct(link: Row[Links[Nodes[Link, _D, _T]]], out: FieldOf[Link, Vec[_D, _T]]) -> None:
    span = link.target.pos - link.source.pos
    out[link] = span / length(span) if length(span) > 0 else Vec[_D, _T](0)


@kernel
def _balance(node: Row[Nodes[_L, int, Real]], flow: Field[_L, _X], gain: FieldOf[Node, _X]) -> None:
    total = zero(flow.kind)
    for link in node.arriving:
        total += flow[link]
    for link in node.leaving:
        total -= flow[link]
    gain[node] = total


class Network(Domain, Generic[_N_co, _L_co]):
    """Adds a network's two tables to a store. Each row of `ends` is a source and a target."""

    nodes: Set[_N_co]
    links: Set[_L_co]
    feeds: Map[_N_co, _N_co]
    """From each node to those that its links lead to."""
    outlets: Set[_N_co]
    """The nodes that links reach, and none leaves."""
    groups: dict[str, Set[_L_co]]
    """The links that a file names."""

    def __init__(
        self,
        store: Store,
        schema: tuple[type[_N_co], type[_L_co]],
        points: ArrayLike,
        ends: ArrayLike,
    ) -> None:
        check_schema(store, schema, (Nodes, Links))
        node, link = schema
        axes = len(zero(node.pos.kind))
        positions, pairs = np.asarray(points), np.asarray(ends)
        # Loads broadcast, so they would accept some wrong shapes.
        if positions.shape[1:] != (axes,) or pairs.shape[1:] != (2,):
            raise DataError(f"a network needs points of shape (n, {axes}) and ends of shape (m, 2)")
        add_tables(
            store,
            {node: len(positions), link: len(pairs)},
            {node.pos: positions, link.source: pairs[:, 0], link.target: pairs[:, 1]},
        )
        self._store, self._schema, self.groups = store, schema, {}
        self.nodes, self.links = store.all(node), store.all(link)
        self.feeds = store.map(node.leaving).apply_range(store.map(node.arriving).reverse())
        self.outlets = self.feeds.range() - self.feeds.domain()

    def downstream(self: Network[_N, Link], start: Set[_N]) -> Set[_N]:
        """These nodes, and all that can be reached from them."""
        reached = front = start
        while len(front):
            front = front.apply(self.feeds) - reached
            reached |= front
        return reached

    def directions(
        self: Network[Nodes[_L, _D, _T], Links[Nodes[Link, _D, _T]]], out: Field[_L, Vec[_D, _T]]
    ) -> None:
        """Set `out` to each link's unit vector, or to zero if its ends are at one place."""
        _direct(self.links, out)

    def balance(
        self: Network[Nodes[_L, _D, _T], Links[_N]], flow: Field[_L, _X], gain: Field[_N, _X]
    ) -> None:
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
    store: Store, schema: tuple[type[_N], type[_L]], path: str | PathLike[str]
) -> Network[_N, _L]:
    """Read the lines of any file that relalg reads."""
    check_schema(store, schema, (Nodes, Links))
    data = io.read(path)
    if list(data.cells) != ["line"]:
        raise DataError(f"{path} is no network: its cells must be lines, and nothing else")
    axes = len(zero(schema[0].pos.kind))
    if data.points[:, axes:].any():
        raise DataError(f"the points of {path} do not lie in {axes} dimensions")
    points = np.pad(data.points, [(0, 0), (0, axes)])[:, :axes]
    network = Network(store, schema, points, data.cells["line"])
    for name, members in data.groups.items():
        if "line" in members:
            network.groups[name] = network.links.where(
                np.isin(network.links.ids(), members["line"])
            )
    return network
