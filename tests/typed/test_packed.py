"""Quaternions, transforms and symmetric matrices in graphs, checkpoints, files and export."""

from __future__ import annotations

import numpy as np
import pytest
from support.bodies import COUNT, POSES, PUSH, Bodies, check, loaded, spread, total
from support.devices import cpu_store

from relalg import (
    Quatd,
    Store,
    export,
    io,
)


def test_a_graph_and_a_checkpoint(store, tmp_path):
    loaded(store).run()
    store.save(tmp_path / "saved")
    resumed = Store()
    resumed.load(tmp_path / "saved", Bodies)
    check(resumed[Bodies.strain], store[total])
    assert (resumed[Bodies.pose] == POSES).all()
    with resumed.borrow(Bodies.strain) as lent:
        check(lent, store[total])


def test_a_file_has_the_order_of_vtk(tmp_path):
    store = Store()
    loaded(store)
    data = {"stretch": store[Bodies.stretch], "pose": store[Bodies.pose]}
    io.write(
        tmp_path / "a.vtu", io.MeshData(points=np.zeros((COUNT, 3)), cells={}, point_data=data)
    )
    found = io.read(tmp_path / "a.vtu").point_data
    assert (found["stretch"] == [1.5, 2.5, 9.5, 0.5, 0.5, 0.5]).all()
    assert (found["pose"] == POSES).all()


@pytest.mark.slow
def test_an_exported_library(tmp_path):
    store = cpu_store()
    loaded(store)
    module = export.Module("bodies", store)
    module.kernel("spread", spread, store.all(Bodies), Quatd.identity())
    module.name(total=total)
    other = export.load(module.write(tmp_path)).store({"Bodies": COUNT})
    for name in "next", "pose", "stretch":
        other[f"Bodies.{name}"] = store[getattr(Bodies, name)]
    other.run("spread", *PUSH.as_quat())
    check(other["Bodies.strain"], other["total"])
