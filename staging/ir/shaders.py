"""The dialect of GPU threads: the IR with rows, fields and queries turned into bytes and loops.

A shader's body holds the nodes below, and these of `ir`: `Op`, `Lookup`, `Read`, `Assign`,
`LoadElement`, `StoreElement`, `If`, `Scope`, `Leave` and `Loop`. Every value's type is a `Scalar`.
A variable starts at zero.

An address is in bytes from the start of a binding: `offset`, plus each of the node's first
`len(scales)` arguments times its scale. Those are `Int32` and not negative, but the sum may pass
32 bits. `offset` and every scale are multiples of the size of the value there. A `Bool` is a byte.
No two bindings are the same memory, and no thread reads as one type what it has written as another.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

from relalg.staging import ir
from relalg.staging.ir.types import Scalar

STATUS = 0  # the binding through which every shader reports to the host
CUT_SHORT = 0  # the offset there of a word for the driver: see `Capabilities.cuts_loops`


@dataclass(frozen=True)
class Address:
    binding: int
    offset: int = 0
    scales: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Fetch(ir.Value):
    """The value at an address."""

    address: Address


@dataclass(frozen=True)
class Bins:
    """The `count` slots of a global from an address on, into which all threads reduce.

    Some may have another type, and those are never reduced into.
    """

    address: Address
    count: int
    type: Scalar
    reduction: ir.Reduction


@dataclass(frozen=True, eq=False)
class Put(ir.Node):
    """Writes the last argument. Other threads may write the bytes next to it.

    With a `reduction`, it is combined with what is there, and other threads may do the same.
    If it is into `bins`, it has their address, and may land as late as the dispatch's end.
    """

    address: Address
    reduction: ir.Reduction | None = None
    bins: Bins | None = None


@dataclass(frozen=True, eq=False)
class FetchAdd(ir.Value):
    """Like a `Put` of an `Int32` with a reduction, and it gives the value that was there."""

    address: Address
    reduction: Literal["add", "minimum"]


@dataclass(frozen=True, eq=False)
class Quotient(ir.Value):
    """`n // d` for `args = (n, d, magic, shift)`, two `Int32` with `n >= 0 < d` and two `UInt32`.

    It equals the high 32 bits of `2 * n * magic`, shifted right by `shift`, which is below 32.
    """


@dataclass(frozen=True)
class GlobalReduction:
    """A value into which all threads reduce. It has one address, so there are no scales.

    The earlier value counts once. A `Float32` sum must be as accurate as a pairwise one.
    """

    address: Address
    type: Scalar
    reduction: ir.Reduction


@dataclass(frozen=True, eq=False)
class Contribute(ir.Node):
    """Contributes `args[0]` to a global reduction, by the time that the dispatch ends."""

    total: GlobalReduction


@dataclass(frozen=True, eq=False)
class Shader:
    """`thread` is an `Int32` that counts from zero. `name` is the user's, and may be any text."""

    name: str
    bindings: int
    thread: ir.Input
    uniforms: tuple[ir.Input, ...]
    body: ir.Block

    @functools.cached_property
    def global_reductions(self) -> list[GlobalReduction]:
        return list({n.total: None for n in ir.walk(self.body) if isinstance(n, Contribute)})

    @functools.cached_property
    def bins(self) -> list[Bins]:
        return list({n.bins: None for n in ir.walk(self.body) if isinstance(n, Put) and n.bins})

    @functools.cached_property
    def written(self) -> set[int]:
        """The bindings that it may change."""
        puts = {n.address.binding for n in ir.walk(self.body) if isinstance(n, Put | FetchAdd)}
        return puts | {total.address.binding for total in self.global_reductions}
