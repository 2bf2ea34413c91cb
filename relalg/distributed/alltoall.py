"""All-to-all exchanges and all-gathers of arrays, between ranks that are in lockstep."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from relalg.distributed.channel import Channel

Columns = list[NDArray[Any]]
"""Arrays of one length, with a part of each item in each."""


class AllToAll:
    """A personalised all-to-all: it sends each item to the rank that `ranks` gives for it, and can
    bring back a reply for each. Making it and using it are collective."""

    def __init__(self, channel: Channel, ranks: NDArray[Any]) -> None:
        small = ranks.astype(np.uint16) if channel.size <= 2**16 else ranks  # for a radix sort
        self._comm, self._order = channel.comm, np.argsort(small, kind="stable")
        self.sent = np.bincount(ranks, minlength=channel.size).astype(np.int64)
        self.received = np.empty_like(self.sent)
        self._comm.Alltoall(self.sent, self.received)

    def in_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Sort the items' values by the rank that they go to."""
        return values.take(self._order)

    def send(self, *columns: NDArray[Any]) -> Columns:
        """Send the items, and give those that all ranks sent here, in the order of the ranks."""
        return _columns(self._alltoallv(self.in_order(_records(columns)), self.sent, self.received))

    def reply(self, *answers: NDArray[Any]) -> Columns:
        """Answer each item that was received, and give the answers to this rank's own items."""
        by_rank = self._alltoallv(_records(answers), self.received, self.sent)
        found = np.empty_like(by_rank)
        found[self._order] = by_rank
        return _columns(found)

    def _alltoallv(
        self, ours: NDArray[Any], sent: NDArray[Any], received: NDArray[Any]
    ) -> NDArray[Any]:
        found, item = np.empty(received.sum(), ours.dtype), _item(ours.itemsize)
        self._comm.Alltoallv(
            [ours.view(np.uint8), sent, item], [found.view(np.uint8), received, item]
        )
        return found

    def senders(self) -> NDArray[np.int64]:
        """The rank from which each received item came."""
        return np.repeat(np.arange(len(self.received)), self.received)


def joined(channel: Channel, columns: Columns) -> Columns:
    """All-gather: give all ranks' items, end to end."""
    ours, counts = _records(columns), channel.counts(len(columns[0]))
    found, item = np.empty(counts.sum(), ours.dtype), _item(ours.itemsize)
    channel.comm.Allgatherv([ours.view(np.uint8), item], [found.view(np.uint8), counts, item])
    return _columns(found)


def _records(columns: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Interleave columns, so that they travel in one message."""
    found = np.empty(len(columns[0]), [(str(i), x.dtype) for i, x in enumerate(columns)])
    for i, column in enumerate(columns):
        found[str(i)] = column
    return found


def _columns(records: NDArray[Any]) -> Columns:
    return [records[name] for name in records.dtype.names or ()]


@functools.cache
def _item(size: int) -> MPI.Datatype:
    """The datatype of one record. MPI counts in 32 bits, which is enough for rows but not for their
    bytes."""
    return MPI.BYTE.Create_contiguous(size).Commit()
