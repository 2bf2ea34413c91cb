"""Loads, stores and atomic reductions of every scalar type, on the views of a layout."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.backends.wgpu.arithmetic import operate
from relalg.backends.wgpu.layout import BindingLayout, BufferView
from relalg.backends.wgpu.scalars import WgslModule, from_bits, held, joined, tag, to_bits, word
from relalg.backends.wgpu.target import LONG_ATOMICS, AdapterLimits
from relalg.staging import ir
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import Address
from relalg.staging.ir.types import Scalar

ATOMICS = {name: "atomic" + name[:3].capitalize() for name in ("add", "and", "or", "xor")} | {
    "minimum": "atomicMin",
    "maximum": "atomicMax",
}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


class WgslAccess:
    """Writes the WGSL text of memory accesses.

    A *place* is an element's index, and for a type of under 32 bits the position of its lowest bit
    there. The functions made here call them `i` and `low`.
    """

    def __init__(
        self, module: WgslModule, layout: BindingLayout, target: AdapterLimits, name: str
    ) -> None:
        self._module, self._layout, self._target, self._name = module, layout, target, name
        space = "storage, read" if layout.stored else "uniform"
        self._declare(0, space, "given", f"array<vec4<u32>, {layout.parameter_bytes // 16}>")
        for number, view, piece in layout.slots():
            element = f"atomic<{held(view.element)}>" if view.atomic else held(view.element)
            space = "storage, read_write" if view.writable else "storage, read"
            self._declare(number, space, f"{view.name}_{piece}", f"array<{element}>")

    def _declare(self, number: int, space: str, name: str, kind: str) -> None:
        text = f"@group(0) @binding({number}) var<{space}> {name}: {kind};"
        self._module.declarations[name] = text

    def load(self, kind: Scalar, address: Address, indices: Sequence[str] = ()) -> str:
        view, place = self._locate(kind, address, indices)
        if kind.bits == view.element.bits:
            return _recast(view.element, kind, self._get(view, place))
        first = to_bits(view.element, self._get(view, "i"))
        second = to_bits(view.element, self._get(view, "i + 1u"))
        bits = joined(first, second) if kind.bits == 64 else f"({first} >> low)"
        name, body = f"load_{tag(kind)}_{view.name}", f"return {from_bits(kind, bits)};"
        return f"{self._module.function(name, _place(kind), held(kind), body)}({place})"

    def store(self, kind: Scalar, address: Address, indices: Sequence[str], value: str) -> str:
        view, place = self._locate(kind, address, indices)
        if kind.bits == view.element.bits:
            return self._set(view, place, _recast(kind, view.element, value))
        if kind.bits == 64:
            lines = [self._set(view, *half) + ";" for half in _halves(kind, view)]
        else:  # two steps that each leave the neighbours alone, and need no loop
            lines = [self._on_part(view, kind, step) for step in ("and", "or")]
        return f"{self._procedure('store', kind, view, lines)}({place}, {value})"

    def reducer(
        self, reduction: ir.Reduction, kind: Scalar, address: Address, indices: Sequence[str]
    ) -> tuple[str, str]:
        """A function of a place and a value, and the place. For 32 bits it gives what was there."""
        view, place = self._locate(kind, address, indices)
        how = _ON_BOOLS.get(reduction, reduction) if kind is Scalar.BOOL else reduction
        bitwise = how in ("and", "or", "xor")
        if kind.bits > view.element.bits:
            lines = self._in_halves(how, kind, view)
        elif kind.bits < 32 and bitwise:
            lines = [self._on_part(view, kind, how)]
        elif kind.bits >= 32 and (
            (kind is view.element and how in ATOMICS)
            or (kind.is_integer and (bitwise or how == "add"))
        ):
            old = self._atomic(view, how, "i", _recast(kind, view.element, "value"))
            lines = [f"return {_recast(view.element, kind, old)};"]
        else:
            lines = self._by_swapping(how, kind, view)
        gives = kind.bits == view.element.bits
        return self._procedure(how, kind, view, lines, gives), place

    def _by_swapping(self, how: str, kind: Scalar, view: BufferView) -> list[str]:
        bits = to_bits(view.element, "seen")
        new = to_bits(kind, operate(self._module, how, kind, "old", "value"))
        if kind.bits < 32:
            new, bits = f"(({bits} & ~{_mask(kind)}) | ({new} << low))", f"({bits} >> low)"
        element = held(view.element)
        swap = self._primitive(
            view,
            "swap",
            f", old: {element}, fresh: {element}",
            f"vec2<{element}>",
            "let r = atomicCompareExchangeWeak(&{}, old, fresh); "
            f"return vec2(r.old_value, {element}(r.exchanged));",
        )
        return [
            f"var seen = {self._get(view, 'i')};",
            "loop {",
            f"    let old = {from_bits(kind, bits)};",
            f"    let fresh = {from_bits(view.element, new)};",
            "    if fresh == seen { break; }",
            f"    let outcome = {swap}(i, seen, fresh);",
            "    if outcome.y != 0 { break; }",
            "    seen = outcome.x;",
            "}",
            *([f"return {_recast(view.element, kind, 'seen')};"] if kind.bits >= 32 else []),
        ]

    def _in_halves(self, how: str, kind: Scalar, view: BufferView) -> list[str]:
        """A 64-bit reduction as two of 32 bits.

        It is right once all threads are done, which is as soon as anybody may look.
        """
        (_, low), (_, high) = halves = _halves(kind, view)
        if how in ("and", "or", "xor"):
            return [self._atomic(view, how, *half) + ";" for half in halves]
        if how != "add" or kind.is_float:
            raise DeviceError(
                f"{self._name} needs an atomic {how} on {kind}, and this adapter lacks the feature "
                f"{LONG_ATOMICS}. Use a 32-bit type for the field that it reduces into."
            )
        old = to_bits(view.element, self._atomic(view, how, "i", low))
        carry = f"{held(view.element)}(old + u32({to_bits(kind, 'value')}) < old)"
        return [f"let old = {old};", self._atomic(view, how, "i + 1u", f"{high} + {carry}") + ";"]

    def _on_part(self, view: BufferView, kind: Scalar, how: str) -> str:
        bits = f"({to_bits(kind, 'value')} << low)"
        bits = f"({bits} | ~{_mask(kind)})" if how == "and" else bits
        return self._atomic(view, how, "i", from_bits(view.element, bits)) + ";"

    def _procedure(
        self, verb: str, kind: Scalar, view: BufferView, lines: list[str], gives: bool = False
    ) -> str:
        name, parameters = f"{verb}_{tag(kind)}_{view.name}", f"{_place(kind)}, value: {held(kind)}"
        return self._module.function(name, parameters, held(kind) if gives else None, *lines)

    def _locate(
        self, kind: Scalar, address: Address, indices: Sequence[str]
    ) -> tuple[BufferView, str]:
        """The view and place of an address.

        The sum of the bytes may pass 32 bits, so whole elements are summed apart.
        """
        view = self._layout.view(address.binding, kind)
        size = view.element.bits // 8
        terms = [(f"u32({i})", scale) for i, scale in zip(indices, address.scales, strict=True)]
        whole = [f"{i} * {scale // size}u" for i, scale in terms if scale >= size]
        whole.append(f"{address.offset // size}u")
        if address.binding in self._layout.packed:
            whole.append(f"{word(self._layout.base(address.binding))} / {size // 4}u")
        if kind.bits >= 32:
            return view, " + ".join(whole)
        odd = [(i, scale % 4) for i, scale in terms if scale % 4]
        whole += [f"({i} >> 2u) * {scale}u" for i, scale in odd]
        rest = " + ".join([f"{address.offset % 4}u", *(f"({i} & 3u) * {s}u" for i, s in odd)])
        return view, f"{' + '.join(whole)} + (({rest}) >> 2u), (({rest}) & 3u) * 8u"

    def _get(self, view: BufferView, index: str) -> str:
        read = "atomicLoad(&{})" if view.atomic else "{}"
        if view.pieces == 1:
            return read.format(f"{view.name}_0[{index}]")
        return f"{self._primitive(view, 'get', '', held(view.element), f'return {read};')}({index})"

    def _set(self, view: BufferView, index: str, value: str) -> str:
        write = "atomicStore(&{}, {})" if view.atomic else "{} = {}"
        if view.pieces == 1:
            return write.format(f"{view.name}_0[{index}]", value)
        parameter, statement = f", value: {held(view.element)}", write.format("{}", "value") + ";"
        return f"{self._primitive(view, 'set', parameter, None, statement)}({index}, {value})"

    def _atomic(self, view: BufferView, how: str, index: str, value: str) -> str:
        element, statement = held(view.element), f"return {ATOMICS[how]}(&{{}}, value);"
        name = self._primitive(view, how, f", value: {element}", element, statement)
        return f"{name}({index}, {value})"

    def _primitive(
        self, view: BufferView, verb: str, parameters: str, result: str | None, statement: str
    ) -> str:
        """A function that does `statement` to element `i`, in whichever piece that is."""
        count = self._target.piece * 8 // view.element.bits
        lines = [statement.format(f"{view.name}_0[i]")]
        if view.pieces > 1:
            cases = [f"case {piece}u" for piece in range(view.pieces - 1)] + ["default"]
            lines = [
                f"    {case} {{ {statement.format(f'{view.name}_{piece}[i & {count - 1}u]')} }}"
                for piece, case in enumerate(cases)
            ]
            lines = [f"switch i >> {count.bit_length() - 1}u {{", *lines, "}"]
        return self._module.function(f"{verb}_{view.name}", "i: u32" + parameters, result, *lines)


def _place(kind: Scalar) -> str:
    return "i: u32, low: u32" if kind.bits < 32 else "i: u32"


def _mask(kind: Scalar) -> str:
    return f"({(1 << kind.bits) - 1}u << low)"


def _recast(source: Scalar, target: Scalar, value: str) -> str:
    return value if source is target else f"bitcast<{held(target)}>({value})"


def _halves(kind: Scalar, view: BufferView) -> list[tuple[str, str]]:
    """The index and the content of each word of a 64-bit `value`."""
    bits = to_bits(kind, "value")
    return [
        ("i", from_bits(view.element, f"u32({bits})")),
        ("i + 1u", from_bits(view.element, f"u32({bits} >> 32u)")),
    ]
