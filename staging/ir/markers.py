"""The nodes that ask for a derivative, or say what one is. No device sees them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from relalg.staging import ir

Tangents: TypeAlias = Sequence[ir.Value | None]  # None is a zero that is known while staging


class Rule(Protocol):
    """The derivative of some outputs by some inputs."""

    def __call__(
        self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], tangents: Tangents
    ) -> tuple[ir.Block, Tangents]:
        """New code that is linear in the inputs' tangents, and the outputs' tangents after it."""


@dataclass(frozen=True, eq=False)
class Ruled(ir.Value):
    """Ties a rule to `args = (*inputs, *outputs)`. It is an operand only of `Output`."""

    rule: Rule
    inputs: int  # how many


@dataclass(frozen=True, eq=False)
class Output(ir.Value):
    """`args = (value, ruled)`. It equals the value, but has the rule's derivative."""

    number: int  # among the rule's outputs


@dataclass(frozen=True, eq=False)
class Stopped(ir.Value):
    """It equals the value in `args`, but has no derivative."""


@dataclass(frozen=True, eq=False)
class Differentiate(ir.Node):
    """Assigns derivatives of a function to `results`. It is expanded straight after tracing.

    The block computes the function of `inputs`, and ends with a `dialects.Result`. `args` has the
    point, and then any number of directions. For each of those in turn, the results are the
    tangents. In reverse mode there are none, and the results are the gradient.
    """

    inputs: tuple[ir.Input, ...]
    results: tuple[ir.Variable, ...]
    is_reverse: bool


MARKERS = Ruled, Output, Stopped
