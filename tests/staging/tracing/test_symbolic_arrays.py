"""NumPy, given values that depend on the row, computes what it does for numbers or is refused."""

import warnings

import numpy as np
import pytest
import scipy.special
from support.scalars import NS, XS, Cases, agree, as_kernel, launched

from relalg import Float32, Float64, StagingError, UInt8, kernel

TABLE = np.arange(12.0).reshape(3, 4)

# Each takes a float and an int, and gives the arguments of a call.
ARGUMENTS = [
    lambda x, n: (x,),
    lambda x, n: (n, 2),
    lambda x, n: ([x, 2, n],),
    lambda x, n: (np.array([x, np.nan, n]),),
    lambda x, n: (np.array([n, 3, n + 1]), 1),
    lambda x, n: (np.array([x > 0, n > 0, True]),),
    lambda x, n: (np.array([x > 0, n > 0, True]), np.array([n > 1, x > 1, True])),
    lambda x, n: (np.array([[x, 1], [n, 2]]),),
    lambda x, n: (np.array([n, 1, 2]), np.array([x, 0.5, 2])),
    lambda x, n: ([np.array([n, 1]), np.array([0.5, 2])],),
]
# These open files, print, change settings, take too long or give what memory happens to hold.
NOT_PURE = ("save", "load", "from", "genfrom", "memmap", "set", "get", "info", "show_", "test")
NOT_PURE += ("empty", "ndarray", "recarray", "printoptions", "errstate", "dump", "tofile")


def public_functions():
    modules = [np, np.linalg, np.fft, np.ndarray]
    found = [(module, name) for module in modules for name in dir(module) if name[0] != "_"]
    found = [getattr(module, name) for module, name in found if not name.startswith(NOT_PURE)]
    return [function for function in found if callable(function)]


def summary(result):
    """One number that shows each item, and whether it is a float."""
    if isinstance(result, list | tuple | np.ndarray) and not (
        isinstance(result, np.ndarray) and not result.ndim
    ):
        return sum((i + 1.5) * summary(part) for i, part in enumerate(result))
    item = result[()] if isinstance(result, np.ndarray) else result
    is_float = isinstance(item, float | np.floating | Float64 | Float32)
    return (0.0 if item != item else 1.0 * item) + (100 if is_float else 0)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_every_function_of_numpy_is_right_or_refused(arguments):
    allowed = 0
    for function in public_functions():

        def apply(x, n, function=function):
            return summary(function(*arguments(x, n)))

        with warnings.catch_warnings(action="ignore"):
            try:
                expected = [float(apply(x, n)) for x, n in zip(XS, NS, strict=True)]
            except Exception:
                continue
            try:
                found = launched(as_kernel(apply), "python")
            except StagingError:
                continue
        allowed += 1
        np.testing.assert_allclose(found, expected, rtol=1e-12, err_msg=repr(function))
    assert allowed >= 4


right, refused = Cases(), Cases()


@right
def linear_algebra(x, n):
    a = np.array([[x, 1], [n, 2]])
    v = a.T @ [x, 1] + TABLE[:2, :2] @ np.array([n, x])
    return np.dot(v, v) + np.trace(a @ a) + np.cross([x, 1, 0], [0, n, 1])[2] + a.sum(axis=0)[0]


@right
def writes_to_an_array_of_symbols(x, n):
    a = np.array([x, 0, 0])
    row = a[1:]
    row[0] = n
    a *= 2
    z = np.zeros_like(a)
    z[2] += a[1] / 4
    return a[0] + a[1] + z.sum()


@right
def a_part_that_the_row_chooses(x, n):
    part = TABLE[n % 3]
    copy = part.copy()
    copy[0] = x
    return (part + copy).sum() + part[n % 4]


@right
def an_array_of_objects_keeps_its_meaning(x, n):
    a = np.empty(2, dtype=object)
    a[0], a[1] = n, 1
    a[1] = x
    return a[0] + a[1]


@right
def typed_constants_are_numbers(x, n):
    return x + np.nan_to_num(Float64(np.nan))


@right
def polynomials_and_outer_products(x, n):
    values = np.poly1d([1, 2])(x) + np.polynomial.Polynomial([1, 0, 3])(x)
    values += np.polynomial.legendre.legval(x, [1, 2, 3]) + np.pad([x, 1.0], 1)[1]
    return values + np.subtract.outer([x, 1], [n, 2])[0, 0] + np.dot([x > 0, n > 0], np.ones(2))


@refused.saying("add")
def bytes_that_would_lose_their_width(x, n):
    return (np.array([UInt8(n), UInt8(n)]) + np.full(2, 200, np.uint8))[0]


@refused.saying("nan_to_num")
def nan_to_num(x, n):
    return np.nan_to_num(x)


@refused.saying("vectorize|nan_to_num")
def nan_to_num_in_a_function_that_numpy_calls(x, n):
    return np.vectorize(lambda v: np.nan_to_num(v))(x) + 0


@right
def arithmetic_in_a_function_that_numpy_calls(x, n):
    return np.vectorize(lambda v: np.dot(v, 2.0))([x, 1.0]).sum()


@refused.saying("expit")
def a_function_of_scipy(x, n):
    return scipy.special.expit([x])[0]


@refused.saying("cannot be written")
def a_write_to_a_chosen_part(x, n):
    sums = np.zeros((2, 3))
    sums[n % 2][0] += x
    return sums[0, 0]


@refused.saying("cannot be written")
def a_write_to_a_view_of_a_chosen_part(x, n):
    sums = np.zeros((2, 4))
    part = np.reshape(sums[n % 2], (2, 2))
    part += 1
    return sums[0, 0]


@refused.saying("has since been changed")
def a_write_under_a_chosen_part(x, n):
    sums = np.zeros((2, 3))
    part = sums[n % 2]
    sums[0, 0] = 5
    return part[0]


@refused.saying("holds integers")
def a_float_in_an_array_of_integers(x, n):
    a = np.array([n, n])
    a[0] = x
    return a[0]


@refused.saying(r"\.dtype")
def the_type_of_the_items(x, n):
    return np.array([x]).dtype == float


@refused.saying("cannot be written")
def a_sum_into_an_array_of_numbers(x, n):
    a = np.zeros(2)
    a += [x, 1]
    return a[0]


@pytest.mark.parametrize("function", right)
def test_what_is_allowed(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", refused)
def test_what_is_refused(function):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), "python")


def test_a_sum_of_bytes_is_widened_as_in_numpy(device):
    @kernel
    def total(r):
        r.out = Float64(np.sum([UInt8(r.n % 2 + 200), UInt8(200)]))

    assert launched(total, device) == [400 + n % 2 for n in NS]


def test_an_array_of_bytes_wraps_after_a_write(device):
    @kernel
    def double(r):
        v = np.array([UInt8(r.n % 2 + 200), UInt8(r.n % 2 + 200)])
        v[0] = 5
        r.out = Float64((v + v)[1]) + Float64(v[0])

    assert launched(double, device) == [149 + 2 * (n % 2) for n in NS]


def test_a_function_without_source_is_refused_too():
    names = {"np": np}
    exec("def clean(x, n): return np.nan_to_num(x)\ndef add(x, n): return np.dot(x, n)", names)
    agree(names["add"], "python")
    with pytest.raises(StagingError, match="nan_to_num"):
        launched(as_kernel(names["clean"]), "python")
