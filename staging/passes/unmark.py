"""Removes the markers of derivatives, which change no value."""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.ir.markers import MARKERS
from relalg.staging.passes.substitute import substituted


def unmarked(body: ir.Block) -> ir.Block:
    return substituted(body, lambda _, x: x.args[0] if isinstance(x, MARKERS) else None, {})
