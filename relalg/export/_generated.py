"""Writes generated.h, from which the C runtime takes all that it shares with Python.

That is thresholds, enumerations, the layouts of records, error messages, and the routines of
backends/cpu/runtime/routines.py. The header is the same for every module, and users never see it.
"""

from __future__ import annotations

import string
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum

from relalg.backends import grid, memory
from relalg.backends.cpu import diagnostics, schedule
from relalg.backends.cpu.inner_loops import hubs
from relalg.backends.cpu.reductions import accumulators
from relalg.backends.cpu.runtime import (
    balance,
    launch,
    pool_ir,
    pool_records,
    routines,
    scatter_strategy,
    strips,
    tiling,
    wavefront,
)
from relalg.backends.needs import Word
from relalg.constraints.schema import Schema
from relalg.edits import edit_phase, metadata
from relalg.export import _initialisers, _joins, _tasks
from relalg.export._spelling import literal, scalar
from relalg.export._statuses import Status
from relalg.joins import emit, filtering, pairs, programs, session, traversal
from relalg.primitives import grouping, sorting
from relalg.spatial import cells, grids, hilbert, log, trees
from relalg.staging import messages
from relalg.staging.ir import types
from relalg.staging.ir.types import Column, stored_as
from relalg.staging.ir.unit import UNIT
from relalg.storage import locality, resizing, sliced_ell, tables
from relalg.typed import grids as typed_grids

ROUTINE_PREFIX = "ra_"

# Each row is a module, a prefix that keeps its names apart from the others' in C, and the names.
_CONSTANTS = (
    (memory, "", "BLOCK PLANAR PLANE_STAGGER"),
    (memory, "BUFFER_", "LEAD TRAIL ALIGNMENT PAGE MAPPED HEADROOM STAGGER STAGGERED_ABOVE"),
    (grid, "", "SHORT_LINE"),
    (types, "", "NO_ROW"),
    (tables, "", "MAX_POSITIONS"),
    (typed_grids, "", "MAX_EXTENT"),
    (_initialisers, "", "NONE"),
    (_tasks, "", "ROW_LETTER"),
    (pool_records, "POOL_", "MAX_THREADS"),
    (pool_ir, "POOL_", "STACK_BYTES WORKER_SPIN_NS PAUSES_PER_ROUND"),
    (balance, "BALANCE_", "USUAL_TURNS TOLERANCE HUB_SHARES LEAST_HUB ROUNDS"),
    (launch, "", "MERGE_GRAIN"),
    (schedule, "", "LONGEST_RUN RUNS_PER_PART"),
    (accumulators, "SCATTER_", "DIRTY_ROWS DIRTY_READ SPARSE"),
    (scatter_strategy, "SCATTER_", "SMALL MOST_SMALL_COPIES ALL_COPIES"),
    (tiling, "TILING_", "CHUNK_BYTES NEAR_CACHE FAR_CACHE LEAST_NEAR_DEPTH LARGE_GRID DEEPEST"),
    (tiling, "TILING_", "FEW_THREADS COLUMN_POSITIONS STRIP_DEPTH COVER"),
    (strips, "STRIPS_", "LEAST_WIDTH LINES_PER_REACH FORCED"),
    (locality, "LOCALITY_", "FAR FAR_FACTOR FAR_POWER"),
    (memory, "", "TAILED_WORDS MOST_COPIES"),
    (sliced_ell, "SLICING_", "WINDOW WIDE_WINDOW TOLERABLE_PADDING WIDENING_PADDING TAILS_PAY"),
    (resizing, "RESIZING_", "LEAST_GROWTH HOLES MOST_SLACK"),
    (grouping, "GROUPING_", "MARGIN BUCKETS ROW MOST_CHUNKS"),
    (sorting, "SORTING_", "TILE"),
    (log, "LOG_", "LONGEST LEAST_ROOM MOST_SLACK HEADROOM MEMORY_SHARE DEFAULT_MEMORY"),
    (cells, "", "MOST_AXES MOST_CELLS SLOTS_PER_AXIS"),
    (grids, "GRID_", "MARGIN MOST_FOR_CORNERS SPREAD ENTRY_BYTES"),
    (grids, "GRID_", "BINS_PER_ENTRY SPARE_BINS MOST_BIN_BITS"),
    (trees, "TREE_", "SAMPLES MOST_BIN_BITS WEAR_FACTOR WEAR_SLACK"),
    (hilbert, "HILBERT_", "WORD OUTLIERS FILL LEAST_SCALE MOST_SCALE"),
    (session, "", "PAIRS_PER_QUERY"),
    (filtering, "FILTER_", "SAMPLE_BITS"),
    (traversal, "SCAN_", "TILE"),
    (programs, "MERGE_", "FOUND"),
    (_joins, "", "MOST_LINES"),
    (metadata, "EDIT_", "UNLINKED PAGE"),
    (edit_phase, "EDIT_", "FIRST_ROOM MOST_ROOM ROOM_GROWTH"),
)


