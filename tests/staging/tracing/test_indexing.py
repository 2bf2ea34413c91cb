"""Sequences and arrays at indices that depend on the row."""

import numpy as np
import pytest
from support.scalars import Cases, agree, as_kernel, launched

from relalg import Float32, KernelError, StagingError, Vec3f, select

AGREE, REFUSED, FAILS = Cases(), Cases(), Cases()

TABLE = np.arange(56.0).reshape(7, 8) ** 2
CUBE = np.arange(24).reshape(2, 3, 4)


@AGREE
def sequences(x, n):
    return (1, x, 3, 4, 5, 6, 7)[n] + 10 * [2, 3, 5, 7, 11, 13, 17][n] + range(0, 70, 10)[n]


@AGREE
def array_items(x, n):
    return TABLE[n, n + 1] + TABLE[n][2] + TABLE[3, n] + CUBE[n % 2, 1, n % 4]


@AGREE
def array_columns(x, n):
    return TABLE[:, n][1] + CUBE[:, n % 3, 1:][1, 2]


@AGREE
def array_rows_stay_arrays(x, n):
    return (TABLE[n] * 2)[1] + (TABLE[n] + TABLE[0])[3] + len(TABLE[n] * 2) + TABLE[n].sum()


@AGREE
def assigns_to_a_list(x, n):
    items = [1.0, 2.0, 3.0]
    items[n % 3] += x
    return items[0] + 10 * items[1] + 100 * items[2]


@REFUSED.saying(r"an index must be an integer")
def float_index(x, n):
    return (1, 2)[x]


@REFUSED.saying(r"only integers and slices")
def ellipsis(x, n):
    return TABLE[..., n][0]


@FAILS.saying(r"index 6 is out of range for length 6")
def out_of_range(x, n):
    return (1, 2, 3, 4, 5, 6)[n]


@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function, device):
    with pytest.raises(StagingError, match=function.message):
        launched(as_kernel(function), device)


@pytest.mark.parametrize("function", FAILS)
def test_stops_the_launch(function, device):
    with pytest.raises(KernelError, match=function.message):
        launched(as_kernel(function), device)


def test_a_constant_test_gives_the_type_that_a_symbolic_one_would():
    assert select(True, 0, Vec3f(1)) == Vec3f(0)
    assert type(select(False, (Float32(1), 2), (0.5, 3))[0]) is Float32


@pytest.mark.parametrize("dtype", ["float32", ">f8", "int8", "int64"])
def test_a_long_array_gives_its_items(dtype, device):
    table = (np.arange(200).reshape(100, 2) * 0.75 - 60).astype(dtype)
    agree(lambda x, n: table[n * 9][0] * x + table[n, 1] // 3, device)
