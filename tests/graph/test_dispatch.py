"""The adapter for PyTorch's private interfaces."""

import torch

from hybridml.graph.dispatch import Symbolic, find_decomposition, get_operator_name


def test_composite_operators_arrive_decomposed():
    names = []

    def record_name(operator, args, kwargs):
        names.append(get_operator_name(operator))
        return tensor

    tensor = Symbolic(torch.zeros(2, 3, dtype=torch.long), torch.float64, record_name)
    torch.cat([torch.ones(1, 3), tensor.square()])
    assert names == ["pow", "cat"] and (tensor.shape, tensor.dtype) == ((2, 3), torch.float64)


def test_a_decomposition_computes_its_operator():
    x, operator = torch.linspace(-2, 2, 5), torch.ops.aten.elu.default
    torch.testing.assert_close(find_decomposition(operator)(x), operator(x))
