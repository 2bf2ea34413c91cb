"""`print` and f-strings, against what Python prints."""

from typing import NamedTuple

import pytest
from support.scalars import NS, XS, launched

from relalg import StagingError


class Pair(NamedTuple):
    x: float
    name: str


class Label:
    def __init__(self, n):
        self.n = n

    def __str__(self):
        return f"<{self.n}>"


def report(x, n):
    print(x, n, x > 0, n * 0.5, sep="|")
    print(f"{x:8.3f} {n:+03d} {n=} {x!r} {{}} {n:{'>'}{4}}", end=";\n")
    print("x is " + str(x), repr(n), format(x, ".1e"))
    print((x,), [n, "a"], Pair(x, "b"), Label(n), f"{Label(n)}")
    for k in range(n):
        print("turn", k)
    if x > 3:
        print("large")


def test_prints_what_python_prints(device, capfd):
    launched(lambda r: report(r.x, r.n), device)
    printed = capfd.readouterr().out
    for x, n in zip(XS, NS, strict=True):
        report(x, n)
    assert sorted(printed.splitlines()) == sorted(capfd.readouterr().out.splitlines())


def test_a_plain_print_runs_once(device, capfd):
    launched(lambda r: print("staging"), device)
    assert capfd.readouterr().out == "staging\n"


@pytest.mark.parametrize(
    "use",
    [
        lambda x: print("%s" % x),  # noqa: UP031
        lambda x: print("{}".format(x)),  # noqa: UP032
        lambda x: print({"x": x}),
        lambda x: print(f"{x}" == "1.0"),
        lambda x: print(len(str(x))),
        lambda x: print(str(x).upper()),
    ],
)
def test_text_that_python_would_need_is_refused(device, use):
    with pytest.raises(StagingError, match="known only when the kernel runs"):
        launched(lambda r: use(r.x), device)
