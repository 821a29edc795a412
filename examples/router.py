"""A router of one's own: each block of queries attends to the key blocks that suit it best.

The Wan is tiny and random, so this runs anywhere and downloads nothing.
"""

import math

import torch
from diffusers import WanTransformer3DModel

import fovea

DENSITY = 0.25


def top_blocks(q, k, context):
    """Q and K are [B,S,H,D]. `context` has the layer, the step and the tokens' layout."""
    if context.step == 0:
        return None  # The first step lays out the picture, so it stays dense.
    (q_means, _), (k_means, _) = fovea.pool(q), fovea.pool(k)  # One for each 64 tokens.
    scores = torch.einsum("bqhd,bkhd->bhqk", q_means.float(), k_means.float())
    scores.diagonal(dim1=-2, dim2=-1).fill_(math.inf)  # Every block sees itself.
    best = scores.topk(math.ceil(DENSITY * scores.shape[-1])).indices
    return fovea.BlockSparse(torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True))


device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
model = WanTransformer3DModel(num_attention_heads=2, num_layers=2, ffn_dim=64, text_dim=32)
model.to(device).type(dtype)
latents = torch.randn(1, 16, 4, 32, 32).to(device, dtype)
prompt = torch.randn(1, 40, 32).to(device, dtype)

config = fovea.Config(sparse=top_blocks, dense_layers=[0])
with torch.no_grad(), fovea.accelerate(model, config) as handle:
    for timestep in (999, 666, 333):
        velocity = model(latents, torch.tensor([timestep], device=device), prompt).sample
        latents = latents - velocity / 3
    print(handle.report())
