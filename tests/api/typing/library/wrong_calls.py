"""The library's methods know their user's classes. Checkers reject the marked lines alone."""

from typing import assert_type

from app import PE, PF, PV, SE, SF, SV, Tops, World
from geo import rigid, rk

from relalg import Field, Float32, Float64


def calls(world: World) -> None:
    plate, shell = world.plate, world.shell
    assert_type(plate.form0(), Field[PV, Float32])
    assert_type(plate.form1(), Field[PE, Float32])
    assert_type(plate.form2(), Field[PF, Float32])
    assert_type(shell.form1(), Field[SE, Float64])
    shell.star1(shell.form1(), shell.form1())
    shell.d0(PV.heat, shell.form1())  # E: the other mesh's vertices
    shell.d0(shell.form1(), SV.heat)  # E: swapped
    shell.d0(Field(SV, Float32), shell.form1())  # E: the other precision
    shell.d1(shell.form1(), shell.form1())  # E: a 1-form for a 2-form
    shell.d1(shell.form1(), Field(PF, Float64))  # E: the other mesh's faces
    shell.star1(SV.heat, SV.rate)  # E
    shell.centroids(Field(SF, PF.centre.kind))  # E: the other dimension and precision
    shell.centroids(Field(PF, SF.centre.kind))  # E: the other mesh's faces
    plate.poisson(SV.heat, SV.rate, 1)  # E
    rigid.spin(plate.verts)  # E
    rk.State(PV.heat, SV.rate)  # E
    rk.State(Tops.q, Tops.momentum)  # E
    rk.State(PV.above, PV.above)  # E: keys cannot be scaled
