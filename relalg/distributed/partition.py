"""Decides which rank owns each row.

A mesh's vertices are cut by METIS, and a grid into blocks. Every other table follows one that has
been placed, along a key in either direction. All of it is collective.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relalg.algebra import pairs
from relalg.distributed import partitioners
from relalg.distributed.alltoall import Errand
from relalg.distributed.building import Builder
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Ids, find, merged
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.ownership import Basis
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Column, Table
from relalg.typed.queries import inverse_of, queries_of

_FEW = 16  # rows for each rank: fewer are not worth cutting, and make a poor leader
_UNEVEN = 1.5  # times its due: a table that would give a rank more does not follow


class Link(NamedTuple):
    """All the keys of one table that lead to another, the one that a query inverts first."""

    referrer: LocalTable
    target: LocalTable
    keys: list[tuple[Column, int]]


class Placer:
    def __init__(self, holdings: LocalTables, builder: Builder) -> None:
        self._holdings, self._builder, self._channel = holdings, builder, holdings.channel
        self._blocks: list[partitioners.GridPartition] = []
        self._seen: set[int] = set()  # the keys that had values when tables were last placed

    def start(self, holding: LocalTable) -> None:
        """A new grid needs no data to be placed."""
        if holding.table.is_grid:
            blocks = partitioners.GridPartition.of(
                holding.share.whole.shape, self._channel.size, self._blocks
            )
            self._blocks.append(blocks)
            holding.share.follow_rule(blocks.ids(self._channel.rank), blocks.owners)
            holding.share.basis = Basis.LINKED

    def give(self, holding: LocalTable, ranks: Ids, fields: Sequence[Column]) -> None:
        """Take the user's ranks for the owned rows. The other tables will follow them."""
        self._builder.move(holding, ranks, fields)
        holding.share.basis = Basis.GIVEN
        for other in self._holdings.tables.values():
            is_alike = other.table.axes == holding.table.axes > 0
            if is_alike and other.share.basis is not Basis.GIVEN and holding.share.whole.count:
                self._builder.move(other, holding.share.owners(_scaled(other, holding)), fields)
        self.start_over()

    def start_over(self) -> None:
        for holding in self._holdings.tables.values():
            if not holding.table.is_grid and holding.share.basis is not Basis.GIVEN:
                holding.share.basis = Basis.NONE
        self._holdings.invalidate()

    @property
    def has_work(self) -> bool:
        return any(h.share.basis is Basis.NONE for h in self._holdings.tables.values())

    def place(self, fields: Sequence[Column]) -> None:
        holdings = self._holdings
        keys = [column for column in fields if holdings.state(column).version]
        serials = {holdings.state(column).serial for column in keys}
        undecided = (Basis.NONE,) if serials <= self._seen else (Basis.NONE, Basis.BLIND)
        left = [h for h in holdings.tables.values() if h.share.basis in undecided]
        self._seen, links, tried = serials, self._links(keys), set[object]()
        while left:
            choices = (c for c in self._choices(left, links) if c[:2] not in tried)
            holding, link, basis = next(choices)
            tried.add((holding, link))
            ranks = self._ranks(holding, links, link)
            if ranks is not None:
                self._builder.move(holding, ranks, fields)
                holding.share.basis = basis
                left.remove(holding)

    def _links(self, keys: Sequence[Column]) -> list[Link]:
        holdings, found = self._holdings, dict[tuple[LocalTable, LocalTable], Link]()
        for column in keys:
            for slot in holdings.state(column).key_slots:
                if target := holdings.target(column, slot):
                    ends = holdings.of(column.table), target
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
            (follower, number, leader.share)
            for is_forward in (True, False)
            for number, link in enumerate(links)
            for follower, leader in [link[:2] if is_forward else link[1::-1]]
            if follower in left and leader not in left and self._can_lead(leader)
        ]
        on_meshes = [x for x in follows if not x[2].table.is_grid]
        yield from ((h, n, Basis.LINKED) for h, n, s in on_meshes if s.basis in _FIRM)
        webs = [link for link in links if _is_web(link)]
        # The edges of a mesh are joined by its cells too, but they in turn join its vertices.
        joiners = {link.referrer for link in webs if link.referrer is not link.target}
        webs.sort(key=lambda x: (x.target in joiners, -x.referrer.share.whole.count * len(x.keys)))
        cuttable = (link.target for link in webs if link.target in left)
        yield from ((h, "cut", Basis.LINKED) for h in cuttable if self._can_lead(h))
        yield from ((h, n, Basis.ROAMING) for h, n, s in follows if s.table.is_grid)
        yield from ((h, n, Basis.BLIND) for h, n, _ in on_meshes)
        yield max(left, key=lambda holding: holding.share.whole.count), "stay", Basis.BLIND

    def _can_lead(self, holding: LocalTable) -> bool:
        share = holding.share
        return share.basis is Basis.GIVEN or share.whole.count >= _FEW * self._channel.size

    def _ranks(self, holding: LocalTable, links: list[Link], way: int | str) -> Ids | None:
        if way == "stay" or self._channel.size == 1:
            return np.full(len(holding.share.owned), self._channel.rank)
        if isinstance(way, str):
            return self._cut(holding, [x for x in links if x.target is holding and _is_web(x)])
        link = links[way]
        leader = (link.target if holding is link.referrer else link.referrer).share
        ranks = self._forward(link) if holding is link.referrer else self._backward(link)
        ranks = np.where(ranks < 0, holding.share.in_runs(holding.share.owned), ranks)
        loads = self._channel.sum(np.bincount(ranks, minlength=self._channel.size))
        due = self._channel.counts(len(leader.owned)) / max(leader.whole.count, 1)
        is_even = (loads <= _UNEVEN * due * holding.share.whole.count + _FEW).all()
        return ranks if is_even or leader.basis is Basis.GIVEN else None

    def _keys(self, link: Link) -> Iterator[Ids]:
        return (self._holdings.take(column, None, [slot])[0] for column, slot in link.keys)

    def _forward(self, link: Link) -> Ids:
        """Each referrer goes with the first row that it holds."""
        first = np.full(len(link.referrer.share.owned), -1, np.int32)
        for keys in self._keys(link):
            first = np.where(first < 0, keys, first)
            if first.min(initial=0) >= 0:
                break
        targets = merged([first[first >= 0]])
        owners = np.append(link.target.share.owners(targets).astype(np.int32), -1)
        return owners[find(targets, first)]

    def _backward(self, link: Link) -> Ids:
        """Each row goes to the rank that holds it most often."""
        share, keys = link.target.share, np.concatenate(list(self._keys(link)))
        targets, counts = np.unique(keys[keys >= 0], return_counts=True)
        errand = Errand(self._channel, share.owners(targets))
        targets, votes = errand.there(targets, counts)
        at, senders = find(share.owned, targets), errand.senders()
        # Ties go by a hash, since the lowest rank would otherwise get every border.
        ties = (at.astype(np.int64) * 40503 + senders * 9973) % 251
        best = np.full(len(share.owned), -1, np.int64)
        np.maximum.at(best, at, (np.minimum(votes, 2**20) * 251 + ties) * 2**32 + senders)
        return np.where(best < 0, -1, best % 2**32)

    def _cut(self, holding: LocalTable, webs: list[Link]) -> Ids | None:
        """METIS is serial, so the first rank has the whole graph for a moment."""
        channel, share, found = self._channel, holding.share, []
        count = share.whole.count
        for link in webs:
            own = [share.owned] if link.referrer is holding else []
            found.append(partitioners.links([*own, *self._keys(link)], count))
        ours = pairs.distinct(np.concatenate(found))
        if not channel.sum([len(ours)])[0]:
            return None
        (joined,) = Errand(channel, np.zeros(len(ours), np.uint8)).there(ours)
        del ours, found
        parts = channel.together(
            lambda: joined if channel.rank else partitioners.cut_graph(joined, count, channel.size)
        )
        errand = Errand(channel, np.zeros(len(share.owned), np.uint8))
        return errand.back(parts.astype(np.int32)[errand.there(share.owned)[0]])[0]


_FIRM = Basis.LINKED, Basis.GIVEN


def _is_web(link: Link) -> bool:
    """Whether it joins rows of its target to one another."""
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
    ours, theirs = grid.share.whole.shape, other.share.whole.shape
    if not len(grid.share.owned):
        return grid.share.owned
    index = zip(np.unravel_index(grid.share.owned, ours), ours, theirs, strict=True)
    return np.asarray(np.ravel_multi_index([x * m // n for x, n, m in index], theirs))
