"""The expected numbers come from the official LULESH 2.0."""

import numpy as np
import pytest
from support.devices import COMPILED

from relalg import KernelError, Store
from relalg.demos import lulesh_blast as lulesh
from relalg.demos.lulesh_blast import Blast, Nodes, Zones

pytestmark = pytest.mark.devices(*COMPILED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "cycles", "energy"),
    [
        (5, 72, 7.853665102146e3),
        (10, 231, 2.720531168470e4),
        pytest.param(30, 932, 2.025074785072e5, marks=[pytest.mark.long, pytest.mark.slow]),
    ],
)
def test_the_end_matches_the_official_code(size, cycles, energy, device):
    store = Store(device)
    Blast(store, size).advance()
    energies = store[Zones.energy].reshape(size, size, size)
    assert store[lulesh.cycles] == cycles
    assert energies[0, 0, 0] == pytest.approx(energy, rel=1e-10)
    assert np.abs(energies[0] - energies[0].T).max() <= 1e-8


@pytest.mark.slow
def test_the_way_there_matches_the_official_code(device):
    store = Store(device)
    blast = Blast(store, 10)
    for cycle, *expected in [
        (2, 1.329288908207e-4, 3.805068695167e5, 8485.181746487, 186.1897729470, 1.171545402992e-4),
        (10, 2.769362567403e-4, 259676.4195552, 40868.85721789, 338.4506657639, 4.359166103825e-5),
        (100, 2.719029574641e-3, 4.898784929717e4, 0, 45.97567737559, 8.621894225702e-5),
    ]:
        blast.advance(cycle)
        zones = store[Zones.energy][0], store[Zones.viscosity][1]
        found = [store[lulesh.now], *zones, store[Nodes.vel][1, 0], store[lulesh.courant_limit]]
        assert found == pytest.approx(expected, rel=1e-10)
    blast.advance()
    assert store[Zones.mass] @ store[Zones.energy] == pytest.approx(344.2050536543, rel=1e-10)
    kinetic = store[Nodes.mass] @ (store[Nodes.vel] ** 2).sum(axis=1) / 2
    assert kinetic == pytest.approx(167.8860306084, rel=1e-10)


def test_a_zone_that_turns_inside_out_stops_the_run(device):
    store = Store(device)
    blast = Blast(store, 5)
    store[Nodes.pos] = store[Nodes.pos] * [-1, 1, 1]
    with pytest.raises(KernelError, match="inside out"):
        blast.advance()


def test_the_last_line_has_the_cycles_and_the_origin_energy(capsys, demo):
    assert not demo("lulesh", "--size", "5")
    *earlier, last = capsys.readouterr().out.splitlines()
    assert last == "72 cycles, origin energy 7.853665e+03"
    assert any("per zone and cycle" in line for line in earlier)
