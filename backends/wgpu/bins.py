"""Reductions into a global at a computed index, through a copy in each workgroup's memory."""

from __future__ import annotations

from relalg.backends.wgpu.access import ATOMICS, WgslAccess
from relalg.backends.wgpu.arithmetic import operate
from relalg.backends.wgpu.scalars import WgslModule, from_bits, held, literal, to_bits
from relalg.backends.wgpu.target import AdapterLimits
from relalg.staging.ir.operations import identity
from relalg.staging.ir.shaders import Bins, Shader
from relalg.staging.ir.types import Scalar

_MOST_EACH = 4  # bins for each thread to clear and send, past which a copy does not pay


class WorkgroupBins:
    """Only 32-bit values have atomics there. Other bins are reduced where they are."""

    def __init__(
        self, module: WgslModule, shader: Shader, target: AdapterLimits, block: int
    ) -> None:
        self._module, self._block = module, block
        self.names: dict[Bins, str] = {}
        shares = {held(total.type): total.type.bits for total in shader.global_reductions}
        room = target.workgroup_bytes - block * sum(max(bits // 8, 4) for bits in shares.values())
        for n, bins in enumerate(shader.bins):
            # Small terms would vanish beside a large sum, so those are always added up first.
            rounds = (bins.type, bins.reduction) == (Scalar.F32, "add")
            pays, size = rounds or bins.count <= _MOST_EACH * block, -(-bins.count // 4) * 16
            if pays and bins.type.bits == 32 and size <= room:
                self.names[bins], room = f"bins{n}", room - size
                kind = f"array<atomic<{held(_element(bins))}>, {bins.count}>"
                module.declarations[f"bins{n}"] = f"var<workgroup> bins{n}: {kind};"

    def _each(self, bins: Bins) -> str:
        return f"for (var k = lane; k < {bins.count}u; k += {self._block}u)"

    def start(self) -> list[str]:
        lines = [
            f"{self._each(bins)} {{ atomicStore(&{name}[k], {_nothing(bins)}); }}"
            for bins, name in self.names.items()
        ]
        return [*lines, "workgroupBarrier();"] if lines else []

    def add(self, bins: Bins, index: str, value: str) -> str:
        name, kind, element = self.names[bins], bins.type, _element(bins)
        if kind.is_integer and bins.reduction in ATOMICS:
            return f"{ATOMICS[bins.reduction]}(&{name}[{index}], {value})"
        new = operate(self._module, bins.reduction, kind, _recast("seen", element, kind), "value")
        self._module.function(
            f"add_to_{name}",
            f"i: i32, value: {held(kind)}",
            None,
            f"var seen = atomicLoad(&{name}[i]);",
            "loop {",
            f"    let fresh = {_recast(new, kind, element)};",
            f"    let outcome = atomicCompareExchangeWeak(&{name}[i], seen, fresh);",
            "    if outcome.exchanged { break; }",
            "    seen = outcome.old_value;",
            "}",
        )
        return f"add_to_{name}({index}, {value})"

    def finish(self, access: WgslAccess) -> list[str]:
        lines = ["workgroupBarrier();"] if self.names else []
        for bins, name in self.names.items():
            function, place = access.reducer(bins.reduction, bins.type, bins.address, ["k"])
            send = f"{function}({place}, {_recast('share', _element(bins), bins.type)});"
            lines += [
                f"{self._each(bins)} {{",
                f"    let share = atomicLoad(&{name}[k]);",
                f"    if share != {_nothing(bins)} {{ {send} }}",
                "}",
            ]
        return lines


def _element(bins: Bins) -> Scalar:
    return Scalar.U32 if bins.type.is_float else bins.type


def _recast(value: str, source: Scalar, target: Scalar) -> str:
    return value if source is target else from_bits(target, to_bits(source, value))


def _nothing(bins: Bins) -> str:
    return literal(_element(bins), identity(bins.reduction, bins.type).view(_element(bins).dtype))
