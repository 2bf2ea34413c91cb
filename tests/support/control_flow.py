"""Random functions of a float `x` and an int `n`, full of control flow.

Each ends, and stays within the numbers that Python and a kernel agree on exactly.
"""

import random


class Writer:
    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def number(self, names, depth=2):
        if depth <= 0:
            return self.pick(*names, *names, "n", "n", "0", "1", "2", "-3")

        def e():
            return self.number(names, depth - self.pick(1, 2))

        def fold():
            k = self.fresh("k")
            inner = [*names, k]
            items = (
                f"{self.number(inner, 1)} for {k} in {self.items(names)} if {self.test(inner, 0)}"
            )
            forms = (
                "sum({})",
                "sum([{}])",
                "max(({}), default=0)",
                "next(({}), 5)",
                "int(any({}))",
            )
            return self.pick(*forms).format(items)

        return self.pick(
            lambda: f"({e()} {self.pick('+', '-', '*')} {e()})",
            lambda: f"({e()} {self.pick('//', '%')} ({e()} or 3))",
            lambda: f"({e()} if {self.test(names, depth - 1)} else {e()})",
            lambda: f"({e()} {self.pick('and', 'or')} {e()})",
            lambda: f"{self.pick('min', 'max')}({e()}, {e()})",
            lambda: f"({e()}, {e()}, 4)[{e()} % 3]",
            lambda: f"clipped({e()}, {e()})",
            fold,
            e,
        )

    def test(self, names, depth=1):
        def e():
            return self.number(names, depth)

        simple = (
            lambda: f"{e()} {self.pick('<', '>=', '==', '!=')} {e()}",
            lambda: f"x > {e()}",
            lambda: f"{e()} <= {e()} < {e()}",
            lambda: f"{e()} in ({e()}, 2)",
            lambda: f"{e()} % 2",
        )
        if not depth or self.pick(True, False):
            return self.pick(*simple)
        word = self.pick("and", "or", "and not")
        return f"({self.test(names, 0)} {word} {self.test(names, 0)})"

    def items(self, names):
        bound = f"{self.number(names, 0)} % 4"
        return self.pick(
            "range(2)", "range(n)", "range(17)", "(n, 1)", f"range({bound})", f"upto({bound})"
        )

    def block(self, names, depth, *, looping, leave):
        lines = []
        for _ in range(self.pick(1, 2, 2, 3)):
            lines += self.statement(names, depth, looping, leave)
        if self.random.random() < 0.3:
            lines.append(self.pick(leave(names), *["break", "continue"] * looping))
        return ["    " + line for line in lines]

    def statement(self, names, depth, looping, leave):
        def block(names=names, looping=looping, leave=leave):
            return self.block(names, depth - 1, looping=looping, leave=leave)

        def maybe(head):
            return [head, *block()] if self.random.random() < 0.4 else []

        def assign():
            return [f"{self.pick('a', 'b')} = {self.number(names)} % 23 - 5"]

        def branch():
            first = [f"if {self.test(names)}:", *block()]
            return first + maybe(f"elif {self.test(names)}:") + maybe("else:")

        def for_loop():
            i = self.fresh("i")
            return [f"for {i} in {self.items(names)}:", *block([*names, i], True), *maybe("else:")]

        def while_loop():
            fuel = self.fresh("fuel")
            head = [f"{fuel} = 0", f"while {fuel} < 3 and {self.test(names)}:", f"    {fuel} += 1"]
            return head + block(looping=True) + maybe("else:")

        def closure():
            name = self.fresh("f")
            body = [
                "    nonlocal a, b",
                *block(looping=False, leave=self.returning),
                "    return 1",
            ]
            return [f"def {name}():", *body, f"b = ({self.test(names)} and {name}()) + b"]

        def generator():
            name, i = self.fresh("g"), self.fresh("i")
            inner = self.block(names, depth - 1, looping=False, leave=self.yielding)
            head = [f"def {name}(a, b):", *inner, "    yield a"]
            return [*head, f"for {i} in {name}(a, b):", *block([*names, i], True), *maybe("else:")]

        simple = (assign, assign, lambda: [f"a, b = b, (a + {self.number(names, 1)}) % 7"])
        nested = (branch, branch, branch, for_loop, for_loop, while_loop, generator)
        if leave == self.returning:  # a generator's names are not open to closures
            nested += (closure,)
        return self.pick(*simple, *nested * (depth > 0))

    def returning(self, names):
        return f"return {self.number(names, 1)}"

    def yielding(self, names):
        return self.pick(*[f"yield {self.number(names, 1)} % 9"] * 3, "return")


PRELUDE = """
def clipped(value, limit):
    if value > limit:
        return limit
    return value

def upto(limit):
    k = 0
    while k < limit:
        yield k
        k += 1
"""


def random_source(seed, depth=2):
    writer = Writer(seed)
    names, lines = ["a", "b"], []
    for _ in range(2):
        lines += writer.statement(names, depth, False, writer.returning)
    body = [f"a, b = {writer.pick('n', '1')}, {writer.pick('2', 'int(x)')}", *lines]
    body.append("return 3 * a + 100 * b")
    return PRELUDE + "\ndef function(x, n):\n" + "".join(f"    {line}\n" for line in body)


def random_key_source(seed):
    """A function of a row `v` that reads, tests and writes its nullable key `parent`."""
    pick = random.Random(seed).choice

    def block(depth, looping):
        lines = [line for _ in range(pick([1, 2, 3])) for line in statement(depth, looping)]
        lines += pick([[]] * 6 + [["break"], ["continue"]] * looping + [["return total"]])
        return ["    " + line for line in lines]

    def statement(depth, looping):
        key, other = (pick(["a", "b", "v.parent", "v.parent"]) for _ in range(2))
        simple = [
            f"{key} = {pick([other, other, 'v', 'None'])}",
            f"{key} = {other} if v.weight > 0 else v",
            f"total = (2 * total + ({key} is None)) % 1009",
            f"total += 1 if {key} and {key}.weight > 0 else 0",
        ]
        if not depth or pick([True, False]):
            return [pick(simple)]
        if pick([True, False]):
            test = pick([f"{key} is None", f"{key} is not None", "v.weight > 0.75"])
            return [f"if {test}:", *block(depth - 1, looping), "else:", *block(depth - 1, looping)]
        return [pick(["for _ in v.links:", "for _ in range(2):"]), *block(depth - 1, True)]

    lines = ["def function(v):", "    a, b, total = v.parent, v, 0", *block(3, False)]
    return "\n".join([*lines, "    return 8 * total + 4 * (not a) + 2 * (not b) + (not v.parent)"])
