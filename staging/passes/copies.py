"""Decides which copies between local arrays and fields are made, and drops needless fills."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices, reached
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Column
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_REUSE = 2  # loads of each slot


def _sure(
    node: ir.Node, loops: tuple[ir.For, ...] = ()
) -> Iterator[tuple[ir.Node, tuple[ir.For, ...]]]:
    """The nodes that a statement with no jumps surely runs, each with its counted loops."""
    yield node, loops
    if isinstance(node, ir.For) and node.numbers:
        for inner in node.blocks[0]:
            yield from _sure(inner, (*loops, node))


@ir_pass
def drop_fills(program: ir.Program) -> ir.Program:
    """Drop the stores to elements that are all stored again before any is loaded."""
    indices, dead = Indices(program.body), set[ir.Node]()
    for block in program.body, *(x for node in ir.walk(program.body) for x in node.blocks):
        later: dict[ir.LocalArray, set[int]] = {}
        for top in reversed(block):
            nodes = list(ir.walk((top,))) if top.blocks else [top]
            if any(isinstance(node, ir.Leave) for node in nodes):
                later.clear()
                continue
            loaded = {node.array for node in nodes if isinstance(node, ir.LoadElement)}
            stores = [
                (node, reached(indices.form(node.args[0]), loops))
                for node, loops in _sure(top)
                if isinstance(node, ir.StoreElement) and node.array not in loaded
            ]
            dead |= {x for x, at in stores if at and at <= later.get(x.array, set())}
            for store, at in stores:
                later.setdefault(store.array, set()).update(at or ())
            for array in loaded:
                later.pop(array, None)
    return rebuild(program, lambda old, new: [] if old in dead else [new]) if dead else program


@ir_pass
def elide_copies(program: ir.Program, suits: Callable[[Column], bool]) -> ir.Program:
    """Build a value in the own row's field, and not in an array that is then copied there."""
    indices = Indices(program.body)
    copies: dict[ir.LocalArray, ir.StoreFieldAt] = {}
    for block in _run_once(program.body):
        for i, top in enumerate(block):
            for store, loops in _sure(top) if top.blocks else ():
                array = _source(store, loops, program.row, indices)
                if array is None or array in copies:
                    continue
                assert isinstance(store, ir.StoreFieldAt)
                is_free = all(other.column is not store.column for other in copies.values())
                if is_free and suits(store.column) and _may_share(program, block[: i + 1], store):
                    copies[array] = store

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.LoadElement | ir.StoreElement) and node.array in copies:
            place, args = copies[node.array], (program.row, *node.args)
            column, slots, at = place.column, place.slots, node.position
            if isinstance(node, ir.LoadElement):
                return [ir.LoadFieldAt(node.type, column, slots, args=args, position=at)]
            return [ir.StoreFieldAt(column, slots, args=args, position=at)]
        return [] if isinstance(node, ir.StoreFieldAt) and original in copies.values() else [node]

    return rebuild(program, replace) if copies else program


@ir_pass
def copy_gathered(program: ir.Program, is_gathered: Callable[[ir.LoadFieldAt], bool]) -> ir.Program:
    """Copy a field into an array first, where loops would gather each of its slots many times."""
    nodes = list(ir.walk(program.body))
    written = {x.column for x in nodes if isinstance(x, ir.StoreField | ir.StoreFieldAt)}
    arrays: dict[ir.Node, ir.LocalArray] = {}
    sources = defaultdict[ir.Node, list[ir.LoadFieldAt]](list)  # to copy before each loop
    for top in (node for node in nodes if isinstance(node, ir.For)):
        inside = set(ir.walk((top,)))
        if any(isinstance(node, ir.Leave | ir.Fail) for node in inside):
            continue  # a row may be valid only behind these
        groups = defaultdict[object, dict[ir.LoadFieldAt, int]](dict)
        for load, loops in _sure(top):
            if isinstance(load, ir.LoadFieldAt) and load.args[0] not in inside:
                turns = math.prod(len(loop.numbers or ()) for loop in loops)
                groups[load.column, load.slots, load.args[0]][load] = turns
        for loads in groups.values():
            first = next(iter(loads))
            pays = sum(loads.values()) >= _REUSE * len(first.slots) and is_gathered(first)
            if pays and first.column not in written and first not in arrays:
                arrays |= dict.fromkeys(loads, ir.LocalArray(first.type, len(first.slots)))
                sources[top].append(first)
    rows: dict[ir.Node, ir.Value] = {}

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if isinstance(node, ir.LoadFieldAt) and original in arrays:
            rows[original] = node.args[0]
            return (ir.LoadElement(node.type, arrays[original], args=node.args[1:]),)
        if original not in sources:
            return (node,)
        code = Builder()
        for load in sources[original]:
            with code.counted(code.const(0), code.const(len(load.slots))) as k:
                code.set_element(arrays[load], k, code.emit(changed(load, (rows[load], k), ())))
        return *code.body, node

    return rebuild(program, replace) if arrays else program


def _run_once(block: ir.Block) -> Iterator[ir.Block]:
    yield block
    for node in block:
        for inner in node.blocks if isinstance(node, ir.If | ir.Scope) else ():
            yield from _run_once(inner)


def _source(
    store: ir.Node, loops: tuple[ir.For, ...], row: ir.Value, indices: Indices
) -> ir.LocalArray | None:
    """The array, if this store copies the whole of one to the same indices."""
    match store:
        case ir.StoreFieldAt(reduction=None, args=(key, index, ir.LoadElement() as load)):
            is_whole = reached(indices.form(index), loops) == set(range(load.array.length))
            is_alike = indices.form(index) == indices.form(load.args[0])
            if key is row and is_whole and is_alike and len(store.slots) == load.array.length:
                return load.array if len(set(store.slots)) == len(store.slots) else None
    return None


def _may_share(program: ir.Program, statements: ir.Block, store: ir.StoreFieldAt) -> bool:
    """Whether the array lives only in statements that end with its copy, and nothing could see the
    field change early: no other access to it, and no jump past the copy. What a launch that fails
    has written is unspecified."""
    load = store.args[2]
    assert isinstance(load, ir.LoadElement)

    def uses(block: ir.Block) -> list[ir.Node]:
        return [node for node in ir.walk(block) if getattr(node, "array", None) is load.array]

    life = statements[next(i for i, top in enumerate(statements) if uses((top,))) :]
    nodes = list(ir.walk(life))
    labels = {node.label for node in nodes if isinstance(node, ir.Scope)}
    return (
        len(uses(life)) == len(uses(program.body))
        and uses(life[-1:]) == [load]
        and all(
            node is store or getattr(node, "column", None) is not store.column for node in nodes
        )
        and all(node.label in labels for node in nodes if isinstance(node, ir.Leave))
        and not any(isinstance(node, ir.Leave) for node in ir.walk(life[-1:]))
    )
