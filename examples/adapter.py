"""An adapter of one's own: tell fovea where CogVideoX's tokens lie, and it can be sparse.

The model is tiny and random, so this runs anywhere and downloads nothing.
"""

import math

import torch
from diffusers import CogVideoXTransformer3DModel

import fovea
from fovea.integrations import Adapter, TokenLayout, register


@register
class CogVideoX(Adapter):
    models = (CogVideoXTransformer3DModel,)

    def layout(self, inputs):
        """Each block attends to one sequence: the text, and then the video's patches."""
        config = self.model.config
        _, frames, _, height, width = inputs["hidden_states"].shape
        patch, depth = config.patch_size, config.patch_size_t or 1
        grid = (frames // depth, height // patch, width // patch)
        text = inputs["encoder_hidden_states"].shape[1]
        return TokenLayout(text + math.prod(grid), grid, sink=(0, text))


device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
sizes = {"num_attention_heads": 2, "num_layers": 2, "text_embed_dim": 32, "time_embed_dim": 32}
model = CogVideoXTransformer3DModel(**sizes, max_text_seq_length=40).to(device).type(dtype)
latents = torch.randn(1, 4, 16, 32, 32).to(device, dtype)
prompt = torch.randn(1, 40, 32).to(device, dtype)

# The grid gives SOL its Hilbert order, and the sink keeps the text exact.
config = fovea.Config(sparse=fovea.Sol(token_order="hilbert"), disabled_until_timestep=0.8)
with torch.no_grad(), fovea.accelerate(model, config) as handle:
    for timestep in (999, 500):
        model(latents, prompt, torch.tensor([timestep], device=device))
    print(handle.report())
