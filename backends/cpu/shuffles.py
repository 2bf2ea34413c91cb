"""Transposes between vectors of one slot for many rows (SoA), and records of one row (AoS)."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.backends.cpu.llvm import Function, LlvmValue


def concatenate(fn: Function, pieces: Sequence[LlvmValue]) -> LlvmValue:
    while len(pieces) > 1:
        picks = range(2 * pieces[0].type.lanes)
        pieces = [fn.shuffle(a, b, picks) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def transpose(fn: Function, vectors: Sequence[LlvmValue]) -> list[LlvmValue]:
    """Transpose the square that `k` vectors make in each group of `k` lanes, for `k` of 2 or 4.

    A group is 16 bytes, and shuffles within those are the cheapest on every processor.
    """
    k, width = len(vectors), vectors[0].type.lanes

    def mix(a: LlvmValue, b: LlvmValue, pattern: Sequence[int]) -> LlvmValue:
        picks = [g + p % k + p // k * width for g in range(0, width, k) for p in pattern]
        return fn.shuffle(a, b, picks)

    if k == 2:
        return [mix(vectors[0], vectors[1], pattern) for pattern in ((0, 2), (1, 3))]
    a, b, c, d = vectors
    halves = [(mix(a, b, p), mix(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, p) for x, y in halves for p in ((0, 1, 4, 5), (2, 3, 6, 7))]


def from_chunks(fn: Function, chunks: Sequence[LlvmValue]) -> list[LlvmValue]:
    """Given 16 or 32 bytes for each lane, return a vector for each of their words."""
    k, length = 128 // chunks[0].type.bits, chunks[0].type.lanes
    rows = [concatenate(fn, chunks[j::k]) for j in range(k)]
    if length == k:
        return transpose(fn, rows)
    picks = [first + i for first in range(0, rows[0].type.lanes, length) for i in range(k)]
    halves = ([fn.shuffle(x, x, [pick + half for pick in picks]) for x in rows] for half in (0, k))
    return [word for half in halves for word in transpose(fn, half)]


def to_chunks(fn: Function, vectors: Sequence[LlvmValue]) -> list[LlvmValue]:
    """The inverse of `from_chunks`."""
    k, rows = len(vectors), transpose(fn, vectors)
    return [
        fn.shuffle(row, row, range(group, group + k))
        for group in range(0, vectors[0].type.lanes, k)
        for row in rows
    ]


def deinterleave(fn: Function, vectors: Sequence[LlvmValue]) -> list[LlvmValue]:
    """Given consecutive records of a power of two of words, return a vector for each word."""
    width = vectors[0].type.lanes
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [fn.shuffle(a, b, range(odd, 2 * width, 2)) for odd in (0, 1) for a, b in pairs]
    return list(vectors)


def interleave(fn: Function, vectors: Sequence[LlvmValue]) -> list[LlvmValue]:
    """The inverse of `deinterleave`."""
    width, half = vectors[0].type.lanes, len(vectors) // 2
    zipped = [lane + side * width for lane in range(width) for side in (0, 1)]
    for _ in range(len(vectors).bit_length() - 1):
        vectors = [
            fn.shuffle(a, b, picks)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for picks in (zipped[:width], zipped[width:])
        ]
    return list(vectors)


def permute(fn: Function, vector: LlvmValue, picks: LlvmValue) -> LlvmValue:
    """Lane `i` takes lane `picks[i]`. LLVM makes one instruction of this, for 32-bit elements."""
    kind, whole = vector.type, vector.type.of(f"i{vector.type.bits}")
    if kind.bits == 64:
        bits = fn.cast("bitcast", vector, whole)
        halves = (fn.cast("trunc", x, picks.type) for x in (bits, fn.binary("lshr", bits, 32)))
        low, high = (fn.cast("zext", permute(fn, half, picks), whole) for half in halves)
        return fn.cast("bitcast", fn.binary("or", low, fn.binary("shl", high, 32)), kind)
    if kind.bits < 32:
        return fn.cast("trunc", permute(fn, fn.cast("zext", vector, picks.type), picks), kind)
    result = LlvmValue(kind, "poison")
    for lane in range(kind.lanes):
        result = fn.insert(result, fn.extract(vector, fn.extract(picks, lane)), lane)
    return result
