"""The error of 8-bit attention on inputs whose scores INT8 cannot hold. See docs/numerics.md."""

from collections.abc import Callable

import torch
import typer
from _figures.tables import markdown
from torch import Tensor

import fovea
from fovea._measure import devices
from fovea._measure.problem import accuracy

QUERIES, HEAD_DIM = 512, 128
RECIPES = {
    "`Sage()`": fovea.Sage(pv="fp8"),
    "With `k_block=1`": fovea.Sage(pv="fp8", k_block=1),
    'With `pv="16bit"`': fovea.Sage(pv="16bit"),
    "Exact": None,
}


def shared_component(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return q + 10 * torch.randn_like(q[:, :, :1]), k


def long_key(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The first key points along channel 0, and every query leans the other way."""
    q[..., 0], k[:, :, 0] = -4, 0
    k[:, :, 0, 0] = 100 * HEAD_DIM**0.5
    return q, k


def large_scores(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    largest = (q @ k.mT).amax((2, 3), keepdim=True) / HEAD_DIM**0.5
    return q * 200 / largest, k


#: The number of keys, and what is done to Q and K, which are noise in the layout HND.
INPUTS: dict[str, tuple[int, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]]] = {
    "All queries share a component ten times as long as the rest": (8192, shared_component),
    "One key is 100 times as long as the others, though no query attends to it": (77, long_key),
    "Scores reach 200": (8192, large_scores),
}


def main(heads: int = 16, device: str = "auto") -> None:
    """Prints the relative errors in bfloat16, against float64."""
    target, rows = devices.choose(device), []
    for name, (keys, spoil) in INPUTS.items():
        torch.manual_seed(0)
        q, k, v = (torch.randn(1, heads, tokens, HEAD_DIM) for tokens in (QUERIES, keys, keys))
        q, k, v = (x.to(target, torch.bfloat16) for x in (*spoil(q, k), v))
        right = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
        outputs = (fovea.attention(q, k, v, quant=each, layout="HND") for each in RECIPES.values())
        errors = (f"{accuracy(out, right)[0]:.3f}" for out in outputs)
        rows.append([name, f"{keys:,}", *errors])
    print(markdown(["Input", "Keys", *RECIPES], rows))


if __name__ == "__main__":
    typer.run(main)
