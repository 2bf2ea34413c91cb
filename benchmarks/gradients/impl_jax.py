"""JAX under jit. `recompute` keeps only each step's state, and `store` all that it computes."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from workloads import STEPS

jax.config.update("jax_platforms", "cpu")
VARIANTS = dict.fromkeys(("springs", "wave"), ("store", "recompute"))


def _compile(loss, *arrays):
    arrays = [jnp.asarray(a) for a in arrays]
    forward, both = jax.jit(loss), jax.jit(jax.value_and_grad(loss))
    return lambda: float(forward(*arrays)), lambda: jax.device_get(both(*arrays)[1])


def _march(step, state, variant):
    step = jax.checkpoint(step, prevent_cse=False) if variant == "recompute" else step
    return jax.lax.scan(lambda s, _: (step(*s), None), state, length=STEPS)[0]


def energy(d):
    # By components, between barriers, it is several times as fast as by matrices.
    def loss(pos, tets, inverse, volume):
        x = barrier([[p[corner] for p in pos.T] for corner in tets])
        a, b, c = barrier(
            [
                [sum((x[k + 1][i] - x[0][i]) * inverse[k, j] for k in range(3)) for i in range(3)]
                for j in range(3)
            ]
        )
        det = sum(a[i] * (b[i - 2] * c[i - 1] - b[i - 1] * c[i - 2]) for i in range(3))
        squares, det = barrier((sum(v * v for v in a + b + c), det))
        return volume @ (
            d["mu"] / 2 * (squares - 3) - d["mu"] * jnp.log(det) + d["lam"] / 2 * jnp.log(det) ** 2
        )

    return _compile(loss, d["pos"], d["tets"].T, d["inverse"].transpose(1, 2, 0), d["volume"])


def springs(d, variant):
    def loss(rest, pos, tail, head, target):
        def step(x, v):
            side = barrier([p[head] - p[tail] for p in x])
            pull = barrier(d["k"] * (1 - rest * jax.lax.rsqrt(sum(c * c for c in side))))
            v = [
                d["damping"] * w
                + d["dt"] * jnp.zeros_like(w).at[tail].add(pull * c).at[head].add(-pull * c)
                for w, c in zip(v, side, strict=True)
            ]
            return [p + d["dt"] * w for p, w in zip(x, v, strict=True)], v

        return (
            (jnp.stack(_march(step, (list(pos.T), list(0 * pos.T)), variant)[0], 1) - target) ** 2
        ).sum() / 2

    return _compile(loss, d["rest"], d["pos"], *d["edges"].T, d["target"])


def wave(d, variant):
    def loss(speed, start, target):
        weight, start = (d["dt"] * speed[1:-1, 1:-1]) ** 2, start[1:-1, 1:-1]

        def step(before, u):
            p = jnp.pad(u, 1)
            return u, 2 * u - before + weight * (
                p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u
            )

        return ((jnp.pad(_march(step, (start, start), variant)[1], 1) - target) ** 2).sum() / 2

    return _compile(loss, d["speed"], d["u"], d["target"])
