"""The native loop that runs one thread's share of a tile in time, in the order that `tiling.py`
describes. The JIT loads it, and an exported library has it linked in."""

from __future__ import annotations

import functools
from enum import IntEnum

from relalg.backends.cpu.llvm import I32, I64, PTR, Function, LlvmModule, LlvmValue, constant
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.control import return_if
from relalg.backends.cpu.runtime.target import host
from relalg.backends.memory import ALIGNMENT

_ZERO = constant(I64, 0)
_AHEAD = 2  # chunks: the first sweep already reads the one after its own


class TileWord(IntEnum):
    """The record of a tile. Each sweep's function and arguments follow it, and then the cell, the
    start and the size of each stream to prefetch."""

    SWEEPS = 0
    CHUNKS = 1
    COLUMNS = 2
    STRIP = 3  # in columns
    CHUNKS_WRAP = 4
    COLUMNS_WRAP = 5
    IS_SEAM = 6
    STREAMS = 7


@functools.cache
def library() -> jit.LoadedCode:
    return jit.load(llvm_text(), host(), ["wavefront"])


def llvm_text() -> str:
    module = LlvmModule()
    fn = module.function("wavefront", I32, [PTR, I64, I64, PTR])
    record, band, bands, context = fn.parameters
    add, sub, mul = (functools.partial(fn.binary, name) for name in ("add", "sub", "mul"))
    sweeps, chunks, columns, strip, wraps, columns_wrap, is_seam, streams = (
        fn.load(I64, fn.offset(record, int(word), 8)) for word in TileWord
    )

    def slope(border: LlvmValue, end: LlvmValue) -> LlvmValue:
        return fn.select(fn.compare("eq", border, end), wraps, 1)

    # A band's sides move inward by a chunk a sweep, unless they are walls. A seam's move outward.
    first, stop = (fn.binary("udiv", mul(chunks, add(band, k)), bands) for k in (0, 1))
    left, right = slope(first, _ZERO), slope(stop, chunks)
    seam = fn.compare("ne", is_seam, 0)
    outward = sub(_ZERO, left)
    stop = fn.select(seam, first, stop)
    left, right = fn.select(seam, outward, left), fn.select(seam, outward, right)
    calls = fn.offset(record, len(TileWord), 8)
    strips = fn.binary("udiv", sub(add(columns, strip), 1), strip)
    with (
        fn.count(_ZERO, strips) as number,
        fn.count(first, add(stop, mul(sweeps, 2))) as front,
    ):
        with fn.count(_ZERO, sweeps) as sweep:
            piece = add(mul(add(front, _AHEAD), sweeps), sweep)
            _prefetch(fn, fn.offset(calls, sweeps, 16), streams, piece, mul(chunks, sweeps))
            chunk, origin = sub(front, sweep), mul(columns_wrap, sweep)
            begun = fn.compare("sge", chunk, add(first, mul(left, sweep)))
            fits = fn.binary("and", begun, fn.compare("slt", chunk, sub(stop, mul(right, sweep))))
            low = sub(mul(number, strip), sweep)
            is_last = fn.compare("eq", add(number, 1), strips)
            high = fn.select(is_last, add(columns, origin), add(low, strip))
            with fn.when(fits), fn.count(fn.intrinsic("smax", low, origin), high) as column:
                call = fn.offset(calls, sweep, 16)
                function, words = (fn.load(PTR, fn.offset(call, k, 8)) for k in (0, 1))
                line = mul(fn.binary("urem", add(chunk, chunks), chunks), columns)
                part = add(line, fn.binary("urem", column, columns))
                operands = f"{words}, {part}, {mul(chunks, columns)}, {context}"
                return_if(fn, fn.let(I32, f"call i32 {function.name}({operands})"))
        return_if(fn, fn.let(I32, f"call i32 {fn.load(PTR, context).name}({context})"))  # Ctrl-C
    fn.do("ret i32 0")
    return str(module)


def _prefetch(
    fn: Function, streams: LlvmValue, count: LlvmValue, piece: LlvmValue, pieces: LlvmValue
) -> None:
    """Prefetch a piece of each stream. The processor would not while the later sweeps run."""
    with fn.count(_ZERO, count) as number:
        stream = fn.offset(streams, number, 24)
        start, size = (fn.load(I64, fn.offset(stream, k, 8)) for k in (1, 2))
        base = fn.offset(fn.load(PTR, fn.load(PTR, stream)), start)
        first, stop = (
            fn.binary("udiv", fn.binary("mul", size, fn.binary("add", piece, k)), pieces)
            for k in (0, 1)
        )
        with fn.count(first, fn.intrinsic("smin", stop, size), ALIGNMENT) as byte:
            fn.prefetch(fn.offset(base, byte), locality=2)
