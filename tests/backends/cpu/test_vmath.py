import ctypes
import functools
import itertools
import platform
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from support.elementary import (
    BINARY,
    check,
    check_exact_cases,
    near_quadrants,
    samples,
    special_values,
)

from relalg.backends.cpu import vmath
from relalg.backends.cpu.llvm import FLOAT, I32, I64, PTR, VOID, LlvmModule, Type, constant

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

NAMES = sorted(vmath.NAMES)
LIBM = {name + suffix for name in ("sin", "cos", "tan", "fmod") for suffix in ("", "f")}
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")

every_name = pytest.mark.parametrize("name", NAMES)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_cpu = pytest.mark.parametrize("cpu", ["host", "x86-64"] if ON_X86 else ["host"])


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def machine(cpu):
    if cpu == "aarch64":
        return llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=1)
    features = ""
    if cpu == "host":
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu=cpu, features=features, opt=1, jit=True)


def source(name, dtype, lanes):
    """`run(out, x, y, count)`, which applies the function to whole arrays."""
    kind = Type("float" if dtype is np.float32 else "double", lanes)
    module = LlvmModule()
    fn = module.function("run", VOID, [PTR, PTR, PTR, I64])
    *arrays, count = fn.parameters
    with fn.count(constant(I64, 0), count, lanes) as index:
        out, *inputs = (fn.offset(array, index, kind.bits // 8) for array in arrays)
        arguments = [fn.load(kind, pointer) for pointer in inputs[: 1 + (name in BINARY)]]
        fn.store(vmath.emit(fn, name, *arguments), out)
    fn.do("ret void")
    return str(module)


def optimised(text, target):
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module


@functools.cache
def engine():
    return llvm.create_lljit_compiler()


library_numbers = itertools.count()


def link(text, dtype, cpu, lanes, replacements=None):
    target = machine(cpu)
    builder = llvm.JITLibraryBuilder().add_object_img(target.emit_object(optimised(text, target)))
    for symbol, replacement in (replacements or {}).items():
        builder.import_symbol(symbol, ctypes.cast(replacement, ctypes.c_void_p).value)
    builder.add_current_process().export_symbol("run")
    library = builder.link(engine(), f"vmath{next(library_numbers)}")

    def call(*arguments):
        arguments = np.broadcast_arrays(*(np.array(a, dtype, ndmin=1) for a in arguments))
        count = len(arguments[0])
        padded = [np.pad(argument, (0, -count % lanes)) for argument in arguments]
        out = np.empty_like(padded[0])
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(library["run"])
        run(out.ctypes.data, padded[0].ctypes.data, padded[-1].ctypes.data, len(out))
        return out[:count]

    return call


@functools.cache
def compiled(name, dtype, cpu, lanes=None):
    lanes = lanes or (16 if cpu == "host" else 4)
    return link(source(name, dtype, lanes), dtype, cpu, lanes)


@pytest.mark.sampled
@every_cpu
@every_dtype
@every_name
def test_accuracy_and_special_values(name, dtype, cpu):
    function = compiled(name, dtype, cpu)
    check(name, function, special_values(name, dtype))
    check(name, function, samples(name, dtype, 2000))


@pytest.mark.sampled
@every_dtype
@every_name
@pytest.mark.parametrize("lanes", [1, 8])
def test_width_and_neighbours_do_not_change_a_result(name, dtype, lanes):
    arguments = samples(name, dtype, 100)
    expected = compiled(name, dtype, "host")(*arguments)
    np.testing.assert_array_equal(compiled(name, dtype, "host", lanes)(*arguments), expected)


@pytest.mark.sampled
@every_cpu
@every_dtype
def test_exact_cases(dtype, cpu):
    check_exact_cases(lambda name: compiled(name, dtype, cpu), dtype)


@every_cpu
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_doubles_that_nearly_cancel_in_reduction(name, cpu):
    check(name, compiled(name, np.float64, cpu), [near_quadrants(np.float64, 24)])


@every_dtype
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "fmod"])
def test_idle_lanes_stay_off_the_rare_branch(name, dtype):
    calls = []
    scalar = np.ctypeslib.as_ctypes_type(dtype)
    signature = ctypes.CFUNCTYPE(scalar, *[scalar] * (1 + (name in BINARY)))
    spy = signature(lambda *arguments: calls.append(arguments) or 42.0)
    symbol = name + "f" * (dtype is np.float32)
    function = link(source(name, dtype, 8), dtype, "host", 8, {symbol: spy})
    idle = [0, -0.0, 1, -7, np.inf, -np.inf, np.nan]
    function(*(grid.ravel() for grid in np.meshgrid(idle, idle)))
    assert not calls
    assert list(function([1, 1e30, np.inf], 3) == 42) == [False, True, False]
    assert len(calls) == 1


@pytest.mark.sampled
@every_dtype
@every_name
@pytest.mark.parametrize("cpu", ["aarch64", "x86-64"] if ON_X86 else ["aarch64"])
def test_baseline_targets_call_nothing_but_the_rare_fallback(name, dtype, cpu):
    text, target = source(name, dtype, 4), machine(cpu)
    assert not re.search(r"\b(nnan|ninf|nsw|nuw|fast|fpto[su]i|frem|poison|undef)\b", text)
    assembly = target.emit_assembly(optimised(text, target))
    if cpu == "aarch64":
        calls = re.findall(r"\bbl\s+(\w+)", assembly)
        assert set(calls) <= LIBM
    else:
        calls = re.findall(r"\bcallq?\s", assembly)
    assert len(calls) == (name in LIBM)


@pytest.mark.parametrize(
    "kinds", [[FLOAT, FLOAT], [I32.times(4)] * 2, [FLOAT.times(4), FLOAT.times(8)], []]
)
def test_other_argument_types_are_refused(kinds):
    fn = LlvmModule().function("f", VOID, kinds)
    with pytest.raises(TypeError, match="vectors of one type"):
        vmath.emit(fn, "pow", *fn.parameters)
