"""Writes the report of `Join.explain`: how a join finds and runs its pairs, in the user's names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from relalg.backends.commands import Task
from relalg.backends.device import SlowPath
from relalg.joins import filtering
from relalg.joins.body import JoinBody
from relalg.joins.loop_nests import later_entries
from relalg.joins.pairs import acts_either_way
from relalg.joins.session import Session
from relalg.joins.traversal import NestLaunch
from relalg.kernels.explain import check_code, laid_out, order_of, slow_lines
from relalg.runtime.launch import positions
from relalg.spatial import history, ordering
from relalg.spatial.grids import HashGrid
from relalg.spatial.index_state import IndexState
from relalg.staging import ir
from relalg.staging.analysis.effects import Access
from relalg.staging.ir.dialects import Wins
from relalg.staging.ir.printer import show
from relalg.staging.source import NOWHERE

_MANY_PAIRS = 10**8
_SIDES = "left", "right"
_LISTED = "so the pairs are listed and sorted. A join that only reduces needs no list"
_TWICE = "so one search finds the least value and another its pair"
_ASYMMETRIC = "the body is not seen to treat its rows alike, so each pair is first put in order"
_NOT_MIRRORED = (
    "the indexes are not seen to mirror each other, so each pair is found from both ends and run "
    "from one. Use one index twice, or a cell and the range from one below it to one above"
)


def explain(
    session: Session,
    numbers: Sequence[Any],
    states: Sequence[IndexState],
    may_build: Sequence[bool],
    code: str | None,
) -> str:
    body, context, device = session.body, session.context, session.context.device
    check_code(device, code)
    with history.unchanged(members.rows for members in session.members):
        launches = session.plan(states, may_build)
    makers = [session.maker(each, positions(numbers)) for each in launches]
    tasks = [
        Task.bare(x.program(m, body), x.queries) for x, m in zip(launches, makers, strict=True)
    ]
    if body.is_listed:
        tasks.append(Task.bare(session.list_program(), 1))
    elif launches:
        tasks += (Task.bare(session.winners_program(x), 1) for x in body.argmins)
    if code is not None:
        texts = (
            show(x.program) if code == "ir" else device.code(x, session.space, code) for x in tasks
        )
        return "\n\n".join(texts)
    effects = [part.effects for part in body.parts]
    accesses = (_as_shared(access) for each in effects for access in each.accesses)
    sites = (f"{site.table}: {site.verb}s its rows" for site in body.sites)
    details = device.explain(tasks[0], session.space) if launches else {}
    found = (path for task in tasks for path in device.slow_paths(task, session.space))
    topics = {
        "effects": list(dict.fromkeys([*accesses, *sites])),
        "indexes": list(_indexes(states, launches)),
        "search": list(_search(session, launches)),
        "pairs": list(_pairs(body, launches, filtering.act_on_hits in makers)),
        "order": [f"{t}: {order_of(context, t)}" for t in dict.fromkeys(body.tables)],
        **{topic: [text] for topic, text in details.items() if topic not in ("threads", "scatter")},
        "slow": slow_lines(
            [
                *(SlowPath(*path) for path in body.staged.slow),
                *_slow_paths(session, states, launches),
                *found,
            ]
        ),
    }
    left, right = (f"{x.count:,} rows of {x.rows.table}" for x in session.members)
    sets = f"{left} and themselves" if session.is_self else f"{left} and {right}"
    return laid_out(f"{body.name} over {sets}, on {device.name}", topics)


def _as_shared(access: Access) -> str:
    """Describe an access. Neither row is a pair's own, so "on another row" would mislead."""
    return f"{access.target}: {dataclasses.replace(access, own=True)}"


def _indexes(states: Sequence[IndexState], launches: Sequence[NestLaunch]) -> Iterator[str]:
    if not states:
        yield "none"
    for role, state in enumerate(states):
        is_built = any(x.nest.name == "an index" and x.nest.other.role == role for x in launches)
        yield f"{_SIDES[role]}: {state.staged.name}, {state.summary() if is_built else 'not built'}"


def _search(session: Session, launches: Sequence[NestLaunch]) -> Iterator[str]:
    if not launches:
        yield "none, since no pair can meet"
    for nest, _, _ in launches:
        own, other = (_SIDES[side.role] for side in (nest.query, nest.other))
        if nest.name == "a scan":
            rows = (
                "the rows from its own on" if nest.walk is later_entries else f"every {other} row"
            )
            yield f"each {own} row meets {rows}" + ", a tile at a time" * nest.is_tiled
        elif nest.name == "an index":
            order = ", in an index's order" * (nest.order is not None)
            half = "; each pair is met from one end" * nest.is_half
            half += "; each pair is met from both ends" * nest.is_mutual
            yield f"the {own} rows search the {other} index{order}{half}"
        else:
            yield f"the {own} rows meet each {other} row that its index cannot hold"


def _pairs(body: JoinBody, launches: Sequence[NestLaunch], is_filtered: bool) -> Iterator[str]:
    if body.is_listed:
        yield "listed and sorted, and then run"
        return
    if is_filtered:
        yield "filtered by the body's tests, which few pass, and run a full vector at a time"
        return
    for nest, _, _ in launches[:1]:
        yield "run as they are found"
        changed = {0, 1} if body.changed_roles and nest.is_half else body.changed_roles
        if nest.query.role in changed:
            yield "what a searching row gets is held in registers"
        if nest.other.role in changed and not nest.is_mutual:
            how = "summed over neighbouring searches" if nest.form == "planes" else "scattered"
            yield f"what a found row gets is {how}"
        if body.argmins:
            yield f"argmins take {'one search' if nest.holds_argmins(body) else 'two searches'}"


def _slow_paths(
    session: Session, states: Sequence[IndexState], launches: Sequence[NestLaunch]
) -> Iterator[SlowPath]:
    body, (left, right) = session.body, (members.count for members in session.members)
    pairs = left * (left + 1) // 2 if session.is_self else left * right
    if not states and pairs > _MANY_PAIRS and min(left, right) > 1000:
        advice = "If only near rows interact, give it indexes with `using`"
        yield SlowPath(NOWHERE, f"with no index, all {pairs:,} pairs are tried. {advice}")
    for state in dict.fromkeys(states if launches else ()):
        yield from (SlowPath(NOWHERE, reason) for reason in state.slow_paths())
        if isinstance(state, HashGrid) and not body.is_listed:
            yield from (SlowPath(NOWHERE, reason) for reason in ordering.slow_paths(state))
    for site in body.sites[:1]:
        yield SlowPath(site.position, f"{site.verb} gives its rows in order, {_LISTED}")
    for node in [x for x in body.nodes if isinstance(x, ir.Print) and not body.sites][:1]:
        yield SlowPath(node.position, f"print gives its lines in order, {_LISTED}")
    for nest, _, _ in launches[:1]:
        if nest.is_half and not _is_symmetric(session):
            yield SlowPath(NOWHERE, _ASYMMETRIC)
        elif session.is_self and states and not (nest.is_half or nest.is_mutual):
            yield SlowPath(NOWHERE, _NOT_MIRRORED)
        if not body.is_listed and not nest.holds_argmins(body):
            cause = "meets several tiles" if nest.is_tiled else "is found by other rows' searches"
            for wins in [x for x in body.nodes if isinstance(x, Wins)][:1]:
                yield SlowPath(wins.position, f"an argmin's row {cause}, {_TWICE}")


def _is_symmetric(session: Session) -> bool:
    body, sides = session.body, [members.side() for members in session.members]
    return acts_either_way(body, sides) if body.is_listed else body.is_symmetric
