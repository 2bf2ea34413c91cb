"""LULESH 2.0: the Sedov blast wave, on a hexahedral mesh that moves with the gas.

The problem and its method are those of Lawrence Livermore National Laboratory's proxy application.
One octant is simulated, with the blast's energy in the zone at the origin.
"""

from __future__ import annotations

import argparse

from relalg import Store
from relalg.demos import output
from relalg.demos.lulesh_blast import END, FOREVER, Blast, Nodes, Zones, cycles, dt, now
from relalg.demos.options import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=size, default=30, metavar="N", help="zones along a side; default: 30")
    add("--cycles", type=size, default=FOREVER, metavar="N", help="stop early; default: at 0.01 s")


def run(store: Store, options: argparse.Namespace) -> None:
    blast = Blast(store, options.size)
    zones = len(blast.mesh.hexes)
    print(f"mesh: {zones:,} zones, {len(blast.mesh.vertices):,} nodes", flush=True)
    blast.advance(0)  # only compiles
    seconds = 0.0
    while store[now] < END and store[cycles] < options.cycles:
        seconds += blast.advance(min(store[cycles] + 200, options.cycles))
        print(f"cycle {store[cycles]:5}: t = {store[now]:.6e}, dt = {store[dt]:.6e}", flush=True)
    speed = 1e6 * seconds / (zones * store[cycles])
    print(f"{seconds:.3g} s: {speed:.3g} microseconds per zone and cycle")

    fields = {
        "density": 1 / store[Zones.volume],
        "energy": store[Zones.energy],
        "pressure": store[Zones.pressure],
        "velocity": store[Nodes.vel],
    }
    output.write(options.out, blast.mesh, fields, view=(-25, -135), edges=True, cmap="inferno")
    print(f"{store[cycles]} cycles, origin energy {fields['energy'][0]:.6e}")
