"""Emits what threads report to the host: failures, and the lines that they print.

A record is a unit of eight bytes that holds its site's number and the row's id, and then a unit for
each value.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from relalg.backends.gpu import status
from relalg.backends.gpu.frame import ShaderBuilder
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.shaders import STATUS, Address, FetchAdd
from relalg.staging.ir.types import Scalar, Table, stored_as

Site: TypeAlias = ir.Fail | ir.Require | ir.Print
Shown: TypeAlias = Sequence[Sequence[ir.Value]]  # each value, whole or in halves


class Sites(NamedTuple):
    """The nodes of a program that can fail or print, and what a message says of that program."""

    name: str
    kind: ir.ProgramKind
    table: Table
    nodes: tuple[Site, ...]

    @property
    def prints(self) -> bool:
        return any(isinstance(node, ir.Print) for node in self.nodes)


def shown(site: Site) -> tuple[ir.Value, ...]:
    return () if isinstance(site, ir.Require) else site.args


def logged_as(value: ir.Value) -> Scalar:
    kind = stored_as(value.type)
    return kind if kind.bits >= 32 else Scalar.I32


def log_failure(f: ShaderBuilder, site: int, row_id: ir.Value, values: Shown) -> None:
    """Log a failure.

    Only a row below all that failed before it writes, so the log has room for the lowest.
    """
    rank = f.op("add", row_id, Scalar.I32.lowest)
    lowest = f.emit(FetchAdd(Scalar.I32, status.word(status.LOWEST), "minimum", args=(rank,)))
    with f.when(f.op("lt", rank, lowest)):
        log = Address(STATUS, status.LOG_START)
        _append(f, status.FAILED, log, status.LOG_UNITS, site, row_id, values)


def log_line(f: ShaderBuilder, site: int, row_id: ir.Value, values: Shown) -> None:
    log = Address(f.binding(Word.PRINTS))
    _append(f, status.PRINTED, log, status.PRINT_UNITS, site, row_id, values)


def _append(
    f: ShaderBuilder,
    counter: int,
    log: Address,
    room: int,
    site: int,
    row_id: ir.Value,
    values: Shown,
) -> None:
    used, units = status.word(counter), 1 + len(values)
    with f.when(f.op("le", f.fetch(Scalar.I32, used), room)):  # so that the count cannot wrap
        start = f.emit(FetchAdd(Scalar.I32, used, "add", args=(f.const(units),)))
        with f.when(f.op("le", start, room - units)):
            words = [(0, f.op("add", f.number(Word.FIRST_SITE), site)), (4, row_id)]
            for i, parts in enumerate(values, 1):
                at = enumerate(parts, 2 * i)
                words += [(4 * word, f.cast(x, logged_as(x))) for word, x in at]
            for offset, value in words:
                f.put(Address(log.binding, log.offset + offset, (status.UNIT,)), start, value)
