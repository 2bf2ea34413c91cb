"""Communicates with the other ranks, and makes sure that none of them waits for ever.

Every call that communicates opens with a collective consistency check, which has the same form
whatever the call is. So ranks that make different calls, or exit, meet there and get an error.
After the check they are in lockstep, and an error that they have not agreed on aborts the job.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from relalg.staging.errors import DataError, DeviceError, RelalgError

_T = TypeVar("_T")
_LEAVING = "exiting"
_TAGS = 32767  # the least that MPI promises
_STORES, _STORE_SHIFT = 2**14, 48  # the top of a history says whose it is
_channels: list[Channel] = []
_process = os.getpid()


def channel_of(comm: object) -> Channel:
    """The communicator's channel. Its stores share it, so a rank that picks the wrong store is
    detected."""
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise DeviceError(f"comm is a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}")
    found = comm.Get_attr(_attribute())
    if not isinstance(found, Channel):
        found = Channel(comm.Dup())
        comm.Set_attr(_attribute(), found)
        _channels.append(found)
    return found


class Channel:
    """A private duplicate of the user's communicator, with collectives that propagate errors."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()
        self.tag = 0  # it changes when messages are abandoned, so that they match no later receive
        self._abandoned: list[object] = []
        self._stores = 0

    def new_store_bits(self) -> int:
        """The bits that set a new store's history apart from those of the others."""
        self._stores += 1
        return self._stores % _STORES << _STORE_SHIFT

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[None]:
        """A block in which other ranks will wait for this one, so it may be left only by an error
        that all raise."""
        try:
            yield
        except BaseException as error:
            self.raise_or_abort(error)

    def raise_or_abort(self, error: BaseException) -> NoReturn:
        """Raise an error that all ranks are raising. Any other aborts the job."""
        if getattr(error, "_is_on_all_ranks", False) or self.size == 1:
            try:
                raise error
            finally:
                del error  # in a cycle with its traceback, it would hold the callers' stores
        traceback.print_exception(error)
        _abort()

    def agree(self, what: str, digest: int = 0, history: int = 0, *, flag: bool = False) -> bool:
        """Make a consistency check, and say whether any rank set its `flag`."""
        return ConsistencyCheck(self, what, digest, history, flag=flag).finish()

    def raise_on_all(self, error: BaseException | None, order: int = 0) -> NoReturn:
        """Some rank has failed. Raise on all the error that is first in `order`."""
        kind = type(error) if type(error).__module__ == "relalg" else None
        text = str(error) if kind else f"{type(error).__name__}: {error}"
        if error is not None and kind is not None:
            forget_frames(error)
        told = self.comm.allgather(error and (order, self.rank, kind, text))
        _, rank, kind, text = min(filter(None, told), key=lambda report: report[:2])
        if not all(report and report[2:] == (kind, text) for report in told):
            text += f"\nThis happened on rank {rank}."
        raise on_all_ranks((kind or DeviceError)(text)) from (error if kind is None else None)

    def together(self, attempt: Callable[[], _T]) -> _T:
        """In lockstep, do something that may fail on some ranks, and then fails on all."""
        try:
            result = attempt()
        except Exception as error:
            self.any([True])
            self.raise_on_all(error)
        if self.any([False])[0]:
            self.raise_on_all(None)
        return result

    def gather(self, ours: _T) -> list[_T]:
        return self.comm.allgather(ours)

    def any(self, flags: Sequence[bool | np.bool_]) -> list[bool]:
        return [bool(count) for count in self.sum(flags)]

    def sum(self, numbers: Any) -> NDArray[np.int64]:
        totals = np.array(numbers, np.int64)
        self.comm.Allreduce(MPI.IN_PLACE, totals, MPI.SUM)
        return totals

    def counts(self, count: int) -> NDArray[np.int64]:
        """All-gather one number from each rank."""
        found = np.empty(self.size, np.int64)
        self.comm.Allgather(np.array([count], np.int64), found)
        return found

    def abandon(self, requests: Sequence[MPI.Request], buffers: object) -> None:
        """Cancel messages that will never be matched. Their buffers are kept, since MPI may go on
        using them."""
        for request in filter(None, requests):
            request.Cancel()
            request.Free()
        self._abandoned.append(buffers)

    def mismatch_error(self, what: str, digest: int, history: int) -> RelalgError:
        """After a consistency check has failed, find out how the ranks differ."""
        self.tag = (self.tag + 1) % _TAGS
        calls = self.comm.allgather((what, digest, history))
        part, other = next(
            (part, rank)
            for part in (0, 2, 1)
            for rank, call in enumerate(calls)
            if call[part] != calls[0][part]
        )
        advice = "Every rank must make the same calls on a store, in the same order"
        if part == 0:
            text = f"rank 0 is {calls[0][0]}, but rank {other} is {calls[other][0]}. {advice}"
        elif (calls[0][2] ^ calls[other][2]) >> _STORE_SHIFT:
            text = f"ranks 0 and {other} are {what} on different stores. {advice}"
        elif part == 1:
            text = f"ranks 0 and {other} have different data while {what}. All ranks must give the "
            text += "same. For data of which each has a part, use store.load_part"
        else:
            text = f"ranks 0 and {other} have run different launches on this store, or given them "
            text += f"different arguments, so its data can no longer be used. {advice}"
        return on_all_ranks(DataError(text))


