"""mypy holds the driver to stubs/cupy, and these tests hold the stubs to the installed CuPy.

They look at it in another process, since in this one a stand-in may have its name.
"""

import ast
import importlib.metadata
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


def real_parameters(owner, name):
    """Each parameter's name, and whether it has a default. Cython puts them in the docstring."""
    function = owner if name == "__init__" else getattr(owner, name)
    if function.__name__ == "ndarray":
        function = owner._init  # to which its __new__ hands the arguments
    try:
        listed = str(inspect.signature(function))[1:-1]
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)(?: -> .*)?$", function.__doc__.splitlines()[0])[1]
    pieces = [piece.partition("=") for piece in listed.split(", ") if piece not in ("", "*", "/")]
    found = {left.split()[-1]: bool(default) or "*" in left for left, _, default in pieces}
    return {name: optional for name, optional in found.items() if name != "self"}


def check_call(owner, stub):
    real = real_parameters(owner, stub.name)
    if stub.args.posonlyargs:  # an operator, whose names do not matter
        assert len(real) >= len(stub.args.posonlyargs) - 1, stub.name
        return
    positional = [arg.arg for arg in stub.args.args[1:]]
    keywords = [arg.arg for arg in stub.args.kwonlyargs]
    assert list(real)[: len(positional)] == positional, (stub.name, real)
    assert all(real[name] for name in real.keys() - {*positional, *keywords}), (stub.name, real)
    if stub.name != "__call__":  # which passes them on: see `launch_as_far_as_cuda`
        assert all(name in real for name in keywords), (stub.name, real)


def compare_stubs():
    import cupy

    cuda, count = cupy.cuda, 0
    modules = {"Api": cupy, "CudaApi": cuda, "RuntimeApi": cuda.runtime, "DriverApi": cuda.driver}
    for file, module in ("__init__", cupy), ("cuda", cuda):
        for stub in ast.parse((ROOT / "stubs" / "cupy" / f"{file}.pyi").read_text()).body:
            if not isinstance(stub, ast.ClassDef):
                continue
            if (
                stub.name == "_Properties"
            ):  # only a GPU gives the dict, but its keys are in the code
                code = Path(cuda.runtime.__file__).read_bytes()
                assert all(member.target.id.encode() in code for member in stub.body)
                continue
            owner = modules.get(stub.name) or getattr(module, stub.name)
            for member in stub.body:
                count += 1
                if isinstance(member, ast.FunctionDef) and not member.decorator_list:
                    check_call(owner, member)
                    continue
                name = member.name if isinstance(member, ast.FunctionDef) else member.target.id
                assert hasattr(owner, name) or made_with(cuda, owner, name), (owner, name)
    print(count, "members agree")


def made_with(cuda, owner, name):
    """Whether instances have an attribute that their class does not show."""
    if owner is cuda.Stream:
        return hasattr(cuda.Stream.null, name)
    event = owner.__new__(owner)
    with pytest.raises(ValueError, match="interprocess"):
        event.__init__(interprocess=True)  # refused before CUDA is called
    return hasattr(event, name)


def compare_conventions():
    import cupy

    from relalg.backends.cuda import driver, queue

    names = {
        queue.OUT_OF_MEMORY: "cudaErrorMemoryAllocation",
        queue._NOT_READY: "cudaErrorNotReady",
        driver._NOT_INITIALISED: "cudaErrorInitializationError",
        driver._OLD_DRIVER: "cudaErrorInsufficientDriver",
        **dict(
            zip(
                queue._UNFIT_IMAGE,
                ("InvalidKernelImage", "NoKernelImageForDevice", "UnsupportedPtxVersion"),
                strict=True,
            )
        ),
    }
    for status, name in names.items():
        error = cupy.cuda.runtime.CUDARuntimeError(status)
        assert (error.status, name in str(error)) == (status, True), error
    assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(cupy.cuda.driver.CUDADriverError, RuntimeError)
    assert cupy.cuda.Stream.ptds.ptr == cupy.cuda.runtime.streamPerThread
    print("conventions agree")


def view_and_dispatch():
    """An array over an address needs no GPU, until something reads it."""
    from unittest import mock

    import cupy
    import numpy as np

    start = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 256, None, 0), 0) + 8
    array = cupy.ndarray((3, 2), np.dtype("float32"), start, (4, 64))
    assert (array.data.ptr, array.shape, array.strides) == (4104, (3, 2), (4, 64))
    # The fluid demo counts on NumPy's functions handing CuPy's arrays to CuPy's.
    calls = [
        (cupy.fft, "rfft2", lambda: np.fft.rfft2(array, axes=(0, 1))),
        (cupy.fft, "irfft2", lambda: np.fft.irfft2(array, (3, 2), axes=(0, 1))),
        (cupy, "asarray", lambda: np.asarray(np.ones(2), like=array)),
    ]
    for module, name, call in calls:
        with mock.patch.object(module, name, autospec=True) as function:
            assert call() is function.return_value
    print("arrays agree")


def launch_as_far_as_cuda():
    """CuPy takes the arguments before it looks for a GPU, and so refuses bad ones without one."""
    import cupy

    from relalg.staging.ir.types import Scalar

    cuda = cupy.cuda
    function = cuda.Function.__new__(cuda.Function)  # what a RawKernel calls
    pointer = cuda.MemoryPointer(cuda.UnownedMemory(4096, 256, None, 0), 0)
    arguments = (pointer, *(kind.dtype.type(1) for kind in Scalar))
    with pytest.raises(cuda.runtime.CUDARuntimeError):
        function((1,), (32,), arguments, stream=cuda.Stream.null)
    with pytest.raises(TypeError):
        function((1,), (32,), arguments, queue=cuda.Stream.null)
    with pytest.raises(TypeError):
        function((1,), (32,), (object(),), stream=cuda.Stream.null)
    print("launches agree")


def open_without_a_gpu():
    from relalg import DeviceError, Store

    with pytest.raises(DeviceError, match=r"CUDA finds no GPU to use .*nvidia-smi"):
        Store("cuda")
    print("errors agree")


@pytest.mark.sampled
@pytest.mark.parametrize(
    "check",
    [
        compare_stubs,
        compare_conventions,
        view_and_dispatch,
        launch_as_far_as_cuda,
        open_without_a_gpu,
    ],
)
def test_with_the_real_cupy(check):
    if "cupy" not in importlib.metadata.packages_distributions():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("CuPy is not installed")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-P", __file__, check.__name__]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert (done.returncode, done.stdout.endswith(" agree\n")) == (0, True), done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
