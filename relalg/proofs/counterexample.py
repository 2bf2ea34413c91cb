"""Words a counter-example for an error message, in the user's own names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from relalg.proofs import numbers, terms
from relalg.proofs.claims import Fault
from relalg.proofs.events import Event
from relalg.proofs.search import Example
from relalg.proofs.terms import NEW, TRUE, Term, and_, eq
from relalg.staging import ir
from relalg.staging.ir.types import NO_ROW, Column, Register, Table

Line = str | tuple[ir.Node, str]
"""Text, or a node whose source is quoted, with a remark."""

_ADVICE = {
    "conflict": "All writes land together, so neither can win. Write it once, or abort() here.",
    "unset": "Set the key, or let it be None by declaring it as Row[...] | None.",
    "dangling": "Delete that row too, or point its key elsewhere, or abort() in this case.",
}
_USUAL_ADVICE = "Handle this case, or abort() in it. If it cannot arise, say so in an @invariant."


def risk(fault: Fault) -> str:
    """Describe a fault, in words that follow "can"."""
    return {
        "stray": "write to a row that another turn of a loop made",
        "conflict": f"write {fault.subject} twice in one place",
        "unset": f"leave {fault.subject} unset",
        "dangling": f"leave {fault.subject} leading to a deleted row",
        "viewdef": f"make the viewdef {fault.subject} fail",
        "invariant": f"break the invariant {fault.subject}",
    }[fault.kind]


def explain(example: Example) -> list[Line]:
    claims, fault = example.claims, example.fault
    name = claims.variant.program.name
    named = ((x, claims.arguments.get(node)) for node, x in claims.variant.names.items())
    rows = [(x, row) for x, row in named if row is not None and isinstance(row.sort, Table)]
    call = ", ".join(f"{x}={_name(example, row)}" for x, row in rows)
    return [
        f"{name} can {risk(fault)}",
        *_blame(example),
        f"A smallest case is {name}({call}), on",
        *_tables(example),
        *_data(example),
        _ADVICE.get(fault.kind, _USUAL_ADVICE),
    ]


def _name(example: Example, row: Term) -> str:
    row = example.value(row)
    if any(part.op != "const" for part in terms.parts(row)):  # it depends on data of no matter
        return f"a row of {row.sort}"
    if terms.parts(row)[0].data == NO_ROW:
        return "None"
    if row.op == "bundle":
        assert isinstance(row.sort, Table)
        places = example.claims.world.views[row.sort]
        keys = (f"{_field(*p)}={_name(example, x)}" for p, x in zip(places, row.args, strict=True))
        return f"{row.sort}({', '.join(keys)})"
    return f"a new row of {row.sort}" if row.may_be == NEW else f"{row.sort}[{row.data}]"


def _field(owner: Column | Register, slot: int | None = None) -> str:
    name = str(owner).removeprefix(f"{owner.table}." if isinstance(owner, Column) else "")
    return name if slot is None or len(owner.slots) == 1 else f"{name}[{slot}]"


def _blame(example: Example) -> Iterator[Line]:
    """Yield the source lines that bring the fault about."""
    fault, events = example.fault, example.claims.events
    names = [_name(example, row) for row in fault.rows]
    if fault.kind == "conflict":
        yield fault.nodes[0], f"writes it on {names[0]}" if names else "writes it"
        yield fault.nodes[1], "writes it again"
        return

    def done(some: Iterable[Event], row: Term | None = None) -> Iterator[Event]:
        for event in some:
            if row is None or event.args[0].sort is row.sort:
                is_on_it = TRUE if row is None else eq(event.args[0], row)
                yield from [event] * (example.value(and_(event.guard, is_on_it)) is TRUE)

    creations = [creation.event for creation in events.creations]
    referrer = fault.rows[0] if fault.kind in ("unset", "dangling") else None
    causes = [(event.node, "makes the row") for event in done(creations, fault.rows[0])]
    for place in fault.places:
        for write in done(events.writes.get(place, []), referrer):
            rows = "".join(f" on {_name(example, row)}" for row in write.args[:-1])
            causes.append((write.node, f"writes {place[0]}{rows}"))
    if fault.kind == "dangling":
        remark = f"deletes {names[1]}, which {names[0]} leads to"
        causes += [(event.node, remark) for event in done(events.deletes, fault.rows[1])]
    elif not causes:
        causes += [(e.node, f"makes {_name(example, e.args[0])}") for e in done(creations)]
        causes += [(e.node, f"deletes {_name(example, e.args[0])}") for e in done(events.deletes)]
    yield from ((node, f"fails on {names[0]}") for node in fault.nodes)
    yield from causes


def _tables(example: Example) -> Iterator[str]:
    claims = example.claims
    for table in claims.tables:
        rows = [x.row for x in claims.before.rows(table) if example.value(x.guard) is TRUE]
        if rows:
            yield f"  {table}: {len(rows)} row{'s' * (len(rows) > 1)}"
        for row in rows:
            keys: dict[Column, list[str]] = {}
            for place in (place for place in claims.world.keys if place[0].table is table):
                keys.setdefault(place[0], []).append(_name(example, claims.before.load(place, row)))
            shown = (f"{_field(c)} = {_grouped(x)}" for c, x in keys.items())
            if keys:
                yield f"    {_name(example, row)}: {', '.join(shown)}"


def _grouped(words: list[str]) -> str:
    return f"({', '.join(words)})" if words[1:] else words[0]


def _data(example: Example) -> Iterator[str]:
    world, found = example.claims.world, dict[str, list[str]]()
    names = {
        term.data: name
        for node, name in example.claims.variant.names.items()
        for term in terms.below([example.claims.arguments.get(node, TRUE)])
    }
    for atom, value in example.data.items():
        place, kind = world.data[atom.data]
        number = numbers.decode(value, kind)
        if place is None:
            name = f"{names[atom.data]} = " if atom.data in names else ""
            found.setdefault("other arguments", []).append(f"{name}{number!s}")
        elif isinstance(place[0], Register):
            found.setdefault("globals", []).append(f"{_field(*place)} = {number!s}")
        else:
            keys, table = iter(atom.args), place[0].table
            row = terms.bundle(table, keys) if table in world.views else next(keys)
            if example.value(example.claims.before.live(row)) is TRUE:
                found.setdefault(_name(example, row), []).append(f"{_field(*place)} = {number!s}")
    for owner, values in sorted(found.items()):
        yield f"  with {owner}: {', '.join(values)}"
