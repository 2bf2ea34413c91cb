"""LULESH's ideal gas, with a ratio of specific heats of 5/3, and its artificial viscosity."""

from relalg import Float64, clamp, maximum, minimum, sqrt

TINY = 1e-36  # keeps divisors from zero
CUTOFF = 1e-7
LEAST_ENERGY = -1e15


def cut(z: Float64, below: float = CUTOFF) -> Float64:
    return Float64(0) if abs(z) < below else z


def limiter(before: Float64, here: Float64, after: Float64) -> Float64:
    """From three velocity gradients in a row: 1 where the flow is smooth, and 0 at a shock."""
    scale = 1 / (here + TINY)
    back, ahead = before * scale, after * scale
    return clamp(minimum((back + ahead) / 2, 2 * minimum(back, ahead)), 0, 1)


def update(
    energy: Float64,
    stress: Float64,
    volume: Float64,
    change: Float64,
    linear: Float64,
    quadratic: Float64,
) -> tuple[Float64, Float64, Float64, Float64]:
    """The energy, pressure, viscosity and sound speed after a `change` that ends at `volume`.

    `stress` is pressure plus viscosity before it. The work is integrated in three stages.
    """

    def state(e: Float64, v: Float64) -> tuple[Float64, Float64, Float64]:
        p = maximum(cut(2 / 3 * e / v), 0)
        square = 2 / 3 * (e + v * p)
        c = Float64(0.3333333e-18) if square <= 0.1111111e-36 else sqrt(square)
        return p, Float64(0) if change > 0 else c * linear + quadratic, c

    energy = maximum(energy - change * stress / 2, LEAST_ENERGY)
    p, q, _ = state(energy, volume - change / 2)
    halfway = p + q
    energy = maximum(cut(energy + change * (3 * stress - 4 * halfway) / 2), LEAST_ENERGY)
    p, q, _ = state(energy, volume)
    energy = maximum(cut(energy - change * (7 * stress - 8 * halfway + p + q) / 6), LEAST_ENERGY)
    p, q, c = state(energy, volume)
    return energy, p, cut(q), c
