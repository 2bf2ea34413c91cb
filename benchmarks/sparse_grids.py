"""Measures sparse grids: how MPM scales with its particles, and a stencil on a narrow band.

`scaling` runs searches/mpm3d_sparse.py at one density of particles, each size in its own process.
`stencil` compares a 7-point stencil on full blocks and shells with a dense cube of as many cells.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from relalg import Field, Float32, Grid3, Store, kernel

sys.path.append(str(Path(__file__).parent / "searches"))


class Band(Grid3, sparse=True):
    old: "Field[Band, Float32]"
    new: "Field[Band, Float32]"


class Cube(Grid3):
    old: "Field[Cube, Float32]"
    new: "Field[Cube, Float32]"


@kernel
def smooth(c) -> None:
    along = c(-1, 0, 0).old + c(1, 0, 0).old + c(0, -1, 0).old + c(0, 1, 0).old
    c.new = 0.4 * c.old + 0.1 * (along + c(0, 0, -1).old + c(0, 0, 1).old)


def best(step, times):
    found = []
    for _ in range(times):
        start = time.perf_counter()
        step()
        found.append(time.perf_counter() - start)
    return min(found)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def mpm(count):
    """Memory is the growth of the peak resident set, once the kernels are compiled."""
    from mpm3d_sparse import particles, with_relalg

    best(with_relalg(*particles(100))[0], 2)
    before = peak_mib()
    seconds = best(with_relalg(*particles(count))[0], 5)
    print(f"{count:>10,} particles {1e3 * seconds:8.1f} ms a step {peak_mib() - before:8.0f} MiB")


def shell(radius, width):
    """The cells within half of `width` of a sphere."""
    y, z = np.mgrid[-radius - width : radius + width, -radius - width : radius + width]
    for x in range(-radius - width, radius + width):
        near = np.abs(np.sqrt(x * x + y * y + z * z) - radius) < width / 2
        yield np.stack([np.full(near.sum(), x), y[near], z[near]], axis=1)


def stencil(name, coordinates):
    store = Store()
    band = store.add(Band, (1024,) * 3)
    store.activate(Band, coordinates + 512)
    cube = store.add(Cube, (round(len(band) ** (1 / 3)),) * 3)
    store[Band.old] = store[Cube.old] = 1
    sparse, dense = (best(lambda x=x: smooth(x), 100) / len(x) for x in (band, cube))
    print(
        f"{len(band):>10,} cells, {name:>14}: {1e9 * sparse:.3f} ns a cell, dense "
        f"{1e9 * dense:.3f}, ratio {sparse / dense:.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["scaling", "stencil"], help="default: both")
    parser.add_argument("--particles", type=int, help="only this many")
    args = parser.parse_args()
    if args.particles:
        mpm(args.particles)
        return
    for count in (100_000, 1_000_000, 10_000_000) if args.what != "stencil" else ():
        subprocess.run([sys.executable, __file__, f"--particles={count}"], check=True)
    if args.what != "scaling":
        for side in (96, 192):
            stencil("full blocks", np.indices((side,) * 3).reshape(3, -1).T)
        for radius, width in ((100, 6), (300, 6), (300, 12)):
            stencil(f"{width} cells thick", np.concatenate(list(shell(radius, width))))


if __name__ == "__main__":
    main()
