"""A driver of one's own on the stand-in for CuPy, and NVRTC."""

import os
import shutil

import pytest

from relalg import DeviceError
from relalg.backends.cuda import nvrtc
from relalg.backends.cuda.driver import CudaDriver
from relalg.backends.gpu.driver import Dispatch
from support.shaders import downloaded, packed, uploaded

ARCHITECTURES = (75, 90)


def _give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_nvrtc():
    try:
        nvrtc.version()
    except DeviceError as error:
        _give_up(str(error))


def standin_driver(build=None):
    from support import cupy_standin

    if not shutil.which("g++"):
        _give_up("the stand-in for CuPy needs g++")
    return CudaDriver(cupy_standin.cupy, build or cupy_standin.build)


def run(driver, shader, arrays, threads, uniforms=(), block_size=None):
    """What the arrays hold after a launch."""
    memories = tuple(uploaded(driver, array) for array in arrays)
    driver.launch(Dispatch(shader, memories, packed(*uniforms), threads, block_size))
    return [downloaded(m, a.dtype).reshape(a.shape) for m, a in zip(memories, arrays, strict=True)]
