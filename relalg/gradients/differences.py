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
_CONFIRMATIONS = 12  # more steps, around one at which the gradient seems wrong
_RESOLUTION = 0.05  # the largest share of a slope by which it may be wrong, and pass in silence
_COARSE = 1e-10  # a precision, which may hide even the largest step


class _Sample(NamedTuple):
    """Slopes along one direction, at one step."""

    step: float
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
            sample = functools.partial(_sample, at, middle, start, slope, epsilon)
            are_resolved = [
                _judge(what, functools.partial(sample, way), epsilon)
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


def _sample(
    loss_at: Callable[[Slots], float],
    middle: float,
    start: Slots,
    slope: Slots,
    epsilon: float,
    way: Slots,
    step: float,
) -> _Sample:
    up, down = (
        [(x + by * y).astype(x.dtype) for x, y in zip(start, way, strict=True)]
        for by in (step, -step)
    )
    moves = (
        np.subtract(a, b, dtype=float, where=a != b, out=np.zeros(a.shape))
        for a, b in zip(up, down, strict=True)
    )
    predicted = sum(float(np.vdot(x, y)) for x, y in zip(moves, slope, strict=True)) / (2 * step)
    above, below = loss_at(up), loss_at(down)
    one_sided = max(abs(above - middle), abs(below - middle)) / step
    rounding = epsilon * max(abs(above), abs(below)) / step
    return _Sample(step, predicted, (above - below) / (2 * step) - predicted, one_sided, rounding)


def _samples(sample_at: Callable[[float], _Sample], epsilon: float) -> Iterator[_Sample]:
    """From the largest step down. Each error is estimated from the samples on either side."""
    taken: list[_Sample] = []
    step = _LARGEST
    while step > epsilon ** (3 / 4):
        taken.append(sample_at(step))
        if len(taken) > 2 and all(math.isfinite(x.miss) for x in taken[-3:]):
            larger, sample, smaller = taken[-3:]
            spread = max(abs(sample.miss - larger.miss) / _RATIO, abs(sample.miss - smaller.miss))
            yield sample._replace(error=sample.error + spread)
        step /= _RATIO


def _judge(what: str, sample_at: Callable[[float], _Sample], epsilon: float) -> bool:
    """Raise if the best difference disagrees. Otherwise say whether it was good enough to tell."""
    tolerance, taken = 4 * math.sqrt(epsilon), list[_Sample]()
    for sample in _samples(sample_at, epsilon):
        if abs(sample.miss) + sample.error <= tolerance * abs(sample.predicted):
            return True
        taken.append(sample)
    # A step that should move the loss and does not may have been rounded away inside the run.
    candidates = [x for x in taken if x.one_sided or not x.predicted]
    candidates = candidates or (taken if epsilon < _COARSE else [])

    def disagrees(x: _Sample) -> bool:
        return abs(x.miss) > _MARGIN * x.error + tolerance * max(abs(x.predicted), x.one_sided)

    if not candidates:
        return False
    best = min(candidates, key=lambda x: x.error)
    if disagrees(best):  # the least of several estimates may be small by chance
        others = [sample_at(best.step * x).miss for x in np.geomspace(1 / 2, 2, _CONFIRMATIONS)]
        best = best._replace(error=max(best.error, float(np.ptp(others))))
    if disagrees(best):
        raise VerificationError(
            f"{what} disagrees with finite differences. Along a random direction it gives "
            f"{best.predicted:.8g}, and they give {best.predicted + best.miss:.8g} "
            f"± {best.error:.1g}\n{here().quote()}\nLook for a stopped gradient, a wrong rule, or "
            "a branch or a kink at these very values"
        )
    size = max(abs(best.predicted), best.one_sided)
    return _MARGIN * best.error <= _RESOLUTION * size or not size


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
