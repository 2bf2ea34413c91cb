"""Random kernels that read one global and reduce into another at computed indices."""

from support.kernels import REDUCTIONS

_HEAD = """\
from typing import Literal
from relalg import *

class Samples(Relation):
    i: "Field[Samples, Int32]"
    j: "Field[Samples, Int32]"

class Bin(Struct):
    flag: UInt8
    value: {scalar}
    more: Array[Literal[5], {scalar}]

class Summary(Struct):
    count: Int16
    bins: Array[Literal[{n}], {scalar}]

table = Global(Array[Literal[{n}], {scalar}])
bins = Global({kind})

@kernel
def tally(s: Row[Samples]) -> None:
    i, j = s.i % {n} - {n} * (s.j & 1), s.j % 3
    x = {term}
"""
# A type, and the places in it. Those that end with "!" are a Vec of 3.
_SHAPES = [
    ("Array[Literal[{n}], {scalar}]", ["[i]", "[0]", "[j]"]),
    ("Array[Literal[{n}], Vec[Literal[3], {scalar}]]", ["[i]!", "[i][j]", "[i].y", "[1][j]"]),
    ("Mat[Literal[{n}], Literal[5], {scalar}]", ["[i, j]", "[i, 4]", "[2, j]"]),
    ("Array[Literal[{n}], Bin]", ["[i].value", "[i].more[j]", "[3].value"]),
    ("Summary", [".bins[i]", ".bins[-1]"]),
]
_READS = [
    "table.value[(i * 7) % {n}]",
    "[table.value[s.i % {n} - 2 + k] for k in range(2)][j & 1]",
]
_OTHERS = {"Array[Literal[{n}], Bin]": ("[i].flag", "UInt8"), "Summary": (".count", "Int16")}


def bins_source(rng):
    """A module with `Samples`, `table`, `bins` and `tally`. Small whole numbers do not round."""
    sign, n = rng.choice(["+", "+", *REDUCTIONS]), rng.choice([5, 16, 17, 31, 33, 250])
    scalar = rng.choice(REDUCTIONS[sign])
    kind, places = rng.choice(_SHAPES[:1] if scalar == "Bool" else _SHAPES)
    term = rng.choice(_READS) if sign != "*" else "{scalar}(1) - {scalar}(2 * (j & 1))"
    names = {"n": n, "scalar": scalar}
    lines = []

    def reduce(place, value):
        if place.endswith("!"):
            place, value = place[:-1], f"Vec[Literal[3], {scalar}]({value}, x, {value})"
        place = "bins.value" + place
        return (
            f"{place} = {sign}({place}, {value})" if sign.isalpha() else f"{place} {sign}= {value}"
        )

    for _ in range(rng.randint(1, 4)):
        place = rng.choice(places[sign in "&|^" and "!" in places[0] :])
        line = reduce(place, rng.choice(["x", "(j == 1)" if scalar == "Bool" else f"{scalar}(1)"]))
        lines += rng.choice(
            [
                [line],
                ["if s.j % 5 < 2:", f"    {line}"],
                [f"for i in range({n}):", "    if (s.j + i) % 3:", f"        {line}"],
                ["for j in range(s.j % 4):", f"    {line}"],
            ]
        )
    if kind in _OTHERS:
        place, other = _OTHERS[kind]
        lines.append(reduce(place, f"{other}(s.j)"))
    head = _HEAD.format(kind=kind.format(**names), term=term.format(**names), **names)
    return head + "".join(f"    {line}\n" for line in lines)
