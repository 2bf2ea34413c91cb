"""mypy and pyright reject exactly the lines marked `# E`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from relalg import Field, Float32, Graph, Relation, Row, Set, sweep


class V(Relation):
    heat: Field[V, Float32]


class T(Relation):
    v: Field[T, tuple[Row[V], Row[V], Row[V]]]


@sweep
def relax(t: Row[T], weight: float) -> None:
    t.v[0].heat = weight * t.v[1].heat


def mistakes(graph: Graph, vs: Set[V], ts: Set[T]) -> NDArray[np.int64]:
    relax(ts, 0.5)
    relax(vs, 0.5)  # E: the wrong set
    relax(ts)  # E: no weight
    graph.call(relax, ts, 0.5)
    relax.order(vs)  # E: the wrong set
    return relax.order(ts)
