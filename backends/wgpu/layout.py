"""Fits a shader's bindings into the storage buffers that WGSL and the adapter allow.

A WGSL buffer is an array of one type, so a binding is seen through up to three *views*. A view of
a binding above the size limit takes a slot for each *piece*. When slots run out, the smallest
bindings are *packed*: copied into one arena before the dispatch, and back after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from relalg.backends.wgpu.scalars import HEADER_WORDS
from relalg.backends.wgpu.spills import Spills, entry_type
from relalg.backends.wgpu.target import FLOAT_ATOMICS, LONG_ATOMICS, AdapterLimits
from relalg.staging import ir
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import STATUS, Fetch, FetchAdd, Put, Shader
from relalg.staging.ir.types import Scalar, stored_as

# Bindings of our own. They index from the end of a dispatch's memories, to which they are added.
SPILLS, TABLES, PARTIALS, ARENA = -4, -3, -2, -1

Role: TypeAlias = Literal["words", "floats", "longs"]


class BindingUse(NamedTuple):
    binding: int
    type: Scalar
    writes: bool = False
    reduction: ir.Reduction | None = None


@dataclass(frozen=True)
class BufferView:
    binding: int
    role: Role
    element: Scalar
    atomic: bool
    writable: bool
    pieces: int

    @property
    def name(self) -> str:
        ours = {SPILLS: "_spills", TABLES: "_tables", PARTIALS: "_partials", ARENA: "_arena"}
        return f"{self.role}{ours.get(self.binding, self.binding)}"


@dataclass(frozen=True)
class BindingLayout:
    views: tuple[BufferView, ...]
    packed: tuple[int, ...]
    uniforms: int
    stored: bool  # the parameters are too many for a uniform buffer

    def base(self, binding: int) -> int:
        """The word of the parameters that says where in the arena a binding starts, in words."""
        return HEADER_WORDS + 2 * self.uniforms + self.packed.index(binding)

    @property
    def parameter_bytes(self) -> int:
        return _parameter_bytes(self.uniforms, len(self.packed))

    def slots(self) -> Iterator[tuple[int, BufferView, int]]:
        """Each piece of each view, after its number. Number 0 is the parameters'."""
        pieces = [(view, piece) for view in self.views for piece in range(view.pieces)]
        return ((number, *entry) for number, entry in enumerate(pieces, 1))

    def view(self, binding: int, kind: Scalar) -> BufferView:
        home = ARENA if binding in self.packed else binding
        roles = {view.role: view for view in self.views if view.binding == home}
        if kind is Scalar.F32 and "floats" in roles:
            return roles["floats"]
        return roles["longs" if kind.bits == 64 and "longs" in roles else "words"]


def _parameter_bytes(uniforms: int, packed: int) -> int:
    return 4 * (HEADER_WORDS + 2 * uniforms + packed) + 15 & -16


def uses_of(shader: Shader, target: AdapterLimits) -> frozenset[BindingUse]:
    found = {BindingUse(STATUS, Scalar.U32, True)} if target.cuts_loops else set()
    found |= {BindingUse(SPILLS, entry_type(x), True) for x in Spills(shader, target).offsets}
    for node in ir.walk(shader.body):
        if isinstance(node, Fetch):
            found.add(BindingUse(node.address.binding, stored_as(node.type)))
        elif isinstance(node, Put | FetchAdd):
            kind = stored_as(node.args[-1].type)
            found.add(BindingUse(node.address.binding, kind, True, node.reduction))
        elif isinstance(node, ir.Lookup):
            found.add(BindingUse(TABLES, stored_as(node.type)))
    for total in shader.global_reductions:
        found |= {
            BindingUse(total.address.binding, total.type, True),
            BindingUse(PARTIALS, total.type, True),
        }
    return frozenset(found)


def arrange(
    name: str,
    uses: Iterable[BindingUse],
    uniforms: int,
    sizes: Sequence[int],
    target: AdapterLimits,
) -> BindingLayout:
    """Lay out a shader's bindings. `sizes` are in bytes, by binding."""
    homes: dict[int, list[BindingUse]] = defaultdict(list)
    for use in uses:
        homes[use.binding].append(use)
    extents = {binding: sizes[binding] for binding in homes} | {ARENA: 0}
    waiting = sorted(homes, key=lambda binding: (sizes[binding], binding), reverse=True)
    packed: list[int] = []
    while extents[ARENA] <= target.largest_buffer:
        views = _all_views(homes, extents, target)
        stored = _parameter_bytes(uniforms, len(packed)) > target.largest_uniforms
        if sum(view.pieces for view in views) + stored <= target.slots:
            return BindingLayout(views, tuple(sorted(packed)), uniforms, stored)
        if not waiting:
            break
        packed.append(waiting.pop())
        homes[ARENA] += homes.pop(packed[-1])
        extents[ARENA] += extents[packed[-1]]
    raise DeviceError(
        f"{name} uses more data than this adapter can give one kernel: {target.slots} buffers of "
        f"{target.piece:,} bytes. Split it into kernels that each use fewer fields."
    )


def _all_views(
    homes: Mapping[int, list[BindingUse]], extents: Mapping[int, int], target: AdapterLimits
) -> tuple[BufferView, ...]:
    return tuple(
        view
        for binding in sorted(homes)
        for view in _views(binding, homes[binding], -(-extents[binding] // target.piece), target)
    )


def _views(
    binding: int, uses: list[BindingUse], pieces: int, target: AdapterLimits
) -> Iterator[BufferView]:
    on_floats = {use.reduction for use in uses if use.type is Scalar.F32 and use.reduction}
    adds_floats = on_floats == {"add"} and FLOAT_ATOMICS in target.features
    splits_longs = LONG_ATOMICS not in target.features and any(
        use.reduction and use.type.bits == 64 for use in uses
    )
    roles: dict[Role, list[BindingUse]] = defaultdict(list)
    for use in uses:
        if use.type is Scalar.F32 and adds_floats:
            roles["floats"].append(use)
        else:
            roles["longs" if use.type.bits == 64 and not splits_longs else "words"].append(use)
    writable = any(use.writes for use in uses)  # wgpu wants all views of a buffer to agree
    for role, group in sorted(roles.items()):
        atomic = any(use.reduction or (use.writes and use.type.bits < 32) for use in group)
        ordered = {use.type for use in group if use.reduction in ("minimum", "maximum")}
        element = {
            "floats": Scalar.F32,
            "words": Scalar.I32 if Scalar.I32 in ordered else Scalar.U32,
            "longs": Scalar.I64 if Scalar.I64 in ordered else Scalar.U64,
        }[role]
        yield BufferView(binding, role, element, atomic, writable, max(pieces, 1))
