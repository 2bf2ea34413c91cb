"""Random numbers that are a pure function of a seed, a row's id and the number of the draw.

The generator is Philox4x32-10. Its key is the seed, and its counter is the row's id, the two
halves of the draw, and a word for the distribution and the block within one value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from relalg.staging.errors import StagingError
from relalg.staging.tracing.promotion import operand, scalar_of
from relalg.staging.tracing.symbols import describe
from relalg.typed import kinds
from relalg.typed.maths import cos, log, sin, sqrt
from relalg.typed.matrices import Mat
from relalg.typed.relations import Relation, row_id
from relalg.typed.scalars import Float32, Float64, Int32, Integer, Real, UInt32, UInt64
from relalg.typed.tensors import Tensor
from relalg.typed.vectors import Vec

_X = TypeVar("_X", bound="Real | Vec[Any, Any] | Mat[Any, Any, Any]")


def _halves(wide: UInt64) -> tuple[UInt32, UInt32]:
    return UInt32(wide), UInt32(wide >> 32)


def philox(counter: Sequence[UInt32], key: Sequence[UInt32]) -> tuple[UInt32, ...]:
    (a, b, c, d), (j, k) = counter, key
    for _ in range(10):
        a_low, a_high = _halves(UInt64(a) * 0xD2511F53)
        c_low, c_high = _halves(UInt64(c) * 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ j, c_low, a_high ^ d ^ k, a_low
        j, k = j + 0x9E3779B9, k + 0xBB67AE85
    return a, b, c, d


def _two_words(value: object, name: str) -> tuple[UInt32, UInt32]:
    number: Any = operand(value)
    if number is None or not scalar_of(number).is_integer:
        raise StagingError(f"a {name} is an integer, not {describe(value)}")
    is_negative = isinstance(number, int) and -(2**63) <= number < 0
    return _halves(UInt64(number + 2**64 if is_negative else number))


def _fractions(scalar: type[Any], words: Iterator[UInt32]) -> Iterator[Any]:
    """Evenly spread in [0, 1). Each takes as many bits as its type holds exactly."""
    for word in words:
        if scalar is Float32:
            yield Float32(Int32(word >> 8)) * 2.0**-24
        else:
            high, low = Float64(Int32(word >> 5)), Float64(Int32(next(words) >> 6))
            yield high * 2.0**-27 + low * 2.0**-53


def _normals(fractions: Iterator[Any]) -> Iterator[Any]:
    """Box and Muller's transform."""
    for fraction in fractions:
        radius, angle = sqrt(-2 * log(1 - fraction)), math.tau * next(fractions)
        yield radius * cos(angle)
        yield radius * sin(angle)


_DISTRIBUTIONS: tuple[Callable[[Iterator[Any]], Iterator[Any]], ...] = (iter, _normals)


def _sample(distribution: int, kind: type[_X], row: Relation, seed: object, draw: object) -> _X:
    is_tensor = isinstance(kind, type) and issubclass(kind, Tensor)
    arguments = getattr(kind, "__arguments__", ()) if is_tensor else ()
    scalar = arguments[-1] if arguments else kind
    if scalar not in (Float32, Float64):
        name = getattr(kind, "__name__", describe(kind))
        raise StagingError(
            f"a random value is a Float32 or Float64, or a Vec or Mat of them, not {name}"
        )
    key, counter = _two_words(seed, "seed"), (UInt32(row_id(row)), *_two_words(draw, "draw"))
    blocks = itertools.count(distribution << 16)
    words = (word for block in blocks for word in philox((*counter, UInt32(block)), key))
    numbers = _DISTRIBUTIONS[distribution](_fractions(scalar, words))
    value: _X = kinds.assemble(kinds.kind_of(kind), numbers)
    return value


def random_uniform(
    kind: type[_X], row: Relation, seed: Integer | int, draw: Integer | int = 0
) -> _X:
    """A scalar, vector or matrix of independent numbers in [0, 1).

    Equal arguments give equal numbers. For fresh ones, change `draw` or `seed`.
    """
    return _sample(0, kind, row, seed, draw)


def random_normal(
    kind: type[_X], row: Relation, seed: Integer | int, draw: Integer | int = 0
) -> _X:
    """Like `random_uniform`, and independent of it, but normal with mean 0 and variance 1."""
    return _sample(1, kind, row, seed, draw)
