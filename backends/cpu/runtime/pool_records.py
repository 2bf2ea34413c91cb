"""The thread pool's records in memory, and a writer of the functions that use them.

Every field is a 64-bit word, and the enumerations give their positions.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from relalg.backends.cpu.llvm import (
    I32,
    I64,
    PTR,
    VOID,
    Function,
    LlvmModule,
    LlvmValue,
    Type,
    constant,
)

MAX_THREADS = 1024
_LINE = 16  # words: some processors have 128-byte cache lines, and others fetch lines in pairs


class PoolField(IntEnum):
    """The process's one pool. The mailboxes follow it."""

    BUSY = 0
    WORKERS = 1
    EXHAUSTED = 2  # the system refused a thread
    MAIN_THREAD = 3  # set by Python, as are the next two
    FORKS = 4
    ERROR_TYPE = 5
    CORES = 6  # also set by Python
    STOP = _LINE  # read by every poll, so its line holds only what seldom changes
    CALLER_CORE = _LINE + 1


class MailboxField(IntEnum):
    """One worker's mailbox: the parts that it has been given, and how to wake either side."""

    UNCLAIMED = 0
    UNFINISHED = 1
    STEP = 2
    FIRST = 3  # the worker's number, and so its first part
    SHARE = 4  # how many parts were posted
    THREADS = 5  # the threads on this step, and so the distance between this worker's parts
    WORKER_ASLEEP = 6
    CALLER_ASLEEP = 7
    WORKER_SEMAPHORE = 8  # a binary semaphore: a lock that is held, except to wake its sleeper
    CALLER_SEMAPHORE = 9


class JobField(IntEnum):
    THREADS = 0
    COUNT = 1
    STEPS = 2


class StepField(IntEnum):
    FUNCTION = 0
    ARGUMENTS = 1
    PARTS = 2  # negative for a jump
    METER = 3


class ContextField(IntEnum):
    """One thread's context, on its own stack. Workers use only the first two fields."""

    POLL = 0
    STOP = 1  # the address of the job's stop flag
    OWN_STOP = 2  # that flag, for a job that runs without the pool
    THREAD_STATE = 3
    DEADLINE = 4  # for the next look at signals; 0 until the clock is first read
    RAISED = 5
    PARTS_RUN = 6


POOL_WORDS = (2 + MAX_THREADS) * _LINE
POOL = LlvmValue(PTR, "@pool")


class PoolWriter(Function):
    """A function, with shorthands for words in records, atomics and loops."""

    def __init__(self, module: LlvmModule, name: str, result: Type, *parameters: Type) -> None:
        super().__init__(module, name, result, parameters)
        module.functions.append(self)

    def at(self, record: LlvmValue, field: int) -> LlvmValue:
        return self.offset(record, int(field), 8)

    def get(self, record: LlvmValue, field: int = 0, kind: Type = I64) -> LlvmValue:
        return self.load(kind, self.at(record, field))

    def put(self, record: LlvmValue, field: int, value: LlvmValue | int) -> None:
        self.store(as_word(value), self.at(record, field))

    def observe(self, word: LlvmValue, order: str = "monotonic") -> LlvmValue:
        return self.let(I64, f"load atomic i64, {word} {order}, align 8")

    def publish(self, word: LlvmValue, value: LlvmValue | int, order: str = "monotonic") -> None:
        self.do(f"store atomic {as_word(value)}, {word} {order}, align 8")

    def modify(self, op: str, word: LlvmValue, value: int, order: str) -> LlvmValue:
        return self.let(I64, f"atomicrmw {op} {word}, {as_word(value)} {order}, align 8")

    def is_set(self, value: LlvmValue) -> LlvmValue:
        return self.compare("ne", value, 0)

    def stopped(self, context: LlvmValue) -> LlvmValue:
        return self.is_set(self.observe(self.get(context, ContextField.STOP, PTR)))

    def stop(self, context: LlvmValue) -> None:
        self.publish(self.get(context, ContextField.STOP, PTR), 1)

    def mailbox(self, worker: LlvmValue) -> LlvmValue:
        return self.offset(self.at(POOL, _LINE), worker, 8 * _LINE)

    def invoke(
        self, callee: str | LlvmValue, result: Type, *arguments: LlvmValue | int
    ) -> LlvmValue:
        """Call a function of this module, or a pointer."""
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        call = f"call {result} {name}({', '.join(str(as_word(a)) for a in arguments)})"
        if result != VOID:
            return self.let(result, call)
        self.do(call)
        return LlvmValue(VOID, "")

    def leave(self, value: LlvmValue | None = None) -> None:
        self.do(f"ret {value or 'void'}")

    def leave_if(self, test: LlvmValue, value: LlvmValue | None = None) -> None:
        with self.when(test):
            self.leave(value)
            self.begin(self.label())

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that ends the function."""
        head = self.label()
        self.fall_into(head)
        yield
        self.jump(head)

    def pause(self, triple: str) -> None:
        if triple.startswith("x86_64"):
            self.call("llvm.x86.sse2.pause", VOID)
        elif triple.startswith(("aarch64", "arm64")):
            self.call("llvm.aarch64.isb", VOID, constant(I32, 15))  # `yield` takes no time


def as_word(value: LlvmValue | int) -> LlvmValue:
    return value if isinstance(value, LlvmValue) else constant(I64, value)
