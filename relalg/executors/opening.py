"""Chooses between one process and MPI. No other module outside `distributed` imports that package.

The imports are late because importing mpi4py starts MPI.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from relalg.backends.device import Device
from relalg.executors.local import LocalExecutor, OneRank
from relalg.runtime.context import Context
from relalg.runtime.executor import Communicator
from relalg.staging.errors import DeviceError


def open_context(comm: object, device: object, opened: Callable[[int | None], Device]) -> Context:
    """`opened` opens `device`, given this rank's share of the threads, or None for all."""
    if comm is None:
        context = Context(opened(None))
        context.executor = LocalExecutor(context)
        return context
    if "mpi4py.MPI" not in sys.modules:
        raise DeviceError(
            f"comm is a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}. "
            "relalg's extra `mpi` installs that"
        )
    from relalg.distributed.opening import open_distributed

    return open_distributed(comm, device, opened)


def open_communicator(comm: object) -> Communicator:
    if comm is None:
        return OneRank()
    from relalg.distributed.channel import channel_of

    return channel_of(comm)
