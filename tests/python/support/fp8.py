"""torchao's FP8 linear layers. It refuses a CPU, though PyTorch has their product there too."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch


def on_any_device(device):
    """A context in which torchao quantises for this device. It skips a test that cannot."""
    api = pytest.importorskip("torchao.quantization.quant_api")
    if torch.device(device).type == "cpu":
        return mock.patch.object(api, "_check_hardware_support")
    if torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this GPU has no FP8")
    return nullcontext()


def quantize(model, recipe="row"):
    """Every linear layer whose sides allow it."""
    with on_any_device(next(model.parameters()).device):
        from torchao import quantization as ao

        if recipe == "weights":
            config = ao.Float8WeightOnlyConfig(set_inductor_config=False)
        else:
            granularity = {"row": ao.PerRow, "tensor": ao.PerTensor}[recipe]()
            config = ao.Float8DynamicActivationFloat8WeightConfig(
                granularity=granularity, set_inductor_config=False
            )
        ao.quantize_(model, config, _is_taken)
    assert quantized(model)
    return model


def _is_taken(module, name):
    is_linear = isinstance(module, torch.nn.Linear) and module.weight.dtype == torch.bfloat16
    return is_linear and not any(side % 16 for side in module.weight.shape)


def quantized(model):
    """The names of the layers that are."""
    weights = model.named_parameters()
    return [n.removesuffix(".weight") for n, x in weights if type(x).__name__ == "Float8Tensor"]
