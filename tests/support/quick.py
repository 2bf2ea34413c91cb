"""Chooses the cases that `--quick` runs. The choice depends only on their names."""

import zlib
from collections import defaultdict

from support.devices import GPUS


def chosen(items):
    items = [item for item in items if not item.get_closest_marker("slow")]
    items = _thinned(items, _function, "seed", lambda seeds: seeds[: _share(seeds, 3)])
    items = _thinned(items, _function, "comm", lambda sizes: [3 if 3 in sizes else sizes[-1]])
    on_host = {_function(item) for item in items if not _gpu(item)}
    groups = defaultdict(list)
    for item in items:
        if gpu := _gpu(item):
            # What the CPU runs too is sampled by file. A GPU's own tests each keep some cases.
            is_repeat = _function(item) in on_host
            groups[gpu, item.path if is_repeat else _function(item), 16 if is_repeat else 4].append(
                item
            )
    kept = set()
    for (_, _, one_in), cases in groups.items():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        kept.update(cases[: _share(cases, one_in)])
    return [item for item in items if item in kept or not _gpu(item)]


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _function(item):
    return item.path, item.originalname


def _gpu(item):
    return next((gpu for gpu in GPUS if item.get_closest_marker(gpu)), None)


def _share(things, one_in):
    return -(-len(things) // one_in)


def _thinned(items, group, name, choose):
    """Each test keeps only the chosen values of a parameter."""
    values = defaultdict(dict)
    for item in items:
        if name in parameters(item):
            values[group(item)][parameters(item)[name]] = None
    kept = {key: choose(list(found)) for key, found in values.items()}
    return [
        item
        for item in items
        if name not in parameters(item) or parameters(item)[name] in kept[group(item)]
    ]
