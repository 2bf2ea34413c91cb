import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import relalg
from relalg.backends.cpu.runtime import jit, pool_ir
from relalg.backends.cpu.runtime.pool import Job, Step
from relalg.backends.cpu.runtime.target import Target, host
from relalg.staging.errors import DeviceError

TIMEOUT = 30  # seconds, after which something counts as hung

NATIVE = """
; Arguments: the address of the counts (the total, then one for each part) and the step's index.
; A part fails unless the total shows that its step is the current one.
define i32 @tally(ptr %arguments, i64 %part, i64 %parts, ptr %context) {
  %counts = load ptr, ptr %arguments
  %at = getelementptr i64, ptr %arguments, i64 1
  %step = load i64, ptr %at
  %first = getelementptr i64, ptr %counts, i64 1
  %mine = getelementptr i64, ptr %first, i64 %part
  br label %dawdle
dawdle:
  %turn = phi i64 [0, %0], [%next, %dawdle]
  %runs = load volatile i64, ptr %mine
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, 500
  br i1 %more, label %dawdle, label %count
count:
  %new = add i64 %runs, 1
  store i64 %new, ptr %mine
  %before = atomicrmw add ptr %counts, i64 1 monotonic
  %current = udiv i64 %before, %parts
  %wrong = icmp ne i64 %current, %step
  %status = zext i1 %wrong to i32
  ret i32 %status
}

; Calls the function that `arguments` points to, from under a frame of 12 MB on workers.
define i32 @deep(ptr %arguments, i64 %part, i64 %parts, ptr %context) "probe-stack"="inline-asm" {
  %bytes = mul i64 %part, 12000000
  %frame = alloca i8, i64 %bytes
  %status = call i32 %arguments(ptr %frame, i64 %part, i64 %parts, ptr %context)
  ret i32 %status
}

; Counts itself in, polls until told to stop, and counts itself out a little later.
declare i32 @usleep(i32)
define i32 @endless(ptr %inside, i64 %part, i64 %parts, ptr %context) {
  atomicrmw add ptr %inside, i64 1 seq_cst
  br label %again
again:
  call i32 @usleep(i32 200)
  %poll = load ptr, ptr %context
  %stop = call i32 %poll(ptr %context)
  %go = icmp eq i32 %stop, 0
  br i1 %go, label %again, label %out
out:
  %narrow = trunc i64 %part to i32
  %delay = mul i32 %narrow, 20000
  call i32 @usleep(i32 %delay)
  atomicrmw sub ptr %inside, i64 1 seq_cst
  ret i32 1
}

define i32 @nap(ptr %arguments, i64 %part, i64 %parts, ptr %context) {
  call i32 @usleep(i32 1000)
  ret i32 0
}
"""
FUNCTION = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)
_kept = []


def native(name):
    _kept.append(jit.load(NATIVE, host(), ["tally", "deep", "endless", "nap"]))
    return _kept[-1][name]


def python_step(body, parts):
    """A step that calls `body(part, context)`. An exception in it fails the step."""

    def function(arguments, part, parts, context):
        try:
            return body(part, context) or 0
        except Exception:
            return 1

    _kept.append(FUNCTION(function))
    return Step(ctypes.cast(_kept[-1], ctypes.c_void_p).value, 0, parts)


def meeting(parts, then=lambda part, context: 0):
    """A step that fails unless all its parts run at once, which puts part 0 on the caller."""
    barrier = threading.Barrier(parts, timeout=TIMEOUT)

    def body(part, context):
        barrier.wait()
        return then(part, context)

    return python_step(body, parts)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Tally:
    """A job that checks its own barriers, and that each part runs once a step."""

    def __init__(self, parts, threads, steps=50):
        self.counts = (ctypes.c_int64 * (1 + parts))()
        self.expected = [steps * parts] + [steps] * parts
        self.records = [
            (ctypes.c_int64 * 2)(ctypes.addressof(self.counts), s) for s in range(steps)
        ]
        tally = native("tally")
        self.job = Job([Step(tally, ctypes.addressof(r), parts) for r in self.records], threads)

    def check(self, times=1):
        for _ in range(times):
            ctypes.memset(self.counts, 0, ctypes.sizeof(self.counts))
            assert self.job.run() == 0
            assert list(self.counts) == self.expected


@pytest.mark.parametrize("threads", range(1, 9))
def test_every_part_runs_once_between_barriers(threads):
    for parts in [*range(1, 9), 61]:
        Tally(parts, threads).check(10)


def test_workers_caught_while_falling_asleep_are_woken():
    job = Job([meeting(3)], 3)
    for microseconds in range(0, 600, 4):
        time.sleep(microseconds / 1e6)
        assert job.run() == 0


def test_empty_jobs_and_steps_do_nothing():
    assert Job([], 4).run() == 0
    assert Job([python_step(lambda *_: 1, 0), meeting(2)], 4).run() == 0


def test_parts_keep_their_threads():
    seen = set()
    job = Job([meeting(4, lambda part, _: seen.add((part, threading.get_ident())))] * 5, 4)
    assert [job.run(), job.run()] == [0, 0]
    assert len(seen) == 4
    assert (0, threading.get_ident()) in seen


@pytest.mark.parametrize(("parts", "threads"), [(1, 8), (16, 1), (16, 3)])
def test_no_more_threads_are_used_than_asked(parts, threads):
    assert Job([meeting(8)], 8).run() == 0
    seen = {threading.get_ident()}
    step = python_step(lambda *_: seen.add(threading.get_ident()) or time.sleep(0.001), parts)
    assert Job([step], threads).run() == 0
    assert len(seen) <= min(parts, threads)


