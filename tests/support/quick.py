"""Chooses the cases that `--quick` runs, by their marks."""

from collections import defaultdict

from support.devices import GPUS

_ONE_SEED_IN = 3
_RANKS = 2


def chosen(items):
    items = [item for item in items if not _is_slow(item) and not _needs_a_smoke_mark(item)]
    items = _with_some(items, "seed", lambda seeds: seeds[: -(-len(seeds) // _ONE_SEED_IN)])
    items = _with_some(items, "comm", lambda sizes: [_RANKS] if _RANKS in sizes else [max(sizes)])
    kept = {}
    for item in items:
        is_sampled = item.get_closest_marker("sampled") or _is_on_a_gpu(item)
        kept.setdefault((_test(item), parameters(item).get("device")) if is_sampled else item, item)
    return set(kept.values())


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_slow(item):
    device = parameters(item).get("device")
    return any(not mark.args or device in mark.args for mark in item.iter_markers("slow"))


def _is_on_a_gpu(item):
    return any(map(item.get_closest_marker, GPUS))


def _needs_a_smoke_mark(item):
    is_costly = _is_on_a_gpu(item) or "comm" in parameters(item)
    return is_costly and not item.get_closest_marker("smoke")


def _test(item):
    return item.path, item.originalname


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
