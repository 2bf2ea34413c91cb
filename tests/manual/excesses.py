"""Ways to ask for any amount of each limited thing.

As a script, it goes far past every limit with little memory, and prints what was raised.
"""

import contextlib
import functools
import itertools
import json
import resource
import time
from pathlib import Path
from typing import Literal

import numpy as np

from relalg import (
    Array,
    Field,
    Float32,
    Graph,
    Grid2,
    Mat,
    Relation,
    Row,
    SpatialHash,
    Store,
    Vec,
    kernel,
    row_id,
)

SPARE_MEMORY = 400 << 20


class Things(Relation):
    x: Field["Things", Float32]


class Cells(Grid2): ...


def launch(function, *arguments):
    kernel(function)(Store("python").add(Things, 1), *arguments)


def pass_on(argument):
    launch(lambda t, anything: None, argument)


def nest_argument(depth):
    pass_on(functools.reduce(lambda inner, _: (inner,), range(depth), 1.0))


def nest_branches(depth):
    def descend(t, left):
        if left and t.x > left:
            descend(t, left - 1)

    def body(t: Row[Things]):
        descend(t, depth)

    launch(body)


def spread_argument(count):
    """A tuple of tuples with so many items in all."""
    full, rest = divmod(count, 1024)
    pass_on(((None,) * 1023,) * full + (None,) * rest)


def look_up(count):
    table = np.broadcast_to(1.0, count)

    def body(t: Row[Things]):
        t.x = table[row_id(t)]

    launch(body)


def unroll(count):
    def fibonacci(x, n):
        return x if n < 2 else fibonacci(x, n - 1) + fibonacci(x, n - 2)

    def body(t: Row[Things]):
        for _ in itertools.repeat(None, count):
            t.x = sum(Vec[Literal[64], Float32](fibonacci(t.x, 3)) * t.x)

    launch(body)


def nest_blocks(depth):
    steps = Graph(Store("python"))
    with contextlib.ExitStack() as stack:
        for _ in range(depth):
            stack.enter_context(steps.repeat(1))


# By the start of a row of docs/limits.md.
ASKS = {
    "Rows in": lambda n: Store().add(Things, n),
    "Cells along": lambda n: Store().add(Cells, (1, n)),
    "Scalars in": lambda n: Field(Things, Array[Literal[n], Float32]),
    "Items in one tuple": lambda n: pass_on(np.broadcast_to(1.0, n)),
    "Items in one argument": spread_argument,
    "Bins of": lambda n: SpatialHash(lambda t: 0, bins=n),
    "Threads of": lambda n: Store("python", threads=n),
    "Operations and": unroll,
    "Constants in": look_up,
    "Nested branches": nest_branches,
    "Nested tuples": nest_argument,
    "Nested blocks": nest_blocks,
}
HUGE = 10**12


def doubled(times):
    return functools.reduce(lambda half, _: (half, half), range(times), 1.0)


def holding_itself():
    items = []
    items.append(items)
    return items


FAR = {start: [functools.partial(ask, HUGE)] for start, ask in ASKS.items()}
FAR["Rows in"].append(lambda: Store().add(Cells, (2**30, 2**30)))
FAR["Scalars in"].append(lambda: Mat[Literal[4000], Literal[4000], Float32](0))
FAR["Items in one argument"] = [lambda: pass_on(doubled(30))]
FAR["Constants in"].append(lambda: launch(lambda t: range(HUGE)[row_id(t)]))
FAR["Nested tuples"] = [lambda: nest_argument(10**4), lambda: pass_on(holding_itself())]


def outcome(attempt):
    began = time.process_time()
    try:
        attempt()
    except Exception as error:
        return type(error).__name__, str(error), time.process_time() - began
    return "nothing", "", 0


if __name__ == "__main__":
    Store()  # so that LLVM is loaded before the cap
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY,) * 2)
    found = {start: list(map(outcome, attempts)) for start, attempts in FAR.items()}
    store = Store(threads=1)
    store.add(Things, 2 * 10**9)
    found["Memory"] = [outcome(lambda: store[Things.x])]
    print(json.dumps(found))
