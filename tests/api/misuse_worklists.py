"""mypy and pyright reject exactly the lines marked `# E`."""

from __future__ import annotations

from typing import Any, TypeVar, assert_type

from relalg import Field, Float32, Graph, Relation, Row, Set, Store, Worklist, kernel

S = TypeVar("S", bound=Set[Any])


def rest(rows: S, taken: S) -> S:
    return rows - taken


class V(Relation):
    heat: Field[V, Float32]


class T(Relation):
    v: Field[T, tuple[Row[V], Row[V], Row[V]]]


def mistakes(store: Store, graph: Graph, vs: Set[V], ts: Set[T]) -> None:
    front = Worklist(vs)

    @kernel
    def body(t: Row[T]) -> None:
        front.add(t.v[0])
        front.add(t)  # E: a worklist of vertices

    assert_type(front, Worklist[V])
    assert_type(front | vs, Set[V])
    assert_type(front.where(lambda v: v.heat > 0), Set[V])
    assert_type(store[front.size], int)
    graph.call(front.advance)
    graph.call(body, Worklist(ts))
    body(front)  # E: the wrong set
    print(front - ts)  # E: the wrong set
