"""Shaders written by hand, a driver of one's own on the stand-in for CuPy, and NVRTC."""

import os
import shutil

import numpy as np
import pytest

from relalg import DeviceError
from relalg.backends.cuda import nvrtc
from relalg.backends.cuda.driver import CudaDriver
from relalg.backends.gpu.driver import Dispatch
from relalg.backends.gpu.frame import Frame
from relalg.backends.gpu.shader import Address, Fetch, Put, Shader
from relalg.staging import ir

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


class Sketch(Frame):
    """A shader whose bindings are plain arrays."""

    def load(self, binding, kind, index=None):
        return self.fetch(kind, Address(binding, 0, (kind.bits // 8,)), index or self.thread)

    def store(self, binding, value, index=None, reduction=None, offset=0):
        address = Address(binding, offset, (value.type.bits // 8,))
        self.put(address, index or self.thread, value, reduction=reduction)

    def shader(self, name="sketch", uniforms=()):
        nodes = [node for node in ir.walk(self.body) if isinstance(node, Fetch | Put)]
        used = [node.address.binding for node in nodes]
        totals = Shader(name, 0, self.thread, (), self.body).totals
        bindings = 1 + max(used + [total.address.binding for total in totals])
        return Shader(name, bindings, self.thread, tuple(uniforms), self.body)


def put(driver, array):
    memory = driver.allocate(array.nbytes)
    memory.upload(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return memory


def get(memory, dtype):
    data = np.empty(memory.size, np.uint8)
    memory.download(data)
    return data.view(dtype)


def packed(*numbers):
    return b"".join(number.tobytes().ljust(8, b"\0") for number in numbers)


def run(driver, shader, arrays, threads, uniforms=(), block_size=None):
    """What the arrays hold after a launch."""
    memories = tuple(put(driver, array) for array in arrays)
    driver.launch(Dispatch(shader, memories, packed(*uniforms), threads, block_size))
    return [get(m, a.dtype).reshape(a.shape) for m, a in zip(memories, arrays, strict=True)]
