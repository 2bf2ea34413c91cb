"""Starts a store on the ranks of a communicator."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

from relalg.backends.cpu.runtime.cores import default_threads
from relalg.backends.device import Device
from relalg.distributed.channel import channel_of
from relalg.distributed.executor import DistributedExecutor
from relalg.runtime.context import Context


def open_distributed(comm: object, device: object, open_device: Callable[[int], Device]) -> Context:
    """Give the user's context. `open_device` takes this rank's share of the threads."""
    channel = channel_of(comm)
    with channel.lockstep():
        channel.agree("making a store")
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        everyone = channel.comm.allgather((socket.gethostname(), cores))
        here = {r: x for r, (name, x) in enumerate(everyone) if name == everyone[channel.rank][0]}

        def opened() -> Device:
            if device == "cuda":
                from relalg.backends.cuda.driver import choose_gpu

                choose_gpu(list(here).index(channel.rank))
            return open_device(_threads(sum(not cores.isdisjoint(x) for x in here.values())))

        context = Context(channel.together(opened))
        context.executor = DistributedExecutor(comm, channel, context)
        return context


def _threads(sharers: int) -> int:
    """For one of so many ranks that may run on the same cores."""
    is_chosen = os.environ.get("RELALG_THREADS", "").strip()
    return default_threads() if is_chosen else max(default_threads() // sharers, 1)
