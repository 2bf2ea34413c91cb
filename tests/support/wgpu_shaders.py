"""Builds shaders by hand, and runs them on wgpu drivers with chosen features and limits."""

import functools

import numpy as np

from relalg.backends.gpu.driver import Dispatch
from relalg.backends.gpu.shader import Address, Fetch, Put, Shader
from relalg.backends.wgpu import target
from relalg.backends.wgpu.driver import WgpuDriver, open_driver
from relalg.staging import ir
from relalg.staging.operations import COMPARISONS
from relalg.staging.types import Scalar

_KINDS = {
    "plain": {"without": set(target.FEATURES) - {target.FLOAT64, target.INT64}},
    "bare": {"without": target.FEATURES},
    "cramped": {
        "limits": {
            "max-storage-buffers-per-shader-stage": 8,
            "max-storage-buffer-binding-size": 4096,
            "max-uniform-buffer-binding-size": 256,
            "max-compute-workgroups-per-dimension": 7,
            "max-compute-invocations-per-workgroup": 64,
            "max-buffer-size": 1 << 16,
        }
    },
}


@functools.cache
def driver(kind="full"):
    return open_driver() if kind == "full" else WgpuDriver(**_KINDS[kind])


def const(value, kind=Scalar.I32):
    return ir.Const(kind, kind.dtype.type(value))


def column(binding, kind, offset=0):
    return Address(binding, offset, (kind.dtype.itemsize,))


class Builder:
    def __init__(self):
        self.thread = ir.Input(Scalar.I32)
        self.body = []
        self.uniforms = []

    def add(self, node):
        self.body.append(node)
        return node

    def uniform(self, kind):
        self.uniforms.append(ir.Input(kind))
        return self.uniforms[-1]

    def op(self, name, *args):
        kind = Scalar.BOOL if name in COMPARISONS else args[-1].type
        return self.add(ir.Op(kind, name, args=args))

    def cast(self, value, kind):
        return self.add(ir.Op(kind, "cast", args=(value,)))

    def fetch(self, binding, kind, index=None):
        return self.add(Fetch(kind, column(binding, kind), args=(index or self.thread,)))

    def put(self, binding, value, index=None, reduction=None, offset=0):
        address = column(binding, value.type, offset)
        self.add(Put(address, reduction, args=(index or self.thread, value)))

    def block(self, fill):
        outer, self.body = self.body, []
        fill()
        inner, self.body = self.body, outer
        return tuple(inner)

    def when(self, test, then, otherwise=lambda: None):
        self.add(ir.If(args=(test,), blocks=(self.block(then), self.block(otherwise))))

    def repeat(self, count, fill, label=None):
        """`fill` is given the number of the turn."""
        counter, label = ir.Variable(Scalar.I32), label or ir.Label()

        def turn():
            now = self.add(ir.Read(Scalar.I32, counter))
            self.when(self.op("le", count, now), lambda: self.add(ir.Leave(label)))
            self.add(ir.Assign(counter, args=(self.op("add", now, const(1)),)))
            fill(now)

        self.add(ir.Assign(counter, args=(const(0),)))
        self.add(ir.Scope(label, blocks=((ir.Loop(blocks=(self.block(turn),)),),)))

    def shader(self, arrays):
        """It has the status, and then this many more bindings."""
        return Shader("probe", arrays + 1, self.thread, tuple(self.uniforms), tuple(self.body))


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


def run(device, builder, threads, *arrays, uniforms=(), block=None, cut=False):
    """The arrays afterwards. They are bindings 1 and up."""
    memories = (device.allocate(4), *(uploaded(device, array) for array in arrays))
    shader = builder.shader(len(arrays))
    device.launch(Dispatch(shader, memories, packed(*uniforms), threads, block))
    assert cut is None or bool(downloaded(memories[0], np.uint32)[0]) == cut
    return [
        downloaded(memory, array.dtype).reshape(array.shape)
        for memory, array in zip(memories[1:], arrays, strict=True)
    ]


def assert_same(found, expected, what=""):
    """Any NaN equals any other, and the two zeros differ."""
    np.testing.assert_array_equal(found, expected, what, strict=True)
    if expected.dtype.kind == "f":
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(expected[zero]), what)


UFUNCS = {
    "add": np.add,
    "mul": np.multiply,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def reductions(kind):
    return list(UFUNCS)[: 4 if kind.is_float else 7]


def reducible(rng, kind, how, count, group):
    """Values of which any `group` reduce to something telling, and the same in any order."""
    rare = rng.random(count) < 3 / max(group, 6)
    if kind is Scalar.BOOL:
        rare &= rng.random(count) < 0.4
        return ~rare if how in ("mul", "minimum", "and") else rare
    if kind.is_float:
        values = rng.integers(-50, 50, count) + 0.5
        if how == "mul":
            values = np.where(rare, rng.choice([2, -0.5], count), 1)
        elif how != "add" and count > group:
            values[rng.integers(0, count, 3)] = np.nan, np.inf, -np.inf
        return values.astype(kind.dtype)
    bits = rng.integers(0, 2**64, count, np.uint64)
    if how in ("and", "or"):
        bits = np.where(rare, np.uint64(1) << bits % kind.bits, 0)
    return {"and": ~bits, "mul": bits | 1}.get(how, bits).astype(kind.dtype)
