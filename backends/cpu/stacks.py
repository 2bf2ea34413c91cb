"""Gives a function whose frame may be large a stack of its own, from the heap, for each call.

A thread's stack may be as small as its maker chose, and a wide kernel spills megabytes.
"""

from __future__ import annotations

from relalg.backends.cpu.llvm import I32, I64, PTR, VOID, Function, LlvmModule, LlvmValue, constant

_LARGE = 128 << 10  # of `frame_bound`. A true frame is several times less
# For libm, the dynamic linker and signal handlers. Valgrind takes a jump of the stack pointer by
# less than 2 MB for a new frame, and then reports the caller's variables as uninitialised.
_SPARE = 2 << 20
_STEP = (PTR, I64, I64, PTR)  # the parameters of a step's function: see `pool`
_POLL, _CONTEXT, _STACK = range(3)  # the words of the context that the function gets


def protect(function: Function) -> None:
    """If need be, put a function in its place that calls it on a new stack."""
    if function.frame_bound <= _LARGE:
        return
    module, size = function.module, (2 * function.frame_bound + _SPARE) & -64
    fn = module.function(function.name, I32, _STEP)
    function.name, function.is_internal = f"{function.name}.body", True
    switch = _switch(module, f"{fn.name}.switch")
    *arguments, outer = fn.parameters
    stack = fn.call("malloc", PTR, constant(I64, size))
    with fn.when(fn.compare("eq", stack, LlvmValue(PTR, "null")), rarely=True):
        fn.do("ret i32 1")
        fn.begin(fn.label())
    context = fn.variable(PTR, 3)
    fn.store(_address(_poll(module, f"{fn.name}.poll", switch)), fn.offset(context, _POLL, 8))
    fn.store(outer, fn.offset(context, _CONTEXT, 8))
    stacks = fn.offset(stack, size), fn.offset(context, _STACK, 8)
    status = _call(fn, _address(switch), *arguments, context, _address(function), *stacks)
    fn.call("free", VOID, stack)
    fn.do(f"ret {status}")


def _address(function: Function) -> LlvmValue:
    return LlvmValue(PTR, f"@{function.name}")


def _call(fn: Function, callee: LlvmValue, *arguments: LlvmValue) -> LlvmValue:
    return fn.let(I32, f"call i32 {callee.name}({', '.join(map(str, arguments))})")


def _switch(module: LlvmModule, name: str) -> Function:
    """Emit a function that calls a step's function on another stack, and saves the old pointer."""
    fn = module.function(name, I32, [*_STEP, PTR, PTR, PTR])
    fn.is_internal = True
    *arguments, callee, top, saved = fn.parameters
    # With an alloca of unknown size, LLVM finds the frame by its frame pointer, which stays put.
    size = fn.binary("or", fn.binary("and", arguments[1], 1), 2)
    fn.do(f"store volatile i8 0, {fn.let(PTR, f'alloca i8, {size}, align 16')}")
    own = fn.call("llvm.stacksave.p0", PTR)
    fn.store(own, saved)
    fn.call("llvm.stackrestore.p0", VOID, top)
    status = _call(fn, callee, *arguments)
    fn.call("llvm.stackrestore.p0", VOID, own)
    fn.do(f"ret {status}")
    return fn


def _poll(module: LlvmModule, name: str, switch: Function) -> Function:
    """Emit a poll that switches back to the thread's own stack, where signal handlers must run."""
    fn = module.function(name, I32, [PTR])
    fn.is_internal = True
    outer, stack = (fn.load(PTR, fn.offset(fn.parameters[0], i, 8)) for i in (_CONTEXT, _STACK))
    unused = constant(I64, 0), constant(I64, 0), outer
    status = _call(
        fn, _address(switch), outer, *unused, fn.load(PTR, outer), stack, fn.variable(PTR)
    )
    fn.do(f"ret {status}")
    return fn
