"""Small programs whose gradients other tools get wrong, with the values worked out by hand."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Int32,
    Mat2d,
    Relation,
    Row,
    StagingError,
    Store,
    Vec2d,
    Vec3d,
    Vec4d,
    eigh,
    gradient,
    kernel,
    length,
    select,
    sin,
    sqrt,
    svd,
)


class Items(Relation):
    x: Field[Items, Float64]
    y: Field[Items, Float64]
    b: Field[Items, Float64]
    v: Field[Items, Vec4d]
    n: Field[Items, Int32]
    other: Field[Items, Row[Items]]


loss, triple = Global(Float64), Global(Vec3d)


@kernel
def total(r: Row[Items]) -> None:
    loss.value += r.y


def slopes(device, start, *steps, wrt=None):
    """The gradient of the sum of `y`. A step is a kernel's body, or a field and what to load."""
    store = Store(device)
    items = store.add(Items, len(next(iter(start.values()))))
    for field, values in start.items():
        store[field] = values
    graph = Graph(store)
    for step in steps:
        if isinstance(step, tuple):
            graph.call(store.__setitem__, *step)
        else:
            graph.call(kernel(step), items)
    graph.call(total, items)
    wrt = wrt or list(start)[:1]
    d = gradient(store, graph, loss, wrt)
    d.run()
    return pytest.approx(np.ravel([store[d[x]] for x in wrt]).tolist(), rel=1e-9, abs=1e-12)


def square(r: Row[Items]) -> None:
    r.y = r.x * r.x


def test_an_input_that_is_overwritten_later(device):
    assert slopes(device, {Items.x: [3]}, square, (Items.x, 5)) == [6]


def test_a_square_in_place(device):
    def in_place(r: Row[Items]) -> None:
        r.y = r.y * r.y

    assert slopes(device, {Items.y: [3]}, in_place) == [6]


def test_a_product_in_place(device):
    def assign(r: Row[Items]) -> None:
        r.y = r.x

    def scale(r: Row[Items]) -> None:
        r.y *= r.b

    start = {Items.x: [2], Items.b: [3]}
    assert slopes(device, start, assign, scale, wrt=list(start)) == [3, 2]


def test_an_integer_that_is_overwritten_later(device):
    def add_some(r: Row[Items]) -> None:
        for i in range(r.n):
            r.y += r.v[i]

    start = {Items.v: [[1, 2, 3, 4]], Items.n: [2]}
    assert slopes(device, start, add_some, (Items.n, 3)) == [1, 1, 0, 0]


def follow(r: Row[Items]) -> None:
    r.y += r.other.x**2


def point_at_itself(r: Row[Items]) -> None:
    r.other = r


@pytest.mark.parametrize("change", [(Items.other, 2), (Items.other, [2, 2, 1]), point_at_itself])
def test_a_key_that_is_overwritten_later(device, change):
    start = {Items.x: [1, 2, 3], Items.other: [1, 0, 0]}
    assert slopes(device, start, follow, change) == [4, 4, 0]


def test_a_temporary_field_is_active_by_itself(device):
    def first(r: Row[Items]) -> None:
        r.b = r.x * r.x

    def second(r: Row[Items]) -> None:
        r.y = r.b * r.b

    assert slopes(device, {Items.x: [2]}, first, second) == [32]


def test_the_derivative_is_by_the_starting_value(device):
    def grow(r: Row[Items]) -> None:
        r.y *= 2 * r.y

    assert slopes(device, {Items.y: [1]}, grow) == [4]


def test_the_host_cannot_add_to_the_loss_but_a_scalar_step_can(device):
    store, x = Store(device), Global(Float64)

    def on_the_host():
        store[loss] = store[loss] + np.sin(store[x])

    def add():
        loss.value += sin(x.value)

    with pytest.raises(StagingError, match="cannot be part of a graph"):
        gradient(store, on_the_host, loss, [x])
    graph = Graph(store)
    graph.scalar(add)
    d = gradient(store, graph, loss, [x])
    d.run()
    assert store[d[x]] == 1


