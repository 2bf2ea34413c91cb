"""Checksums of arrays, by which ranks find out whether they were given the same data."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ENDS = slice(1), slice(-1, None)


def digest_of(slots: Sequence[NDArray[Any]], start: int = 0) -> int:
    """A checksum of some arrays. An axis along which nothing changes counts once, whether or not it
    is broadcast."""
    for slot in slots:
        bits = unbroadcast(slot).view(f"u{slot.itemsize}")
        for axis in range(bits.ndim):
            first, last = (bits[(slice(None),) * axis + (end,)] for end in _ENDS)
            bits = first if (first == last).all() and (first == bits).all() else bits
        start = zlib.crc32(repr(bits.shape).encode(), start)
        start = zlib.crc32(np.ascontiguousarray(bits).reshape(-1).view(np.uint8).data, start)
    return start


def unbroadcast(slot: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(slot[tuple(slice(None if stride else 1) for stride in slot.strides)])
