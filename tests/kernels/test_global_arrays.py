"""Globals at a computed index, in kernels, graphs, joins, operations and exports."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.cuda import ARCHITECTURES, need_nvrtc
from support.devices import COMPILED, EACH_WIDTH, cpu_store, eager_store

from relalg import (
    Array,
    EffectError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Int32,
    KernelError,
    Relation,
    Row,
    Store,
    Vec3f,
    clamp,
    export,
    join,
    kernel,
    maximum,
    minimum,
    operation,
)
from relalg.backends.cuda import nvrtc

BINS, ROWS = 100, 150
counts, sums = Global(Array[Literal[100], Int32]), Global(Array[Literal[100], Vec3f])
starts, turn = Global(Array[Literal[100], Int32]), Global(Int32)


class Samples(Relation):
    bin: Field[Samples, Int32]
    x: Field[Samples, Float32]


@kernel
def tally(s: Row[Samples]) -> None:
    counts.value[s.bin] += 1
    sums.value[s.bin] += Vec3f(s.x, 1, -s.x)


def filled(store, rows=ROWS):
    rng, samples = np.random.default_rng(0), store.add(Samples, rows)
    store[Samples.bin] = bins = rng.integers(BINS, size=rows)
    store[Samples.x] = x = rng.integers(9, size=rows)
    return samples, bins, x


def check_tally(counted, summed, bins, x, times=1):
    count, total = (times * np.bincount(bins, weights, BINS) for weights in (None, x))
    np.testing.assert_array_equal(counted, count)
    np.testing.assert_array_equal(summed, np.stack([total, count, -total], axis=1))


@pytest.mark.smoke
def test_each_launch_adds_to_what_is_there(device):
    samples, bins, x = filled(store := eager_store(device))
    tally(samples), tally(samples)
    check_tally(store[counts], store[sums], bins, x, 2)


def test_a_launch_after_a_failed_one_starts_afresh(device):
    samples, bins, x = filled(store := eager_store(device))
    store[Samples.bin] = np.r_[bins[:-1], BINS]
    with pytest.raises(KernelError, match="index 100 is out of range"):
        tally(samples)
    store[Samples.bin], store[counts], store[sums] = bins, 0, 0
    tally(samples)
    check_tally(store[counts], store[sums], bins, x)


def test_reading_one_bin_and_reducing_another_is_a_race():
    @kernel
    def shift(s: Row[Samples]) -> None:
        counts.value[s.bin] = counts.value[s.bin - 1] + 1

    with pytest.raises(EffectError, match="races on"):
        shift(filled(Store("python"))[0])


def test_a_race_of_two_operators_names_both():
    @kernel
    def mix(s: Row[Samples]) -> None:
        counts.value[s.bin] += 1
        counts.value[s.bin] = max(counts.value[s.bin], 3)

    with pytest.raises(EffectError, match=r"(?s)reduces it with \+.*reduces it with maximum"):
        mix(filled(Store("python"))[0])


def test_a_scalar_step_reads_back_what_it_wrote(device):
    def scan() -> None:
        starts.value[0] = turn.value
        for k in range(1, BINS):
            starts.value[k] = starts.value[k - 1] + counts.value[k - 1]
        turn.value += 1
        starts.value[turn.value] += starts.value[0]
        starts.value[0] = starts.value[2]

    @kernel
    def look_up(s: Row[Samples]) -> None:
        s.x = Float32(starts.value[s.bin])

    samples, bins, _ = filled(store := eager_store(device))
    with (graph := Graph(store)).repeat(2):
        graph.call(store.__setitem__, counts, 0)
        graph.call(tally, samples)
        graph.scalar(scan)
        graph.call(look_up, samples)
    graph.run()
    expected = np.cumsum(np.r_[1, np.bincount(bins, minlength=BINS)[:-1]])
    expected[[0, 2]] = expected[2] + 1
    np.testing.assert_array_equal(store[Samples.x], expected[bins])


def test_a_join_counts_pairs_by_distance(device):
    @join
    def distances(a: Row[Samples], b: Row[Samples]) -> None:
        if a.bin < 50:  # the index is in range only under this test
            counts.value[abs(a.bin - b.bin)] += starts.value[2 * a.bin]

    samples, bins, _ = filled(store := eager_store(device), 40)
    store[starts] = np.arange(BINS)
    others = samples.where(np.arange(40) % 2 == 0)
    distances(samples - others, others)
    a, b = np.meshgrid(bins[1::2], bins[::2])
    expected = np.bincount(abs(a - b).ravel(), (2 * a * (a < 50)).ravel(), BINS)
    np.testing.assert_array_equal(store[counts], expected)


@pytest.mark.slow
@pytest.mark.devices("python", "cpu")
def test_an_operation_updates_one_bin(device):
    few = Global(Array[Literal[20], Int32])

    @operation
    def note(s: Row[Samples]) -> None:
        few.value[s.bin % 20] += 1

    samples, bins, _ = filled(store := eager_store(device))
    note.each(samples)
    np.testing.assert_array_equal(store[few], np.bincount(bins % 20, minlength=20))


@pytest.mark.slow
def test_an_exported_library_tallies(tmp_path):
    samples, bins, x = filled(store := cpu_store())
    module = export.Module("bins", store)
    module.kernel("tally", tally, samples)
    module.name(counts=counts, sums=sums)
    theirs = export.load(module.write(tmp_path)).store({"Samples": ROWS}, threads=3)
    theirs["Samples.bin"], theirs["Samples.x"] = bins, x
    theirs.run("tally")
    check_tally(theirs["counts"], theirs["sums"], bins, x)


@pytest.mark.devices(*COMPILED)
def test_small_terms_count_beside_a_large_sum(device):
    samples, bins, _ = filled(store := eager_store(device), 4096)
    store[Samples.bin], store[sums] = bins % 2, 2**24
    tally(samples)
    np.testing.assert_allclose(store[sums][:2, 1] - 2**24, np.bincount(bins % 2), atol=32)


@pytest.mark.devices(*COMPILED)
def test_code_does_not_grow_with_the_bins(device):
    def size(n):
        bins = Global(Array[Literal[n], Float32])

        @kernel
        def add(s: Row[Samples]) -> None:
            bins.value[s.bin] += s.x

        form = {"cpu": "llvm", "wgpu": "wgsl"}.get(device, device)
        return add.explain(filled(eager_store(device))[0], code=form).count("\n")

    assert size(4096) == size(BINS)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_the_merge_of_many_bins(threads):
    many = Global(Array[Literal[4093], Float32], 1)

    @kernel
    def add(s: Row[Samples]) -> None:
        for k in range(41):
            many.value[(s.bin * 41 + k) % 4093] += s.x

    samples, bins, x = filled(store := cpu_store(threads=threads), 1000)
    add(samples)
    at = (bins[:, None] * 41 + np.arange(41)).ravel() % 4093
    np.testing.assert_array_equal(store[many], 1 + np.bincount(at, x.repeat(41), 4093))


@pytest.mark.sampled
@pytest.mark.parametrize("scalar", [Float32, Float64])
@pytest.mark.parametrize(("extreme", "expected"), [(minimum, np.minimum), (maximum, np.maximum)])
def test_extremes_keep_signs_infinities_and_nans(device, scalar, extreme, expected):
    peaks = Global(Array[Literal[100], scalar])

    @kernel
    def note(s: Row[Samples]) -> None:
        peaks.value[s.bin] = extreme(peaks.value[s.bin], scalar(s.x))

    samples, bins, _ = filled(store := eager_store(device))
    special = [np.nan, -np.nan, np.inf, -np.inf, 0, *np.linspace(-3, 3, 25)]
    choose = np.random.default_rng(1).choice
    store[Samples.x], store[peaks] = choose(special, ROWS), choose(special, BINS)
    found = store[peaks].copy()
    with np.errstate(invalid="ignore"):
        expected.at(found, bins, store[Samples.x])
    note(samples)
    np.testing.assert_array_equal(store[peaks], found)


@pytest.mark.devices(*EACH_WIDTH)
@pytest.mark.sampled
@pytest.mark.parametrize("item", [Float32, Float64, Vec3f])
def test_neighbouring_entries_of_a_table(device, item):
    table = Global(Array[Literal[103], item])

    @kernel
    def interpolate(s: Row[Samples]) -> None:
        i = s.bin - 5  # so that some count from the end
        found = table.value[i] + 2 * table.value[i + 1] + 4 * table.value[i + 2]
        s.x = Float32(found.z if item is Vec3f else found)

    samples, bins, _ = filled(store := eager_store(device))
    store[table] = np.random.default_rng(1).integers(99, size=store[table].shape)
    interpolate(samples)
    entries = store[table].reshape(103, -1)[:, -1]
    expected = entries[bins - 5] + 2 * entries[bins - 4] + 4 * entries[bins - 3]
    np.testing.assert_array_equal(store[Samples.x], expected)


def test_a_clamped_index_is_not_checked():
    @kernel
    def add(s: Row[Samples]) -> None:
        counts.value[clamp(s.bin, 0, BINS - 1)] += 1

    samples = filled(cpu_store())[0]
    stops = [each.explain(samples, code="llvm").count("ret i32 1") for each in (add, tally)]
    assert stops[0] < stops[1]


@pytest.mark.devices("cuda")
def test_nvrtc_compiles_bins_in_shared_memory(device):
    need_nvrtc()
    text = tally.explain(filled(eager_store(device))[0], code="cuda")
    assert text.count("__shared__") == 2
    for architecture in ARCHITECTURES:
        assert nvrtc.build(text, architecture).startswith(b"\x7fELF")
