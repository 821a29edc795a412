"""Fine-tunes a small Wan with VSA, saves it, and loads it again.

The model is tiny and starts from random weights, and its clips are drifting waves, so that a CPU
needs under a minute. For real work, load a pretrained transformer and your own latents.
"""

import argparse
import math
import tempfile

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

import fovea
from fovea.integrations import add_gates

#: Channels, frames, rows and columns. That makes 256 tokens, in four of VSA's tiles.
LATENT = (4, 4, 16, 16)


def small_wan() -> WanTransformer3DModel:
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 256, "num_layers": 2}
    return WanTransformer3DModel(**sizes, in_channels=4, out_channels=4, text_dim=4, freq_dim=32)


def clips(batch: int) -> tuple[Tensor, Tensor]:
    """Latents of a wave that drifts, and as their "prompts" its direction and phase."""
    angles = 2 * math.pi * torch.rand(2, batch)
    direction, phase = angles[..., None, None, None, None]
    channel, time, y, x = torch.meshgrid(*map(torch.arange, LATENT), indexing="ij")
    along = x * direction.cos() + y * direction.sin()
    latents = (0.4 * (along - time) + phase + channel).sin()
    return latents, torch.cat((angles.cos(), angles.sin())).T[:, None]


def flow_loss(model: WanTransformer3DModel, latents: Tensor, prompts: Tensor) -> Tensor:
    """Wan's own objective: from a blend of a clip and noise, predict their difference."""
    noise = torch.randn_like(latents)
    level = torch.rand(len(latents), 1, 1, 1, 1, device=latents.device)
    with torch.autocast(latents.device.type, torch.bfloat16, enabled=latents.is_cuda):
        predicted = model(latents.lerp(noise, level), 1000 * level.flatten(), prompts).sample
    return (predicted - (noise - latents)).square().mean()


def fine_tune(folder: str, steps: int, device: str) -> list[float]:
    model = small_wan().to(device)
    add_gates(model, fovea.Vsa(0.5))
    model.enable_gradient_checkpointing()
    handle = fovea.accelerate(model, "fast")  # With gates, this is VSA.

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for step in range(steps):
        loss = flow_loss(model, *(x.to(device) for x in clips(4)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step}: loss {losses[-1]:.3f}")
    print(handle.report())
    model.save_pretrained(folder)
    return losses


@torch.no_grad()
def evaluate(folder: str, device: str) -> float:
    # diffusers warns that it drops the gates. `accelerate` reads them, and their sparsity.
    model = WanTransformer3DModel.from_pretrained(folder).to(device)
    handle = fovea.accelerate(model, "fast")
    loss = flow_loss(model, *(x.to(device) for x in clips(16))).item()
    print(f"loaded again: loss {loss:.3f}\n{handle.report()}")
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        fine_tune(folder, arguments.steps, arguments.device)
        evaluate(folder, arguments.device)


if __name__ == "__main__":
    main()
