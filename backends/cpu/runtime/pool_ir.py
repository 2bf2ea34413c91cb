"""The native half of the thread pool, as LLVM IR.

Each worker has a mailbox. For a step on `n` threads, the caller posts parts `t`, `t + n`, ...
to worker `t`, runs its own share, claims whatever is still unclaimed, and waits for the rest. A
thread reads what to run only after it has claimed a part, and the caller posts nothing new until
that part is finished. So a worker may be late by any amount: it finds no work, or current work.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from relalg.backends.cpu.llvm import (
    I1,
    I32,
    I64,
    PTR,
    VOID,
    LlvmModule,
    LlvmValue,
    Type,
    constant,
)
from relalg.backends.cpu.runtime.pool_records import (
    POOL,
    POOL_WORDS,
    ContextField,
    JobField,
    MailboxField,
    PoolField,
    PoolWriter,
    StepField,
    as_word,
)

_AFFINITY_BYTES = 128
STACK_BYTES = 16 << 20
_SIGNAL_NS = 50_000_000
WORKER_SPIN_NS = 200_000  # bridges the Python between two launches
_CALLER_SPIN_NS = 100_000
PAUSES_PER_ROUND = 256  # some microseconds, after which a spinner looks at the clock
_PARTS_PER_POLL = 8  # parts too short to poll must add up to a poll, without slowing short jobs
_FORKED = "A signal handler forked during a launch, which the child process cannot finish."


def text(triple: str) -> str:
    """A module that exports the data `pool` and the function `i32 run(ptr job)`."""
    module = LlvmModule()
    module.declarations["pool"] = f"@pool = global [{POOL_WORDS} x i64] zeroinitializer, align 128"
    for write in (_now, _wake, _sleep, _worker_poll, _caller_poll, _part, _drain, _grow, _step):
        write(module)
    _worker(module, triple)
    _join(module, triple)
    _run(module, triple)
    return str(module)


def _now(module: LlvmModule) -> None:
    f = PoolWriter(module, "now", I64)
    moment = f.variable(I64, 2)
    f.call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), moment)
    f.leave(f.binary("add", f.binary("mul", f.get(moment, 0), 10**9), f.get(moment, 1)))


def _wake(module: LlvmModule) -> None:
    """Emit `wake`. Whoever clears a sleeper's flag must post its semaphore exactly once.

    The waker changes a word, then reads the flag; the sleeper sets the flag, then reads the word.
    Both are sequentially consistent in between, so at least one of them sees the other.
    """
    f = PoolWriter(module, "wake", VOID, PTR, PTR)
    asleep, semaphore = f.parameters
    with f.when(f.is_set(f.observe(asleep, "seq_cst"))):
        f.leave_if(f.compare("eq", f.modify("xchg", asleep, 0, "seq_cst"), 0))
        f.call("PyThread_release_lock", VOID, f.load(PTR, semaphore))
    f.leave()


def _sleep(module: LlvmModule) -> None:
    """Sleep if `word` still holds `seen`, until woken or for some microseconds (-1: no limit)."""
    f = PoolWriter(module, "sleep_on", VOID, PTR, PTR, PTR, I64, I64)
    asleep, semaphore, word, seen, microseconds = f.parameters

    def wait_for_post(limit: LlvmValue) -> LlvmValue:
        lock = f.load(PTR, semaphore)
        return f.call("PyThread_acquire_lock_timed", I32, lock, limit, constant(I32, 0))

    f.publish(asleep, 1, "seq_cst")
    with f.when(f.compare("eq", f.observe(word, "seq_cst"), seen)):
        f.leave_if(f.compare("eq", wait_for_post(microseconds), 1))
    with f.when(f.compare("eq", f.modify("xchg", asleep, 0, "seq_cst"), 0)):
        wait_for_post(as_word(-1))  # a post is on its way, and must not be left for the next sleep
    f.leave()


def _worker_poll(module: LlvmModule) -> None:
    f = PoolWriter(module, "worker_poll", I32, PTR)
    f.leave(f.cast("zext", f.stopped(f.parameters[0]), I32))


def _caller_poll(module: LlvmModule) -> None:
    """Emit the caller's poll, which unlike a worker's sometimes runs Python's signal handlers."""
    f = PoolWriter(module, "caller_poll", I32, PTR)
    (context,) = f.parameters
    done = f.label()
    f.jump_unless(f.compare("eq", f.get(context, ContextField.RAISED), 0), done)
    deadline = f.get(context, ContextField.DEADLINE)
    f.jump_unless(f.compare("sge", f.invoke("now", I64), deadline), done)

    # Handlers run only on the main thread, so others need not compete for the GIL.
    thread = f.call("PyThread_get_thread_ident", I64)
    is_main = f.compare("eq", thread, f.get(POOL, PoolField.MAIN_THREAD))
    with f.when(f.binary("and", is_main, f.is_set(deadline))):
        f.call("PyEval_RestoreThread", VOID, f.get(context, ContextField.THREAD_STATE, PTR))
        forks = f.get(POOL, PoolField.FORKS)
        raised = f.is_set(f.call("PyErr_CheckSignals", I32))
        orphaned = f.binary(
            "and",
            f.compare("ne", f.get(POOL, PoolField.FORKS), forks),
            f.compare("eq", f.get(context, ContextField.STOP, PTR), f.at(POOL, PoolField.STOP)),
        )
        with f.when(f.binary("or", raised, orphaned)):
            f.put(context, ContextField.RAISED, 1)
            f.stop(context)
            with f.when(f.binary("xor", raised, 1)):
                message = module.table(Type("i8"), [*_FORKED.encode(), 0])
                f.call("PyErr_SetString", VOID, f.get(POOL, PoolField.ERROR_TYPE, PTR), message)
        f.call("PyEval_SaveThread", PTR)
    f.put(context, ContextField.DEADLINE, f.binary("add", f.invoke("now", I64), _SIGNAL_NS))
    f.fall_into(done)
    f.leave(f.cast("zext", f.stopped(context), I32))


