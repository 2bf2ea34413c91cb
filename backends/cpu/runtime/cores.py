"""How many threads this process can keep busy."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from relalg.backends.cpu.runtime.pool_records import MAX_THREADS
from relalg.staging.errors import DeviceError


def default_threads() -> int:
    """RELALG_THREADS, or else the cores that the affinity mask and the CPU quota allow."""
    chosen = os.environ.get("RELALG_THREADS", "").strip()
    if chosen:
        with suppress(ValueError):
            if 1 <= int(chosen) <= MAX_THREADS:
                return int(chosen)
        raise DeviceError(
            f"RELALG_THREADS is {chosen!r}. Set it to a whole number from 1 to {MAX_THREADS}, "
            "or unset it to use every core."
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))))


@functools.cache
def _quota(membership: Path, root: Path) -> int:
    """The tightest cgroup CPU quota on this process, rounded up to whole cores."""
    cores = MAX_THREADS
    for files in _quota_files(membership, root):
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0 and period > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _quota_files(membership: Path, root: Path) -> Iterator[list[Path]]:
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, name = line.partition(":")[2].partition(":")
        group = Path(name.lstrip("/"))
        # Ancestors' quotas bind too, and a container sees its own group as the root.
        for folder in (group, *group.parents):
            if not controllers:
                yield [root / folder / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [root / "cpu" / folder / f"cpu.cfs_{n}_us" for n in ("quota", "period")]
