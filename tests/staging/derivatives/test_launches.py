"""The adjoints of single launches, against slopes worked out by hand."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

import numpy as np
import pytest
from support.sources import import_source

from relalg import (
    Field,
    Float32,
    Global,
    Int32,
    Mat,
    Relation,
    Row,
    StagingError,
    Store,
    Vec,
    Vec2f,
    grad,
    gradient,
    kernel,
    log,
    maximum,
    minimum,
    row_id,
    sqrt,
    stop_gradient,
)
from relalg.staging import ir
from relalg.staging.derivatives.flows import flows_of
from relalg.staging.derivatives.launches import adjoint_of
from relalg.staging.ir.builder import Builder
from relalg.typed.fields import column_of
from relalg.typed.globals import register_of

Four = Vec[Literal[4], Float32]
Square = Mat[Literal[7], Literal[7], Float32]


class Boxes(Relation):
    x: Field[Boxes, Four]
    y: Field[Boxes, Float32]
    n: Field[Boxes, Int32]
    square: Field[Boxes, Square]


class Items(Relation):
    box: Field[Items, Row[Boxes]]
    x: Field[Items, Float32]


loss, extreme = Global(Float32), Global(Float32)


def product(x, n):
    p = 1.0
    for i in range(n):
        p *= x[i]
    return p


def squared_sum(x, n):
    s = 1.0
    for i in range(n):
        s += x[i]
    return s * s


def greatest(x, n):
    best = -9.0
    for i in range(n):
        if x[i] < best:
            continue
        best = x[i]
    return best


def until_negative(x, n):
    s = 0.0
    for i in range(n):
        if x[i] < 0:
            break
        s += x[i] ** 2
    return s


def squared_until_ten(x, n):
    v = x[0]
    while v < 10:
        v = v * v
    return v


def power(x, n):
    p = 1.0
    for _ in range(n):
        p *= x[0]
    return p


def component_twice(x, n):
    v = Vec2f(0)
    for _ in range(n):
        v[n - 2] = v[n - 2] + x[0]
    return v[0]


def first_large(x, n):
    for i in range(n):
        for j in range(i):
            if x[i] * x[j] > 10:
                return x[i] * x[j]
    return x[0]


def many_exits(x, n):
    p = x[0]
    for k in (*range(150),):
        p = p + x[1]
        if k == n:
            return p * x[2]
    return p


def root_by_choice(x, n):
    root = x[1] * sqrt(x[0])
    return root if x[0] > 0 else x[2]


def root_by_branch(x, n):
    root, result = x[1] * sqrt(x[0]), x[2]
    if n > 0:
        for i in range(n):
            if x[i] > 5:
                result += root * x[i]
    return result


def root_overwritten(x, n):
    result = sqrt(x[0])
    for i in range(1, n):
        result = x[i] if i == 1 else result * x[i]
    return result


def root_in_array(x, n):
    roots = Vec[Literal[80], Float32](0)
    for i in range(80):
        roots[i] = sqrt(x[i % 4])
    return roots[n]


def root_that_loses(x, n):
    return maximum(sqrt(x[0]), x[1])


def mean_of_none(x, n):
    weight, s = x[0] / Float32(n), x[1]
    for i in range(n):
        s += weight * x[i]
    return s


def stopped(x, n):
    return x[0] * stop_gradient(x[0] * x[1])


def slope_of_power(x, n):
    return grad(power)(x, n)[0]


def curvature_of_greatest(x, n):
    return grad(lambda y: grad(lambda z: greatest(z, n) ** 3)(y)[1])(x)[1]


@pytest.mark.parametrize(
    ("function", "x", "n", "slopes"),
    [
        (product, (2, 3, 4, 9), 3, (12, 8, 6, 0)),
        (product, (2, 0, 4, 9), 3, (0, 8, 0, 0)),
        (squared_sum, (2, 3, 9, 9), 2, (12, 12, 0, 0)),
        (greatest, (1, 5, 2, 9), 3, (0, 1, 0, 0)),
        (until_negative, (1, 2, -1, 3), 4, (2, 4, 0, 0)),
        (squared_until_ten, (2, 0, 0, 0), 0, (32, 0, 0, 0)),
        (power, (1.01, 0, 0, 0), 100, (267.80, 0, 0, 0)),
        (power, (1, 0, 0, 0), 1000, (1000, 0, 0, 0)),
        (power, (3, 0, 0, 0), 0, (0, 0, 0, 0)),
        (component_twice, (7, 0, 0, 0), 2, (2, 0, 0, 0)),
        (first_large, (1, 3, 4, 9), 4, (0, 4, 3, 0)),
        pytest.param(many_exits, (1, 2, 3, 0), 99, (3, 300, 201, 0), marks=pytest.mark.slow),
        (root_by_choice, (-1, 2, 3, 0), 0, (0, 0, 1, 0)),
        (root_by_branch, (-1, 2, 3, 0), 3, (0, 0, 1, 0)),
        (root_overwritten, (-1, 2, 3, 0), 3, (0, 3, 2, 0)),
        (root_in_array, (-1, 4, 0, -3), 41, (0, 0.25, 0, 0)),
        (root_that_loses, (0, 2, 0, 0), 0, (0, 1, 0, 0)),
        (mean_of_none, (1, 2, 0, 0), 0, (0, 1, 0, 0)),
        (stopped, (2, 3, 0, 0), 0, (6, 0, 0, 0)),
    ],
)
def test_control_flow(function, x, n, slopes, device):
    assert_slopes(function, x, n, slopes, device)


@pytest.mark.long
@pytest.mark.slow
def test_the_adjoint_of_a_loop_can_be_reversed_again(device):
    assert_slopes(slope_of_power, (1, 0, 0, 0), 70, (70 * 69, 0, 0, 0), device)
    assert_slopes(curvature_of_greatest, (1, 5, 2, 9), 3, (0, 6, 0, 0), device)


def assert_slopes(function, x, n, slopes, device):
    @kernel
    def add(b: Row[Boxes]) -> None:
        loss.value += function(b.x, b.n)

    store = Store(device)
    boxes = store.add(Boxes, 2)
    store[Boxes.x], store[Boxes.n] = [x, x], n
    d = gradient(store, lambda: add(boxes), loss, [Boxes.x])
    d.run()
    np.testing.assert_allclose(store[d[Boxes.x]], [slopes, slopes], rtol=3e-5)


@kernel
def total(b: Row[Boxes]) -> None:
    loss.value += b.y


def slopes_of(device, work, x, box, y):
    """Those of the sum of `Boxes.y`, by `Items.x` and by `Boxes.y`."""
    store = Store(device)
    boxes, items = store.add(Boxes, len(y)), store.add(Items, len(x))
    store[Items.x], store[Items.box], store[Boxes.y] = x, box, y
    d = gradient(store, lambda: (work(boxes, items), total(boxes))[1], loss, [Items.x, Boxes.y])
    d.run()
    return store[d[Items.x]].tolist(), store[d[Boxes.y]].tolist()


def test_tied_maxima_share_with_each_other_and_with_the_old_value(device):
    @kernel
    def lift(i: Row[Items]) -> None:
        i.box.y = maximum(i.box.y, i.x)

    x, box, y = [2, 2, 1, 3, 3, 3, 1], [0, 0, 0, 1, 1, 1, 2], [0, 3, 4, 5]
    found = slopes_of(device, lambda _, items: lift(items), x, box, y)
    assert found == ([0.5, 0.5, 0, 0.25, 0.25, 0.25, 0], [0, 0.25, 1, 1])


def test_a_product_over_rows_may_have_zeros(device):
    @kernel
    def scale(i: Row[Items]) -> None:
        i.box.y *= i.x

    x, box, y = [2, 4, 0, 4, 0, 0, 8], [0, 0, 1, 1, 2, 2, 3], [3, 3, 3, 0]
    found = slopes_of(device, lambda _, items: scale(items), x, box, y)
    assert found == ([12, 6, 12, 0, 0, 0, 0], [8, 0, 0, 8])


def test_a_product_over_rows_may_leave_the_range_of_its_type(device):
    @kernel
    def scale(i: Row[Items]) -> None:
        i.box.y *= i.x

    x, box = [1e-30, -1e-25, 2, -1e25, -1e20], [0, 0, 0, 1, 1]
    by_x, _ = slopes_of(device, lambda _, items: scale(items), x, box, [3, 2])
    np.testing.assert_allclose(by_x, [-6e-25, 6e-30, 0, -2e20, -2e25], rtol=1e-4)


def test_the_least_of_rounded_products_is_found_again(device):
    @kernel
    def lower(i: Row[Items]) -> None:
        extreme.value = minimum(extreme.value, log(2 + i.x * i.x) * i.x + 0.1)

    store, x = Store(device), np.linspace(0.37, 3, 50)
    items = store.add(Items, 50)
    store[Items.x], store[extreme] = x, math.inf
    d = gradient(store, lambda: lower(items), extreme, [Items.x])
    d.run()
    slope = math.log(2 + x[0] ** 2) + 2 * x[0] ** 2 / (2 + x[0] ** 2)
    np.testing.assert_allclose(store[d[Items.x]], [slope] + [0] * 49, rtol=1e-5)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_adjoint_takes_the_branches_that_rounding_chose(is_shared, device):
    @kernel
    def work(b: Row[Boxes]) -> None:
        product = b.x[0] * b.x[1]
        if is_shared:  # so it is rounded, though the adjoint has no second use for it
            b.square[0, 0] = product
        b.y = b.x[3] if product - b.x[2] > 0 else 0.0

    store, x = Store(device), np.random.default_rng(0).random((40, 4), np.float32)
    x[:, 2], x[:, 3] = x[:, 0] * x[:, 1], 1
    boxes = store.add(Boxes, 40)
    store[Boxes.x] = x
    d = gradient(store, lambda: (work(boxes), total(boxes))[1], loss, [Boxes.x])
    d.run()
    np.testing.assert_array_equal(store[d[Boxes.x]][:, 3], store[Boxes.y])


def test_a_query_may_carry_a_product_past_any_stack(device):
    @kernel
    def multiply(b: Row[Boxes]) -> None:
        for i in Items.box.inverse(b):
            b.y *= i.x

    rng = np.random.default_rng(0)
    x, box = rng.uniform(0.9, 1.1, 300), rng.permutation([0] * 260 + [1] * 33 + [3] * 7)
    by_x, by_y = slopes_of(device, lambda boxes, _: multiply(boxes), x, box, [2] * 4)
    products = np.array([x[box == k].prod() for k in range(4)])
    np.testing.assert_allclose(by_x, 2 * products[box] / x, rtol=1e-4)
    np.testing.assert_allclose(by_y, products, rtol=1e-4)


def test_an_elimination_in_place_gives_the_slope_of_a_determinant(device):
    @kernel
    def eliminate(b: Row[Boxes]) -> None:
        for k in range(b.n):
            loss.value += log(b.square[k, k])
            for i in range(k + 1, 7):
                factor = b.square[i, k] / b.square[k, k]
                for j in range(k, 7):
                    b.square[i, j] -= factor * b.square[k, j]

    store, squares = Store(device), np.random.default_rng(0).random((3, 7, 7)) + 4 * np.eye(7)
    boxes = store.add(Boxes, 3)
    store[Boxes.square], store[Boxes.n] = squares, 7
    d = gradient(store, lambda: eliminate(boxes), loss, [Boxes.square])
    d.run()
    expected = np.linalg.inv(squares).transpose(0, 2, 1)
    np.testing.assert_allclose(store[d[Boxes.square]], expected, atol=1e-6)


def test_a_line_is_printed_once(device, capfd):
    @kernel
    def say(i: Row[Items]) -> None:
        for _ in range(row_id(i) + 1):
            print("turn")
            i.box.y += i.x * i.x

    assert slopes_of(device, lambda _, items: say(items), [3], [0], [0]) == ([6], [1])
    assert capfd.readouterr().out == "turn\n"


def staged(work, relation):
    store = Store("python")
    sets = {x: store.add(x, 1) for x in (Boxes, Items)}
    with work._inspected(sets[relation].__data__, (), {}) as found:
        return found


def adjoint(work, relation=Boxes):
    found = staged(work, relation)
    targets = [*found.effects.columns, *found.effects.registers]
    shadows = {x: dataclasses.replace(x, name=f"d {x}") for x in targets}
    return adjoint_of(found.differentiable(), shadows, targets, targets)


def test_flows_tell_what_is_overwritten_and_from_what():
    @kernel
    def work(b: Row[Boxes]) -> None:
        b.y = b.x[0] * Float32(b.n) if b.square[0, 0] > 0 else 0.0
        if b.n > 0:
            b.x = Four(1)
        loss.value += b.y

    flows = flows_of(staged(work, Boxes).program)
    x, y, total = column_of(Boxes.x), column_of(Boxes.y), register_of(loss)
    assert flows == ({y: {x}, x: {x}, total: {x, total}}, {y})


def test_a_linear_kernel_reads_only_its_keys_and_scatters_once():
    @kernel
    def work(i: Row[Items]) -> None:
        i.x += 2 * i.box.y
        for _ in range(i.box.n):
            i.x -= i.box.y

    found = adjoint(work, Items)
    assert sorted(map(str, found.reads)) == ["Boxes.n", "Items.box"]
    nodes = ir.walk(found.passes[0].program.body)
    assert [str(x.column) for x in nodes if isinstance(x, ir.StoreField)] == ["d Boxes.y"]


@kernel
def sum_query(b: Row[Boxes]) -> None:
    s = 0.0
    for i in Items.box.inverse(b):
        if i.x > 9:
            break
        if i.x < 0:
            continue
        s += sqrt(i.x)
    b.y += s


@kernel
def sum_series(b: Row[Boxes]) -> None:
    s, k = b.x[1], Int32(1)
    while k < b.n:
        s += sqrt(b.x[0] + Float32(k))
        k *= 2
    b.y += s


@pytest.mark.parametrize("work", [sum_query, sum_series])
def test_a_loop_that_only_sums_needs_no_stack(work):
    nodes = list(ir.walk(adjoint(work).passes[0].program.body))
    assert sum(isinstance(x, ir.ForEach | ir.Loop) for x in nodes) == 1
    assert not any(isinstance(x, ir.LoadElement) for x in nodes)


@pytest.mark.parametrize("head", ["if a > b.x[{k} % 4]:", "for _ in range(b.n):"])
def test_code_grows_in_step_with_nesting(head, tmp_path):
    def size(depth):
        lines = [f"from {__name__} import *", "from relalg import sin", "@kernel"]
        lines += ["def work(b: Row[Boxes]):", " a = b.y"]
        for k in range(1, depth + 1):
            lines += [" " * k + head.format(k=k), " " * k + f" a = sin(a * {k + 1})"]
        lines += [" " * k + "a = a * a" for k in range(depth, 0, -1)] + [" b.y = a"]
        module = import_source(tmp_path / f"nested_{depth}_{head[:2]}.py", "\n".join(lines))
        return sum(1 for _ in ir.walk(adjoint(module.work).passes[0].program.body))

    # A loop runs again for each loop round it, but those copies are small.
    assert size(8) < (2.3 if head.startswith("if") else 3) * size(4)


def test_a_claimed_slot_is_refused():
    code = Builder()
    code.claim(column_of(Boxes.n), code.item)
    with pytest.raises(StagingError, match="needs a Claim"):
        flows_of(code.program("claim"))
