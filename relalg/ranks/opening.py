"""Starts a store on the ranks of a communicator."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

from relalg.backends.cpu.cores import default_threads
from relalg.backends.device import Device
from relalg.ranks.channel import Channel, channel_of
from relalg.ranks.team import Team


def open_team(comm: object, open_device: Callable[[int], Device]) -> Team:
    """`open_device` takes the number of threads that is this rank's share of its cores."""
    channel = channel_of(comm)
    with channel.lockstep():
        channel.agree("making a store")
        sharers = _sharers(channel)
        device = channel.together(lambda: open_device(_threads(sharers)))
    return Team(channel, device)


def _sharers(channel: Channel) -> int:
    """How many ranks may run on this one's cores."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    name = socket.gethostname()
    everyone = channel.comm.allgather((name, cores))
    return sum(other == name and not cores.isdisjoint(theirs) for other, theirs in everyone)


def _threads(sharers: int) -> int:
    is_chosen = os.environ.get("RELALG_THREADS", "").strip()
    return default_threads() if is_chosen else max(default_threads() // sharers, 1)
