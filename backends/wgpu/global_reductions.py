"""Global reductions as a tree: in each thread, then each workgroup, then a dispatch over those.

A dispatch of one workgroup reduces into the globals themselves. A larger one leaves a row of
partial results for each workgroup, which are the input of the shader that `next_stage` makes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from relalg.backends.wgpu.access import WgslAccess
from relalg.backends.wgpu.arithmetic import is_finite, operate
from relalg.backends.wgpu.layout import PARTIALS
from relalg.backends.wgpu.scalars import GROUPS, WgslModule, held, literal, opaque, tag, wrapped
from relalg.backends.wgpu.target import SUBGROUPS, AdapterLimits
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.shaders import Address, Contribute, Fetch, GlobalReduction, Shader
from relalg.staging.ir.types import Scalar


def row_bytes(reduced: Sequence[GlobalReduction]) -> int:
    return 8 * len(reduced)


def _partial(binding: int, reduced: Sequence[GlobalReduction], index: int) -> Address:
    return Address(binding, 8 * index, (row_bytes(reduced),))


def next_stage(shader: Shader) -> Shader:
    """The shader that reduces partial results.

    Its bindings are those of `shader`, then those results.
    """
    thread, reduced = ir.Input(Scalar.I32), shader.global_reductions
    body: list[ir.Node] = []
    for index, total in enumerate(reduced):
        share = Fetch(total.type, _partial(shader.bindings, reduced, index), args=(thread,))
        body += share, Contribute(total, args=(share,))
    return Shader(shader.name, shader.bindings + 1, thread, (), tuple(body))


class WorkgroupReductions:
    def __init__(
        self, module: WgslModule, shader: Shader, target: AdapterLimits, block: int
    ) -> None:
        self._module, self._block = module, block
        self._reductions = shader.global_reductions
        self._names = {total: f"total{index}" for index, total in enumerate(self._reductions)}
        self._subgroups = SUBGROUPS in target.features
        loops = [node for node in ir.walk(shader.body) if isinstance(node, ir.Loop)]
        self._compensated = {
            node.total
            for loop in loops
            for node in ir.walk(loop.blocks[0])
            if isinstance(node, Contribute)
            and (node.total.type, node.total.reduction) == (Scalar.F32, "add")
        }
        for total, name in self._names.items():
            module.declarations[name] = f"var<private> {name}: {held(total.type)};"
            if total in self._compensated:
                module.declarations[f"{name}_lost"] = f"var<private> {name}_lost: f32;"

    def builtins(self) -> list[str]:
        """What `main` must take, besides `lane`."""
        if not any(map(self._by_subgroup, self._reductions)):
            return []
        return [
            "@builtin(subgroup_id) subgroup_index: u32",
            "@builtin(num_subgroups) subgroup_count: u32",
            "@builtin(subgroup_invocation_id) member: u32",
        ]

    def start(self) -> list[str]:
        return [
            f"{name} = {literal(total.type, identity(total.reduction, total.type))};"
            for total, name in self._names.items()
        ]

    def contribute(self, total: GlobalReduction, value: str) -> str:
        module, name, kind = self._module, self._names[total], total.type
        if total not in self._compensated:
            return f"{name} = {operate(module, total.reduction, kind, name, value)};"
        added = operate(module, "sub", kind, opaque(kind, "sum"), name)
        lost = operate(module, "sub", kind, "term", added)
        module.function(  # Kahan's sum, since one thread may add any number of terms
            f"add_to_{name}",
            "value: f32",
            None,
            f"let term = {opaque(kind, f'value + {name}_lost')};",
            f"let sum = {name} + term;",
            f"let lost = {lost};",
            f"{name}_lost = select(0f, lost, {is_finite(module, kind, 'lost')});",
            f"{name} = sum;",
        )
        return f"add_to_{name}({value});"

    def finish(self, access: WgslAccess) -> list[str]:
        """The epilogue, which every thread of a workgroup must run."""
        if not self._reductions:
            return []
        last, partial = [], []
        for index, (total, name) in enumerate(self._names.items()):
            kind, place = total.type, _partial(PARTIALS, self._reductions, index)
            new = operate(
                self._module, total.reduction, kind, access.load(kind, total.address), name
            )
            last.append(f"    {access.store(kind, total.address, (), new)};")
            partial.append(f"    {access.store(kind, place, ('group',), name)};")
        return [
            *self._trees(),
            "storageBarrier();",
            f"if (lane == 0u) & ({GROUPS} == 1u) {{",
            *last,
            f"}} else if (lane == 0u) & (group < {GROUPS}) {{",
            *partial,
            "}",
        ]

    def _trees(self) -> Iterator[str]:
        """Reduce over the workgroup.

        A tree is slow to compile, so reductions of one kind share one.
        """
        alike: dict[str, list[GlobalReduction]] = defaultdict(list)
        for total in self._reductions:
            alike[f"all_{total.reduction}_{tag(total.type)}"].append(total)
        for array, group in alike.items():
            names = [self._names[total] for total in group]
            reduced = self._over_workgroup(group[0], f"{array}[k]")
            yield f"var {array} = array({', '.join(names)});"
            yield f"for (var k = 0u; k < {len(names)}u; k++) {{ {array}[k] = {reduced}; }}"
            yield from (f"{name} = {array}[{k}];" for k, name in enumerate(names))

    def _by_subgroup(self, total: GlobalReduction) -> bool:
        """Whether a subgroup operation can do this reduction.

        The least float of a subgroup would ignore NaN, and not every API has 64 bits here.
        """
        plain = total.type.is_integer or (total.type.is_float and total.reduction in ("add", "mul"))
        return self._subgroups and plain and total.type.bits <= 32

    def _over_workgroup(self, total: GlobalReduction, value: str) -> str:
        """An expression that reduces `value` over the workgroup. The result is right in lane 0."""
        kind, how = total.type, total.reduction
        shared = f"shares_{held(kind)}"
        self._module.declarations[shared] = (
            f"var<workgroup> {shared}: array<{held(kind)}, {self._block}>;"
        )
        merged = operate(self._module, how, kind, f"{shared}[lane]", f"{shared}[lane + step]")
        name = self._module.function(
            f"workgroup_{how}_{tag(kind)}",
            f"value: {held(kind)}, lane: u32, gives: bool, place: u32, count: u32",
            held(kind),
            "workgroupBarrier();",
            f"if gives {{ {shared}[place] = value; }}",
            "for (var step = 1u << firstLeadingBit(count); step > 0u; step >>= 1u) {",
            "    workgroupBarrier();",
            f"    if (lane < step) & (lane + step < count) {{ {shared}[lane] = {merged}; }}",
            "}",
            f"if lane == 0u {{ return {shared}[0]; }}",
            "return value;",
        )
        if not self._by_subgroup(total):
            return f"{name}({value}, lane, true, lane, {self._block}u)"
        share = wrapped(kind, f"subgroup{how[:3].capitalize()}({value})")
        return f"{name}({share}, lane, member == 0u, subgroup_index, subgroup_count)"
