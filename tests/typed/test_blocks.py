"""Slices, swizzles, concatenations and blocks, against NumPy."""

from typing import Literal

import numpy as np
import pytest
from support.devices import DEVICES

from relalg import (
    Array,
    Field,
    Float32,
    Global,
    Int32,
    KernelError,
    Mat,
    Mat2,
    Mat2d,
    Mat2f,
    Mat3f,
    Mat4f,
    Relation,
    Row,
    StagingError,
    Store,
    SymMat2f,
    Var,
    Vec,
    Vec2d,
    Vec2f,
    Vec2i,
    Vec3f,
    Vec4f,
    join,
    kernel,
    operation,
)

in_kernels = pytest.mark.devices(*DEVICES)


def vec(n):
    return Vec[Literal[n], Float32]


def mat(n, m):
    return Mat[Literal[n], Literal[m], Float32]


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, (5, *shape)).astype(np.float32)


def assert_all_equal(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def run(function, store, *kinds):
    class Cases(Relation):
        pass

    cases, fields = store.add(Cases, 3), [Field(Cases, kind) for kind in kinds]

    @kernel
    def apply(case):
        function(*[field[case] for field in fields])

    apply(cases)


@pytest.mark.parametrize("n", [5, 200])
def test_slices_of_a_vector(compute, n):
    cuts = np.s_[:3, 1:, -2:, 1:-1, ::2, ::-1, -1:0:-3, 2:3]
    v = numbers(n)
    expected = [v[:, cut] for cut in cuts]
    kinds = tuple(vec(x.shape[1]) for x in expected)
    assert_all_equal(compute(lambda v: [v[cut] for cut in cuts], kinds, (vec(n), v)), expected)


@pytest.mark.parametrize("n", [4, 20])
def test_blocks_of_a_matrix(compute, n):
    cuts = [np.s_[:2, :2], np.s_[1:, ::-2], np.s_[1, :], np.s_[:-1, -1], np.s_[2:3, :]]
    m = numbers(n, n + 1)
    expected = [m[:, *cut] for cut in cuts]
    kinds = tuple((mat if x.ndim == 3 else vec)(*x.shape[1:]) for x in expected)
    found = compute(lambda m: [m[cut] for cut in cuts], kinds, (mat(n, n + 1), m))
    assert_all_equal(found, expected)


@pytest.mark.parametrize("n", [4, 20])
def test_blocks_at_computed_positions(compute, n):
    def parts(m, i):
        return (
            m.block(Mat2f, i, 1),
            m[i : i + 2, 1 + i : i + 3],
            m[i, 1:3],
            m.row(0).segment(Vec2f, i),
            m.block(Mat2, -2, i),
        )

    m, at = numbers(n, n + 1), [0, 2, 1, n - 2, 0]
    expected = [
        (
            a[i : i + 2, 1:3],
            a[i : i + 2, i + 1 : i + 3],
            a[i, 1:3],
            a[0, i : i + 2],
            a[-2:, i : i + 2],
        )
        for a, i in zip(m, at, strict=True)
    ]
    found = compute(parts, (Mat2f, Mat2f, Vec2f, Vec2f, Mat2f), (mat(n, n + 1), m), (Int32, at))
    assert_all_equal(found, zip(*expected, strict=True))


@pytest.mark.parametrize("n", [4, 12, pytest.param(70, marks=pytest.mark.slow)])
@in_kernels
def test_assigned_blocks(compute, n):
    def change(m, v, i):
        m[1:, :] = m[:-1, :]  # the two overlap
        m[:2, 1:3] += m[2:4, :2]
        m[:, 0] = v
        m[i, 1:] = m[0, :-1]
        m[i : i + 2, 2:] *= 2
        m[::2, -1] = 7
        v[1:] = v[:-1]
        v[::-1] = v + 1
        v[i : i + 2] = -1
        return m, v

    m, v, at = numbers(n, 5), numbers(n, seed=1), [0, 2, 1, n - 2, 0]
    found = compute(change, (mat(n, 5), vec(n)), (mat(n, 5), m), (vec(n), v), (Int32, at))
    assert_all_equal(found, zip(*map(change, m, v, at), strict=True))


@pytest.mark.parametrize("n", [4, 24])
def test_assigned_blocks_of_a_field(store, n):
    class Elements(Relation):
        i: "Field[Elements, Int32]"

    def change(holder, key, i):
        holder[key][1:, :] = holder[key][:-1, :]
        holder[key][:, 1:] += holder[key][:, :-1]
        holder[key][i : i + 2, :] *= 2
        holder[key][:, i] = holder[key][::-1, 0]
        holder[key][i : i + 2, :2] @= holder[key][:2, 2:4]
        holder[key][1:, 2:] -= holder[key][0, 0] * holder[key][1:, :-2]

    k, other = Field(Elements, mat(n, 4)), Field(Elements, mat(n, 4))

    @kernel
    def apply(e):
        variable = Var(k[e])
        variable.value[1:, :] += variable.value[:-1, :]
        other[e] = variable.value
        change(k, e, e.i)

    elements, m, at = store.add(Elements, 5), numbers(n, 4) // 25, [0, 2, 1, 2, 0]
    store[k], store[Elements.i] = m, at
    apply(elements)
    np.testing.assert_array_equal(store[other], np.hstack([m[:, :1], m[:, 1:] + m[:, :-1]]))
    for row, i in enumerate(at):
        change(m, row, i)
    np.testing.assert_array_equal(store[k], m)


@in_kernels
@pytest.mark.slow("cpu")
def test_blocks_are_assembled_in_loops(compute):
    def assemble(k, a):
        for i in range(8):
            for j in range(8):
                k[3 * i : 3 * i + 3, 3 * j : 3 * (j + 1)] += a * (i - 2 * j)
        return k

    k, a = numbers(24, 24), numbers(3, 3)
    found = compute(assemble, mat(24, 24), (mat(24, 24), k), (Mat3f, a))
    np.testing.assert_array_equal(found, list(map(assemble, k, a)))


def test_swizzles_and_concatenations(compute):
    def parts(v, n):
        return v.xy, v.zyx, v.zzxy, Vec4f(v, 1), Vec4f(v.z, n, 0.5), Vec(v.yx, v), n.yx

    v, n = numbers(3), numbers(2).astype(np.int32)
    ones = np.ones((5, 1))
    expected = [v[:, :2], v[:, ::-1], v[:, [2, 2, 0, 1]], np.c_[v, ones]]
    expected += [np.c_[v[:, 2], n, ones / 2], np.c_[v[:, 1::-1], v], n[:, ::-1]]
    kinds = Vec2f, Vec3f, Vec4f, Vec4f, Vec4f, vec(5), Vec2i
    assert_all_equal(compute(parts, kinds, (Vec3f, v), (Vec2i, n)), expected)


def test_long_concatenations(compute):
    def parts(v, n):
        return vec(203)(v, 1, n, v), Vec(0.5, v)

    v, n, ones = numbers(100), numbers(2).astype(np.int32), np.ones(5)
    found = compute(parts, (vec(203), vec(101)), (vec(100), v), (Vec2i, n))
    assert_all_equal(found, [np.c_[v, ones, n, v], np.c_[ones / 2, v]])


@in_kernels
def test_assigned_swizzles(compute):
    def change(v):
        v.xy = v.yx
        v.wzx += v.xxy
        v.yz.x = 5
        w = v
        w.zx = 0
        return v, w

    v = numbers(4)
    x, y, z, w = v.T
    five, zero = np.full(5, 5), np.zeros(5)
    expected = np.c_[y + x, five, z + y, w + y], np.c_[zero, five, zero, w + y]
    assert_all_equal(compute(change, (Vec4f, Vec4f), (Vec4f, v)), expected)


@pytest.mark.parametrize("n", [4, 12])
def test_updates_of_blocks_are_reductions(store, n):
    class Nodes(Relation):
        v: "Field[Nodes, Vec4f]"
        i: "Field[Nodes, Int32]"
        next: "Field[Nodes, Nodes]"

    block, total = Field(Nodes, mat(n, n)), Global(mat(n, n))
    source = Field(Nodes, Vec4f)

    @kernel
    def scatter(node):
        v, i = source[node], node.i
        node.next.v.zx += v.xy
        node.next.v[1::2] -= v.zw
        block[node.next][:2, 1:3] += Mat2f(v.xy, v.zw)
        block[node.next][i, :4] += v
        block[node.next][1:, :] -= mat(n - 1, n)(v.w)
        total.value[node.i : node.i + 2, 0] += v.xy

    nodes, v, at, to = store.add(Nodes, 5), numbers(4), [0, 2, 1, 2, 0], [1, 1, 0, 1, 4]
    store[source], store[Nodes.i], store[Nodes.next] = v, at, to
    scatter(nodes)
    vs, blocks, whole = np.zeros((5, 4)), np.zeros((5, n, n)), np.zeros((n, n))
    for x, i, k in zip(v, at, to, strict=True):
        vs[k] += x[1], -x[2], x[0], -x[3]
        blocks[k, :2, 1:3] += x.reshape(2, 2)
        blocks[k, i, :4] += x
        blocks[k, 1:] -= x[3]
        whole[i : i + 2, 0] += x[:2]
    assert_all_equal([store[Nodes.v], store[block], store[total]], [vs, blocks, whole])


class Stiff(Relation):
    i: "Field[Stiff, Int32]"
    next: "Field[Stiff, Stiff]"
    matrix: "Field[Stiff, Mat3f]"
    corners: "Field[Stiff, Array[Literal[3], Vec3f]]"
    stresses: "Field[Stiff, Array[Literal[2], SymMat2f]]"


def add_to_parts(row, i):
    row.matrix[i : i + 2, 1:3] -= Mat2f(1, 2, 3, 4)
    row.matrix[i, :].zx += Vec2f(5, 6)
    row.corners[i].zy *= Vec2f(2, 4)
    row.corners[i + 1][i] /= 2
    row.stresses[i] += SymMat2f(1, 2, 3)
    row.stresses[1 - i][i, 0] += 7


@kernel
def add_to_next(a: Row[Stiff]) -> None:
    add_to_parts(a.next, a.i)


@join
def add_to_pairs(a: Row[Stiff], b: Row[Stiff]) -> None:
    if a.next == b:
        add_to_parts(b, a.i)


@pytest.mark.slow
@pytest.mark.parametrize("as_join", [False, True])
def test_updates_at_any_depth_are_reductions(store, as_join):
    rows, at, to = store.add(Stiff, 4), [0, 1, 1, 0], [3, 3, 2, 3]
    store[Stiff.i], store[Stiff.next], store[Stiff.corners] = at, to, np.ones((4, 3, 3))
    add_to_pairs(rows, rows) if as_join else add_to_next(rows)
    matrix, corners, stresses = np.zeros((4, 3, 3)), np.ones((4, 3, 3)), np.zeros((4, 2, 3))
    for i, k in zip(at, to, strict=True):
        matrix[k, i : i + 2, 1:3] -= [[1, 2], [3, 4]]
        matrix[k, i, [2, 0]] += 5, 6
        corners[k, i, [2, 1]] *= 2, 4
        corners[k, i + 1, i] /= 2
        stresses[k, i] += 1, 2, 3
        stresses[k, 1 - i, 2 * i] += 7
    found = [store[field] for field in (Stiff.matrix, Stiff.corners, Stiff.stresses)]
    assert_all_equal(found, [matrix, corners, stresses])


class Frames(Relation):
    i: "Field[Frames, Int32]"
    m: "Field[Frames, Mat4f]"


@pytest.mark.devices("python", "cpu")
def test_blocks_in_an_operation_and_a_join(store):
    @operation
    def bump(f: Row[Frames]) -> None:
        f.m[f.i : f.i + 2, 0] += Vec2f(1, 2)

    @join
    def meet(a: Row[Frames], b: Row[Frames]) -> None:
        if a.i < b.i:
            a.m[b.i : b.i + 2, 1] += Vec2f(3, 4)

    frames, expected = store.add(Frames, 2), np.zeros((2, 4, 4))
    store[Frames.i] = 0, 2
    bump(frames[1])
    meet(frames, frames)
    expected[1, 2:, 0], expected[0, 2:, 1] = (1, 2), (3, 4)
    np.testing.assert_array_equal(store[Frames.m], expected)


@pytest.mark.parametrize(
    ("function", "i", "message"),
    [
        (lambda v, i: v[i : i + 2], 3, "2 entries from index 3 are out of range for length 4"),
        (lambda v, i: v.segment(Vec2f, i), -1, "2 entries from index 3 are out of range"),
        (lambda v, i: v.segment(Vec2f, i), -5, "index -5 is out of range"),
        (lambda v, i: v[i : i + 2], -2, "does not have 2 entries"),
    ],
)
@in_kernels
def test_a_computed_block_must_fit(compute, function, i, message):
    with pytest.raises(KernelError, match=message):
        compute(function, Vec2f, (Vec4f, numbers(4)), (Int32, [0, 0, i, 0, 0]))


def assigns_twice(v, m, i):
    v.xx = v.xy


def assigns_past_the_end(v, m, i):
    v.xw = 0


def assigns_too_many(v, m, i):
    v.xy = v


def assigns_another_precision(v, m, i):
    v[:2] = Vec2d(0)


def assigns_a_vector_to_a_block(v, m, i):
    m[:3, :1] = v


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (assigns_twice, "names a component twice"),
        (assigns_past_the_end, "Vec3f has no component 'w'"),
        (assigns_too_many, "2 entries of a Vec3f cannot be assigned a Vec3f"),
        (assigns_another_precision, "cannot be assigned a Vec2d"),
        (assigns_a_vector_to_a_block, "3 x 1 entries of a Mat4f"),
        (lambda v, m, i: v.xyw, "Vec3f has no component w"),
        (lambda v, m, i: v[:4], "the slice :4 is out of range for length 3"),
        (lambda v, m, i: v[2:1], "is empty"),
        (lambda v, m, i: v[::0], "is empty"),
        (lambda v, m, i: v[:1.5], "made of integers, not float"),
        (lambda v, m, i: v[:i], "length of a slice must be known"),
        (lambda v, m, i: v[i : 2 * i + 1], "length of a slice must be known"),
        (lambda v, m, i: v.segment(Vec4f, i), "4 entries from index 0 are out of range"),
        (lambda v, m, i: v.segment(2, 0), r"as in segment\(Vec2f, 0\)"),
        (lambda v, m, i: m.block(Vec2f, 0, 0), r"as in block\(Mat2f, 0, 0\)"),
        (lambda v, m, i: m.block(Mat2d, 0, 0), "holds no Mat2d"),
        (lambda v, m, i: m.block(Mat2f, 0, 3), "2 entries from index 3"),
        (lambda v, m, i: m.row(slice(2)), "must be an integer"),
        (lambda v, m, i: Vec4f(v, 1, 2), "takes 4 parts or one, not 5"),
        (lambda v, m, i: Vec4f(v.xy, Vec2d(0)), "Float64"),
    ],
)
def test_mistakes_are_refused(function, message):
    with pytest.raises(StagingError, match=message):
        run(function, Store("python"), Vec3f, Mat4f, Int32)
