"""The conversion of torch modules to ONNX, against torch itself."""

import numpy as np
import onnxruntime
import torch
from torch import nn

from hybridml.exporters.onnx.conversion import convert_module


class ScalarOperations(nn.Module):
    """Each output uses a Python float that float32 cannot represent."""

    def forward(self, columns):
        (x,) = columns
        return (
            *(x + 0.1, 0.1 - x, x * 1.000001, x / 0.3, 0.3 / x, x + 1e-9, x**0.7, x.cos()),
            *(x.clamp(0.3, 0.7), x.clamp(min=0.3), x.clamp(0.0, 1e300), x.where(x > 0.3, 0.1)),
            *(x * torch.tensor(0.1, dtype=x.dtype), x.maximum(x.new_tensor(0.3))),
            *((x <= 0.1).double(), (x == 0.1).double(), x + torch.full_like(x, 0.1)),
        )


def test_float64_constants_stay_exact():
    module, x = ScalarOperations(), torch.tensor([0.1, 0.5, 0.9, 3], dtype=torch.float64)
    expected = module([x])
    proto = convert_module(module, [x], ["x"], [f"y{index}" for index in range(len(expected))])
    actual = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, torch.stack(expected), rtol=1e-14)
    assert "Cos" not in {node.op_type for node in proto.graph.node}
