"""Halo exchange: moves some fields' values between owners and ghosts, in one message to each
neighbour."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from relalg.distributed.halo_pattern import HaloPattern
from relalg.distributed.ids import Ids
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.packing import Batch, Packer
from relalg.distributed.packing_gpu import GpuPacker
from relalg.staging import ir
from relalg.staging.ir.types import Column, stored_as

_WORD = 8  # bytes


class FieldHalo(NamedTuple):
    """One field's part in an exchange. Without a reduction its values go from owners to ghosts.
    With one the exchange is reversed, and they are reduced into the owners' rows."""

    column: Column
    slots: tuple[int, ...]
    pattern: HaloPattern
    reduction: ir.Reduction | None = None


class _MessageBuffer:
    """The messages to or from all neighbours, end to end. Each has a run for each slot."""

    def __init__(self, tables: LocalTables, halos: Sequence[FieldHalo], *, of_ghosts: bool) -> None:
        sides = [p.pattern.ghosts_by_rank if of_ghosts else p.pattern.owned_by_rank for p in halos]
        runs: list[list[tuple[Ids, list[int]]]] = [[] for _ in halos]
        size, bounds = 0, {}
        for rank in sorted({rank for side in sides for rank in side}):
            start = size
            for halo, side, found in zip(halos, sides, runs, strict=True):
                if rank in side:
                    found.append((side[rank], []))
                    for slot in halo.slots:
                        found[-1][1].append(size)
                        length = len(side[rank]) * stored_as(halo.column.slots[slot]).dtype.itemsize
                        size += -(-length // _WORD) * _WORD
            bounds[rank] = slice(start // _WORD, size // _WORD)
        words = np.zeros(size // _WORD, np.uint64)
        self.messages = {rank: words[part] for rank, part in bounds.items()}
        batches = [_batch(p, found) for p, found in zip(halos, runs, strict=True) if found]
        packer = GpuPacker if tables.context.device.has_own_memory else Packer
        self.packer = packer(tables, batches, words.view(np.uint8))


def _batch(halo: FieldHalo, runs: list[tuple[Ids, list[int]]]) -> Batch:
    places: dict[int, NDArray[Any]] = {}
    for i, slot in enumerate(halo.slots):
        size = stored_as(halo.column.slots[slot]).dtype.itemsize
        places[slot] = np.concatenate([at[i] // size + np.arange(len(ids)) for ids, at in runs])
    return Batch(halo.column, np.concatenate([ids for ids, _ in runs]), places, halo.reduction)


class HaloExchange:
    """A non-blocking exchange that can be repeated. Its halos all go in the same direction."""

    def __init__(self, tables: LocalTables, halos: Sequence[FieldHalo]) -> None:
        self._channel, is_reverse = tables.channel, halos[0].reduction is not None
        self._out = _MessageBuffer(tables, halos, of_ghosts=is_reverse)
        self._in = _MessageBuffer(tables, halos, of_ghosts=not is_reverse)
        self._requests: list[MPI.Request] = []

    def clear(self) -> None:
        """Set the ghosts to the reduction's identity, before a launch that reduces into them."""
        self._out.packer.clear()

    def send(self) -> None:
        comm, tag = self._channel.comm, self._channel.tag
        self._requests = [comm.Irecv(words, r, tag) for r, words in self._in.messages.items()]
        self._out.packer.pack()
        self._requests += [comm.Isend(words, r, tag) for r, words in self._out.messages.items()]

    def receive(self) -> None:
        MPI.Request.Waitall(self._requests)
        self._requests = []
        self._in.packer.unpack()

    def abandon(self) -> None:
        """Cancel the messages in flight. The exchange must not be used again."""
        self._channel.abandon(self._requests, (self._in.messages, self._out.messages))
