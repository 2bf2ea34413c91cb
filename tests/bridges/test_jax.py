import importlib

import numpy as np
import pytest
from support.bridges import INPUTS, OUTPUTS, Cells, arguments, assert_close, model, need, simulation

from relalg import DataError
from relalg.bridges import jax_function

pytestmark = pytest.mark.slow  # the import alone takes seconds


@pytest.fixture
def jax():
    jax = need("jax")
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="module")
def bridged():
    need("jax")
    store, graph = simulation()
    return store, jax_function(store, graph, INPUTS, OUTPUTS)


def twice(f):
    def loss(height, speed, damping):
        middle, _ = f(height, speed, damping)
        return f(middle / 2, speed[::-1], 0.25)[1]

    return loss


def test_check_grads(jax, device):
    f = jax_function(*simulation(device), INPUTS, OUTPUTS)
    check_grads = importlib.import_module("jax.test_util").check_grads
    for each in (f, jax.jit(f)):
        check_grads(each, arguments(1), order=1, modes=["rev"])


def test_transformations(jax, bridged):
    store, ours = bridged
    batch = [np.stack(x) for x in zip(arguments(1), arguments(2), arguments(3), strict=True)]

    def results(f):
        slopes = jax.value_and_grad(twice(f), (0, 1, 2))
        return jax.tree.leaves(
            [
                slopes(*arguments(1)),
                jax.jit(jax.vmap(slopes))(*batch),
                jax.jit(jax.jacrev(f, 2))(*arguments(1)),
                jax.grad(lambda x: jax.lax.map(lambda y: f(*y)[1], x).sum())(batch),
            ]
        )

    assert_close(results(ours), results(jax.jit(model(jax.numpy, store))))


@pytest.mark.parametrize("is_local", [False, True])
def test_either_precision(jax, bridged, is_local):
    """A setting that is local to a thread does not reach a callback on another."""
    store, f = bridged
    expected = jax.grad(twice(model(jax.numpy, store)), (0, 1, 2))(*arguments(1))
    jax.config.update("jax_enable_x64", False)
    with jax.enable_x64(is_local):
        slopes = jax.grad(twice(f), (0, 1, 2))
        for each in (slopes, jax.jit(slopes)):
            found = each(*map(jax.numpy.asarray, arguments(1)))
            assert {x.dtype.name for x in found} == {"float64" if is_local else "float32"}
            assert_close(found, expected, 1e-9 if is_local else 1e-5)


def test_compiled_code_follows_the_store(jax):
    store, graph = simulation()
    f = jax.jit(jax_function(store, graph, INPUTS, OUTPUTS))
    (_, total), pull_back = jax.vjp(f, *arguments(1))
    total.block_until_ready()
    store[Cells.weight] = 0.5
    assert_close(f(*arguments(1)), model(np, store)(*arguments(1)))
    with pytest.raises(Exception, match=r"Cells\.weight changed"):
        jax.block_until_ready(pull_back((np.ones((3, 4)), np.array(1.0))))


def test_other_derivatives_are_refused(jax, bridged):
    height, speed, damping = arguments(1)

    def loss(x):
        return bridged[1](height, speed, x)[1]

    with pytest.raises((TypeError, ValueError), match=r"forward-mode|JVP"):
        jax.jvp(loss, (damping,), (damping,))
    for second in (jax.grad(jax.grad(loss)), jax.hessian(loss)):
        with pytest.raises(ValueError, match="JVP"):
            second(damping)


def test_bad_arguments(jax, bridged):
    height, speed, damping = arguments(1)
    for given, message in [
        ((height, speed), "an argument for each"),
        ((height.astype(np.float32), speed, damping), "takes float64 .* not float32"),
        ((height.T, speed, damping), r"Cells.height takes .* \(3, 4\), not .* \(4, 3\)"),
    ]:
        with pytest.raises(DataError, match=message):
            jax.jit(bridged[1])(*given)
