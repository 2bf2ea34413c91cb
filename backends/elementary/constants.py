"""Constants to more than 160 bits, to be cut into floating-point terms by `values.split`."""

from fractions import Fraction


def _arc(n: int, sign: int, bits: int = 192) -> Fraction:
    """The series of atanh(1/n) if `sign` is 1, and of atan(1/n) if it is -1, in fixed point."""
    one = 1 << bits
    terms = (sign**i * one // (n ** (2 * i + 1) * (2 * i + 1)) for i in range(bits * 5 // 16))
    return Fraction(sum(terms), one)


def _pi(bits: int) -> Fraction:
    return 16 * _arc(5, -1, bits) - 4 * _arc(239, -1, bits)  # Machin's formula


def two_over_pi(bits: int) -> int:
    """The first `bits` binary places of 2/pi."""
    return (2 << bits) // _pi(bits + 64)


PI = _pi(192)
LN2 = 2 * _arc(3, 1)
LN10 = 3 * LN2 + 2 * _arc(9, 1)  # 10 = 8 * 5/4
