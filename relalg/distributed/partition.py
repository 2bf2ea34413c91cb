"""Decides which rank owns each row.

A mesh's vertices are partitioned by METIS, and a grid into blocks. Every other table follows one
that has been partitioned, along a key in either direction. All of it is collective.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relalg.algebra import pairs
from relalg.distributed import partitioners
from relalg.distributed.alltoall import AllToAll
from relalg.distributed.ghosting import GhostBuilder
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Ids, find, merged
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.ownership import Basis
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Column, Table
from relalg.typed.queries import inverse_of, queries_of

_FEW = 16  # rows for each rank: fewer are not worth cutting, and no other table follows them
_UNEVEN = 1.5  # a table does not follow another if a rank would get this many times its share


class Link(NamedTuple):
    """All the keys of one table that lead to another, the one that a query inverts first."""

    referrer: LocalTable
    target: LocalTable
    keys: list[tuple[Column, int]]


class Partitioner:
    """Chooses a partition for each table, and has its rows moved there."""

    def __init__(self, tables: LocalTables, builder: GhostBuilder) -> None:
        self._tables, self._builder, self._channel = tables, builder, tables.channel
        self._blocks: list[partitioners.GridPartition] = []
        self._seen: set[int] = set()  # the keys that had values when tables were last placed

    def start(self, local: LocalTable) -> None:
        """Partition a new table if it is a grid, which needs no data for that."""
        if local.table.is_grid:
            blocks = partitioners.GridPartition.of(
                local.ownership.whole.shape, self._channel.size, self._blocks
            )
            self._blocks.append(blocks)
            local.ownership.follow_rule(blocks.ids(self._channel.rank), blocks.owners)
            local.ownership.basis = Basis.LINKED

    def give(self, local: LocalTable, ranks: Ids, fields: Sequence[Column]) -> None:
        """Take the user's ranks for the owned rows. The other tables will follow them."""
        self._builder.move(local, ranks, fields)
        local.ownership.basis = Basis.GIVEN
        for other in self._tables.by_table.values():
            is_alike = other.table.axes == local.table.axes > 0
            if (
                is_alike
                and other.ownership.basis is not Basis.GIVEN
                and local.ownership.whole.count
            ):
                self._builder.move(other, local.ownership.owners(_scaled(other, local)), fields)
        self.start_over()

    def start_over(self) -> None:
        for local in self._tables.by_table.values():
            if not local.table.is_grid and local.ownership.basis is not Basis.GIVEN:
                local.ownership.basis = Basis.NONE
        self._tables.invalidate()

    @property
    def has_work(self) -> bool:
        return any(h.ownership.basis is Basis.NONE for h in self._tables.by_table.values())

    def place(self, fields: Sequence[Column]) -> None:
        """Partition each table that has not been, or for which new keys may give a better way."""
        tables = self._tables
        keys = [column for column in fields if tables.state(column).version]
        serials = {tables.state(column).serial for column in keys}
        undecided = (Basis.NONE,) if serials <= self._seen else (Basis.NONE, Basis.ARBITRARY)
        left = [h for h in tables.by_table.values() if h.ownership.basis in undecided]
        self._seen, links, tried = serials, self._links(keys), set[object]()
        while left:
            choices = (c for c in self._choices(left, links) if c[:2] not in tried)
            local, link, basis = next(choices)
            tried.add((local, link))
            ranks = self._ranks(local, links, link)
            if ranks is not None:
                self._builder.move(local, ranks, fields)
                local.ownership.basis = basis
                left.remove(local)

    def _links(self, keys: Sequence[Column]) -> list[Link]:
        tables, found = self._tables, dict[tuple[LocalTable, LocalTable], Link]()
        for column in keys:
            for slot in tables.state(column).key_slots:
                if target := tables.target(column, slot):
                    ends = tables.of(column.table), target
                    found.setdefault(ends, Link(*ends, [])).keys.append((column, slot))
        for link in found.values():
            inverted = _inverted(link)
            link.keys[:] = dict.fromkeys(
                [*(key for key in link.keys if key in inverted), *link.keys]
            )
        return list(found.values())

    def _choices(
        self, left: list[LocalTable], links: list[Link]
    ) -> Iterator[tuple[LocalTable, int | str, Basis]]:
        """Ways to place one more table, best first: by a link's number, a cut, or as it lies."""
        follows = [
            (follower, number, leader.ownership)
            for is_forward in (True, False)
            for number, link in enumerate(links)
            for follower, leader in [link[:2] if is_forward else link[1::-1]]
            if follower in left and leader not in left and self._can_lead(leader)
        ]
        on_meshes = [x for x in follows if not x[2].table.is_grid]
        yield from ((h, n, Basis.LINKED) for h, n, s in on_meshes if s.basis in _FIRM)
        connecting = [link for link in links if _connects_rows(link)]
        # The edges of a mesh are joined by its cells too, but they in turn join its vertices.
        joiners = {link.referrer for link in connecting if link.referrer is not link.target}
        connecting.sort(
            key=lambda x: (x.target in joiners, -x.referrer.ownership.whole.count * len(x.keys))
        )
        cuttable = (link.target for link in connecting if link.target in left)
        yield from ((h, "cut", Basis.LINKED) for h in cuttable if self._can_lead(h))
        yield from ((h, n, Basis.MIGRATING) for h, n, s in follows if s.table.is_grid)
        yield from ((h, n, Basis.ARBITRARY) for h, n, _ in on_meshes)
        yield max(left, key=lambda local: local.ownership.whole.count), "stay", Basis.ARBITRARY

    def _can_lead(self, local: LocalTable) -> bool:
        ownership = local.ownership
        return ownership.basis is Basis.GIVEN or ownership.whole.count >= _FEW * self._channel.size

    def _ranks(self, local: LocalTable, links: list[Link], way: int | str) -> Ids | None:
        """The new rank of each owned row. None if this way fails, or gives a poor balance."""
        if way == "stay" or self._channel.size == 1:
            return np.full(len(local.ownership.owned), self._channel.rank)
        if isinstance(way, str):
            return self._cut(local, [x for x in links if x.target is local and _connects_rows(x)])
        link = links[way]
        leader = (link.target if local is link.referrer else link.referrer).ownership
        ranks = self._forward(link) if local is link.referrer else self._backward(link)
        ranks = np.where(ranks < 0, local.ownership.in_runs(local.ownership.owned), ranks)
        loads = self._channel.sum(np.bincount(ranks, minlength=self._channel.size))
        due = self._channel.counts(len(leader.owned)) / max(leader.whole.count, 1)
        is_even = (loads <= _UNEVEN * due * local.ownership.whole.count + _FEW).all()
        return ranks if is_even or leader.basis is Basis.GIVEN else None

    def _keys(self, link: Link) -> Iterator[Ids]:
        return (self._tables.take(column, None, [slot])[0] for column, slot in link.keys)

    def _forward(self, link: Link) -> Ids:
        """Give each referrer the rank of the first row that it refers to."""
        first = np.full(len(link.referrer.ownership.owned), -1, np.int32)
        for keys in self._keys(link):
            first = np.where(first < 0, keys, first)
            if first.min(initial=0) >= 0:
                break
        targets = merged([first[first >= 0]])
        owners = np.append(link.target.ownership.owners(targets).astype(np.int32), -1)
        return owners[find(targets, first)]

    def _backward(self, link: Link) -> Ids:
        """Give each target the rank that refers to it most often."""
        ownership, keys = link.target.ownership, np.concatenate(list(self._keys(link)))
        targets, counts = np.unique(keys[keys >= 0], return_counts=True)
        exchange = AllToAll(self._channel, ownership.owners(targets))
        targets, votes = exchange.send(targets, counts)
        at, senders = find(ownership.owned, targets), exchange.senders()
        # Ties go by a hash, since the lowest rank would otherwise get every border.
        ties = (at.astype(np.int64) * 40503 + senders * 9973) % 251
        best = np.full(len(ownership.owned), -1, np.int64)
        np.maximum.at(best, at, (np.minimum(votes, 2**20) * 251 + ties) * 2**32 + senders)
        return np.where(best < 0, -1, best % 2**32)

    def _cut(self, local: LocalTable, connecting: list[Link]) -> Ids | None:
        """Partition the graph that the links make of a table's rows. METIS is serial, so the first
        rank has the whole graph for a moment."""
        channel, ownership, found = self._channel, local.ownership, []
        count = ownership.whole.count
        for link in connecting:
            own = [ownership.owned] if link.referrer is local else []
            found.append(partitioners.links([*own, *self._keys(link)], count))
        ours = pairs.distinct(np.concatenate(found))
        if not channel.sum([len(ours)])[0]:
            return None
        (joined,) = AllToAll(channel, np.zeros(len(ours), np.uint8)).send(ours)
        del ours, found
        parts = channel.together(
            lambda: joined if channel.rank else partitioners.cut_graph(joined, count, channel.size)
        )
        exchange = AllToAll(channel, np.zeros(len(ownership.owned), np.uint8))
        return exchange.reply(parts.astype(np.int32)[exchange.send(ownership.owned)[0]])[0]


_FIRM = Basis.LINKED, Basis.GIVEN


def _connects_rows(link: Link) -> bool:
    """Whether a link joins rows of its target to one another, as edges do vertices."""
    return len(link.keys) > 1 or link.referrer is link.target


def _inverted(link: Link) -> set[tuple[Column, int]]:
    def meant(table: Table) -> Table:
        ends = link.target.table, link.referrer.table
        return next((end for end in ends if issubclass(end.relation, table.relation)), table)

    found: set[tuple[Column, int]] = set()
    for query in queries_of(link.target.table.relation):
        with contextlib.suppress(SchemaError):  # one of a table that is not in the store
            found.update(inverse_of(query, meant).keys)
    return found


def _scaled(grid: LocalTable, other: LocalTable) -> Ids:
    """For each owned cell of a grid, the cell that lies as far along each axis of another."""
    ours, theirs = grid.ownership.whole.shape, other.ownership.whole.shape
    if not len(grid.ownership.owned):
        return grid.ownership.owned
    index = zip(np.unravel_index(grid.ownership.owned, ours), ours, theirs, strict=True)
    return np.asarray(np.ravel_multi_index([x * m // n for x, n, m in index], theirs))
