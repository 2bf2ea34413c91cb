"""Runs shaders on wgpu drivers with chosen features and limits."""

import functools

import numpy as np

from relalg.backends.gpu.driver import Dispatch
from relalg.backends.wgpu import target
from relalg.backends.wgpu.driver import WgpuDriver, open_driver
from relalg.staging.ir.types import Scalar
from support.shaders import downloaded, packed, uploaded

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


def run(device, sketch, threads, *arrays, uniforms=(), block=None, cut=False):
    """The arrays afterwards. They are bindings 1 and up."""
    memories = (device.allocate(4), *(uploaded(device, array) for array in arrays))
    shader = sketch.shader(bindings=len(memories))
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
