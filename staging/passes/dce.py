"""Dead code elimination (DCE): drops unused values, unread variables and empty branches."""

from __future__ import annotations

import dataclasses

from relalg.staging import ir
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.passes.pipeline import ir_pass


@ir_pass
def eliminate_dead_code(program: ir.Program) -> ir.Program:
    return dataclasses.replace(program, body=without_dead_code(program.body))
