import functools
import math
import re
from fractions import Fraction

import numpy as np
import pytest
from support import elementary
from support.elementary import BINARY, BOUNDS, check, samples, special_values, ulps

import relalg
from relalg import Field, Relation, Store, kernel
from relalg.backends.elementary.constants import two_over_pi
from relalg.backends.wgpu.adapter import open_device
from relalg.backends.wgpu.maths import definitions
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Scalar

on_adapter = pytest.mark.wgpu
every_name = pytest.mark.parametrize("name", sorted(ELEMENTARY))
every_kind = pytest.mark.parametrize("kind", [Scalar.F32, Scalar.F64], ids=str)

SHADER = """
@group(0) @binding(0) var<storage, read_write> rows: array<vec2<{real}>>;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
  if id.x >= arrayLength(&rows) {{ return; }}
  let x = rows[id.x].x;
  let y = rows[id.x].y;
  rows[id.x].x = {expression};
}}
"""

# What GPUs do and lavapipe does not: flush subnormals, fuse, and divide by a rough reciprocal.
ROUGH = """
fn flush(a: f32) -> f32 {
  let bits = bitcast<u32>(a);
  return bitcast<f32>(select(bits, bits & 0x80000000u, (bits & 0x7f800000u) == 0u));
}
fn operand(a: u32) -> f32 { return flush(bitcast<f32>(a)); }
fn fused(a: f32, b: f32, c: f32) -> f32 { return f32(f64(a) * f64(b) + f64(c)); }
fn jolt(a: u32) -> u32 {
  let plain = ((a & 0x7fffffu) == 0u) | ((a & 0x7fffffffu) >= 0x7f7fffffu);
  return select(a + ((a * 0x9e3779b9u) >> 31u) * 2u - 1u, a, plain);
}
"""
ROUGH_BODIES = {
    "m_hold_f32": "min(bitcast<u32>(flush(a)), 0xfffffffeu)",
    "m_rough_div_f32": "m_hold_f32(operand(a) * operand(jolt(m_hold_f32(1.0 / operand(b)))))",
    "m_rough_sqrt_f32": "jolt(jolt(m_hold_f32(sqrt(operand(a)))))",
}


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@functools.cache
def gpu(wide):
    return open_device(() if wide else ("shader-int64", "shader-f64"), {})[0]


