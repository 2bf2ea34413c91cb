"""What the CPU compiles for a grid: no gathers for regular reads, and `explain` where there are."""

import re

import numpy as np
import pytest
from support.devices import WIDTHS, cpu_store
from support.grid_reads import shifted

from relalg import (
    Field,
    Float32,
    Grid2,
    Grid3,
    Int32,
    Int64,
    Row,
    Store,
    Vec2i,
    affine,
    grid_size,
    index,
    kernel,
    locate,
    sqrt,
)
from relalg.backends.cpu import device


class Fine(Grid2):
    u: "Field[Fine, Float32]"
    v: "Field[Fine, Float32]"


class Coarse(Grid2):
    u: "Field[Coarse, Float32]"


class Box(Grid3, periodic=(True, False, True)):
    u: "Field[Box, Float32]"
    v: "Field[Box, Float32]"


@kernel
def stencil(c: Row[Box]) -> None:
    c.v = c(1, 0, 0).u + c(0, -1, 0).u + c(0, 0, 2).u + c(-1, 1, -1).u + c(1, 0, 0)(0, 0, 1).u


def code(function, shape, *args, width=16):
    store = cpu_store(width)
    store.add(Coarse, (3, 70))
    return function.explain(store.add(Fine, shape), *args, code="llvm")


def gathers(text):
    """A gather passes its rows through the stack."""
    return "store volatile" in text


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("length", [1, 17, 200])
def test_a_stencil_has_no_gather_on_any_shape(width, length):
    assert not gathers(stencil.explain(cpu_store(width).add(Box, (3, 4, length)), code="llvm"))


