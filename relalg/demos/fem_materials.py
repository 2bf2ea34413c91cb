"""Hyperelastic materials, as plain Python classes that kernels call.

`f` is the deformation gradient. A material states its energy density, and the rest is derived.
Both materials are Hooke's law at small strains.
"""

from abc import ABC, abstractmethod

from relalg import Float64, Mat3d, ddot, det, grad, jvp, log, trace


class Material(ABC):
    def __init__(self, young: float, poisson: float) -> None:
        self.mu = young / (2 * (1 + poisson))
        self.lam = young * poisson / ((1 + poisson) * (1 - 2 * poisson))

    @abstractmethod
    def energy(self, f: Mat3d) -> Float64: ...

    def stress(self, f: Mat3d) -> Mat3d:
        """The first Piola-Kirchhoff stress."""
        return grad(self.energy)(f)

    def change(self, f: Mat3d, df: Mat3d) -> Mat3d:
        """The derivative of the stress in the direction `df`."""
        return jvp(self.stress, f, df)


class StVenantKirchhoff(Material):
    def energy(self, f: Mat3d) -> Float64:
        strain = 0.5 * (f.T @ f - Mat3d.identity())
        return self.mu * ddot(strain, strain) + self.lam / 2 * trace(strain) ** 2


class NeoHookean(Material):
    def energy(self, f: Mat3d) -> Float64:
        swell = log(det(f))
        return self.mu / 2 * (ddot(f, f) - 3) - self.mu * swell + self.lam / 2 * swell**2


MATERIALS: dict[str, type[Material]] = {"stvk": StVenantKirchhoff, "neo-hookean": NeoHookean}
