"""Prints a shader as CUDA C that needs no header.

The kernel takes the number of threads, a pointer for each binding, and then the uniforms: one by
one, or behind a pointer where they are too many.
"""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import replace

from relalg.backends.cuda import arithmetic
from relalg.backends.cuda.arithmetic import c_type, literal
from relalg.backends.cuda.bins import BlockBins
from relalg.backends.cuda.reductions import Reductions, carried_as, indented
from relalg.staging import ir
from relalg.staging.errors import DeviceError
from relalg.staging.ir import shaders as gpu
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Scalar, stored_as

ALIGNMENT = 16  # of the start and the size of every binding
USUAL_BLOCK = 256  # the largest block in which each thread can still have 255 registers
# The 8-byte arguments that fit CUDA's limit of 4 KiB, beside the thread count and one pointer.
_ARGUMENTS = 4096 // 8 - 2

# A `Run` is an aligned group of adjacent values.
# The compiler joins accesses to one run into a wide one. `__builtin_assume_aligned` would do that
# too, but it stops the loads from being marked read-only, and so from moving past stores.
_RUN = "template <class T, int size> struct alignas(size) Run { T at[size / sizeof(T)]; };\n"


def entry_point(shader: gpu.Shader) -> str:
    return "relalg_" + "_".join(re.findall("[A-Za-z0-9]+", shader.name))[:80]


def has_uniforms_in_memory(shader: gpu.Shader) -> bool:
    return shader.bindings + len(shader.uniforms) > _ARGUMENTS


def source(shader: gpu.Shader, block_size: int | None = None) -> str:
    """The CUDA C for a shader.

    A kernel with global reductions has a grid-stride loop, and so runs with any number of blocks.
    Others need a thread for each row.
    """
    if shader.bindings > _ARGUMENTS:
        raise DeviceError(
            f"{shader.name} uses {shader.bindings} arrays, and a CUDA kernel can be given "
            f"{_ARGUMENTS}. Split the kernel, or join some fields into a Vec or a Struct"
        )
    return _Printer(shader).module(block_size or USUAL_BLOCK)


def _kind(value: ir.Value | ir.Variable | ir.LocalArray) -> Scalar:
    return stored_as(value.type)


