import numpy as np
import pytest
import torch

from hybridml.kernels.dense import ACTIVATIONS, apply_dense_layers, apply_dense_layers_portable
from hybridml.kernels.pool import pool_cyclic_windows, pool_cyclic_windows_portable
from hybridml.kernels.scan import run_sigmoid_scan, run_sigmoid_scan_portable
from hybridml.kernels.search import count_below_by_bisection
from hybridml.networks.members import Dense


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def assert_same_values_and_gradients(first, second, *inputs):
    results = []
    for function in (first, second):
        leaves = [x.clone().requires_grad_() for x in inputs]
        output = function(*leaves)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad((output * direction).sum(), leaves)])
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-4)


def test_the_compiled_sigmoid_is_the_logistic_function():
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([torch.nan])])[None, None]
    packed = torch.tensor([[1.0, 0.0]], requires_grad=True)
    actual = apply_dense_layers(x, packed, Dense(1, 1, (1, "sigmoid")).layers).detach()
    np.testing.assert_allclose(actual, x.double().sigmoid(), atol=2e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [1, 37, 700])
def test_dense_chain(activation, rows):
    dense = Dense(3, 2, (7, activation), (1, "tanh"), (4, activation))
    assert_same_values_and_gradients(
        lambda x, packed: apply_dense_layers(x, packed, dense.layers),
        lambda x, packed: apply_dense_layers_portable(x, packed, dense.layers),
        torch.randn(3, 2, rows),
        torch.randn_like(dense.packed) / 2,
    )


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (2, 1), (50, 16), (32, 5), (17, 35)])
def test_scan(rows, width):
    assert_same_values_and_gradients(
        run_sigmoid_scan,
        run_sigmoid_scan_portable,
        torch.randn(3, width, rows),
        torch.randn(3, width, width) / 2,
    )


@pytest.mark.parametrize(
    ("rows", "window"), [(1, 1), (1, 4), (3, 25), (25, 25), (60, 9), (64, 16), (47, 2), (130, 127)]
)
def test_pool(rows, window):
    assert_same_values_and_gradients(
        lambda x: torch.stack(pool_cyclic_windows(x, window)),
        lambda x: torch.stack(pool_cyclic_windows_portable(x, window)),
        torch.randn(2, 3, rows),
    )


@pytest.mark.parametrize("scan", [run_sigmoid_scan, run_sigmoid_scan_portable])
def test_a_diverged_member_stays_nan_and_affects_no_other(scan):
    drive, weight = torch.randn(3, 16, 9), torch.randn(3, 16, 16)
    expected = scan(drive, weight)
    weight[1, 0, 0] = torch.nan
    states = scan(drive, weight.requires_grad_())
    states.sum().backward()
    assert states[1, :, -1].isnan().all()
    torch.testing.assert_close(states[[0, 2]], expected[[0, 2]])
    assert weight.grad[[0, 2]].isfinite().all()


@pytest.mark.parametrize("knots", [1, 2, 3, 7, 8, 100])
def test_bisection_is_a_sorted_search(knots):
    ascending = torch.randint(0, 20, (knots,)).double().sort().values
    values = torch.arange(-1, 21, 0.5).double()
    assert (
        count_below_by_bisection(ascending, values).tolist()
        == np.searchsorted(ascending.numpy(), values.numpy()).tolist()
    )


def differentiate_squared_output(function):
    """The gradient of a squared output, as a function that can be differentiated again."""

    def compute_gradients(*inputs):
        actual = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.cat([gradient.flatten() for gradient in actual])

    return compute_gradients


def test_second_derivatives_are_those_of_the_portable_forms():
    dense = Dense(2, 3, (4, "tanh"), (3, "sigmoid"))
    x = torch.randn(2, 3, 6)
    for compiled, portable, inputs in [
        (
            lambda x, packed: apply_dense_layers(x, packed, dense.layers),
            lambda x, packed: apply_dense_layers_portable(x, packed, dense.layers),
            (x, dense.packed.detach()),
        ),
        (run_sigmoid_scan, run_sigmoid_scan_portable, (x, torch.randn(2, 3, 3))),
        (
            lambda x: sum(pool_cyclic_windows(x, 3)),
            lambda x: sum(pool_cyclic_windows_portable(x, 3)),
            (x,),
        ),
    ]:
        assert_same_values_and_gradients(
            differentiate_squared_output(compiled), differentiate_squared_output(portable), *inputs
        )


def test_the_second_derivative_of_a_tanh_unit_matches_the_closed_form():
    x = torch.linspace(-2, 2, 9)[None, None].requires_grad_()
    packed = torch.tensor([[1.0, 0.0]], requires_grad=True)
    output = apply_dense_layers(x, packed, Dense(1, 1, (1, "tanh")).layers)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close(second, -2 * x.tanh() / x.cosh() ** 2)


def test_the_portable_scan_gives_cudnn_a_long_sequence_in_segments(monkeypatch):
    lengths, rnn_tanh_original = [], torch.rnn_tanh
    monkeypatch.setattr(
        torch, "rnn_tanh", lambda x, *a: lengths.append(len(x)) or rnn_tanh_original(x, *a)
    )
    drive, weight = torch.randn(1, 2, 65_540), torch.randn(1, 2, 2)
    with torch.no_grad():
        torch.testing.assert_close(
            run_sigmoid_scan_portable(drive, weight), run_sigmoid_scan(drive, weight)
        )
    assert lengths == [65_535, 5]


def test_shapes_that_do_not_fit_are_rejected_before_a_kernel_runs():
    with pytest.raises(ValueError, match="4 channels do not fit"):
        Dense(1, 3, (2, "relu"))(torch.zeros(1, 4, 5))
    with pytest.raises(ValueError, match="4 channels do not fit"):
        run_sigmoid_scan(torch.zeros(1, 4, 5), torch.zeros(1, 3, 3))
    with pytest.raises(ValueError, match="at least one row"):
        pool_cyclic_windows(torch.zeros(1, 4, 0), 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_sizes_agree_with_the_portable_forms(seed):
    rows, n, width, window = np.random.default_rng(seed).integers(1, [100, 20, 40, 70]).tolist()
    layers = Dense(2, n, (width, "tanh")).layers

    def create_network(chain, scan, pool):
        return lambda x, packed, W: torch.cat(pool(scan(chain(x, packed, layers), W), window))

    assert_same_values_and_gradients(
        create_network(apply_dense_layers, run_sigmoid_scan, pool_cyclic_windows),
        create_network(
            apply_dense_layers_portable, run_sigmoid_scan_portable, pool_cyclic_windows_portable
        ),
        torch.randn(2, n, rows),
        torch.randn(2, (n + 1) * width) / n,
        torch.randn(2, width, width) / width,
    )
