"""How much more memory this process can touch."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path


def free_memory() -> float:
    """In bytes. Where the system does not say, it is all the machine has, or else infinity."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError, KeyError):
        limits.append(1024 * _numbers("/proc/meminfo")["MemAvailable:"])
    with contextlib.suppress(OSError, ValueError, KeyError):  # a container's
        most = int(Path("/sys/fs/cgroup/memory.max").read_text())
        limits.append(most - _numbers("/sys/fs/cgroup/memory.stat")["anon"])
    return min(limits)


def _numbers(path: str) -> dict[str, int]:
    lines = map(str.split, Path(path).read_text().splitlines())
    return {name: int(number) for name, number, *_ in lines}