def _part(module: LlvmModule) -> None:
    """Run one part, unless the job has stopped."""
    f = PoolWriter(module, "part", VOID, PTR, I64, PTR)
    step, part, context = f.parameters
    count = f.binary("add", f.get(context, ContextField.PARTS_RUN), 1)
    f.put(context, ContextField.PARTS_RUN, count)
    with f.when(f.compare("eq", f.binary("urem", count, _PARTS_PER_POLL), 0)):
        f.invoke(f.get(context, ContextField.POLL, PTR), I32, context)
    f.leave_if(f.stopped(context))
    function, arguments = (
        f.get(step, StepField.FUNCTION, PTR),
        f.get(step, StepField.ARGUMENTS, PTR),
    )
    status = f.invoke(function, I32, arguments, part, f.get(step, StepField.PARTS), context)
    with f.when(f.is_set(status)):
        f.stop(context)
    f.leave()


def _drain(module: LlvmModule) -> None:
    """Claim and run a mailbox's parts, until none is left unclaimed."""
    f = PoolWriter(module, "drain", VOID, PTR, PTR)
    box, context = f.parameters
    unclaimed = f.at(box, MailboxField.UNCLAIMED)
    with f.forever():
        left = f.observe(unclaimed)
        f.leave_if(f.compare("eq", left, 0))
        fewer = f.binary("sub", left, 1)
        swap = f"cmpxchg {unclaimed}, {left}, {fewer} acquire monotonic, align 8"
        with f.when(f.let(I1, f"extractvalue {f.let(Type('{i64, i1}'), swap)}, 1")):
            turn = f.binary("sub", f.get(box, MailboxField.SHARE), left)
            skipped = f.binary("mul", turn, f.get(box, MailboxField.THREADS))
            part = f.binary("add", f.get(box, MailboxField.FIRST), skipped)
            f.invoke("part", VOID, f.get(box, MailboxField.STEP, PTR), part, context)
            before = f.modify("sub", f.at(box, MailboxField.UNFINISHED), 1, "seq_cst")
            with f.when(f.compare("eq", before, 1)):
                asleep, semaphore = (
                    f.at(box, MailboxField.CALLER_ASLEEP),
                    f.at(box, MailboxField.CALLER_SEMAPHORE),
                )
                f.invoke("wake", VOID, asleep, semaphore)
                f.leave()  # another look would take the line away from the caller
                f.begin(f.label())


