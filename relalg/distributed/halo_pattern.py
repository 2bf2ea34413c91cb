"""Communication patterns: which rows each rank sends to which other, for one set of ghosts."""

from __future__ import annotations

import numpy as np

from relalg.distributed.alltoall import AllToAll
from relalg.distributed.channel import Channel
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Ids, find

_MOST_KEPT = 16  # for each table


class HaloPattern:
    """For each neighbour, its rows that are ghosts here, and the rows owned here that are its
    ghosts. Making one is collective."""

    def __init__(self, channel: Channel, local: LocalTable, ghosts: Ids) -> None:
        exchange = AllToAll(channel, local.ownership.owners(ghosts))
        self.local, self.ghosts = local, ghosts
        self.ghosts_by_rank = _by_rank(exchange.in_order(ghosts), exchange.sent)
        self.owned_by_rank = _by_rank(exchange.send(ghosts)[0], exchange.received)
        self.within: set[HaloPattern] = {self}  # those that have all its ghosts, on every rank


def _by_rank(ids: Ids, counts: Ids) -> dict[int, Ids]:
    ends = np.cumsum(counts)
    return {int(r): ids[ends[r] - counts[r] : ends[r]] for r in np.flatnonzero(counts)}


class HaloPatterns:
    """A cache of patterns. Launches with the same ghosts share one, so each can tell what another
    has already fetched."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._known: dict[LocalTable, tuple[int, list[HaloPattern]]] = {}

    def to(self, local: LocalTable, ghosts: Ids) -> HaloPattern | None:
        """The pattern for these ghosts, or None if no rank has any. It is collective."""
        version, known = self._known.get(local, (-1, []))
        known = known if version == local.ownership.version else []
        flags = [bool(len(ghosts))]
        for pattern in known:
            shared = int(np.count_nonzero(find(pattern.ghosts, ghosts) >= 0))
            flags += [shared < len(ghosts), shared < len(pattern.ghosts)]
        exists, *flags = self._channel.any(flags)
        if not exists:
            return None
        others = list(zip(known, flags[::2], flags[1::2], strict=True))
        for pattern, has_more, has_fewer in others:
            if not (has_more or has_fewer):
                return pattern
        new = HaloPattern(self._channel, local, ghosts)
        for pattern, has_more, has_fewer in others:
            new.within |= set() if has_more else {pattern}
            pattern.within |= set() if has_fewer else {new}
        for old in known[: 1 - _MOST_KEPT]:
            for pattern in (*known, new):
                pattern.within -= set() if pattern is old else {old}
        self._known[local] = local.ownership.version, [*known[1 - _MOST_KEPT :], new]
        return new