class ConsistencyCheck:
    """A non-blocking all-reduce that tests whether all ranks are making the same call, on the same
    data, after the same earlier calls."""

    def __init__(
        self, channel: Channel, what: str, digest: int, history: int, *, flag: bool = False
    ) -> None:
        self._channel, self._call = channel, (what, digest, history)
        name = zlib.crc32(what.encode(errors="replace"))
        self._words = np.array([name, digest, history, -name, -digest, -history, flag], np.int64)
        self.request = channel.comm.Iallreduce(MPI.IN_PLACE, self._words, MPI.MAX)

    def finish(self) -> bool:
        """Raise on all ranks if they differ. Otherwise say whether any set its flag."""
        self.request.Wait()
        a, b, c, least_a, least_b, least_c, flag = self._words.tolist()
        # A rank that raises its flag may have no digest to give.
        if a + least_a or (b + least_b and not flag) or c + least_c:
            raise self._channel.mismatch_error(*self._call)
        return bool(flag)


def on_all_ranks(error: RelalgError) -> RelalgError:
    """Mark an error that every rank is raising at the same point."""
    vars(error)["_is_on_all_ranks"] = True
    return error


@functools.cache
def _attribute() -> int:
    """The key under which a communicator keeps its channel. The first call also installs the hooks
    for an uncaught exception and for exit."""
    earlier = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        try:
            earlier(kind, error, at)
        finally:
            if _is_running() and MPI.COMM_WORLD.Get_size() > 1:
                _abort()

    sys.excepthook = report
    atexit.register(_leave)
    return MPI.Comm.Create_keyval()


def forget_frames(error: BaseException) -> None:
    """Drop the traceback of an error that is raised anew. Its frames hold it, and the store, in a
    cycle."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def _is_running() -> bool:
    return os.getpid() == _process and not MPI.Is_finalized()


def _abort() -> NoReturn:
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    MPI.COMM_WORLD.Abort(1)


def _leave() -> None:
    """At exit, answer every consistency check until the other ranks exit too."""
    if not _is_running():
        return
    calls = {channel: ConsistencyCheck(channel, _LEAVING, 0, 0) for channel in _channels}
    while calls:
        channel = list(calls)[MPI.Request.Waitany([call.request for call in calls.values()])]
        try:
            calls.pop(channel).finish()
        except DataError:
            calls[channel] = ConsistencyCheck(channel, _LEAVING, 0, 0)