def test_the_caller_takes_over_what_a_stalled_worker_has_not_claimed():
    started = set()
    awaited = {0: 1, 1: 3}  # the worker is stuck in part 1, with part 3 queued behind it

    def body(part, _):
        started.add(part)
        wait_until(lambda: awaited.get(part, part) in started)

    assert Job([python_step(body, 4)], 2).run() == 0


@pytest.mark.parametrize("culprit", range(3))
def test_a_failure_stops_the_other_parts_and_later_steps(culprit):
    inside, later, endless = ctypes.c_int64(), [], FUNCTION(native("endless"))

    def body(part, context):
        return -7 if part == culprit else endless(ctypes.addressof(inside), part, 3, context)

    steps = [meeting(3), meeting(3, body), python_step(lambda *_: later.append(1), 1)]
    assert Job(steps, 3).run() == 2
    assert (inside.value, later) == (0, [])
    Tally(3, 3).check()


def test_a_failure_on_one_thread_skips_the_remaining_parts():
    ran = []
    job = Job([python_step(lambda part, _: ran.append(part) or part, 4)], 1)
    assert [job.run(), job.run()] == [1, 1]
    assert ran == [0, 1, 0, 1]


def test_python_threads_share_the_pool():
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda parts: Tally(parts, 4).check(100), [2, 4, 7]))


def test_a_job_that_finds_the_pool_busy_runs_and_fails_alone():
    seen = set()
    inner = Job([python_step(lambda part, _: seen.add(threading.get_ident()) or part == 3, 4)], 4)
    outer = Job([meeting(2, lambda part, _: part == 0 and inner.run() != 1), meeting(2)], 2)
    assert outer.run() == 0
    assert seen == {threading.get_ident()}


def test_the_pool_compiles_for_aarch64_with_ordered_atomics():
    arm = Target("aarch64-unknown-linux-gnu", "generic", "", 4)
    listing = jit.assembly(pool_ir.text(arm.triple), arm)
    assert all(instruction in listing for instruction in ("ldar", "stlr", "dmb", "isb"))


# Scenarios that signal, fork, exit or might crash. Each runs this file as a process of its own.

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def signal_when(condition, number=signal.SIGINT):
    def send():
        wait_until(condition)
        os.kill(os.getpid(), number)

    threading.Thread(target=send).start()


def endless_job(inside, threads):
    return Job([Step(native("endless"), ctypes.addressof(inside), threads)], threads)


def check_interrupted(job, inside, parts):
    signal_when(lambda: inside.value == parts)
    with pytest.raises(KeyboardInterrupt):
        job.run()
    assert inside.value == 0
    assert Job([meeting(3)], 3).run() == 0


@scenario
def ctrl_c_in_the_callers_part():
    inside = ctypes.c_int64()
    for threads in (1, 3):
        check_interrupted(endless_job(inside, threads), inside, threads)


@scenario
def ctrl_c_in_a_workers_part():
    inside, endless = ctypes.c_int64(), FUNCTION(native("endless"))

    def body(part, context):
        if part:
            time.sleep(0.2)  # so that the caller has left Python
            return endless(ctypes.addressof(inside), part, 2, context)
        return 0

    check_interrupted(Job([meeting(2, body)], 2), inside, 1)


@scenario
def ctrl_c_between_steps():
    job = Job([Step(native("nap"), 0, 1)] * (3000 * TIMEOUT), 1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        job.run()


@scenario
def a_handler_that_launches_and_returns_lets_the_job_go_on():
    inside, tally, handled = ctypes.c_int64(), Tally(4, 4), []
    signal.signal(signal.SIGUSR1, lambda *_: handled.append(tally.check()))
    signal_when(lambda: inside.value == 2, signal.SIGUSR1)
    signal_when(lambda: handled and not time.sleep(0.2))
    with pytest.raises(KeyboardInterrupt):
        endless_job(inside, 2).run()
    assert handled


def check_child(body):
    if os.fork() == 0:
        signal.alarm(TIMEOUT)
        body()
        os._exit(42)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 42


@scenario
def old_jobs_get_new_workers_in_a_child():
    job = Job([meeting(3)], 3)

    def run():
        assert job.run() == 0

    run()
    check_child(lambda: (run(), check_child(run)))
    run()


@scenario
def fork_and_exit_while_a_daemon_thread_has_the_pool():
    inside = ctypes.c_int64()
    _kept.append(inside)
    threading.Thread(target=endless_job(inside, 3).run, daemon=True).start()
    wait_until(lambda: inside.value == 3)
    check_child(ctrl_c_in_the_callers_part)


@scenario
def a_child_forked_by_a_handler_cannot_finish_the_job():
    def fork(*_):
        if os.fork():
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 42
            raise KeyboardInterrupt

    inside = ctypes.c_int64()
    signal.signal(signal.SIGUSR1, fork)
    signal_when(lambda: inside.value == 2, signal.SIGUSR1)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        try:
            endless_job(inside, 2).run()
        except DeviceError:
            Tally(3, 3).check()
            os._exit(42)


@scenario
def workers_have_roomy_stacks_and_python_threads_keep_theirs():
    threading.stack_size(1 << 20)
    assert Job([Step(native("deep"), meeting(2).function, 2)], 2).run() == 0
    assert threading.stack_size() == 1 << 20


@scenario
def exit_while_workers_spin():
    threading.Thread(target=Tally(4, 4).check, args=[10**9], daemon=True).start()
    Tally(8, 8).check(20)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_in_a_process(name):
    done = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", __file__, name],
        env={**os.environ, "PYTHONPATH": str(Path(relalg.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
    )
    assert (done.returncode, done.stderr) == (0, "")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore SIGINT
    SCENARIOS[sys.argv[1]]()
