"""The file that docs/command-line.md checks."""

from __future__ import annotations

from typing import Any

from relalg import Field, Float32, Relation, Row, kernel


class Nodes(Relation):
    x: Field[Nodes, Float32]
    next: Field[Nodes, Row[Nodes]]


@kernel
def smooth(n: Row[Nodes]) -> None:
    n.x = n.next.x


@kernel
def advance(n: Row[Nodes], dt: float) -> None:
    n.x += dt


@kernel
def apply(n: Row[Nodes], f: Any) -> None:
    n.x = f(n.x)
