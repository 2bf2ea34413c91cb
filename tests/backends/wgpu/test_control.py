"""Jumps, deep nests, and the loops that lavapipe ends early."""

import random

import numpy as np
import pytest
from support.shaders import Sketch, const
from support.wgpu_shaders import driver, run

from relalg import DeviceError
from relalg.backends.wgpu import control
from relalg.staging import ir
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.wgpu

THREADS = 70


def random_block(rng, depth, scopes):
    """A tree that both `stage` and `follow` understand. A leave counts scopes from the outside."""
    block = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["mark", "if", "if", "scope", "loop"] if depth else ["mark"])
        if kind == "if":
            branches = (random_block(rng, depth - 1, scopes) for _ in range(2))
            block.append((kind, rng.randint(0, 6), *branches))
        elif kind == "mark":
            block.append((kind, rng.randint(1, 999)))
        else:
            block.append((kind, random_block(rng, depth - 1, scopes + 1)))
    if scopes and rng.random() < 0.3:
        block.append(("leave", rng.randrange(scopes)))
    return block


def follow(block, state, scopes=0):
    """Gives the scope that is being left, if any."""
    for kind, first, *rest in block:
        left = None
        if kind == "mark":
            state[0] = (state[0] * 31 + first) % 2**32
        elif kind == "leave":
            left = first
        elif kind == "if":
            left = follow(rest[0 if state[0] >> first & 1 else 1], state, scopes)
        else:
            for _ in range(state[0] % 4 if kind == "loop" else 1):
                if (left := follow(first, state, scopes + 1)) is not None:
                    break
            left = None if left == scopes else left
        if left is not None:
            return left
    return None


def stage(b, block, state, labels=()):
    def number(value):
        return const(value, Scalar.U32)

    def fill(inner):
        return lambda: stage(b, inner, state, labels)

    for kind, first, *rest in block:
        if kind == "leave":
            b.emit(ir.Leave(labels[first]))
            continue
        if kind == "scope":
            with b.scope() as end:
                stage(b, first, state, (*labels, end))
            continue
        now = b.emit(ir.Read(Scalar.U32, state))
        if kind == "mark":
            new = b.op("add", b.op("mul", now, number(31)), number(first))
            b.emit(ir.Assign(state, args=(new,)))
        elif kind == "if":
            b.branch(b.cast(b.op("and", now, number(1 << first)), Scalar.BOOL), *map(fill, rest))
        else:
            count = b.cast(b.op("and", now, number(3)), Scalar.I32)
            with b.count(const(0), count) as (_, end):
                stage(b, first, state, (*labels, end))


def check(block):
    b, state = Sketch(), ir.Variable(Scalar.U32)
    b.emit(ir.Assign(state, args=(b.cast(b.thread, Scalar.U32),)))
    stage(b, block, state)
    b.store(1, b.emit(ir.Read(Scalar.U32, state)))
    (found,) = run(driver(), b, THREADS, np.zeros((THREADS, 1), np.uint32))
    states = [[thread] for thread in range(THREADS)]
    for expected in states:
        follow(block, expected)
    assert found.tolist() == states


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_random_jumps(seed, flat, monkeypatch):
    monkeypatch.setattr(control, "is_deep", lambda body: flat)
    check([("scope", random_block(random.Random(seed), 4, 1))])


@pytest.mark.parametrize("depth", [control.DEEPEST - 1, 140])
def test_deep_branches(depth):
    block = [("mark", 1)]
    for level in range(depth):  # an odd state stays odd, and goes all the way down
        block = [("if", 0, [("mark", 2 * level), *block], [("mark", level)])]
    check(block)


@pytest.mark.parametrize("count", [control.DEEPEST - 3, 120])
def test_many_early_exits(count):
    exit_if_even = ("if", 0, [], [("leave", 0)])
    check([("scope", [node for n in range(count) for node in (("mark", 2 * n), exit_if_even)])])


@pytest.mark.smoke
@pytest.mark.parametrize("depth", [control.DEEPEST - 3, 100])
def test_a_jump_out_of_many_scopes(depth):
    block = [("if", 1, [("leave", 1)], []), ("mark", 1)]
    for level in range(depth):
        block = [("scope", block), ("mark", level)]
    check(block)


def test_too_many_nested_loops_are_refused():
    block = [("mark", 1)]
    for _ in range(control.DEEPEST + 1):
        block = [("loop", block)]
    with pytest.raises(DeviceError, match="sketch nests over 32 loops"):
        check(block)


@pytest.mark.parametrize(
    ("outer", "inner", "long"),
    [
        ([1] * 8, [60_000] * 8, False),
        ([200] * 8, [200] * 8, False),
        ([1] * 8, [70_000] * 8, True),
        ([300] * 8, [300] * 8, True),
        ([70_000] + [0] * 7, [0] * 8, True),
        ([1] * 7 + [300], [300] * 7 + [2], False),
        ([2] * 8, [40_000, 1] * 4, True),
    ],
)
def test_a_loop_is_finished_or_reported(outer, inner, long):
    b = Sketch()
    counts = b.load(1, Scalar.I32), b.load(2, Scalar.I32)

    def tick(_):
        b.store(3, const(1), reduction="add")

    b.repeat(counts[0], lambda turn: (tick(turn), b.repeat(counts[1], tick)))
    outer, inner = np.array([outer, inner], np.int32)
    cut = long and driver().capabilities.cuts_loops
    turns = run(driver(), b, 8, outer, inner, np.zeros(8, np.int32), cut=cut)[2]
    assert np.array_equal(turns, outer * (inner + 1)) != cut


def test_threads_that_take_turns_to_loop_share_the_budget():
    """No thread here makes more than 40,000 turns."""
    b = Sketch()
    for parity in (0, 1):
        mine = b.op("eq", b.op("and", b.thread, const(1)), const(parity))
        count = b.op("select", mine, const(40_000), const(0))
        b.repeat(count, lambda _: b.store(1, const(1), reduction="add"))
    cut = driver().capabilities.cuts_loops
    (turns,) = run(driver(), b, 8, np.zeros(8, np.int32), cut=cut)
    assert (turns == 40_000).all() != cut


def test_swapping_counts_as_looping():
    b = Sketch()
    b.repeat(const(20_000), lambda _: b.store(1, const(1, Scalar.F32), const(0), "add"))
    cut = driver().capabilities.cuts_loops
    (total,) = run(driver("bare"), b, 8, np.zeros(1, np.float32), cut=cut)
    assert (total[0] == 160_000) != cut
