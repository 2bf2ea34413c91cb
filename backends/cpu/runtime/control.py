"""The small native steps from which the control flow of a job is made.

Each takes its operands from a row of words. The tests are used as jumps: see `pool.jump`.
"""

from __future__ import annotations

import functools

from relalg.backends.cpu.llvm import I8, I32, I64, PTR, Function, LlvmModule, LlvmValue, constant
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import host
from relalg.backends.cpu.schedule import LONGEST_RUN, RUN_BYTES, RUNS_PER_PART
from relalg.backends.memory import BLOCK

CALL_WORDS = 4  # function, arguments, part, parts


@functools.cache
def library() -> jit.LoadedCode:
    module = LlvmModule()
    for write in (_sequence, _exchange, _always, _unless, _rewind, _spent, _round_robin):
        write(module.function(write.__name__[1:], I32, [PTR, I64, I64, PTR]))
    return jit.load(str(module), host(), [function.name for function in module.functions], 0)


def _word(fn: Function, index: int | LlvmValue, record: LlvmValue | None = None) -> LlvmValue:
    return fn.offset(record or fn.parameters[0], index, 8)


def _sequence(fn: Function) -> None:
    """Make a list of calls.

    Part `p` makes those from the address in word `p` up to that in word `p + 1`.
    """
    _, part, _, context = fn.parameters
    first, stop = (fn.load(I64, _word(fn, fn.binary("add", part, k))) for k in (0, 1))
    with fn.count(first, stop, 8 * CALL_WORDS) as address:
        call = fn.cast("inttoptr", address, PTR)
        function, *operands = (
            fn.load(kind, _word(fn, i, call)) for i, kind in enumerate((PTR, PTR, I64, I64))
        )
        status = fn.let(
            I32, f"call i32 {function.name}({', '.join(map(str, operands))}, {context})"
        )
        with fn.when(fn.compare("eq", fn.binary("and", address, 0x7E0), 0)):  # every 64th call
            stop_now = fn.let(I32, f"call i32 {fn.load(PTR, context).name}({context})")
            return_if(fn, stop_now)
        return_if(fn, status)
    fn.do("ret i32 0")


def return_if(fn: Function, status: LlvmValue) -> None:
    with fn.when(fn.compare("ne", status, 0), rarely=True):
        fn.do(f"ret {status}")
        fn.begin(fn.label())


def _exchange(fn: Function) -> None:
    """Swap pairs of buffers' cells. The operands are a count, and then that many pairs."""
    with fn.count(constant(I64, 0), fn.load(I64, _word(fn, 0))) as i:
        pair = fn.offset(_word(fn, 1), i, 16)
        cells = [fn.load(PTR, _word(fn, k, pair)) for k in (0, 1)]
        for cell, value in zip(cells, [fn.load(I64, cell) for cell in cells[::-1]], strict=True):
            fn.store(value, cell)
    fn.do("ret i32 0")


def _round_robin(fn: Function) -> None:
    """Write what `schedule.round_robin` would. The operands are the cells of an `Int32` count and
    of the runs, and then the number of parts."""
    size, runs = (fn.load(PTR, fn.load(PTR, _word(fn, i))) for i in (0, 1))
    count, parts = fn.cast("zext", fn.load(I32, size), I64), fn.load(I64, _word(fn, 2))
    add, sub, mul, div = (functools.partial(fn.binary, x) for x in ("add", "sub", "mul", "udiv"))

    def put(number: LlvmValue, *words: LlvmValue) -> None:
        for i, word in enumerate(words):
            fn.store(
                fn.cast("trunc", word, I32), fn.offset(fn.offset(runs, number, RUN_BYTES), 4 * i)
            )

    zero, full, rest = constant(I64, 0), div(count, BLOCK), fn.binary("and", count, BLOCK - 1)
    length = fn.intrinsic("umax", div(full, mul(parts, RUNS_PER_PART)), constant(I64, 1))
    length = fn.intrinsic("umin", length, constant(I64, LONGEST_RUN))
    turns = div(sub(add(full, mul(length, parts)), 1), mul(length, parts))
    with fn.count(zero, parts) as part:
        first = add(parts, mul(turns, part))
        put(part, first, add(first, turns))
        with fn.count(zero, turns) as turn:
            begin = mul(add(mul(turn, parts), part), length)
            ends = (fn.intrinsic("umin", x, full) for x in (begin, add(begin, length)))
            put(add(first, turn), *ends, constant(I64, (1 << BLOCK) - 1))
    with fn.when(fn.compare("ne", rest, 0)):
        last = mul(parts, add(turns, 1))
        put(last, full, add(full, 1), sub(fn.binary("shl", constant(I64, 1), rest), 1))
        put(sub(parts, 1), sub(last, turns), add(last, 1))
    fn.do("ret i32 0")


def _always(fn: Function) -> None:
    fn.do("ret i32 1")


def _unless(fn: Function) -> None:
    """Test whether a Bool is false. The operand is the cell of its buffer."""
    flag = fn.load(I8, fn.load(PTR, fn.load(PTR, _word(fn, 0))))
    fn.do(f"ret {fn.cast('zext', fn.compare('eq', flag, 0), I32)}")


def _rewind(fn: Function) -> None:
    """Reset a counter. The operands are the counter and its starting value."""
    fn.store(fn.load(I64, _word(fn, 1)), _word(fn, 0))
    fn.do("ret i32 0")


def _spent(fn: Function) -> None:
    """Take one off a counter, and tell whether none was left."""
    left = fn.load(I64, _word(fn, 0))
    fn.store(fn.binary("sub", left, 1), _word(fn, 0))
    fn.do(f"ret {fn.cast('zext', fn.compare('sle', left, 0), I32)}")
