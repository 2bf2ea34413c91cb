"""Runs the springs demo, and reports how it goes."""

from __future__ import annotations

import time
from typing import Any, Protocol

from relalg.domains.tetmesh import TetMesh

_REPORTS = 10


class Stepper(Protocol):
    """A mesh of springs that moves in steps of `dt`."""

    @property
    def mesh(self) -> TetMesh[Any, Any, Any]: ...
    @property
    def dt(self) -> float: ...
    def step(self) -> None: ...
    def energy(self) -> tuple[float, float]: ...


def run(body: Stepper, steps: int) -> list[tuple[int, float, float]]:
    """Take `steps` steps, with a line for each tenth. Speeds count the steps alone.

    Return each line's step, kinetic energy and potential energy.
    """
    mesh = body.mesh
    springs = len(mesh.edges) // 2
    print(f"mesh: {len(mesh.vertices):,} vertices, {springs:,} springs, {len(mesh.tets):,} tets")
    print(f"time step: {body.dt:.4g}\n")
    print(
        f"{'step':>10} {'done':>5} {'kinetic':>12} {'potential':>12} {'total':>12} {'steps/s':>10}"
    )
    done, seconds, totals, history = 0, 0.0, [], []
    for goal in sorted({steps * i // _REPORTS for i in range(_REPORTS + 1)}):
        start = time.perf_counter()
        for _ in range(goal - done):
            body.step()
        elapsed = max(time.perf_counter() - start, 1e-9)
        speed = f"{(goal - done) / elapsed:,.1f}" if goal else ""
        done, seconds = goal, seconds + elapsed
        kinetic, potential = body.energy()
        totals.append(kinetic + potential)
        history.append((done, kinetic, potential))
        energies = f"{kinetic:12.5e} {potential:12.5e} {totals[-1]:12.5e}"
        line = f"{done:10,} {done / steps if steps else 1:5.0%} {energies} {speed:>10}"
        print(line.rstrip(), flush=True)
    if steps:
        drift = totals[-1] / totals[0] - 1 if totals[0] else 0.0
        print(
            f"\n{steps:,} steps in {seconds:.3g} s: {steps / seconds:,.1f} steps/s, "
            f"{steps * springs / seconds / 1e6:,.2f} million springs/s. "
            f"Total energy changed by {drift:+.2%}."
        )
    return history
