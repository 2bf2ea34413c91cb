"""A name that a test assigns with `:=` can be read wherever the outcome shows that it was."""

import random

import pytest
from support.chains import over_nodes, plain_nodes
from support.scalars import Cases, agree, as_kernel, launched
from support.sources import import_source

from relalg import StagingError

AGREE, REFUSED = Cases(), Cases()


@AGREE
def both_parts_of_and(x, n):
    if (a := x + 1) > 0 and (b := n * 2):
        return a + b
    return a


@AGREE
def after_a_guard(x, n):
    if n == 0 or (b := 10 // n) < 0 or not (c := b * x):
        return -1
    return b + c


@AGREE
def in_a_chain_of_elifs(x, n):
    if not (x > 0 and (b := n - 1)):
        return -1
    elif b > 2 and (c := b * x) > 5:  # noqa: RET505
        return c
    return b + x


@AGREE
def in_a_while(x, n):
    total = 0.0
    while n > 0 and (step := x * n) < 10:
        total += step
        n -= 1
    return total


@AGREE
def in_an_assert(x, n):
    assert n < 100 and (b := x + n) < 100  # noqa: PT018, RUF018
    return b


@AGREE
def in_an_expression(x, n):
    return b if n and (b := x / n) > 0 else -1


@AGREE
def in_a_chain_of_comparisons(x, n):
    return a + b + c if 0 < (a := x + 1) < (b := x * n) < (c := x + 9) else a


@AGREE
def in_a_comprehension(x, n):
    return sum(b for k in range(n) if k % 2 and (b := x * k) > 1)


@AGREE
def over_a_value_of_another_type(x, n):
    b = None
    if n > 1 and (b := (x, n)):
        return b[0] * b[1]
    return 0


@REFUSED
def where_the_test_failed(x, n):
    if x > 0 and (b := n):
        return 0
    return b


@REFUSED
def where_either_part_may_have_passed(x, n):
    return b if x > 0 or (b := n) else 0


@REFUSED
def later_in_the_test(x, n):
    return 1 if (x > 0 and (b := n)) or b else 0


@pytest.mark.parametrize("function", AGREE)
def test_agrees_with_python(function, device):
    agree(function, device)


@pytest.mark.parametrize("function", REFUSED)
def test_is_refused(function):
    with pytest.raises(StagingError, match="b cannot be read here"):
        launched(as_kernel(function), "python")


def test_keys_stay_tested(device):
    def grandparent(v):
        if (a := v.parent) and (b := a.parent):
            return a.weight + 10 * b.weight
        if v.weight < 0 or (c := v.parent) is None:
            return -1
        return c.weight

    assert over_nodes(grandparent, device) == [grandparent(node) for node in plain_nodes()]


def random_test(pick, depth):
    """Its text, the names that it has set if it passes, and those if it fails."""
    if not depth:
        name, value = pick("abc"), f"n * {pick(range(1, 9))} - int(x)"
        return pick([(f"({name} := {value}) % 3", {name}, {name}), (f"{value} > 2", set(), set())])
    (p, pt, pf), (q, qt, qf), (r, rt, rf) = (random_test(pick, depth - 1) for _ in range(3))
    return pick(
        [
            (f"({p} and {q})", pt | qt, pf & (pt | qf)),
            (f"({p} or {q})", pt & (pf | qt), pf | qf),
            (f"(not ({p} and {q} and {r}))", pf & (pt | qf) & (pt | qt | rf), pt | qt | rt),
            (f"({q} if {p} else {r})", (pt | qt) & (pf | rt), (pt | qf) & (pf | rf)),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_random_test(seed, tmp_path):
    test, passed, failed = random_test(random.Random(seed).choice, 2)
    source = f"""
def function(x, n):
    a = 7
    if {test}:
        a = 1000 + a * 3 + {" * 5 + ".join([*sorted(passed), "0"])}
    else:
        a = a * 2 + {" * 7 + ".join([*sorted(failed), "0"])}
    return a
"""
    agree(import_source(tmp_path / "random_test.py", source).function, "python")
