"""Routes: which of its rows each rank sends to which other, for one set of ghosts."""

from __future__ import annotations

import numpy as np

from relalg.distributed.alltoall import Errand
from relalg.distributed.channel import Channel
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Ids, find

_MOST_KEPT = 16  # for each table


class HaloPattern:
    def __init__(self, channel: Channel, holding: LocalTable, ghosts: Ids) -> None:
        errand = Errand(channel, holding.share.owners(ghosts))
        self.holding, self.ghosts = holding, ghosts
        self.borrowed = _by_rank(errand.in_order(ghosts), errand.sent)
        self.lent = _by_rank(errand.there(ghosts)[0], errand.received)
        self.within: set[HaloPattern] = {self}  # the routes that have all its ghosts, on every rank


def _by_rank(ids: Ids, counts: Ids) -> dict[int, Ids]:
    ends = np.cumsum(counts)
    return {int(r): ids[ends[r] - counts[r] : ends[r]] for r in np.flatnonzero(counts)}


class Routes:
    """Launches with the same ghosts get one route, so each finds what another has fetched."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._known: dict[LocalTable, tuple[int, list[HaloPattern]]] = {}

    def to(self, holding: LocalTable, ghosts: Ids) -> HaloPattern | None:
        """None if no rank has a ghost. It is collective."""
        version, known = self._known.get(holding, (-1, []))
        known = known if version == holding.share.version else []
        flags = [bool(len(ghosts))]
        for route in known:
            shared = int(np.count_nonzero(find(route.ghosts, ghosts) >= 0))
            flags += [shared < len(ghosts), shared < len(route.ghosts)]
        exists, *flags = self._channel.any(flags)
        if not exists:
            return None
        others = list(zip(known, flags[::2], flags[1::2], strict=True))
        for route, has_more, has_fewer in others:
            if not (has_more or has_fewer):
                return route
        new = HaloPattern(self._channel, holding, ghosts)
        for route, has_more, has_fewer in others:
            new.within |= set() if has_more else {route}
            route.within |= set() if has_fewer else {new}
        for old in known[: 1 - _MOST_KEPT]:
            for route in (*known, new):
                route.within -= set() if route is old else {old}
        self._known[holding] = holding.share.version, [*known[1 - _MOST_KEPT :], new]
        return new
