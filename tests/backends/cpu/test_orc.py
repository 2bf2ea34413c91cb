"""LLVM's library does the same when it is called directly as it does through llvmlite."""

import ctypes

import llvmlite
import pytest

from relalg.backends.cpu import jit, orc, toolchain
from relalg.backends.cpu.target import host

pytestmark = pytest.mark.skipif(
    not llvmlite.__version__.startswith(orc.CHECKED_RELEASES), reason="it is not called directly"
)


def shape(kind):
    """How a type is passed in C."""
    if issubclass(kind, ctypes.Structure):
        return [(name, shape(part)) for name, part in kind._fields_]
    if issubclass(kind, ctypes._Pointer):
        is_opaque = issubclass(kind._type_, ctypes.Structure) and not ctypes.sizeof(kind._type_)
        return ctypes.c_void_p if is_opaque else [shape(kind._type_)]
    return kind


@pytest.mark.parametrize("name", orc.SIGNATURES)
def test_each_signature_is_llvmlites_own(name):
    theirs = getattr(toolchain.binding().ffi.lib, f"LLVMPY_{name}")
    result, *parameters = orc.SIGNATURES[name]
    assert result is None or shape(result) == shape(theirs.restype)
    if name != "DisposeString":  # for which it declares none
        assert [*map(shape, parameters)] == [*map(shape, theirs.argtypes or ())]


def test_both_ways_name_one_processor(monkeypatch):
    toolchain.binding()
    usual = orc.processor()
    monkeypatch.setattr(orc, "_direct", orc._library)
    assert orc.processor() == usual


def test_a_direct_engine_links_and_reports(capfd):
    text = "declare i32 @abs(i32) define i32 @f(i32 %x) { %y = call i32 @abs(i32 %x) ret i32 %y }"
    image, engine = jit.emit_object(text, host(), 0), orc._DirectEngine(orc._library())
    with pytest.raises(RuntimeError, match="not found"):
        engine.link(image, ["g"], "first")
    code = engine.link(image, ["f"], "second")
    assert ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)(code.addresses["f"])(-3) == 3
    code.unload()
    engine.close()


def test_another_release_is_not_called_directly(monkeypatch):
    monkeypatch.setattr(llvmlite, "__version__", "0.500.0")
    assert orc._library.__wrapped__() is None
