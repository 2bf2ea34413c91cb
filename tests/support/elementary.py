"""Hard arguments for the elementary functions, and their errors against NumPy's long double."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from relalg.backends.elementary.constants import PI

BINARY = {"atan2", "pow", "hypot", "fmod"}
BOUNDS = {"fmod": 0, "tan": 4, "pow": 4, "sinh": 4, "cosh": 4, "tanh": 4}
HALF_PI = np.arctan(np.longdouble(1)) * 2


def neighbours(values, dtype, reach=2):
    integer = np.int32 if dtype is np.float32 else np.int64
    bits = np.asarray(values).astype(dtype).view(integer)
    return (bits[:, None] + np.arange(-reach, reach + 1, dtype=integer)).ravel().view(dtype)


def special_values(name, dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    edges = [info.smallest_normal, info.max / 2, 0.5, 1, 2, 3, whole / 2, whole, 2 * whole]
    if name not in BINARY:
        ends = np.array([info.max, info.smallest_normal, info.smallest_subnormal], np.longdouble)
        ends = np.concatenate([ends, 2 * ends, ends / 2])
        edges += [*abs(np.log(ends)), *abs(np.log2(ends)), 0.5**0.5, 2**0.5, np.pi / 4, 2.0**23]
    plain = [0, np.inf, np.nan, info.max, 0.1, 2.5, 4, 1000, 1e30]
    tiny = info.smallest_subnormal * np.arange(1, 6, dtype=dtype)
    values = np.concatenate([np.array(plain, dtype), tiny, neighbours(edges, dtype)])
    values = np.concatenate([values, -values])
    return [grid.ravel() for grid in np.meshgrid(*[values] * (1 + (name in BINARY)))]


def samples(name, dtype, count, seed=0):
    """Arguments over the whole range, and more of them where the function is hard."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)

    def uniform(limit):
        return rng.uniform(-limit, limit, count)

    def spread(low, high):
        return np.exp2(rng.uniform(low, high, count)) * rng.choice([-1, 1], count)

    def anything():
        return spread(info.minexp - info.nmant, info.maxexp)

    def near_one():
        return 1 + spread(-info.nmant, -1)

    if name not in BINARY:
        parts = [anything(), uniform(1), uniform(4), spread(-60, 25), near_one(), -near_one()]
        parts += [uniform(info.maxexp * 1.2), np.round(spread(0, 23)) * HALF_PI]
        return [np.concatenate(parts).astype(dtype)]
    x = anything()
    pairs = [(anything(), anything()), (uniform(4), uniform(4)), (x, x * spread(-30, 3))]
    if name == "pow":
        for base in (abs(x), near_one(), 1 + uniform(0.5)):
            exponent = uniform(info.maxexp * 1.2) / np.log2(base.astype(dtype))
            pairs.append((base, exponent))
        pairs.append((uniform(10), np.round(uniform(40))))
    if name == "fmod":
        pairs.append((x.astype(dtype) * np.round(spread(0, 28)), x))
    return [np.concatenate(column).astype(dtype) for column in zip(*pairs, strict=True)]


def ulps(name, got, arguments):
    """Each result's error, which is infinite for a wrong NaN, infinity or sign."""
    info = np.finfo(got.dtype)
    if np.finfo(np.longdouble).nmant <= info.nmant:
        pytest.skip("this platform has no more precise reference")
    exact = getattr(np, name)(*(argument.astype(np.longdouble) for argument in arguments))
    rounded = exact.astype(got.dtype)
    exponent = np.frexp(np.maximum(abs(exact), info.smallest_normal))[1]
    error = abs(got - exact) / np.ldexp(np.longdouble(1), exponent - 1 - info.nmant)
    error = np.where(np.isfinite(rounded) & (exact != 0), error, np.inf)
    error[(got == rounded) & np.isinf(error)] = 0
    error[np.isnan(got) | (np.signbit(got) != np.signbit(exact))] = np.inf
    error[np.isnan(got) & np.isnan(exact)] = 0
    return error


def check(name, function, arguments):
    got = function(*arguments)
    error = ulps(name, got, arguments)
    i = error.argmax()
    call = f"{name}({', '.join(repr(argument[i]) for argument in arguments)})"
    assert error[i] <= BOUNDS.get(name, 2), f"{call} = {got[i]!r}"


def near_quadrants(dtype, reach):
    """For each exponent up to `reach`, the numbers that are closest to a multiple of pi/2."""
    half_pi, digits = PI / 2, np.finfo(dtype).nmant + 1
    closest = []
    for exponent, limit in itertools.product(range(1, reach + 1), (1, 2, 3)):
        unit = Fraction(2) ** (digits - exponent)
        ratio = (half_pi * unit).limit_denominator(max(int(2**exponent / half_pi / limit), 1))
        closest.append(float(ratio.numerator / unit))
    return neighbours(closest, dtype)


def check_exact_cases(function_named, dtype):
    def same(name, expected, *arguments):
        got = function_named(name)(*arguments)
        np.testing.assert_array_equal(got, np.array(expected, dtype), err_msg=name)

    info = np.finfo(dtype)
    for name in ("exp", "cos", "cosh"):
        same(name, 1, 0)
    for name in ("log", "acos"):
        same(name, 0, 1)
    same("tanh", [1, -1, 1], [np.inf, -np.inf, 30])
    same("expm1", -1, [-np.inf, -50])
    same("sin", 1, np.pi / 2)
    same("cos", -1, np.pi)
    same("asin", np.pi / 2, 1)
    same("acos", [np.pi, np.pi / 2], [-1, 0])
    same("atan", [np.pi / 4, np.pi / 2], [1, np.inf])
    same("atan2", [np.pi, np.pi / 2, 3 * np.pi / 4], [0, 1, 1], [-1, 0, -1])
    same("hypot", [5, 13, 17], [3, 5, 8], [4, 12, 15])

    n = np.arange(info.minexp - info.nmant, info.maxexp)
    same("exp2", np.ldexp(1.0, n), n)
    same("pow", np.ldexp(1.0, n), 2, n)
    same("log2", n, np.ldexp(1.0, n))
    n = range(11 if dtype is np.float32 else 23)
    same("log10", n, [float(10**i) for i in n])
    same("pow", [float(10**i) for i in n], 10, n)

    n = np.arange(-256, 257)
    same("cbrt", n, n**3)
    same("pow", abs(n), n**2, 0.5)
    cases = itertools.product(range(-300, 300), range(34))
    cases = [(b**e, b, e) for b, e in cases if abs(b**e) <= 2 ** (info.nmant + 1)]
    same("pow", *zip(*cases, strict=True))
    x = np.concatenate(samples("exp", dtype, 2000) + special_values("exp", dtype))
    same("pow", x, x, 1)
    same("hypot", abs(x), x, 0)
