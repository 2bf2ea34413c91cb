"""Compares a gradient with central differences along random directions.

No one step suits every program, least of all in Float32. So the step is made ever smaller, and
neighbouring differences tell how far each can be trusted.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.gradients.rules import Data, Derivation, HostState
from relalg.gradients.tape import Tape
from relalg.graphs.runner import Runner
from relalg.runtime.context import Context
from relalg.runtime.steps import Step
from relalg.staging.errors import KernelError, VerificationError
from relalg.staging.ir.types import Register, Scalar
from relalg.staging.source import here, user_depth
from relalg.typed.words import as_type

Slots = list[NDArray[Any]]
_LARGEST, _RATIO = 1 / 8, 4  # of steps, as shares of the values' sizes
_MARGIN = 4  # times an estimated error


class _Sample(NamedTuple):
    """Slopes along one direction, at one step."""

    predicted: float
    miss: float  # the central difference, less `predicted`
    one_sided: float  # the larger one, in size
    error: float  # of the central difference


def compare(
    derivation: Derivation, tape: Tape, seed: Step, loss: Register, inputs: Sequence[Data]
) -> None:
    context, targets = derivation.context, derivation.ordered(tape.changes | {loss, *inputs})
    data = [x for x in targets if not isinstance(x, HostState)]
    restorers = [x.save() for x in targets if isinstance(x, HostState)]
    restorers.append(context.executor.backup([*data, *map(derivation.shadow, inputs)], []))
    is_single = any(Scalar.F32 in x.slots for x in data)
    epsilon = max(float(np.finfo(np.float32 if is_single else np.float64).eps), derivation.noise)
    forward, backward = tape.halves(again=True)
    plain, random = Runner(context, tape.plain()), np.random.default_rng(0)

    def restore() -> None:
        for restorer in restorers:
            restorer()

    def loss_at(target: Data, values: Slots) -> float:
        restore()
        _load(context, target, values)
        try:
            plain.run([])
            return float(_read(context, loss)[0][0])
        except KernelError:  # the step has left the program's domain
            return math.nan

    try:
        starts = [_read(context, x) for x in inputs]
        Runner(context, [seed, *forward, *backward]).run([])
        middle = float(_read(context, loss)[0][0])
        for restorer in restorers[:-1]:  # an input's cells may have changed
            restorer()
        slopes = [_read(context, derivation.shadow(x)) for x in inputs]
        for target, start, slope in zip(inputs, starts, slopes, strict=True):
            what = f"the derivative of {loss} by {target}"
            if not (math.isfinite(middle) and all(np.isfinite(x).all() for x in slope)):
                raise VerificationError(f"{loss}, or {what}, is not finite\n{here().quote()}")
            at = functools.partial(loss_at, target)
            are_resolved = [
                _judge(what, _samples(at, middle, start, slope, way, epsilon), epsilon)
                for way in _directions(random, start, slope)
            ]
            if not any(are_resolved):
                warnings.warn(
                    f"finite differences are too noisy to check {what}. Try Float64, or a "
                    "shorter run",
                    stacklevel=user_depth(),
                )
    finally:
        restore()


def _directions(random: np.random.Generator, start: Slots, slope: Slots) -> Iterator[Slots]:
    """One on which no terms cancel, and one that is blind to what the gradient claims."""
    sizes = [float(np.abs(x[np.isfinite(x)]).sum(dtype=float)) / max(x.size, 1) or 1 for x in start]
    scales = [size * random.uniform(0.5, 1, x.shape) for size, x in zip(sizes, start, strict=True)]
    yield [np.copysign(scale, x) for scale, x in zip(scales, slope, strict=True)]
    if sum(x.size for x in start) > 1:
        yield [scale * random.choice([-1, 1], scale.shape) for scale in scales]


def _samples(
    loss_at: Callable[[Slots], float],
    middle: float,
    start: Slots,
    slope: Slots,
    way: Slots,
    epsilon: float,
) -> Iterator[_Sample]:
    """From the largest step down. Each error is estimated from the samples on either side."""
    taken: list[_Sample] = []
    step = _LARGEST
    while step > epsilon ** (3 / 4):
        up, down = (
            [(x + by * y).astype(x.dtype) for x, y in zip(start, way, strict=True)]
            for by in (step, -step)
        )
        moves = (
            np.subtract(a, b, dtype=float, where=a != b, out=np.zeros(a.shape))
            for a, b in zip(up, down, strict=True)
        )
        predicted = sum(float(np.vdot(x, y)) for x, y in zip(moves, slope, strict=True)) / (
            2 * step
        )
        above, below = loss_at(up), loss_at(down)
        one_sided = max(abs(above - middle), abs(below - middle)) / step
        rounding = epsilon * max(abs(above), abs(below)) / step
        taken.append(
            _Sample(predicted, (above - below) / (2 * step) - predicted, one_sided, rounding)
        )
        if len(taken) > 2 and all(math.isfinite(x.miss) for x in taken[-3:]):
            larger, sample, smaller = taken[-3:]
            spread = max(abs(sample.miss - larger.miss) / _RATIO, abs(sample.miss - smaller.miss))
            yield sample._replace(error=sample.error + spread)
        step /= _RATIO


def _judge(what: str, samples: Iterator[_Sample], epsilon: float) -> bool:
    """Raise if the best difference disagrees. Otherwise say whether it was good enough to tell."""
    best, tolerance = None, 4 * math.sqrt(epsilon)
    for sample in samples:
        if abs(sample.miss) + sample.error <= tolerance * abs(sample.predicted):
            return True
        best = sample if best is None or sample.error < best.error else best
    if best is None:
        return False
    if abs(best.miss) > _MARGIN * best.error + tolerance * abs(best.predicted):
        raise VerificationError(
            f"{what} disagrees with finite differences. Along a random direction it gives "
            f"{best.predicted:.8g}, and they give {best.predicted + best.miss:.8g} "
            f"± {best.error:.1g}\n{here().quote()}\nLook for a stopped gradient, a wrong rule, or "
            "a branch or a kink at these very values"
        )
    return _MARGIN * best.error <= max(abs(best.predicted), best.one_sided) / 4 or not (
        best.predicted or best.one_sided
    )


def _read(context: Context, target: Data) -> Slots:
    context.device.check()
    if isinstance(target, Register):
        words = context.storage.register(target).read().view(np.uint64)
        return [as_type(words[i : i + 1], x.dtype).copy() for i, x in enumerate(target.slots)]
    ids = np.arange(context.storage.rows(target.table).count)
    return context.executor.read_part(target, lambda: ids)


def _load(context: Context, target: Data, values: Slots) -> None:
    if isinstance(target, Register):
        words = b"".join(x.tobytes().ljust(8, b"\0") for x in values)
        context.executor.load_global(target, lambda: np.frombuffer(words, np.uint64))
    else:
        context.executor.load_part(target, lambda: (np.arange(len(values[0])), values))
