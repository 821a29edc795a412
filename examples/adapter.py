"""An adapter of one's own: tell fovea where EasyAnimate's tokens lie, and it can be sparse.

The model is tiny and random, so this runs anywhere and downloads nothing.
"""

import math

import torch
from diffusers import EasyAnimateTransformer3DModel

import fovea
from fovea.integrations import Adapter, TokenLayout, register


@register
class EasyAnimate(Adapter):
    models = (EasyAnimateTransformer3DModel,)

    def layout(self, inputs):
        """Each block attends to one sequence: the text, and then the video's patches."""
        frames, height, width = inputs["hidden_states"].shape[2:]
        patch = self.model.config.patch_size
        grid = (frames, height // patch, width // patch)
        prompts = (inputs["encoder_hidden_states"], inputs.get("encoder_hidden_states_t5"))
        text = sum(each.shape[1] for each in prompts if each is not None)
        return TokenLayout(text + math.prod(grid), grid, sink=(0, text))


device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)
sizes = {"num_attention_heads": 2, "num_layers": 2, "text_embed_dim": 32, "time_embed_dim": 32}
model = EasyAnimateTransformer3DModel(**sizes, in_channels=16, out_channels=16, patch_size=2)
model = model.to(device).type(dtype)
latents = torch.randn(1, 16, 4, 32, 32).to(device, dtype)
prompt = torch.randn(1, 40, 32).to(device, dtype)

# The grid gives SOL its Hilbert order, and the sink keeps the text exact.
config = fovea.Config(sparse=fovea.Sol(token_order="hilbert"), disabled_until_timestep=0.8)
with torch.no_grad(), fovea.accelerate(model, config) as handle:
    for timestep in (999, 500):
        model(latents, torch.tensor([timestep], device=device), encoder_hidden_states=prompt)
    print(handle.report())
