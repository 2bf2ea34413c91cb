"""Ghosts, neighbours and balance of the library's partitions, and the scaling that they predict.

The meshes are those of the case fem. One process cuts them, as the first rank of a job would.
"""

import argparse
import math
import timeit
from typing import NamedTuple
from unittest import mock

import impl_relalg
import numpy as np
import run
import workloads

from relalg import Store
from relalg.distributed import partitioners

GHOST_BYTES = 12  # a position comes, and a force goes home


class Cut(NamedTuple):
    """For each part."""

    vertices: np.ndarray
    tets: np.ndarray
    ghosts: np.ndarray
    neighbours: np.ndarray


def cut(tets, count, parts):
    owners = partitioners.cut_graph(partitioners.links(list(tets.T), count), count, parts).astype(
        np.int64
    )
    homes = owners[tets[:, 0]]
    is_far = owners[tets] != homes[:, None]
    takers, ghosts = np.divmod(np.unique((homes[:, None] * count + tets)[is_far]), count)
    pairs = np.r_[takers * parts + owners[ghosts], owners[ghosts] * parts + takers]
    counted = owners, homes, takers, np.unique(pairs) // parts
    return Cut(*(np.bincount(x, minlength=parts) for x in counted))


def one_core(inputs):
    with mock.patch.object(impl_relalg, "Store", return_value=Store(threads=1)):
        step, _ = impl_relalg.fem(inputs)
    return min(timeit.repeat(step, number=1, repeat=10))


def predicted(found, alone, options):
    """The slowest part's step, with nothing hidden behind its arithmetic."""
    work = alone * found.tets / found.tets.sum()
    messages = found.neighbours * options.message + found.ghosts * GHOST_BYTES / options.bandwidth
    roll_call = math.log2(len(found.tets)) * options.message
    return (work + 2 * messages).max() + roll_call + options.overhead


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=(64, 138))
    parser.add_argument("--parts", type=int, nargs="+", default=(8, 64, 512))
    parser.add_argument("--overhead", type=float, default=200e-6, help="seconds a step")
    parser.add_argument("--message", type=float, default=5e-6, help="seconds each")
    parser.add_argument("--bandwidth", type=float, default=0.5e9, help="bytes a second, packed")
    options = parser.parse_args()
    run.use_cache(run.CACHE)
    print("| vertices | parts | ghosts: mean | most | all, over the vertices ", end="")
    print("| neighbours: mean | most | most tets, over the mean ", end="")
    print("| predicted step, ms | predicted speed-up |")
    print("|---:" * 10 + "|")
    for side in options.sides:
        inputs = workloads.make_fem(side, False)
        count, alone = len(inputs["pos"]), one_core(inputs)
        print(f"| {count:,} | 1 | 0 | 0 | 0% | 0 | 0 | 1 | {alone * 1e3:.3g} (measured) | 1 |")
        for parts in options.parts:
            found = cut(inputs["tets"], count, parts)
            step, ghosts, near = predicted(found, alone, options), found.ghosts, found.neighbours
            print(
                f"| | {parts} | {ghosts.mean():,.0f} | {ghosts.max():,} "
                f"| {ghosts.sum() / count:.1%} | {near.mean():.1f} | {near.max()} "
                f"| {found.tets.max() / found.tets.mean():.2f} "
                f"| {step * 1e3:.2g} | {alone / step:.3g} |"
            )


if __name__ == "__main__":
    main()