def header() -> str:
    parts = (*_constants(), *_enumerations(), *_records(), *_routines(), *_messages())
    return "\n".join(["#pragma once", "#include <stdint.h>", *parts, ""])


def _constants() -> Iterator[str]:
    """None is a macro, which could replace one of the user's names."""
    for module, prefix, names in _CONSTANTS:
        for name in names.split():
            value = getattr(module, name)
            if isinstance(value, int) and abs(value) < 2**31:
                yield f"enum {{ {prefix}{name} = {value} }};"
            else:
                kind = "int64_t" if isinstance(value, int) else "double"
                yield f"static const {kind} {prefix}{name} = {value!r};"


def _enumerations() -> Iterator[str]:
    every: dict[str, type[Enum]] = {
        "": Status,
        "W_": Word,
        "HUB_": hubs.HubWord,
        "INDEX_": memory.IndexArray,
        "FORM_": memory.SliceForm,
        "OWN_": _tasks.RuntimeWord,
        "WINDOW_": accumulators.ScatterWindow,
        "PHASE_": pairs.Phase,
        "STOP_": metadata.StopReason,
        "FOUND_": grouping.FoundSlot,
        "SEEN_": cells.SeenSlot,
        "WEAR_": trees.WearSlot,
        "MADE_": emit.MadeSlot,
    }
    for prefix, members in every.items():
        yield f"enum {{ {', '.join(f'{prefix}{x.name} = {x.value}' for x in members)} }};"
    yield f"enum {{ WINDOW_WORDS = {len(accumulators.ScatterWindow)} }};"


def _struct(name: str, members: Iterable[str]) -> str:
    return f"typedef struct {{ {' '.join(f'{member};' for member in members)} }} {name};"


def _words(kind: str, words: Iterable[Enum]) -> list[str]:
    return [f"{kind} {word.name.lower()}" for word in sorted(words, key=lambda word: word.value)]


def _items(column: Column, slots: Mapping[str, int]) -> list[str]:
    """The members of an item of a scratch array, given the number of each."""
    names = {slot: name for name, slot in slots.items()}
    return [f"{scalar(stored_as(kind).dtype)} {names[i]}" for i, kind in enumerate(column.slots)]


def _records() -> Iterator[str]:
    m, arrays = metadata, metadata.Metadata(Schema((), (), (), ()), (UNIT,), ())
    record = {"stable_id": m.STABLE_ID, "mark": m.MARK, "rooted": m.ROOTED}
    counters = {"top": m.TOP, "next_stable_id": m.NEXT_STABLE_ID, "edits": m.EDITS}
    yield _struct("record", _items(arrays.records(UNIT), record))
    yield _struct("counters", _items(arrays.counters(UNIT), counters))
    yield _struct("work", _items(m.WORK, {"position": m.POSITION, "stable_id": m.WORK_STABLE_ID}))
    yield _struct("state", _items(m.STATE, {word.name.lower(): word for word in m.ControlWord}))
    yield _struct("run", _words("uint32_t", schedule.RunWord))
    yield _struct("diagnostic", [*_words("int64_t", diagnostics.RecordWord), "char values[]"])


def _routines() -> Iterator[str]:
    arrays = (f"const void *{name}" for name in routines.ARRAYS)
    yield _struct("routine_words", [*arrays, *(f"int64_t {name}" for name in routines.NUMBERS)])
    yield _struct("key_words", (f"int64_t {name}" for name in routines.SLOT_WORDS))
    yield _struct("tile_words", _words("int64_t", wavefront.TileWord))
    for name in routines.ROUTINES:
        yield f"int64_t {ROUTINE_PREFIX}{name}(const routine_words *);"


def _messages() -> Iterator[str]:
    """For each message, a struct of its fields and a function. See FAIL in runtime/runtime.h."""
    yield "int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));"
    for name in filter(str.isupper, vars(messages)):
        text, members, values = "", list[str](), ""
        for before, field, spec, _ in string.Formatter().parse(getattr(messages, name)):
            text += before.replace("%", "%%")
            if field:
                kind, conversion = _conversion(spec)
                text, values = text + conversion, f"{values}, given.{field}"
                members.append(f"{kind} {field}")
        yield _struct(f"{name}_fields", members)
        yield f"static inline int fail_{name}(int status, {name}_fields given) {{"
        yield f"    return fail(status, {literal(text)}{values});\n}}"


def _conversion(spec: str | None) -> tuple[str, str]:
    """The C type of a field with this format spec, and how `printf` shows it."""
    if not spec:
        return "const char *", "%s"
    return ("long long", "%lld") if spec in ("d", ",") else ("double", f"%{spec}")
