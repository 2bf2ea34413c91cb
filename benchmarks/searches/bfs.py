"""The breadth-first search of ../wide, with its frontier in a Worklist."""

from _wide import case

from relalg import (
    Field,
    Global,
    Graph,
    Int32,
    Query,
    Relation,
    Row,
    Store,
    Worklist,
    kernel,
    row_id,
)

wide = case("bfs")
FAR, STEPS, CHECK_STEPS, TOL = wide.FAR, wide.STEPS, wide.CHECK_STEPS, wide.TOL


class Nodes(Relation):
    depth: "Field[Nodes, Int32]"
    out: "Query[Nodes, Links]" = Query(lambda e: e.tail)


class Links(Relation):
    tail: "Field[Links, Row[Nodes]]"
    head: "Field[Links, Row[Nodes]]"


def search(count, tail, head, root, far):
    store, level = Store(), Global(Int32)
    nodes = store.add(Nodes, count)
    store.add(Links, len(tail))
    store[Links.tail], store[Links.head] = tail, head
    front = Worklist(nodes - nodes)

    @kernel
    def begin(n: Row[Nodes]) -> None:
        n.depth = far
        if row_id(n) == root:
            front.add(n)

    @kernel
    def settle(n: Row[Nodes]) -> None:
        n.depth = level.value

    @kernel
    def expand(n: Row[Nodes]) -> None:
        for e in n.out:
            if e.head.depth == far:
                front.add(e.head)

    def deeper():
        level.value += 1

    graph = Graph(store)
    graph.call(store.__setitem__, level, 0)
    graph.call(begin, nodes)
    graph.call(front.advance)
    with graph.loop_while(lambda: front.size.value > 0, limit=far):
        graph.call(settle, front)
        graph.call(expand, front)
        graph.call(front.advance)
        graph.scalar(deeper)
    return graph.run, lambda: store[Nodes.depth]


wide.with_relalg = lambda tail, head, root: search(wide.N, tail, head, root, FAR)
make = wide.make