@contextmanager
def _spinning(f: PoolWriter, triple: str, nanoseconds: int, *, yielding: bool) -> Iterator[None]:
    """Spin on the body, which jumps out once its condition holds, until the time is up."""
    deadline, head = f.variable(I64), f.label()
    f.store(as_word(0), deadline)
    f.fall_into(head)
    with f.count(as_word(0), as_word(PAUSES_PER_ROUND)):
        yield
        f.pause(triple)
    now = f.invoke("now", I64)
    with f.when(f.compare("eq", f.get(deadline), 0)):
        f.store(f.binary("add", now, nanoseconds), deadline)
    if yielding:
        f.call("sched_yield", I32)
    f.jump_unless(f.compare("sge", now, f.get(deadline)), head)


def _new_context(f: PoolWriter, poll: str) -> LlvmValue:
    context = f.variable(I64, len(ContextField))
    for field in ContextField:
        f.put(context, field, 0)
    f.put(context, ContextField.POLL, LlvmValue(PTR, f"@{poll}"))
    return context


def _core(f: PoolWriter) -> LlvmValue:
    return f.cast("sext", f.call("sched_getcpu", I32), I64)


def _leave_callers_core(f: PoolWriter, box: LlvmValue) -> None:
    """Leave the caller's core, where Linux tends to wake a thread and leave it for a long time."""
    core, size = _core(f), as_word(_AFFINITY_BYTES)
    shared = f.compare("eq", core, f.observe(f.at(POOL, PoolField.CALLER_CORE)))
    has_room = f.compare("slt", f.get(box, MailboxField.FIRST), f.get(POOL, PoolField.CORES))
    fits = f.compare("ult", core, 8 * _AFFINITY_BYTES)
    with f.when(f.binary("and", f.binary("and", shared, has_room), fits), rarely=True):
        allowed, me = f.variable(I64, _AFFINITY_BYTES // 8), constant(I32, 0)
        with f.when(f.compare("eq", f.call("sched_getaffinity", I32, me, size, allowed), 0)):
            word = f.offset(allowed, f.binary("lshr", core, 6), 8)
            usual, bit = f.load(I64, word), f.binary("shl", as_word(1), f.binary("and", core, 63))
            for bits in (f.binary("and", usual, f.binary("xor", bit, -1)), usual):
                f.store(bits, word)
                f.call("sched_setaffinity", I32, me, size, allowed)


def _worker(module: LlvmModule, triple: str) -> None:
    f = PoolWriter(module, "worker", VOID, PTR)
    (box,) = f.parameters
    context = _new_context(f, "worker_poll")
    f.put(context, ContextField.STOP, f.at(POOL, PoolField.STOP))
    unclaimed, work = f.at(box, MailboxField.UNCLAIMED), f.label()
    with f.forever():
        if "linux" in triple:
            _leave_callers_core(f, box)
        # An idle worker holds no part, so it can give its core away without delaying anyone.
        with _spinning(f, triple, WORKER_SPIN_NS, yielding=True):
            f.jump_unless(f.compare("eq", f.observe(unclaimed), 0), work)
        asleep, semaphore = (
            f.at(box, MailboxField.WORKER_ASLEEP),
            f.at(box, MailboxField.WORKER_SEMAPHORE),
        )
        f.invoke("sleep_on", VOID, asleep, semaphore, unclaimed, 0, -1)
        if "linux" in triple:
            _leave_callers_core(f, box)
        f.fall_into(work)
        f.invoke("drain", VOID, box, context)


def _join(module: LlvmModule, triple: str) -> None:
    """Wait until a mailbox's parts are finished."""
    f = PoolWriter(module, "join", VOID, PTR, PTR)
    box, context = f.parameters
    unfinished = f.at(box, MailboxField.UNFINISHED)

    def leave_if_finished() -> LlvmValue:
        left = f.observe(unfinished, "acquire")
        f.leave_if(f.compare("sle", left, 0))  # negative if a fork wiped the mailbox under a part
        return left

    # On a busy machine a yield costs a whole time slice, whereas a sleeper is woken at once.
    with _spinning(f, triple, _CALLER_SPIN_NS, yielding=False):
        leave_if_finished()
    with f.forever():
        f.invoke("caller_poll", I32, context)
        left = leave_if_finished()
        asleep, semaphore = (
            f.at(box, MailboxField.CALLER_ASLEEP),
            f.at(box, MailboxField.CALLER_SEMAPHORE),
        )
        f.invoke("sleep_on", VOID, asleep, semaphore, unfinished, left, _SIGNAL_NS // 1000)


def _grow(module: LlvmModule) -> None:
    """Start workers until there are `wanted`. The GIL keeps our stack size from other threads."""
    f = PoolWriter(module, "grow", VOID, I64)
    (wanted,) = f.parameters
    f.leave_if(f.is_set(f.get(POOL, PoolField.EXHAUSTED)))
    refused = f.label()
    with f.count(f.get(POOL, PoolField.WORKERS), wanted) as index:
        worker = f.binary("add", index, 1)
        box = f.mailbox(worker)
        f.put(box, MailboxField.FIRST, worker)
        for field in (MailboxField.WORKER_SEMAPHORE, MailboxField.CALLER_SEMAPHORE):
            semaphore = f.call("PyThread_allocate_lock", PTR)
            f.jump_unless(f.compare("ne", semaphore, LlvmValue(PTR, "null")), refused)
            f.call("PyThread_acquire_lock_timed", I32, semaphore, as_word(0), constant(I32, 0))
            f.put(box, field, semaphore)
        usual = f.call("PyThread_get_stacksize", I64)
        f.call("PyThread_set_stacksize", I32, f.intrinsic("umax", usual, as_word(STACK_BYTES)))
        thread = f.call("PyThread_start_new_thread", I64, LlvmValue(PTR, "@worker"), box)
        f.call("PyThread_set_stacksize", I32, usual)
        f.jump_unless(f.compare("ne", thread, -1), refused)
        f.put(POOL, PoolField.WORKERS, worker)
    f.leave()
    f.begin(refused)
    f.put(POOL, PoolField.EXHAUSTED, 1)
    f.leave()


def _step(module: LlvmModule) -> None:
    """Run every part of a step, on at most `threads` threads."""
    f = PoolWriter(module, "step", VOID, PTR, I64, PTR)
    step, threads, context = f.parameters
    parts = f.get(step, StepField.PARTS)
    active, one = f.intrinsic("smin", threads, parts), as_word(1)

    with f.when(f.compare("sgt", active, 1)):
        with f.count(one, active) as worker:
            box = f.mailbox(worker)
            later = f.binary("sub", f.binary("sub", parts, worker), 1)
            share = f.binary("add", f.binary("udiv", later, active), 1)
            f.put(box, MailboxField.STEP, step)
            f.put(box, MailboxField.THREADS, active)
            f.put(box, MailboxField.SHARE, share)
            f.publish(f.at(box, MailboxField.UNFINISHED), share)
            f.publish(f.at(box, MailboxField.UNCLAIMED), share, "release")
        f.do("fence seq_cst")  # one for all the mailboxes, so that their cache misses overlap
        with f.count(one, active) as worker:
            box = f.mailbox(worker)
            asleep, semaphore = (
                f.at(box, MailboxField.WORKER_ASLEEP),
                f.at(box, MailboxField.WORKER_SEMAPHORE),
            )
            f.invoke("wake", VOID, asleep, semaphore)

    cursor, head, helping = f.variable(I64), f.label(), f.label()
    f.store(as_word(0), cursor)
    f.fall_into(head)
    part = f.get(cursor)
    f.jump_unless(f.compare("slt", part, parts), helping)
    f.invoke("part", VOID, step, part, context)
    f.store(f.binary("add", part, active), cursor)
    f.jump(head)

    f.begin(helping)
    for phase in ("drain", "join"):
        with f.count(one, active) as worker:
            f.invoke(phase, VOID, f.mailbox(worker), context)
    f.leave()


def _steps(
    f: PoolWriter, job: LlvmValue, threads: LlvmValue, context: LlvmValue, status: LlvmValue
) -> None:
    cursor, clock, head, finished = f.variable(I64), f.variable(I64), f.label(), f.label()
    f.store(as_word(0), cursor)
    f.store(f.invoke("now", I64), clock)
    f.fall_into(head)
    index = f.get(cursor)
    f.jump_unless(f.compare("slt", index, f.get(job, JobField.COUNT)), finished)
    f.store(f.binary("add", index, 1), cursor)
    step = f.offset(f.at(job, JobField.STEPS), index, 8 * len(StepField))
    with f.when(f.compare("slt", f.get(step, StepField.PARTS), 0)):
        test, arguments = (
            f.get(step, StepField.FUNCTION, PTR),
            f.get(step, StepField.ARGUMENTS, PTR),
        )
        with f.when(f.is_set(f.invoke(test, I32, arguments, 0, 1, context))):
            f.store(f.binary("xor", f.get(step, StepField.PARTS), -1), cursor)
        f.jump(head)
        f.begin(f.label())
    f.invoke("step", VOID, step, threads, context)
    with f.when(f.is_set(f.get(step, StepField.METER))):
        meter, now = f.get(step, StepField.METER, PTR), f.invoke("now", I64)
        f.put(meter, 0, f.binary("add", f.get(meter), f.binary("sub", now, f.get(clock))))
        f.put(meter, 1, f.binary("add", f.get(meter, 1), 1))
        f.store(now, clock)
    f.jump_unless(f.stopped(context), head)
    f.store(f.binary("add", index, 1), status)
    f.publish(f.get(context, ContextField.STOP, PTR), 0)
    f.fall_into(finished)


def _run(module: LlvmModule, triple: str) -> None:
    """Emit the entry point, which runs a job.

    It is called with the GIL, and returns with an exception set if a signal handler raised one.
    """
    f = PoolWriter(module, "run", I32, PTR)
    (job,) = f.parameters
    context = _new_context(f, "caller_poll")
    f.put(context, ContextField.STOP, f.at(context, ContextField.OWN_STOP))
    threads, status = f.variable(I64), f.variable(I64)
    f.store(as_word(1), threads)
    f.store(as_word(0), status)

    busy, pool_stop = f.at(POOL, PoolField.BUSY), f.at(POOL, PoolField.STOP)
    wanted, ready = f.binary("sub", f.get(job, JobField.THREADS), 1), f.label()
    f.jump_unless(f.compare("sgt", wanted, 0), ready)
    f.jump_unless(f.compare("eq", f.modify("xchg", busy, 1, "acquire"), 0), ready)
    with f.when(f.compare("slt", f.get(POOL, PoolField.WORKERS), wanted), rarely=True):
        f.invoke("grow", VOID, wanted)
    workers = f.intrinsic("smin", f.get(POOL, PoolField.WORKERS), wanted)
    f.store(f.binary("add", workers, 1), threads)
    f.put(context, ContextField.STOP, pool_stop)
    if "linux" in triple:
        core, known = _core(f), f.at(POOL, PoolField.CALLER_CORE)
        with f.when(f.compare("ne", f.observe(known), core)):
            f.publish(known, core)
    f.fall_into(ready)

    f.put(context, ContextField.THREAD_STATE, f.call("PyEval_SaveThread", PTR))
    _steps(f, job, f.get(threads), context, status)

    # Free the pool first: the GIL may be long in coming, and at exit a daemon thread never gets it.
    with f.when(f.compare("eq", f.get(context, ContextField.STOP, PTR), pool_stop)):
        f.publish(busy, 0, "release")
    f.call("PyEval_RestoreThread", VOID, f.get(context, ContextField.THREAD_STATE, PTR))
    f.leave(f.cast("trunc", f.get(status), I32))
