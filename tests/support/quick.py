"""Chooses the cases that `--quick` runs, by their names, so that each run has the same."""

import zlib
from collections import defaultdict

from support.devices import GPUS

_ONE_REPEAT_IN = 12  # of the GPU cases of tests that also run on the CPU or the oracle
_ONE_OWN_IN = 8  # of the cases of each test that runs on GPUs alone, or is `sampled`
_ONE_SEED_IN = 3
_RANKS = 2


def chosen(items):
    items = [item for item in items if not _is_slow(item)]
    items = _with_some(items, "seed", lambda seeds: _first(seeds, _ONE_SEED_IN))
    items = _with_some(items, "comm", lambda sizes: [_RANKS] if _RANKS in sizes else [max(sizes)])
    on_host = {_test(item) for item in items if not _gpu(item)}
    kept, own = set(), defaultdict(list)
    for item in items:
        if _gpu(item) and _test(item) in on_host:
            if _lot(item) % _ONE_REPEAT_IN == 0:
                kept.add(item)
        elif _gpu(item) or item.get_closest_marker("sampled"):
            own[_test(item), _gpu(item) or parameters(item).get("device")].append(item)
        else:
            kept.add(item)
    for cases in own.values():
        kept.update(_first(sorted(cases, key=_lot), _ONE_OWN_IN))
    return kept


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_slow(item):
    device = parameters(item).get("device")
    return any(not mark.args or device in mark.args for mark in item.iter_markers("slow"))


def _test(item):
    return item.path, item.originalname


def _gpu(item):
    return next((gpu for gpu in GPUS if item.get_closest_marker(gpu)), None)


def _lot(item):
    return zlib.crc32(item.name.encode())


def _first(things, one_in):
    return things[: -(-len(things) // one_in)]


def _with_some(items, name, choose):
    """Each test that has this parameter keeps only the values that are chosen from its own."""
    values = defaultdict(dict)
    for item in items:
        if name in parameters(item):
            values[_test(item)][parameters(item)[name]] = None
    kept = {test: choose(list(found)) for test, found in values.items()}
    return [
        item
        for item in items
        if name not in parameters(item) or parameters(item)[name] in kept[_test(item)]
    ]
