import ctypes
import dataclasses
import math
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import relalg
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import Target, host
from relalg.staging.errors import DeviceError

ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4)
HASWELL = Target("x86_64-unknown-linux-gnu", "haswell", "", 8)
RETURNS = "define i32 @f() { ret i32 %d }"
PRELUDE = f"""
import ctypes, os, sys, threading
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.target import host

def compute(number):
    library = jit.load({RETURNS!r} % number, host(), ["f"])
    return ctypes.CFUNCTYPE(ctypes.c_int32)(library["f"])()

def compile_for_ever():
    while True:
        compute(1)
        started.set()

started = threading.Event()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RELALG_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def compiled(monkeypatch):
    """The texts that reach the compiler."""
    texts, emit = [], jit.emit_object
    monkeypatch.setattr(jit, "emit_object", lambda text, *to: texts.append(text) or emit(text, *to))
    return texts


def call(library):
    return ctypes.CFUNCTYPE(ctypes.c_int32)(library["f"])()


def compute(number, target=None):
    return call(jit.load(RETURNS % number, target or host(), ["f"]))


def run_script(body):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(body)],
        cwd=Path(relalg.__file__).parents[1],
        env={**os.environ, "RELALG_CACHE_DIR": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_c_library_is_linked():
    text = """
    declare float @sinf(float)
    declare ptr @memset(ptr, i32, i64)
    define double @f(float %x, ptr %bytes, i64 %count) {
      call ptr @memset(ptr %bytes, i32 65, i64 %count)
      %sine = call float @sinf(float %x)
      %wide = fpext float %sine to double
      %rest = frem double %wide, 0.3
      ret double %rest
    }"""
    library, buffer = jit.load(text, host(), ["f"]), ctypes.create_string_buffer(8)
    kind = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_float, ctypes.c_void_p, ctypes.c_int64)
    assert kind(library["f"])(1, buffer, 3) == pytest.approx(math.sin(1) % 0.3)
    assert buffer.value == b"AAA"


@pytest.mark.parametrize(
    ("target", "machine", "multiply", "count", "stack"),
    [(ARM, 183, "fmul", 2, "sp"), (HASWELL, 62, "vmulps", 1, "rsp")],
)
def test_any_target_gets_tidy_vector_code(target, machine, multiply, count, stack):
    text = """
    define void @f(ptr %p, ptr %q, i1 %again) {
      %variable = alloca <8 x float>
      %x = load <8 x float>, ptr %p
      store <8 x float> %x, ptr %variable
      %square = fmul <8 x float> %x, %x
      store <8 x float> %square, ptr %p
      br i1 %again, label %more, label %done
    more:
      %y = load <8 x float>, ptr %variable
      %repeat = fmul <8 x float> %y, %y
      store <8 x float> %repeat, ptr %q
      br label %done
    done:
      ret void
    }"""
    listing = jit.assembly(text, target)
    assert listing.count(multiply) == count
    assert stack not in listing
    assert jit.emit_object(text, target)[18] == machine  # in the ELF header


@pytest.mark.parametrize(
    ("text", "clue"),
    [
        ("nonsense", "nonsense"),
        ("define i32 @f() { %a = add i32 %a, 1 ret i32 %a }", "own value"),
        ("define i32 @g() { ret i32 0 }", "not found"),
        ("declare i32 @absent() define i32 @f() { %a = call i32 @absent() ret i32 %a }", "absent"),
    ],
)
def test_a_failure_is_a_device_error_and_does_no_harm(text, clue, capfd):
    with pytest.raises(DeviceError) as failure:
        jit.load(text, host(), ["f"])
    assert clue in str(failure.value) + capfd.readouterr().err
    assert compute(5) == 5


def test_an_unknown_target_is_a_device_error():
    with pytest.raises(DeviceError, match="abacus"):
        jit.emit_object(RETURNS % 0, Target("abacus", "", "", 4))


def test_equal_texts_share_their_code():
    text = RETURNS % 6 + " define i32 @g() { ret i32 7 }"
    first = jit.load(text, host(), ["f"])
    assert jit.load(text, host(), ["f"]) is first
    assert jit.load(text, host(), ["f", "g"])["g"]


def test_the_disk_cache_is_keyed_by_text_target_and_version(compiled, monkeypatch):
    assert [compute(1), compute(1), compute(2)] == [1, 1, 2]
    assert len(compiled) == 2
    compute(1, dataclasses.replace(host(), cpu="generic"))
    monkeypatch.setattr("llvmlite.__version__", "another")
    compute(1)
    assert len(compiled) == 4


def test_a_damaged_entry_is_compiled_again(folder, compiled):
    compute(3)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [compute(3), compute(3)] == [3, 3]
    assert len(compiled) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_lives_exactly_as_long_as_its_library():
    def executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                return "x" in rights
        return False

    library = jit.load(RETURNS % 8, host(), ["f"])
    for _ in range(2 * jit._LINKS_PER_ENGINE):
        compute(9)
    address = library["f"]
    assert executable(address)
    assert call(library) == 8
    del library
    assert not executable(address)

    address = jit.load(RETURNS % 8, host(), ["f"])["f"]  # on the engine that is still in use
    assert not executable(address)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_level():
    growth = run_script("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        for number in range(200):
            compute(number)
            if number == 99:
                before = resident()
        print(resident() - before)
    """)
    assert int(growth) < 1 << 20


def test_threads_compile_and_drop_at_once():
    numbers = [i // 2 for i in range(40)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(compute, numbers)) == numbers


@pytest.mark.slow
def test_a_child_forked_during_a_compilation_compiles():
    run_script("""
        import signal
        threading.Thread(target=compile_for_ever, daemon=True).start()
        started.wait()
        for _ in range(3):
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(compute(42))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 42
    """)


@pytest.mark.slow
def test_an_exit_handler_compiles_beside_a_daemon_thread():
    output = run_script("""
        import atexit
        atexit.register(lambda: print(compute(4)))
        threading.Thread(target=compile_for_ever, daemon=True).start()
        started.wait()
    """)
    assert output == "4\n"


def test_llvmlite_is_not_needed_until_first_use():
    output = run_script("""
        import relalg.backends.cpu.runtime.pool
        from relalg.staging.errors import DeviceError
        assert "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        try:
            compute(1)
        except DeviceError as error:
            print(error)
    """)
    assert "pip install llvmlite" in output
