"""Checks a join's staged body: lowers it to the join dialect, and refuses effects that race."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from relalg.staging import ir
from relalg.staging.analysis.effects import Access, Effects, Mode, effects_of
from relalg.staging.errors import EffectError, StagingError
from relalg.staging.ir.dialects import ArgminStore, Emit, Opened, Site, Wins
from relalg.staging.ir.types import Column, Register
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.emits import name_new_rows
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.passes.reductions import find_reductions


def apply_rules(program: ir.Program) -> tuple[ir.Program, Effects]:
    """Run a join's passes and checks, and return the program with its effects."""
    program = eliminate_dead_code(find_reductions(name_new_rows(_name_argmin_stores(program))))
    effects = effects_of(program)
    check_races(program.name, effects.accesses, list(sites_of(program)))
    return program, effects


def sites_of(program: ir.Program) -> dict[Site, bool]:
    """Where a program makes rows, and whether each of those places is in a loop."""
    loops = (x for x in ir.walk(program.body) if isinstance(x, ir.Loop | ir.ForEach | ir.Spread))
    looped = set(ir.walk(tuple(loops)))
    return {node.site: node in looped for node in ir.walk(program.body) if isinstance(node, Emit)}


@ir_pass
def _name_argmin_stores(program: ir.Program) -> ir.Program:
    """Turn the stores in argmin blocks into their dialect nodes."""
    tests = {node.args[0] for node in ir.walk(program.body) if isinstance(node, ir.If)}
    for node in ir.walk(program.body):
        if isinstance(node, Opened) and node.args[0] not in tests:
            raise StagingError(
                f"in {program.name}: argmin opens a block. Write `with argmin(...):`, and under it "
                f"the winner's other writes, or `pass`\n{node.position.quote()}"
            )
    argmins = {
        inner: node.args[0]
        for node in ir.walk(program.body)
        if isinstance(node, ir.If) and isinstance(node.args[0], Wins)
        for inner in _checked_argmin_block(program, node)
    }

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, Opened):
            return []
        if isinstance(node, ir.StoreField) and isinstance(wins := argmins.get(original), Wins):
            slot = wins.column, node.column, node.slot
            return [ArgminStore(*slot, args=node.args, position=node.position)]
        return [node]

    return rebuild(program, replace)


def _checked_argmin_block(program: ir.Program, block: ir.If) -> set[ir.Node]:
    """Return the nodes of an argmin's block, after checking that nothing outside depends on it."""
    wins, inside = block.args[0], set(ir.walk(block.blocks[0]))
    outside = [node for node in ir.walk(program.body) if node not in inside and node is not block]
    read = {node.variable for node in outside if isinstance(node, ir.Read)}
    loaded = {node.array for node in outside if isinstance(node, ir.LoadElement)}
    labels = {node.label for node in inside if isinstance(node, ir.Scope)}
    culprits = [node for node in outside if wins in node.args and not isinstance(node, Opened)]
    for node in ir.walk(block.blocks[0]):
        match node:
            case ir.StoreField() if node.args[0] is wins.args[0]:
                pass
            case ir.Assign() if node.variable not in read:
                pass
            case ir.Leave() if node.label in labels:
                pass
            case ir.StoreElement() if node.array in loaded:
                culprits.append(node)
            case ir.StoreField() | ir.StoreGlobal() | ir.Assign() | ir.Leave() | Emit() | Wins():
                culprits.append(node)
    for node in culprits:
        raise EffectError(
            f"in {program.name}: an argmin's block may only write fields of its row\n"
            f"{wins.position.quote()}      opens it\n{node.position.quote()}      does more\n"
            "Which pair wins is known only when the join ends. Do the rest in a kernel after it."
        )
    return inside


def check_races(name: str, accesses: Iterable[Access], sites: Sequence[Site]) -> None:
    """Check that each field is only read, or only reduced in one way.

    Many pairs share a row, so a join owns neither of its two, as a kernel owns its one.
    """
    outputs = {site.table: site for site in sites}
    for site in sites:
        if site.is_merge != (other := outputs[site.table]).is_merge:
            lines = [(s.position.quote(), f"{s.verb}s its rows") for s in (site, other)]
            raise _race(name, site.table, lines, "Use merge in both places.")
    by_target: dict[Column | Register, dict[Mode, Access]] = {}
    for access in accesses:
        by_target.setdefault(access.target, {}).setdefault(access.mode, access)
    for target, modes in by_target.items():
        if isinstance(target, Column) and (output := outputs.get(target.table)):
            lines = [(output.position.quote(), f"{output.verb}s its rows")]
            lines.append(_line(next(iter(modes.values()))))
            advice = f"A join may touch only the row that {output.verb} gives it. Use a kernel."
            raise _race(name, target.table, lines, advice)
        for a, b in itertools.combinations(modes.values(), 2):
            if a.changes or b.changes:
                advice = "Pairs run in any order. Reduce into a second field, or split the join."
                raise _race(name, target, [_line(a), _line(b)], advice)
        if "write" in modes:
            advice = "Many pairs may write there at once. Reduce with += or minimum, or use argmin."
            raise _race(name, target, [_line(modes["write"])], advice)


def _line(access: Access) -> tuple[str, str]:
    return access.position.quote(), str(dataclasses.replace(access, own=True))


def _race(name: str, what: object, lines: list[tuple[str, str]], advice: str) -> EffectError:
    width = max(len(quote) for quote, _ in lines)
    quoted = (f"{quote:{width}}      {deed}" for quote, deed in lines)
    return EffectError("\n".join([f"{name} races on {what}", *quoted, advice]))


def most_times(block: ir.Block, sites: Sequence[Site]) -> int:
    """How often one pair may reach any of these sites: 0, 1, or 2 for more."""
    return min(max(_times(block, sites, 0).values(), default=0), 2)


def _times(block: ir.Block, sites: Sequence[Site], before: int) -> dict[ir.Label | None, int]:
    """Count the most sites reached on the way to each exit of a block. `None` is its end."""
    ways: dict[ir.Label | None, int] = {None: before}
    for node in block:
        if None not in ways:
            break
        count = ways.pop(None)
        if isinstance(node, ir.Leave):
            found: list[dict[ir.Label | None, int]] = [{node.label: count}]
        elif isinstance(node, ir.Loop | ir.ForEach):
            turn = _times(node.blocks[0], sites, count)
            more = 2 * (turn.get(None, count) > count)  # a turn that goes on may be repeated
            found = [{way: times + more for way, times in turn.items()}, {None: count}]
        elif node.blocks:
            found = [_times(inner, sites, count) for inner in node.blocks]
        else:
            found = [{None: count + (isinstance(node, Emit) and node.site in sites)}]
        for way, times in itertools.chain.from_iterable(each.items() for each in found):
            onward = None if isinstance(node, ir.Scope) and way is node.label else way
            ways[onward] = max(ways.get(onward, 0), times)
    return ways