def link(text, expression, kind, wide):
    """A function of arrays that evaluates `expression` on each x and y."""
    device = gpu(wide)
    code = text + SHADER.format(real=f"f{kind.bits}", expression=expression)
    module = device.create_shader_module(code=code)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})

    def run(*arguments):
        columns = np.broadcast_arrays(*(np.array(a, kind.dtype, ndmin=1) for a in arguments))
        rows = np.stack([columns[0], columns[-1]], axis=1)
        buffer = device.create_buffer_with_data(data=rows, usage="STORAGE|COPY_SRC")
        entries = [{"binding": 0, "resource": {"buffer": buffer}}]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        encoder = device.create_command_encoder()
        step = encoder.begin_compute_pass()
        step.set_pipeline(pipeline)
        step.set_bind_group(0, group)
        step.dispatch_workgroups(-(-len(rows) // 64))
        step.end()
        device.queue.submit([encoder.finish()])
        return np.frombuffer(device.queue.read_buffer(buffer), kind.dtype)[::2]

    return run


def call(name, kind):
    return f"{name}_f{kind.bits}({'x, y' if name in BINARY else 'x'})"


@functools.cache
def compiled(name, kind, expression=None):
    """Float32 runs on a device without 64-bit types, which would refuse any use of them."""
    text = "\n".join(definitions(name, kind).values())
    return link(text, expression or call(name, kind), kind, wide=kind is Scalar.F64)


def roughened(name, expression=None):
    functions = definitions(name, Scalar.F32)
    for helper, text in functions.items():
        if helper in ROUGH_BODIES:
            functions[helper] = f"{text.partition('{')[0]}{{ return {ROUGH_BODIES[helper]}; }}"
        elif helper.startswith("m_"):
            functions[helper] = text.replace("bitcast<f32>(", "operand(").replace("fma(", "fused(")
    text = ROUGH + "\n".join(functions.values())
    return link(text, expression or call(name, Scalar.F32), Scalar.F32, wide=True)


def hard_arguments(name, kind, count=2000):
    dtype = kind.dtype.type
    columns = zip(special_values(name, dtype), samples(name, dtype, count), strict=True)
    return [np.concatenate(column) for column in columns]


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x)


def errors_with_flushing(name, got, arguments):
    """Subnormal arguments may count as zero, and results up to the least normal may be zero."""
    as_zeros = ulps(name, flushed(got), [flushed(argument) for argument in arguments])
    error = np.minimum(ulps(name, got, arguments), as_zeros)
    exact = getattr(np, name)(*(argument.astype(np.longdouble) for argument in arguments))
    error[(got == 0) & (abs(exact) < np.finfo(got.dtype).smallest_normal * (1 + 2**-21))] = 0
    return error


@on_adapter
@every_kind
@every_name
def test_accuracy_and_special_values(name, kind):
    check(name, compiled(name, kind), hard_arguments(name, kind))


@on_adapter
@every_kind
@every_name
def test_a_kernel_is_as_accurate(name, kind):
    class Cases(Relation):
        pass

    function = {"pow": pow, "fmod": math.fmod}.get(name) or getattr(relalg, name)
    arguments = hard_arguments(name, kind, 200)
    result, *operands = (Field(Cases, getattr(relalg, str(kind))) for _ in [None, *arguments])

    @kernel
    def apply(row):
        result[row] = function(*[operand[row] for operand in operands])

    store = Store("wgpu")
    rows = store.add(Cases, len(arguments[0]))
    for operand, values in zip(operands, arguments, strict=True):
        store[operand] = values
    apply(rows)
    check(name, lambda *_: store[result], arguments)


@on_adapter
@every_kind
def test_exact_cases(kind):
    elementary.check_exact_cases(lambda name: compiled(name, kind), kind.dtype.type)


@on_adapter
@every_name
def test_accuracy_with_the_arithmetic_of_a_gpu(name):
    arguments = hard_arguments(name, Scalar.F32)
    got = roughened(name)(*arguments)
    error = errors_with_flushing(name, got, arguments)
    i = error.argmax()
    assert error[i] <= BOUNDS.get(name, 2), f"{name}{[a[i] for a in arguments]} = {got[i]!r}"


@on_adapter
def test_the_imitation_of_a_gpu_is_rough_until_refined():
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 1000)).astype(np.float32)
    assert roughened("exp2")(-130) == 0
    rough = roughened("div", "bitcast<f32>(m_rough_div_f32(bitcast<u32>(x), bitcast<u32>(y)))")
    assert ulps("divide", rough(x, y), [x, y]).max() > 2
    assert ulps("divide", roughened("div", "div_f32(x, y)")(x, y), [x, y]).max() < 0.51
    assert ulps("sqrt", roughened("sqrt")(x), [x]).max() < 0.51


@on_adapter
@every_kind
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_that_nearly_cancel_in_reduction(name, kind):
    info = np.finfo(kind.dtype)
    closest = []
    exponents = info.maxexp - info.nmant
    places = two_over_pi(exponents + 200)
    for exponent in range(exponents):
        # The best approximations of 2^exponent * 2/pi give the closest calls.
        quadrants = Fraction((places >> (exponents - exponent)) % 2**200, 2**200)
        closest.append(
            quadrants.limit_denominator(2 ** (info.nmant + 1) - 1).denominator << exponent
        )
    huge = elementary.neighbours([float(x) for x in closest], kind.dtype.type, reach=1)
    small = elementary.near_quadrants(kind.dtype.type, info.nmant)
    check(name, compiled(name, kind), [np.concatenate([small, huge])])


@on_adapter
@every_kind
@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        ("pow", "x", 2),
        ("pow", "x", 0.5),
        ("pow", 10, "x"),
        ("pow", 0, "x"),
        ("atan2", 0, "x"),
        ("atan2", "x", 0),
        ("hypot", "x", 0),
        ("fmod", "x", 1),
        ("fmod", "x", 0),
    ],
)
def test_constant_arguments_lead_the_compiler_into_no_shortcut(name, x, y, kind):
    function = compiled(name, kind, f"{name}_f{kind.bits}({x}, {y})")
    (values,) = hard_arguments("exp", kind, 200)
    arguments = [values if side == "x" else np.full_like(values, side) for side in (x, y)]
    check(name, lambda *_: function(values), arguments)


def test_definitions_merge_and_keep_to_their_names():
    merged = {}
    for kind in (Scalar.F32, Scalar.F64):
        for name in ELEMENTARY:
            functions = definitions(name, kind)
            assert [f for f in functions if not f.startswith("m_")] == [f"{name}_f{kind.bits}"]
            for function, text in functions.items():
                assert re.findall(r"\bfn (\w+)", text) == [function]
                assert not re.search(r"\b(loop|for|while)\b", text)  # lavapipe rations them
                assert merged.setdefault(function, text) == text


def test_integers_are_refused():
    with pytest.raises(TypeError, match="exp takes Float32 or Float64, not Int32"):
        definitions("exp", Scalar.I32)
