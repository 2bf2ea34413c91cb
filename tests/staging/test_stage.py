"""Staging as a whole: the size of programs, and what errors point at."""

import pytest
from support.scalars import agree, launched, staged

from relalg import StagingError
from relalg.staging import ir
from relalg.staging.ir.printer import show


def summed(x, n, count):
    for i in range(count):
        x = x * 0.5 + i
    return x


def hashed(x, n, count):
    k = int(x)
    for i in range(count):
        k = (k * 31 + i) % 1000
    return k


def searched(x, n, count):
    for i in range(count):
        if i % 3 == 0:
            continue
        if i > x * n:
            break
    return i


def from_a_table(x, n, count):
    table = [k * 0.25 for k in range(count)]
    return sum(table[i] * x for i in range(count))


def enumerated(x, n, count):
    return sum(k * i * x for k, i in enumerate(range(count)))


def beside_one_that_unrolls(x, n, count):
    turns = 0
    for _ in range(20):
        turns, x = turns + 1, x + 1
    return summed(x, n, count) + len("a" * turns)


def counted_by_while(x, n, count):
    i = 0
    while i < count and x < 100:
        x, i = x + 1, i + 1
    return i


@pytest.mark.parametrize(
    "function",
    [summed, hashed, searched, from_a_table, enumerated, beside_one_that_unrolls, counted_by_while],
)
def test_a_long_range_is_a_small_program(function, device):
    def size(count):
        def body(r):
            r.out = function(r.x, r.n, count) * 1.0

        return len(list(ir.walk(staged(body).program.body)))

    assert size(4000) <= size(40)
    agree(lambda x, n: function(x, n, 40), device)


def test_an_error_quotes_each_of_the_users_lines(device):
    def inner(r):
        return r.missing

    def outer(r):
        r.out = inner(r)

    with pytest.raises(StagingError) as caught:
        launched(outer, device)
    first, *lines = str(caught.value).splitlines()
    assert first.startswith("in outer: ")
    assert "missing" in first
    assert lines == [
        f"  test_stage.py:{outer.__code__.co_firstlineno + 1}   r.out = inner(r)",
        f"  test_stage.py:{inner.__code__.co_firstlineno + 1}   return r.missing",
    ]


def test_a_fault_in_a_huge_range_is_the_one_reported(device):
    def body(r):
        for i in range(10**9):
            r.out += r.missing * i

    with pytest.raises(StagingError, match="missing"):
        launched(body, device)


def test_a_kernel_returns_nothing(device):
    with pytest.raises(StagingError, match=r"(?s)returns nothing.*test_stage.py"):
        launched(lambda r: r.x, device)


def test_a_value_cannot_leave_its_kernel(device):
    kept = []
    with pytest.raises(StagingError, match="left holding a value that depends on the row"):
        launched(lambda r: kept.append(r.x), device)
    launched(lambda r: kept.append(lambda x=r.x: x), device)  # where no check looks

    def reuse(r):
        r.out = kept[0]()

    with pytest.raises(StagingError, match="outside the branch, loop or kernel"):
        launched(reuse, device)


def test_a_program_prints():
    def double(r):
        r.out = r.x * 2

    assert show(staged(double).program).splitlines() == [
        "double(%0: Samples)",
        "  %1: Float64 = load Samples.x 0 %0",
        "  %2: Float64 = mul %1 2.0",
        "  store Samples.out 0 %0 %2",
    ]