class _Printer:
    def __init__(self, shader: gpu.Shader) -> None:
        self.shader = shader
        self.written = shader.written
        self.names: dict[ir.Value, str] = {shader.thread: "thread"}
        self.names |= {uniform: f"p{n}" for n, uniform in enumerate(shader.uniforms)}
        self.variables: dict[ir.Variable, str] = {}
        self.arrays: dict[ir.LocalArray, str] = {}
        self.labels: dict[ir.Label, str] = {}
        self.scopes = itertools.count()
        self.partials = {total: f"total{n}" for n, total in enumerate(shader.global_reductions)}
        self.tables: dict[tuple[str, str], str] = {}
        self.reductions = Reductions()
        self.bins = BlockBins(shader, self.reductions)

    def module(self, block_size: int) -> str:
        parameters, lines = self.parameters(), self.threads()
        tables = [
            f"__device__ const {kind} {name}[] = {{{numbers}}};\n"
            for (kind, numbers), name in self.tables.items()
        ]
        head = f'extern "C" __global__ void __launch_bounds__({max(block_size, USUAL_BLOCK)})'
        kernel = [
            f"{head} {entry_point(self.shader)}(",
            ",\n".join(indented(parameters)) + ") {",
            *indented(lines),
            "}\n",
        ]
        definitions = self.reductions.definitions.values()
        return "\n".join([arithmetic.TYPEDEFS, _RUN, *tables, *definitions, *kernel])

    def parameters(self) -> list[str]:
        parameters = ["u32 threads"]
        parameters += [f"{self.const(n)}u8* __restrict__ b{n}" for n in range(self.shader.bindings)]
        kinds = [c_type(_kind(uniform)) for uniform in self.shader.uniforms]
        if not has_uniforms_in_memory(self.shader):
            return parameters + [f"{kind} p{n}" for n, kind in enumerate(kinds)]
        for n, uniform in enumerate(self.shader.uniforms):
            self.names[uniform] = f"(*(const {kinds[n]}*)(uniforms + {8 * n}))"
        return [*parameters, "const u8* __restrict__ uniforms"]

    def threads(self) -> list[str]:
        body = self.block(self.shader.body)
        work = ["const i32 thread = (i32)turn;"]
        work += [f"{c_type(_kind(variable))} {x} = 0;" for variable, x in self.variables.items()]
        work += [f"{c_type(_kind(array))} {x}[{array.length}];" for array, x in self.arrays.items()]
        work = indented(work + body)
        first = "u32 turn = blockIdx.x * blockDim.x + threadIdx.x;"
        if not self.partials and not self.shader.bins:
            return [f"const {first}", "if (turn < threads) {", *work, "}"]
        lines = self.bins.start()
        for total, name in self.partials.items():
            kind = carried_as(total)
            lines.append(
                f"{c_type(kind)} {name} = {literal(identity(total.reduction, kind), kind)};"
            )
        lines += [f"for ({first} turn < threads; turn += gridDim.x * blockDim.x) {{", *work, "}"]
        reduced = [(t, self.place(t.address, ()), name) for t, name in self.partials.items()]
        return lines + self.bins.finish() + (self.reductions.finish(reduced) if reduced else [])

    def block(self, block: ir.Block) -> list[str]:
        return [line for node in block for line in self.statement(node)]

    def statement(self, node: ir.Node) -> list[str]:
        args = [self.operand(value) for value in node.args]
        match node:
            case ir.Value():
                text = self.expression(node, args)
                name = self.names.setdefault(node, f"v{len(self.names)}")
                return [f"const {c_type(_kind(node))} {name} = {text};"]
            case ir.Assign(variable=variable):
                return [f"{self.variable(variable)} = {args[0]};"]
            case ir.StoreElement(array=array):
                return [f"{self.array(array)}[{args[0]}] = {args[1]};"]
            case gpu.Put(bins=gpu.Bins() as bins):
                return [self.bins.add(bins, *args)]
            case gpu.Put(address=address, reduction=reduction):
                kind, place = _kind(node.args[-1]), self.place(address, node.args)
                if reduction is None:
                    return [f"{self.element(kind, address, node.args)} = {args[-1]};"]
                return [self.reductions.atomic(reduction, kind, place, args[-1])]
            case gpu.Contribute(total=total):
                name, kind = self.partials[total], carried_as(total)
                return [f"{name} = {arithmetic.operate(total.reduction, kind, name, args[0])};"]
            case ir.If():
                then, otherwise = (indented(self.block(block)) for block in node.blocks)
                rest = ["} else {", *otherwise] if otherwise else []
                return [f"if ({args[0]}) {{", *then, *rest, "}"]
            case ir.Scope(label=label):
                name = self.labels[label] = f"end{next(self.scopes)}"
                return ["{", *indented(self.block(node.blocks[0])), f"}} {name}:;"]
            case ir.Leave(label=label):
                return [f"goto {self.labels[label]};"]
            case ir.Loop():
                return ["for (;;) {", *indented(self.block(node.blocks[0])), "}"]
        raise AssertionError(f"a shader holds a {type(node).__name__}")

    def expression(self, node: ir.Value, args: list[str]) -> str:
        kind = _kind(node)
        match node:
            case ir.Op(name="cast"):
                return arithmetic.convert(args[0], _kind(node.args[0]), kind)
            case ir.Op(name=name):
                return arithmetic.operate(name, _kind(node.args[-1]), *args)
            case ir.Read(variable=variable):
                return self.variable(variable)
            case ir.LoadElement(array=array):
                return f"{self.array(array)}[{args[0]}]"
            case ir.Lookup(numbers=numbers):
                # As bits, since no constant expression gives an infinity without a header.
                bits = ", ".join(arithmetic.bit_pattern(number, kind) for number in numbers)
                key = c_type(arithmetic.word(kind)), bits
                table = self.tables.setdefault(key, f"table{len(self.tables)}")
                return arithmetic.from_bits(f"{table}[{args[0]}]", kind)
            case gpu.Fetch(address=address):
                element = self.element(kind, address, node.args)
                return f"{element} != 0" if kind is Scalar.BOOL else element
            case gpu.FetchAdd(address=address, reduction=reduction):
                function = "atomicAdd" if reduction == "add" else "atomicMin"
                return f"{function}((i32*)({self.place(address, node.args)}), {args[-1]})"
            case gpu.Quotient():
                return f"(i32)(__umulhi(2 * (u32){args[0]}, {args[2]}) >> {args[3]})"
        raise AssertionError(f"a shader holds a {type(node).__name__}")

    def operand(self, value: ir.Value) -> str:
        if isinstance(value, ir.Const):
            return literal(value.value, _kind(value))
        return self.names[value]

    def variable(self, variable: ir.Variable) -> str:
        return self.variables.setdefault(variable, f"x{len(self.variables)}")

    def array(self, array: ir.LocalArray) -> str:
        return self.arrays.setdefault(array, f"a{len(self.arrays)}")

    def const(self, binding: int) -> str:
        return "" if binding in self.written else "const "

    def element(self, kind: Scalar, address: gpu.Address, args: tuple[ir.Value, ...]) -> str:
        """The value at an address, as part of the widest aligned run that surely holds it."""
        name, size = "u8" if kind is Scalar.BOOL else c_type(kind), kind.bits // 8
        const, width = self.const(address.binding), math.gcd(ALIGNMENT, *address.scales)
        if width == size:
            return f"*({const}{name}*)({self.place(address, args)})"
        inside = address.offset % width
        start = self.place(replace(address, offset=address.offset - inside), args)
        return f"(({const}Run<{name}, {width}>*)({start}))->at[{inside // size}]"

    def place(self, address: gpu.Address, args: tuple[ir.Value, ...]) -> str:
        terms = [f"b{address.binding}"]
        for scale, index in zip(address.scales, args, strict=False):
            terms.append(f"{scale}ull * (u32){self.operand(index)}")
        return " + ".join([*terms, str(address.offset)] if address.offset else terms)
