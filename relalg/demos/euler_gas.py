"""An ideal gas at one point: its state, and what it carries through a face.

A primitive state `w` is (density, u, v, pressure). A conserved one, `q`, is mass, two momenta and
energy, per volume. These are plain functions, which kernels call.
"""

from typing import Literal, TypeAlias

from relalg import Float64, Mat, Mat2d, Vec2d, Vec4d, dot, maximum, minimum, sqrt, trace

GAMMA, PRANDTL = 1.4, 0.72

Slopes: TypeAlias = Mat[Literal[4], Literal[2], Float64]
"""A row for each part of a primitive state: its gradient."""


def velocity(w: Vec4d) -> Vec2d:
    return Vec2d(w[1], w[2])


def sound_speed(w: Vec4d) -> Float64:
    return sqrt(GAMMA * w[3] / w[0])


def conserved(w: Vec4d) -> Vec4d:
    u = velocity(w)
    return Vec4d(w[0], w[0] * u.x, w[0] * u.y, w[3] / (GAMMA - 1) + w[0] * dot(u, u) / 2)


def primitive(q: Vec4d) -> Vec4d:
    u = Vec2d(q[1], q[2]) / q[0]
    return Vec4d(q[0], u.x, u.y, (GAMMA - 1) * (q[3] - q[0] * dot(u, u) / 2))


def inviscid_flux(left: Vec4d, right: Vec4d, normal: Vec2d) -> Vec4d:
    """Toro's HLLC flux between two primitive states. The unit normal points to the right one."""
    ul, ur = dot(velocity(left), normal), dot(velocity(right), normal)
    cl, cr = sound_speed(left), sound_speed(right)
    slow, fast = minimum(ul - cl, ur - cr), maximum(ul + cl, ur + cr)
    ml, mr = left[0] * (slow - ul), right[0] * (fast - ur)
    contact = (right[3] - left[3] + ml * ul - mr * ur) / (ml - mr)
    # Start from the side of the contact that the face is on, and cross that side's wave, if any.
    if contact >= 0:
        w, u, wave = left, ul, minimum(slow, 0)
    else:
        w, u, wave = right, ur, maximum(fast, 0)
    q = conserved(w)
    flux = u * q + w[3] * Vec4d(0, normal.x, normal.y, u)
    if wave == 0:
        return flux
    pressure = w[3] + w[0] * (wave - u) * (contact - u)
    push = pressure * Vec4d(0, normal.x, normal.y, contact)
    return (contact * (wave * q - flux) + wave * push) / (wave - contact)


def viscous_flux(w: Vec4d, slopes: Slopes, normal: Vec2d, viscosity: float) -> Vec4d:
    """Newton's stress, with no bulk viscosity, its work, and Fourier's conduction of heat."""
    du = Mat2d(slopes.row(1), slopes.row(2))
    traction = (du + du.T) @ normal - 2 / 3 * trace(du) * normal
    warming = dot(slopes.row(3) - w[3] / w[0] * slopes.row(0), normal) / w[0]  # of T = p / density
    energy = dot(traction, velocity(w)) + GAMMA / (GAMMA - 1) / PRANDTL * warming
    return -viscosity * Vec4d(0, traction.x, traction.y, energy)