REGULAR = {
    "stride": lambda c: affine(Coarse, [[2, 0], [0, 2]], (0, 1), c)(1, -1),
    "odd stride": lambda c: affine(Coarse, [[1, 0], [0, 3]], (0, -1), c),
    "reversed": lambda c: affine(Coarse, [[-1, 0], [0, -1]], (2, 50), c),
    "coarser": lambda c: locate(Coarse, index(c) // 2)(0, 1),
    "thirds": lambda c: locate(Coarse, (index(c) + 1) // 3),
    "staggered": lambda c: locate(Coarse, index(c) + 1),
    "one cell a line": lambda c: locate(Coarse, Vec2i(index(c).x, 5)),
    "clamped by hand": lambda c: locate(Fine, Vec2i(index(c).x, max(index(c).y - 1, 2))),
    "upwind": lambda c: c(0, -1) if c.u > 0 else c(0, 1),
    "far": lambda c: c(1, 1000),
}


@pytest.mark.parametrize("name", REGULAR)
def test_a_regular_read_is_no_gather(name):
    @kernel
    def read(c: Row[Fine]) -> None:
        c.v = REGULAR[name](c).u

    assert not gathers(code(read, (4, 40)))


def run_on_lines(function, *args, width):
    store, values = cpu_store(width), np.arange(600, dtype=np.float32).reshape(3, 200)
    cells = store.add(Fine, values.shape)
    store[Fine.u] = values
    function(cells, *args)
    return values, store[Fine.v]


@pytest.mark.parametrize("width", WIDTHS)
def test_offsets_from_a_loop_are_clamped_at_both_ends(width):
    @kernel
    def blur(c: Row[Fine], before: Int32, after: Int32) -> None:
        for step in range(-before, after + 1):
            c.v += c(0, step).u - 2 * c(0, 1 - step).u

    for before, after in (2, 40), (40, 2), (0, 0), (300, 300):
        u, v = run_on_lines(blur, before, after, width=width)
        reads = (
            shifted(u, (0, k), (False, False)) - 2 * shifted(u, (0, 1 - k), (False, False))
            for k in range(-before, after + 1)
        )
        np.testing.assert_array_equal(v, sum(reads))


@pytest.mark.parametrize("width", WIDTHS)
def test_a_remainder_is_a_wrap_only_by_the_length_of_the_line(width):
    @kernel
    def wrap(c: Row[Fine], size: Int32) -> None:
        c.v = locate(Fine, Vec2i(index(c).x, (index(c).y - 3) % size)).u

    for size in 200, 199, 64, 250, -7:
        u, v = run_on_lines(wrap, size, width=width)
        np.testing.assert_array_equal(v, u.take((np.arange(200) - 3) % size, 1, mode="clip"))


def test_a_transposed_read_is_a_gather_and_explain_says_so():
    @kernel
    def transpose(c: Row[Fine]) -> None:
        c.v = affine(Fine, [[0, 1], [1, 0]], (0, 0), c).u

    assert gathers(code(transpose, (40, 40)))
    said = " ".join(transpose.explain(Store().add(Fine, (40, 40))).split())
    assert "cells of Fine are gathered, since they lie across its lines" in said


@pytest.mark.parametrize("stride", [8, 9])
def test_explain_names_a_stride_that_is_gathered(stride):
    @kernel
    def sparse(c: Row[Fine]) -> None:
        c.v = affine(Fine, [[1, 0], [0, stride]], (0, 0), c).u

    said = " ".join(sparse.explain(Store().add(Fine, (4, 400))).split())
    assert ("a stride of up to 8" in said) == (stride > 8)


def test_explain_names_a_line_that_is_too_short_for_strides():
    @kernel
    def restrict(c: Row[Fine]) -> None:
        c.v = affine(Fine, [[2, 0], [0, 2]], (0, 0), c).u

    for length in 2, 40:
        said = " ".join(restrict.explain(Store().add(Fine, (40, length))).split())
        assert ("Make a longer axis the last" in said) == (length == 2)


def test_explain_names_a_reduction_on_a_neighbour():
    @kernel
    def send(c: Row[Fine]) -> None:
        c(0, 1).v += c.u

    cells = Store().add(Fine, (9, 9))
    assert "a gather from the neighbouring cells" in send.explain(cells)
    assert "Fine.v is scattered into a copy" in send.explain(cells.where(np.eye(9, dtype=bool)))


def test_a_border_test_compares_no_vectors_in_the_tight_loop():
    @kernel
    def inner(c: Row[Fine], depth: Int32) -> None:
        if all(depth <= i < n - depth for i, n in zip(index(c), grid_size(c), strict=True)):
            c.v = c.u

    # Only the body for the ends of lines compares the last coordinate, with its two bounds.
    assert len(re.findall(r"icmp sl[te] <", code(inner, (9, 200), 1))) == 2


def test_the_tight_loop_takes_one_root_for_three_neighbours():
    @kernel
    def roots(c: Row[Fine]) -> None:
        c.v = sqrt(c(0, -1).u) + sqrt(c.u) + sqrt(c(0, 1).u)

    # Three at the ends of a line, one on the first turn of the tight loop, and one on each.
    assert code(roots, (4, 200)).count("call <16 x float> @llvm.sqrt") == 5


def test_nothing_is_shared_between_the_end_of_a_line_and_the_next():
    @kernel
    def roots(c: Row[Fine]) -> None:
        after = Int32(Int64(index(c).y) + 1)  # a gather, so the tight loop reaches both ends
        c.v = sqrt(locate(Fine, Vec2i(index(c).x, after)).u) - sqrt(c.u)

    store, u = cpu_store(threads=1), np.arange(384, dtype=np.float32).reshape(3, 128)
    cells = store.add(Fine, u.shape)
    store[Fine.u] = u
    roots(cells)
    wanted = np.sqrt(shifted(u, (0, 1), (False, False))) - np.sqrt(u)
    np.testing.assert_array_equal(store[Fine.v], wanted)


@pytest.mark.parametrize("shape", [(2**17, 1, 1), (4, 4, 2**13), (1, 2, 2**16), (2, 2**14, 3)])
def test_a_thin_grid_uses_every_thread(shape):
    assert "4 of 4" in stencil.explain(Store(threads=4).add(Box, shape))


def test_a_short_line_takes_no_more_memory_than_its_cells():
    store = Store()
    store.add(Fine, (1000, 3))
    with store.borrow(Fine.u) as array:
        assert array.flags.c_contiguous


def test_a_large_launch_prefetches_even_its_few_streams(monkeypatch):
    @kernel
    def shift(c: Row[Fine]) -> None:
        c.v = c(0, 1).u

    assert "llvm.prefetch" not in code(shift, (4, 200))
    monkeypatch.setattr(device, "LARGE", 0)
    assert "llvm.prefetch" in code(shift, (4, 200))
    u, v = run_on_lines(shift, width=16)
    np.testing.assert_array_equal(v, shifted(u, (0, 1), (False, False)))


def test_a_large_launch_prefetches_the_lines_that_it_reads_at_a_stride(monkeypatch):
    @kernel
    def restrict(c: Row[Fine]) -> None:
        c.v = affine(Fine, [[1, 0], [0, 2]], (0, 1), c).u

    monkeypatch.setattr(device, "LARGE", 0)
    # Each body prefetches `v`, and the tight loop two vectors of `u`.
    assert code(restrict, (4, 200)).count("call void @llvm.prefetch") == 4
    u, v = run_on_lines(restrict, width=16)
    np.testing.assert_array_equal(v, u.take(2 * np.arange(200) + 1, 1, mode="clip"))


def test_all_sizes_share_a_few_compilations(monkeypatch):
    @kernel
    def shift(c: Row[Fine]) -> None:
        c.v = c(0, 1).u

    texts, load = set(), device.jit.load
    monkeypatch.setattr(
        device.jit, "load", lambda text, *rest: texts.add(text) or load(text, *rest)
    )
    for length in 1, 5, 16, 33, 127, 128, 500:
        store, values = Store(), np.arange(2 * length, dtype=np.float32).reshape(2, length)
        cells = store.add(Fine, values.shape)
        store[Fine.u] = values
        shift(cells)
        np.testing.assert_array_equal(store[Fine.v], np.c_[values[:, 1:], values[:, -1]])
    assert sum("@rows" in text for text in texts) == 2
