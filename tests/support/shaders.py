"""Shaders written by hand, and their memory, for the tests of any GPU driver."""

import numpy as np

from relalg.backends.gpu.frame import ShaderBuilder
from relalg.staging import ir
from relalg.staging.ir.shaders import Address, Fetch, Put, Shader
from relalg.staging.ir.types import Scalar


def const(value, kind=Scalar.I32):
    return ir.Const(kind, kind.dtype.type(value))


def column(binding, kind, offset=0):
    return Address(binding, offset, (kind.dtype.itemsize,))


class Sketch(ShaderBuilder):
    """A shader whose bindings are plain arrays."""

    def __init__(self):
        super().__init__()
        self._uniforms = []

    def uniform(self, kind):
        self._uniforms.append(ir.Input(kind))
        return self._uniforms[-1]

    def load(self, binding, kind, index=None):
        return self.fetch(kind, column(binding, kind), index or self.thread)

    def store(self, binding, value, index=None, reduction=None, offset=0):
        address = column(binding, value.type, offset)
        self.put(address, index or self.thread, value, reduction=reduction)

    def filled(self, fill):
        """The block that a function writes."""
        with self.block() as nodes:
            fill()
        return tuple(nodes)

    def branch(self, test, then, otherwise=lambda: None):
        self.emit(ir.If(args=(test,), blocks=(self.filled(then), self.filled(otherwise))))

    def repeat(self, count, fill):
        """`fill` is given the number of the turn."""
        with self.count(const(0), count) as (turn, _):
            fill(turn)

    def shader(self, name="sketch", uniforms=(), bindings=None):
        """Unless told, it has the bindings up to the last that it uses."""
        if bindings is None:
            nodes = [node for node in ir.walk(self.body) if isinstance(node, Fetch | Put)]
            totals = Shader(name, 0, self.thread, (), self.body).global_reductions
            bindings = 1 + max(user.address.binding for user in (*nodes, *totals))
        return Shader(name, bindings, self.thread, (*self._uniforms, *uniforms), self.body)


def uploaded(device, array):
    memory = device.allocate(array.nbytes)
    memory.upload(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return memory


def downloaded(memory, dtype):
    found = np.empty(memory.size, np.uint8)
    memory.download(found)
    return found.view(dtype)


def packed(*values):
    return b"".join(value.tobytes().ljust(8, b"\0") for value in values)
