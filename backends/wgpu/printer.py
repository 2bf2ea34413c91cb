"""A shader as WGSL."""

from __future__ import annotations

import re

import numpy as np

from relalg.backends.wgpu import arithmetic, control
from relalg.backends.wgpu.access import WgslAccess
from relalg.backends.wgpu.bins import WorkgroupBins
from relalg.backends.wgpu.bundles import bundles
from relalg.backends.wgpu.global_reductions import WorkgroupReductions
from relalg.backends.wgpu.layout import SPILLS, TABLES, BindingLayout
from relalg.backends.wgpu.scalars import (
    FIRST_GROUP,
    HEADER_WORDS,
    THREADS,
    ZERO,
    WgslModule,
    from_bits,
    held,
    joined,
    literal,
    opaque,
    word,
)
from relalg.backends.wgpu.spills import Spills, entry_type
from relalg.backends.wgpu.target import EXACT_DIVISION, AdapterLimits
from relalg.staging import ir
from relalg.staging.ir.shaders import (
    CUT_SHORT,
    STATUS,
    Address,
    Bins,
    Contribute,
    Fetch,
    FetchAdd,
    Put,
    Quotient,
    Shader,
)
from relalg.staging.ir.types import Scalar, stored_as


def tables_of(shader: Shader) -> tuple[bytes, dict[ir.Lookup, int]]:
    """The content of the binding `TABLES`, and where each lookup's numbers start in it.

    An array in the text would be built anew by every thread.
    """
    content = bytearray()
    known: dict[bytes, int] = {}
    starts = {}
    for node in ir.walk(shader.body):
        if isinstance(node, ir.Lookup):
            numbers = np.array(node.numbers, stored_as(node.type).dtype).tobytes()
            if numbers not in known:
                known[numbers] = len(content)
                content += numbers + bytes(-len(numbers) % 8)
            starts[node] = known[numbers]
    return bytes(content), starts


def wgsl(shader: Shader, layout: BindingLayout, target: AdapterLimits, block: int) -> str:
    return _Printer(shader, layout, target, block).text()


def _invites_regrouping(op: ir.Op) -> bool:
    """Whether a driver may reassociate this, as in `(a + b) - c`, which ruins Kahan's sum."""
    first = op.args[0]
    is_sum = isinstance(first, ir.Op) and first.name in ("add", "sub", "fma")
    return op.name == "sub" and (is_sum or isinstance(first, ir.Read | ir.LoadElement))


def _rounded_products(body: ir.Block) -> set[ir.Value]:
    """The products that may reach a sum. A driver would be free to fuse them, or to factor two."""
    terms: list[ir.Value] = []
    for node in ir.walk(body):
        if isinstance(node, ir.Op) and node.name in ("add", "sub", "select"):
            terms += node.args
        elif isinstance(node, ir.Assign | ir.StoreElement) or (
            isinstance(node, ir.Op) and node.name == "fma"
        ):
            terms.append(node.args[-1])
    return {x for x in terms if isinstance(x, ir.Op) and x.name == "mul"}


