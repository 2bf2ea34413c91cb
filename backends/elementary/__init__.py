"""Elementary functions as straight-line polynomial code, for any back end with an `Emitter`.

They have C99's special values and the same error bounds whether or not the target fuses
multiply-adds: 2 ulp, or 4 for `tan`, `pow` and the hyperbolic functions.

`fmod` and the reduction of huge angles need branches, so each back end supplies its own.
"""

from __future__ import annotations

from collections.abc import Callable

from relalg.backends.elementary import arcs, exponential, logarithm, power, trigonometric
from relalg.backends.elementary.values import Bits, FloatValue

FUNCTIONS: dict[str, Callable[..., FloatValue]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asin": arcs.asin,
    "acos": arcs.acos,
    "atan": arcs.atan,
    "atan2": arcs.atan2,
    "pow": power.power,
    "cbrt": power.cbrt,
    "hypot": power.hypot,
}

# These take x, and then n and r such that |x| = n pi/2 + r.
OF_REDUCED_ANGLES: dict[str, Callable[[FloatValue, Bits, FloatValue], FloatValue]] = {
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
}
