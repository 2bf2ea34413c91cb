"""Greedy colouring of rows that read and write places, in time linear in their accesses.

Each place has two words, which stand for the colours of the rows that write it, and of all that
touch it. First fit keeps a bit for each of 64 colours there. The rows that a few passes leave,
such as a hub's, each take the colour after the highest that they conflict with (level scheduling).
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.llvm import I1, I32, I64, PTR, LlvmModule, LlvmValue, constant
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import host
from relalg.backends.lowering_cache import LOWERING_CODE, cached
from relalg.backends.memory import zeros

_BITS, _PASSES = 64, 4
_NAMES = "first_fit", "by_level"


def colour(starts: NDArray[np.int32], accesses: NDArray[np.int64]) -> NDArray[np.int32]:
    """A colour for each row, given `accesses[starts[row] : starts[row + 1]]`.

    An access is twice the number of its place, plus 1 for a write.
    """
    colours = np.full(len(starts) - 1, -1, np.int32)
    for number, name in enumerate([*["first_fit"] * _PASSES, "by_level"]):
        if colours.min(initial=0) < 0:
            words = zeros(int(accesses.max(initial=0)) + 2, np.int64)
            arrays = (x.ctypes.data for x in (starts, accesses, colours, words))
            _library()[1][name](*arrays, len(colours), number * _BITS)
    return colours


@functools.cache
def _library() -> tuple[jit.LoadedCode, dict[str, Callable[..., int]]]:
    library = jit.load(cached(_llvm_text), host(), _NAMES)
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2)
    return library, {name: signature(library[name]) for name in _NAMES}


def _llvm_text() -> str:
    module = LlvmModule()
    for name in _NAMES:
        _emit_pass(module, name)
    return str(module)


def _emit_pass(module: LlvmModule, name: str) -> None:
    """Emit one pass over the rows that have no colour yet. Its colours start at `lowest`."""
    f, zero = module.function(name, I32, [PTR, PTR, PTR, PTR, I64, I64]), constant(I64, 0)
    starts, accesses, colours, words, count, lowest = f.parameters
    taken, is_first_fit = f.variable(I64), name == "first_fit"

    def include(place: LlvmValue, word: LlvmValue) -> None:
        old = f.load(I64, place)
        f.store(
            f.binary("or", old, word) if is_first_fit else f.intrinsic("umax", old, word), place
        )

    with f.count(zero, count) as row:
        own, bounds = f.offset(colours, row, 4), f.offset(starts, row, 4)
        first, stop = (f.cast("zext", f.load(I32, f.offset(bounds, k)), I64) for k in (0, 4))
        f.jump_unless(f.compare("slt", f.load(I32, own), 0), done := f.label())
        f.store(zero, taken)
        with f.count(first, stop) as i:
            include(taken, f.load(I64, f.offset(words, f.load(I64, f.offset(accesses, i, 8)), 8)))
        chosen = f.load(I64, taken)
        if is_first_fit:
            f.jump_unless(f.compare("ne", chosen, -1), done)
            chosen = f.intrinsic("cttz", f.binary("xor", chosen, -1), constant(I1, 1))
        mark = f.binary("shl" if is_first_fit else "add", constant(I64, 1), chosen)
        with f.count(first, stop) as i:
            access = f.load(I64, f.offset(accesses, i, 8))
            for how in "or", "xor":  # for a read, both give the second word
                include(f.offset(words, f.binary(how, access, 1), 8), mark)
        f.store(f.cast("trunc", f.binary("add", lowest, chosen), I32), own)
        f.fall_into(done)
    f.do("ret i32 0")


LOWERING_CODE.watch()