class _Printer:
    def __init__(
        self, shader: Shader, layout: BindingLayout, target: AdapterLimits, block: int
    ) -> None:
        self._shader, self._target, self._block = shader, target, block
        self._module = WgslModule()
        self._access = WgslAccess(self._module, layout, target, shader.name)
        self._reductions = WorkgroupReductions(self._module, shader, target, block)
        self._bins = WorkgroupBins(self._module, shader, target, block)
        self._tables = tables_of(shader)[1]
        self._bundled: dict[ir.Node, tuple[int, int, int]] = {
            put: (number, k, len(bundle))
            for number, bundle in enumerate(bundles(shader.body) if target.cuts_loops else ())
            for k, put in enumerate(bundle)
        }
        self._rounded = _rounded_products(shader.body)
        self._flat = control.is_deep(shader.body)
        self._names: dict[ir.Value | ir.Variable | ir.LocalArray, str] = {shader.thread: "thread"}
        self._uniforms = {value: index for index, value in enumerate(shader.uniforms)}
        self._constants: dict[str, str] = {}
        self._preamble = ["var skip = 0u;"]
        self._spills = Spills(shader, target)
        if self._spills.offsets:
            self._preamble.append(f"let in_batch = thread % {self._spills.groups(block) * block};")

    def text(self) -> str:
        shader, leaves = self._shader, control.Leaves(self._statement, self._name)
        if self._flat:
            body = control.flat(shader.body, leaves, shader.name)
        else:
            body = control.Nested(leaves).lines(shader.body)
        self._module.function("body", "thread: i32", None, *self._preamble, *body)
        lines = [
            f"let group = {FIRST_GROUP} + place.x + place.y * extent.x;",
            f"let thread = group * {self._block}u + lane;",
            *self._reductions.start(),
            *self._bins.start(),
            f"if thread < {THREADS} {{ body(i32(thread)); }}",
            *self._bins.finish(self._access),
            *self._reductions.finish(self._access),
        ]
        if self._target.cuts_loops and re.search(r"\b(loop|for|while)\b", str(self._module)):
            lines += self._canary()
        builtins = [
            "@builtin(workgroup_id) place: vec3<u32>",
            "@builtin(num_workgroups) extent: vec3<u32>",
            "@builtin(local_invocation_index) lane: u32",
            *self._reductions.builtins(),
        ]
        entry = WgslModule()
        entry.function("main", ", ".join(builtins), None, *lines)
        return f"{self._module}@compute @workgroup_size({self._block})\n{entry}"

    def _canary(self) -> list[str]:
        """Code that detects a loop which lavapipe has cut short.

        lavapipe has one budget of turns for all the loops of a vector of threads. Once that is
        spent, every loop ends after one turn. So a last loop of two turns tells if any was cut.
        """
        report = self._access.store(Scalar.U32, Address(STATUS, CUT_SHORT), (), "1u")
        return [
            "var turns = 0u;",
            f"loop {{ turns += 1u; if turns >= 2u + {ZERO} {{ break; }} }}",
            f"if turns < 2u {{ {report}; }}",
        ]

    def _name(self, value: ir.Value | ir.Variable | ir.LocalArray) -> str:
        if value in self._names:
            return self._names[value]
        kind, name = stored_as(value.type), f"v{len(self._names)}"
        if isinstance(value, ir.Const):
            text = literal(kind, value.value)
            if text not in self._constants:
                self._constants[text] = name
                self._preamble.append(f"let {name} = {text};")
            name = self._constants[text]
        elif isinstance(value, ir.Input):
            first = HEADER_WORDS + 2 * self._uniforms[value]
            bits = joined(word(first), word(first + 1)) if kind.bits == 64 else word(first)
            self._preamble.append(f"let {name} = {from_bits(kind, bits)};")
        elif isinstance(value, ir.LocalArray):
            self._preamble.append(f"var {name}: array<{held(kind)}, {value.length}>;")
        elif self._flat or isinstance(value, ir.Variable):
            self._preamble.append(f"var {name}: {held(kind)};")
        self._names[value] = name
        return name

    def _statement(self, node: ir.Node) -> str:
        args = [self._name(arg) for arg in node.args]
        match node:
            case ir.Value():
                value = self._expression(node, args)
                return f"{'' if self._flat else 'let '}{self._name(node)} = {value};"
            case ir.Assign():
                return f"{self._name(node.variable)} = {args[0]};"
            case ir.StoreElement(array=array) if array in self._spills.offsets:
                kind, place = entry_type(array), ("in_batch", args[0])
                value = f"{held(kind)}({args[1]})"
                return self._access.store(kind, self._spilled(array), place, value) + ";"
            case ir.StoreElement():
                return f"{self._name(node.array)}[{args[0]}] = {args[1]};"
            case Contribute():
                return self._reductions.contribute(node.total, args[0])
            case Put(bins=Bins() as bins) if bins in self._bins.names:
                return self._bins.add(bins, *args) + ";"
            case Put():
                return self._put(node, args) + ";"
        raise AssertionError(f"a shader cannot hold {type(node).__name__}")

    def _spilled(self, array: ir.LocalArray) -> Address:
        strides = self._spills.stride, entry_type(array).dtype.itemsize
        return Address(SPILLS, self._spills.offsets[array], strides)

    def _put(self, node: Put | FetchAdd, args: list[str]) -> str:
        kind = stored_as(node.args[-1].type)
        if node.reduction is None:
            return self._access.store(kind, node.address, args[:-1], args[-1])
        function, place = self._access.reducer(node.reduction, kind, node.address, args[:-1])
        if node not in self._bundled:
            return f"{function}({place}, {args[-1]})"
        number, k, count = self._bundled[node]
        places, values = f"places{number}", f"values{number}"
        if k == 0:
            self._preamble.append(f"var {places}: array<u32, {count}>;")
            self._preamble.append(f"var {values}: array<{held(kind)}, {count}>;")
        text = f"{places}[{k}] = {place}; {values}[{k}] = {args[-1]}"
        if k < count - 1:
            return text
        turns = f"for (var k = 0u; k < {count}u + {ZERO}; k++)"  # so that it is not unrolled
        return f"{text}; {turns} {{ {function}({places}[k], {values}[k]); }}"

    def _expression(self, node: ir.Value, args: list[str]) -> str:
        kind = stored_as(node.type)
        match node:
            case ir.Op(name="cast"):
                source = stored_as(node.args[0].type)
                return arithmetic.convert(self._module, args[0], source, kind)
            case ir.Op(name="div" | "sqrt") if EXACT_DIVISION not in self._target.features:
                return arithmetic.in_software(self._module, node.name, kind, *args)
            case ir.Op():
                source = stored_as(node.args[-1].type)
                if kind.is_float and _invites_regrouping(node):
                    args[0] = opaque(kind, args[0])
                result = arithmetic.operate(self._module, node.name, source, *args)
                return opaque(kind, result) if kind.is_float and node in self._rounded else result
            case ir.Read():
                return self._name(node.variable)
            case ir.LoadElement(array=array) if array in self._spills.offsets:
                place = "in_batch", args[0]
                entry = self._access.load(entry_type(array), self._spilled(array), place)
                return f"{held(kind)}({entry})"
            case ir.LoadElement():
                return f"{self._name(node.array)}[{args[0]}]"
            case ir.Lookup():
                address = Address(TABLES, self._tables[node], (kind.dtype.itemsize,))
                return self._access.load(kind, address, args)
            case Fetch():
                return self._access.load(kind, node.address, args)
            case FetchAdd():
                return self._put(node, args)
            case Quotient():
                return arithmetic.quotient(self._module, args[0], args[2], args[3])
        raise AssertionError(f"a shader cannot hold {type(node).__name__}")
