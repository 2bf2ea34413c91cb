"""Random query loops over the graph of `degrees`, as source text.

Most only reduce. The rest differ from those by a little, so that their order matters.
"""

HEAD = """\
from relalg import Float32, Int32, Int64, Row, kernel, maximum, minimum, row_id
from support.degrees import Sites, seen
"""

# `{x}` is a term, `{test}` a condition, and `{arc}` the loop's row.
_REDUCING = (
    "a += {x}",
    "a = a - {x} + 1",
    "a = a + {x} if {test} else a",
    "b = min(b, {x})",
    "c ^= {x}",
    "f += {arc}.size * {arc}.push.y",
    "g = maximum({arc}.size - Float32({x} % 5), g)",
    "h |= {test}",
    "v.total += {arc}.push",
    "{arc}.head.other += {x}",
    "seen.value += Int64({x})",
    "f += {arc}.push[{x} % 3]",
    "{arc}.head.pull[{x} % 3] += {arc}.size",
)
_ORDERED = (
    "a = {x} - a",
    "a = a * 3 + {x}",
    "a += b",
    "a += a % 3",
    "a = {x}",
    "a, c = c + {x}, a",
    "b += {x}",
    "c = c ^ {x} if c % 2 else c + 1",
    "v.best = {arc}.head",
    "if {x} > a: a, v.best = {x}, {arc}.head",
    "if {x} < b: b = {x}",
    "{arc}.head.other += a",
    "if a % 64 == 9: continue",
    "if {x} % 97 == 0: break",
    "if {x} % 197 == 0: return",
    "assert {x} > -1",
)


def kernel_source(rng, name):
    lines = [
        "a, b, c, h = v.mark, Int32(2000), Int32(0), v.mark < 0",
        "f, g = Float32(0), Float32(-9)",
    ]
    for number in range(rng.choice([1, 1, 2])):
        loop = _loop(rng, f"e{number}", "v", rng.choice([0, 0, 0.25, 0.8]))
        lines += [f"if v.mark % {rng.choice([2, 5])}:", *_indented(loop)] * (
            rng.random() < 0.3
        ) or loop
    lines.append("v.count = ((a * 31 + b) * 31 + c) * 31 + Int32(f) + 1000 * Int32(g) + Int32(h)")
    return "\n".join(["@kernel", f"def {name}(v: Row[Sites]) -> None:", *_indented(lines), ""])


def _indented(lines):
    return ["    " + line for line in lines]


def _loop(rng, arc, site, disorder):
    terms = [f"{arc}.head.mark", f"row_id({arc})", f"({arc}.tail.mark ^ row_id({arc}.head))"]
    terms += [f"(v.mark & {arc}.head.mark)", "row_id(v)"]
    body = []
    for _ in range(rng.randint(1, 4)):
        test = f"{rng.choice(terms)} % {rng.choice([2, 7])} == 0"
        line = rng.choice(_ORDERED if rng.random() < disorder else _REDUCING)
        line = line.format(x=rng.choice(terms), test=test, arc=arc)
        body += rng.choice(
            [[line]] * 4
            + [[f"if {test}:", "    " + line], [f"if {test}: continue", line]]
            + [[f"for _ in range({arc}.head.mark % 3):", "    " + line]]
        )
    if site == "v" and len(arc) == 2 and rng.random() < 0.25:
        inner = _loop(rng, f"{arc}_inner", rng.choice(["v", f"{arc}.head"]), disorder)
        body += [f"if row_id({arc}) % 128 == 0:", *_indented(inner)]
    query = rng.choice(["out"] * 4 + ["into", "around"])
    return [f"for {arc} in {site}.{query}:", *_indented(body)]
