"""The error of attention's gradients on a capture's activations. See docs/numerics.md."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer
from _figures.tables import markdown
from torch import Tensor

import fovea
from fovea._captures.tensor_file import TensorFile
from fovea._measure import devices

#: Of Q, K and V in the layout NHD.
Attention = Callable[..., Tensor]


def pytorch(*qkv: Tensor) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)


FORWARDS: dict[str, Attention] = {
    "PyTorch's own, with its backward pass": pytorch,
    "Exact": fovea.attention,
    "INT8 with 16-bit values": partial(fovea.attention, quant=fovea.Sage(pv="16bit")),
    "INT8 with FP8 values": partial(fovea.attention, quant=fovea.Sage(pv="fp8")),
}


def gradients(attention: Attention, qkv: list[Tensor], d_out: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().to(d_out).requires_grad_() for x in qkv]
    return torch.autograd.grad(attention(*leaves), leaves, d_out)


def main(capture: Path, heads: int = 2, tokens: int = 4096, device: str = "auto") -> None:
    """Prints the worst layer's relative errors in bfloat16, for its first heads and tokens."""
    source, target = TensorFile(capture), devices.choose(device)
    noise = torch.Generator().manual_seed(0)
    worst = {name: torch.zeros(3) for name in FORWARDS}
    for problem in map(source.load, source.layers):
        qkv = [x[:1, :tokens, :heads].bfloat16() for x in (problem.q, problem.k, problem.v)]
        d_out = torch.randn(qkv[0].shape, generator=noise).to(target, torch.bfloat16)
        right = gradients(pytorch, qkv, d_out.double())
        for name, attention in FORWARDS.items():
            pairs = zip(gradients(attention, qkv, d_out), right, strict=True)
            errors = torch.stack([(x - y).norm() / y.norm() for x, y in pairs])
            worst[name] = torch.maximum(worst[name], errors.cpu())
    rows = [[name, *(f"{error:.3f}" for error in errors)] for name, errors in worst.items()]
    print(markdown(["Forward pass", "dQ", "dK", "dV"], rows))


if __name__ == "__main__":
    typer.run(main)
