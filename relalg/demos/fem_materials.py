"""Hyperelastic materials, as plain Python classes that kernels call.

`f` is the deformation gradient. `stress` is the first Piola-Kirchhoff stress, and `change` is its
derivative in the direction `df`. Both materials are Hooke's law at small strains.
"""

from abc import ABC, abstractmethod

from relalg import Mat3d, det, inv, log, trace


class Material(ABC):
    def __init__(self, young: float, poisson: float) -> None:
        self.mu = young / (2 * (1 + poisson))
        self.lam = young * poisson / ((1 + poisson) * (1 - 2 * poisson))

    @abstractmethod
    def stress(self, f: Mat3d) -> Mat3d: ...

    @abstractmethod
    def change(self, f: Mat3d, df: Mat3d) -> Mat3d: ...


class StVenantKirchhoff(Material):
    """The energy density is mu |E|² + lam/2 tr(E)², with Green's strain E = (FᵀF - I)/2."""

    def _hooke(self, strain: Mat3d) -> Mat3d:
        return 2 * self.mu * strain + self.lam * trace(strain) * Mat3d.identity()

    def stress(self, f: Mat3d) -> Mat3d:
        return f @ self._hooke(0.5 * (f.T @ f - Mat3d.identity()))

    def change(self, f: Mat3d, df: Mat3d) -> Mat3d:
        strain, more = 0.5 * (f.T @ f - Mat3d.identity()), 0.5 * (df.T @ f + f.T @ df)
        return df @ self._hooke(strain) + f @ self._hooke(more)


class NeoHookean(Material):
    """The energy density is mu/2 (|F|² - 3) - mu log(J) + lam/2 log(J)², with J = det(F)."""

    def stress(self, f: Mat3d) -> Mat3d:
        return self.mu * f + (self.lam * log(det(f)) - self.mu) * inv(f).T

    def change(self, f: Mat3d, df: Mat3d) -> Mat3d:
        g = inv(f).T
        turn = (self.mu - self.lam * log(det(f))) * (g @ df.T @ g)
        return self.mu * df + turn + self.lam * trace(g.T @ df) * g


MATERIALS: dict[str, type[Material]] = {"stvk": StVenantKirchhoff, "neo-hookean": NeoHookean}
