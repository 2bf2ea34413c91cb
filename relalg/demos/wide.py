"""Integers as wide as they need to be, for kernels. It is plain Python, run while they are staged.

Its lists and bounds are gone by the time that a kernel runs: only `Int32` arithmetic is left.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from relalg import Int32, select, sign

BITS = 13  # in a limb. Not every GPU has Int64, and an Int32 must hold sums of limbs' products
_MOST_TERMS = 2 ** (31 - 2 * BITS) - 1  # leaves room for a carry


class Wide:
    """The sum of `words[i] << BITS * i`, which the caller knows to be from `-bound` to `bound`.

    The bound decides the number of limbs. The last has the sign, and no other is negative.
    """

    def __init__(self, words: Sequence[Int32], bound: int) -> None:
        self.bound, self.limbs = bound, list(words)
        while BITS * len(self.limbs) < bound.bit_length():
            self.limbs.append(Int32(0))
        for i in range(len(self.limbs) - 1):
            self.limbs[i + 1] += self.limbs[i] >> BITS
            self.limbs[i] &= 2**BITS - 1

    def __add__(self, other: Wide) -> Wide:
        pairs = zip_longest(self.limbs, other.limbs, fillvalue=Int32(0))
        return Wide([a + b for a, b in pairs], self.bound + other.bound)

    def __sub__(self, other: Wide) -> Wide:
        pairs = zip_longest(self.limbs, other.limbs, fillvalue=Int32(0))
        return Wide([a - b for a, b in pairs], self.bound + other.bound)

    def __mul__(self, other: Wide) -> Wide:
        if min(len(self.limbs), len(other.limbs)) > _MOST_TERMS:
            raise OverflowError(f"one factor must have at most {_MOST_TERMS * BITS} bits")
        words = [Int32(0)] * (len(self.limbs) + len(other.limbs) - 1)
        for i, a in enumerate(self.limbs):
            for j, b in enumerate(other.limbs):
                words[i + j] += a * b
        return Wide(words, self.bound * other.bound)

    def sign(self) -> Int32:
        found = Int32(0)
        for limb in self.limbs:
            found = select(limb == 0, found, sign(limb))
        return found
