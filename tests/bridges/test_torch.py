import numpy as np
import pytest
from support.bridges import INPUTS, OUTPUTS, Cells, arguments, model, need, simulation

from relalg import DataError, Field, Float32, Global, Relation, Row, StagingError, Store, kernel
from relalg.bridges import torch_function
from relalg.gradients.tape import Tape

pytestmark = pytest.mark.slow  # the import alone takes seconds


@pytest.fixture(scope="module")
def torch():
    return need("torch")


@pytest.fixture(scope="module")
def both(torch):
    store, graph = simulation()
    return torch_function(store, graph, INPUTS, OUTPUTS), model(torch, store)


@pytest.fixture
def tensors(torch):
    return lambda seed=1: [torch.tensor(x, requires_grad=True) for x in arguments(seed)]


def test_gradcheck(torch, tensors, device):
    f = torch_function(*simulation(device), INPUTS, OUTPUTS)
    is_cpu = device == "cpu"  # elsewhere, sums may round differently each time
    assert torch.autograd.gradcheck(f, tensors(), fast_mode=not is_cpu, nondet_tol=1e-12)


class Points(Relation):
    x: Field["Points", Float32]


def test_a_gradient_is_counted_once(torch, device):
    """Case 26 of the known faults."""
    y, store = Global(Float32), Store(device)

    @kernel
    def add_squares(p: Row[Points]) -> None:
        y.value += p.x * p.x

    points = store.add(Points, 1)
    f = torch_function(store, lambda: add_squares(points), [Points.x], [y])
    x = torch.tensor([3.0], requires_grad=True)
    for expected in (6, 12):
        (result,) = f(x)
        result.backward()
        assert (result.item(), x.grad.item()) == (9, expected)


def test_calls_compose_and_outputs_may_go_unused(torch, tensors, both):
    def slopes(f):
        height, speed, damping = given = tensors()
        middle, _ = f(height.T.contiguous().T, speed.flip(0), damping)
        constant = speed.detach()[:1].expand(speed.shape)
        _, total = f(middle.tanh(), constant, damping * 2)
        total.backward(retain_graph=True)
        (middle.sum() + total).backward()
        return middle, total, *(x.grad for x in given)

    torch.testing.assert_close(*map(slopes, both))


def test_a_lazy_negation_is_kept(torch, tensors, both):
    height, *rest = tensors()
    negated = torch.complex(height, height).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(*(f(negated, *rest) for f in both))


def test_the_functional_interface(torch, tensors, both):
    slopes = (torch.func.grad(lambda *x, f=f: f(*x)[1], (0, 1, 2))(*tensors()) for f in both)
    torch.testing.assert_close(*slopes)
    with pytest.raises(RuntimeError, match="vmap"):
        torch.func.vmap(both[0])(*(x[None] for x in tensors()))


def test_no_grad_saves_nothing(torch, tensors, monkeypatch):
    store, graph = simulation()
    f = torch_function(store, graph, INPUTS, OUTPUTS)
    monkeypatch.setattr(Tape, "forward", property(lambda _: pytest.fail("it ran")), raising=False)
    with torch.no_grad():
        torch.testing.assert_close(f(*tensors()), model(torch, store)(*tensors()))
    assert not f(*(x.detach() for x in tensors()))[0].requires_grad


def test_changes_before_the_backward_pass_are_refused(torch, tensors):
    store, graph = simulation()
    f, given = torch_function(store, graph, INPUTS, OUTPUTS), tensors()
    total = f(*given)[1]
    with torch.no_grad():
        given[0] += 1
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
    total = f(*given)[1]
    store[Cells.weight] = 1
    with pytest.raises(DataError, match=r"Cells\.weight changed"):
        total.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # from PyTorch's own forward mode
def test_other_derivatives_are_refused(torch, tensors, both):
    f, given = both[0], tensors()
    (slope,) = torch.autograd.grad(f(*given)[1], given[2], create_graph=True)
    with pytest.raises(StagingError, match="second derivatives"):
        (slope + given[2] ** 2).backward()
    with pytest.raises(StagingError, match="second derivatives"):
        torch.autograd.functional.hessian(lambda x: f(*given[:2], x)[1], given[2])
    with pytest.raises(StagingError, match="forward-mode"):
        torch.func.jvp(f, tuple(given), tuple(given))


def test_bad_arguments(tensors, both):
    height, speed, damping = tensors()
    for given, message in [
        ((height, speed), "an argument for each of Cells.height, Cells.speed, damping"),
        ((height.float(), speed, damping), "takes torch.float64 .* not torch.float32"),
        ((height, speed[0], damping), r"Cells.speed takes .* \(3, 4, 2\), not .* \(4, 2\)"),
        ((np.zeros((3, 4)), speed, damping), "dense tensors"),
        ((height.to_sparse(), speed, damping), "dense tensors"),
    ]:
        with pytest.raises(DataError, match=message) as error:
            both[0](*given)
        assert "both[0](*given)" in str(error.value)
