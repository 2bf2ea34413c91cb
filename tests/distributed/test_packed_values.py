"""Transforms go into halos, and symmetric matrices and quaternions are summed over ranks."""

from support.bodies import Bodies, check, loaded, total
from support.devices import cpu_store


def test_gathers_scatters_and_sums(comm):
    store = cpu_store(comm=comm)
    loaded(store).run()
    check(store[Bodies.strain], store[total])
