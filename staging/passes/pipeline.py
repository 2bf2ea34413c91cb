"""Declares passes, and verifies the programs that go into and come out of them.

It verifies only while the environment variable `RELALG_VERIFY_IR` is 1, as it is in the tests.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.printer import show
from relalg.staging.ir.shaders import Shader
from relalg.staging.ir.verifier import verify, verify_runnable

_P = ParamSpec("_P")
_R = TypeVar("_R", bound=ir.Program | None)
# Programs never change, so one that goes from pass to pass is verified once.
_verified = weakref.WeakKeyDictionary[ir.Program | Shader, set[object]]()


class PipelineError(AssertionError):
    """A program is ill formed through a fault of the library's."""


def ir_pass(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Declares a function that makes a program out of others, or gives None if it cannot."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not is_verifying():
            return function(*args, **kwargs)
        for given in (*args, *kwargs.values()):
            if isinstance(given, ir.Program):
                _check(verify, given, f"before {function.__qualname__}")
        result = function(*args, **kwargs)
        if result is not None:
            _check(verify, result, f"after {function.__qualname__}")
        return result

    return run


def check_runnable(program: ir.Program | Shader) -> None:
    """Verify a program for a device.

    Every back end calls this on the programs that it is given, and the shaders that it makes.
    """
    if is_verifying():
        _check(verify_runnable, program, "on its way to a device")


def is_verifying() -> bool:
    return os.environ.get("RELALG_VERIFY_IR") == "1"


def _check(verifier: Callable[[Any], None], program: ir.Program | Shader, when: str) -> None:
    passed = _verified.setdefault(program, set())
    if verifier not in passed:
        try:
            verifier(program)
        except (AssertionError, StagingError) as fault:
            text = f"{program.name} is ill formed {when}: {fault}\n{show(program)}"
            raise PipelineError(text) from None
        passed.add(verifier)