def product(r: Row[Items]) -> None:
    p = Float64(1)
    for i in range(r.n):
        p *= r.v[i]
    r.y = p


def square_of_a_sum(r: Row[Items]) -> None:
    s = Float64(1)
    for i in range(r.n):
        s += r.v[i]
    r.y = s * s


def greatest(r: Row[Items]) -> None:
    best = Float64(0)
    for i in range(r.n):
        if r.v[i] < best:
            continue
        best = r.v[i]
    r.y = best


def squares_until_negative(r: Row[Items]) -> None:
    for i in range(r.n):
        if r.v[i] < 0:
            break
        r.y += r.v[i] ** 2


def square_while_small(r: Row[Items]) -> None:
    v = r.v[0]
    while v < 10:
        v = v * v
    r.y = v


def power(r: Row[Items]) -> None:
    p = Float64(1)
    for _ in range(r.n):
        p *= r.v[0]
    r.y = p


def add_to_a_component(r: Row[Items]) -> None:
    v = Vec2d(0)
    v[0] = v[0] + r.v[0]
    v[0] = v[0] + r.v[0]
    r.y = v[0]


def guarded_root(r: Row[Items]) -> None:
    r.y = select(r.v[0] > 0, sqrt(r.v[0]), 0)


def squared_length(r: Row[Items]) -> None:
    r.y = length(r.v) ** 2


def rotation(r: Row[Items]) -> None:
    u, _, vh = svd(Mat2d([[1, r.v[0]], [0, 1]]))
    r.y = (u @ vh)[0, 1]


def matrix_square(r: Row[Items]) -> None:
    w, q = eigh(Mat2d([[1, r.v[0]], [r.v[0], 1]]))
    r.y = (q @ Mat2d([[w[0] ** 2, 0], [0, w[1] ** 2]]) @ q.T)[0, 1]


def early_out(r: Row[Items]) -> None:
    r.y = 0 if r.v[0] == 0 else 3 * r.v[0]


@pytest.mark.parametrize(
    ("body", "v", "n", "expected"),
    [
        (product, [2, 3, 4, 5], 3, [12, 8, 6, 0]),
        (square_of_a_sum, [2, 3, 4, 5], 2, [12, 12, 0, 0]),
        (greatest, [1, 5, 2, 9], 3, [0, 1, 0, 0]),
        (squares_until_negative, [1, 2, -1, 3], 4, [2, 4, 0, 0]),
        (square_while_small, [2, 0, 0, 0], 0, [32, 0, 0, 0]),
        (power, [1.01, 0, 0, 0], 100, [100 * 1.01**99, 0, 0, 0]),
        (add_to_a_component, [1, 0, 0, 0], 0, [2, 0, 0, 0]),
        (guarded_root, [-1, 0, 0, 0], 0, [0, 0, 0, 0]),
        (squared_length, [0, 0, 0, 0], 0, [0, 0, 0, 0]),
        (matrix_square, [0, 0, 0, 0], 0, [2, 0, 0, 0]),
        (rotation, [0, 0, 0, 0], 0, [0.5, 0, 0, 0]),
        (early_out, [0, 0, 0, 0], 0, [0, 0, 0, 0]),  # the branch's slope, as the manual warns
    ],
)
def test_loops_and_singular_points(device, body, v, n, expected):
    assert slopes(device, {Items.v: [v], Items.n: [n]}, body) == expected


def test_each_row_adds_all_of_a_global_in_a_loop(device):
    def add_all(r: Row[Items]) -> None:
        for i in range(r.n):
            r.y += triple.value[i]

    assert slopes(device, {Items.n: [3] * 5}, add_all, wrt=[triple]) == [5, 5, 5]


def test_tied_maxima_share_the_derivative(device):
    def most(r: Row[Items]) -> None:
        r.other.y = max(r.other.y, r.x)

    assert slopes(device, {Items.x: [2, 2, 1], Items.other: [0, 0, 0]}, most) == [0.5, 0.5, 0]
