"""Small diffusers models and pipelines, with random weights and the real head size."""

import copy
import functools
import re
from collections import Counter

import pytest
import torch

from fovea import BlockSparse, _core, tuning
from fovea._measure import timing
from fovea.integrations import _registry
from fovea.integrations._runtime import choice

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "in_channels": 4}
WAN = {"out_channels": 4, "text_dim": 16, "freq_dim": 32, "ffn_dim": 64, "num_layers": 2}
LTX2 = {
    "out_channels": 4,
    "cross_attention_dim": 256,
    "audio_in_channels": 4,
    "audio_out_channels": 4,
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 64,
    "audio_cross_attention_dim": 128,
    "caption_channels": 16,
    "num_layers": 1,
    "rope_type": "split",
}
FLUX = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 24}
#: Each variant's class and settings.
VARIANTS = {
    "wan": ("WanTransformer3DModel", WAN),
    "wan-i2v": ("WanTransformer3DModel", {**WAN, "image_dim": 16, "added_kv_proj_dim": 256}),
    "wan-ti2v": ("WanTransformer3DModel", WAN),
    "flux": ("FluxTransformer2DModel", {**FLUX, "pooled_projection_dim": 16}),
    "flux2": ("Flux2Transformer2DModel", {**FLUX, "guidance_embeds": False, "mlp_ratio": 1}),
    "ltx2": ("LTX2VideoTransformer3DModel", LTX2),
    "ltx2.3": (
        "LTX2VideoTransformer3DModel",
        {**LTX2, "rope_type": "interleaved", "perturbed_attn": True, "gated_attn": True},
    ),
}
FAMILIES = ("wan", "flux", "flux2", "ltx2")
GRID = (3, 8, 11)
TEXT = 24
#: At these sizes the tuner may well pick PyTorch for every call.
UNCHANGED_IS_FINE = pytest.mark.filterwarnings("ignore:fovea changed no attention call")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@functools.cache
def _build(variant, seed, **changes):
    name, settings = VARIANTS[variant]
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = getattr(diffusers, name)(**{**HEADS, **settings, **changes})
        # Unequal and large, so that a misplaced norm shows and attention is far from uniform.
        for module in model.modules():
            if isinstance(module, torch.nn.RMSNorm):
                torch.nn.init.uniform_(module.weight, 0.5, 2)
    return model.eval().requires_grad_(False)


def transformer(variant, seed=0, **changes):
    return copy.deepcopy(_build(variant, seed, **changes))


def inputs(variant, timestep=0.5, grid=GRID, *, dtype=torch.float32, device="cpu", batch=2):
    """A forward's arguments. `timestep` runs from 1 to 0 for every model."""
    generator = torch.Generator().manual_seed(1)
    frames, rows, columns = grid
    tokens = frames * rows * columns
    step = torch.full((batch,), timestep, device=device)
    # The first frame is a condition, which is held at 0.
    per_token = (1000 * step[:, None]).repeat(1, tokens)
    per_token[:, : rows * columns] = 0

    def noise(*shape):
        return torch.randn(batch, *shape, generator=generator).to(device, dtype)

    if variant.startswith("wan"):
        given = {
            "hidden_states": noise(4, frames, 2 * rows, 2 * columns),
            "encoder_hidden_states": noise(512 if variant == "wan-i2v" else TEXT, 16),
            "timestep": per_token if variant == "wan-ti2v" else 1000 * step,
        }
        if variant == "wan-i2v":
            given["encoder_hidden_states_image"] = noise(257, 16)
    elif variant.startswith("flux"):
        axes = [torch.arange(side) for side in (1, frames * rows, columns, 1)]
        ids = torch.cartesian_prod(*axes[: 3 if variant == "flux" else 4]).to(device)
        given = {
            "hidden_states": noise(tokens, 4),
            "encoder_hidden_states": noise(TEXT, 24),
            "timestep": step,
            "img_ids": ids if variant == "flux" else ids.expand(batch, -1, -1),
            "txt_ids": ids.new_zeros(TEXT, 3)
            if variant == "flux"
            else ids.new_zeros(batch, TEXT, 4),
            **({"pooled_projections": noise(16)} if variant == "flux" else {}),
        }
    else:
        mask = (torch.arange(TEXT) < torch.arange(batch)[:, None] + 15).to(device)
        given = {
            "hidden_states": noise(tokens, 4),
            "audio_hidden_states": noise(12, 4),
            "encoder_hidden_states": noise(TEXT, 16),
            "audio_encoder_hidden_states": noise(TEXT, 16),
            "encoder_attention_mask": mask,
            "audio_encoder_attention_mask": mask,
            "timestep": per_token if variant == "ltx2.3" else 1000 * step,
            "audio_timestep": 1000 * step,
            "num_frames": frames,
            "height": rows,
            "width": columns,
            "audio_num_frames": 12,
        }
    return {**given, "return_dict": False}


#: Models with no adapter: one that uses diffusers' dispatcher, and one that calls PyTorch.
OTHERS = ("ltx-video", "pixart")


def other(name):
    """The model, and a forward's arguments."""
    sizes = {"num_attention_heads": 1, "attention_head_dim": 128, "cross_attention_dim": 128}
    sizes |= {"in_channels": 4, "out_channels": 4, "caption_channels": 16, "num_layers": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        given = {
            "encoder_hidden_states": torch.randn(2, TEXT, 16),
            "encoder_attention_mask": torch.arange(TEXT).expand(2, -1) < 15,
            "timestep": torch.tensor([500, 500]),
            "return_dict": False,
        }
        if name == "pixart":
            model = diffusers.PixArtTransformer2DModel(**sizes, sample_size=16)
            given["hidden_states"] = torch.randn(2, 4, 16, 16)
        else:
            model = diffusers.LTXVideoTransformer3DModel(**sizes)
            given |= {
                "hidden_states": torch.randn(2, 70, 4),
                "num_frames": 2,
                "height": 5,
                "width": 7,
            }
    return model.eval(), given


@torch.no_grad()
def forward(model, given):
    """All of the outputs, as one vector."""
    return torch.cat([out.flatten() for out in model(**given)])


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[UNK]", "a", "red", "fox", "runs"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="[PAD]",
        model_max_length=16,
        chat_template="a {{ messages[0]['content'] }}",
    )


def _t5(family, width):
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=8, **sizes)
    return getattr(transformers, f"{family}EncoderModel")(config)


def _text_sizes(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": layers}
    return {"vocab_size": 8, "num_attention_heads": 1, **sizes}


def _qwen(width, layers):
    config = transformers.Qwen3Config(
        **_text_sizes(width, layers), num_key_value_heads=1, head_dim=8
    )
    return transformers.Qwen3ForCausalLM(config)


def _picture_vae(vae, **extra):
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    sizes = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 1}
    return vae(**blocks, **sizes, latent_channels=1, mid_block_add_attention=False, **extra)


def _wan_parts():
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLWan(2, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics)
    return {"text_encoder": _t5("UMT5", 16), "vae": vae}


def _ltx2_parts():
    from diffusers.pipelines import ltx2

    connectors = {
        f"{stream}_connector_{name}": value
        for stream in ("video", "audio")
        for name, value in (
            ("num_attention_heads", 1),
            ("attention_head_dim", 16),
            ("num_layers", 1),
            ("num_learnable_registers", None),
        )
    }
    return {
        "text_encoder": _qwen(16, 1),
        "connectors": ltx2.LTX2TextConnectors(16, 2, **connectors),
        "vae": diffusers.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8,),
            decoder_block_out_channels=(8,),
            layers_per_block=(1,),
            decoder_layers_per_block=(1, 1),
            spatio_temporal_scaling=(True,),
            decoder_spatio_temporal_scaling=(True,),
            downsample_type=("spatial",),
            upsample_residual=(False,),
            upsample_factor=(1,),
            patch_size=2,
        ),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(
            4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8
        ),
        "vocoder": ltx2.LTX2Vocoder(16, 8, 2, [4], [2], [3], [[1]]),
    }


def pipeline(name):
    """One of `FAMILIES`; "wan2.2", with two transformers and per-token timesteps; or "wan-i2v"."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        parts = {"tokenizer": _tokenizer(), "scheduler": scheduler}
        if name == "wan-i2v":
            model = transformer("wan", in_channels=12)
            pipe = diffusers.WanImageToVideoPipeline(**parts, **_wan_parts(), transformer=model)
        elif name == "wan2.2":
            parts |= {"transformer": transformer("wan"), "transformer_2": transformer("wan", 1)}
            settings = {"boundary_ratio": 0.875, "expand_timesteps": True}
            pipe = diffusers.WanPipeline(**parts, **_wan_parts(), **settings)
        elif name == "wan":
            pipe = diffusers.WanPipeline(**parts, **_wan_parts(), transformer=transformer(name))
        elif name == "flux":
            tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
            clip = transformers.CLIPTextConfig(**_text_sizes(16, 1), **tokens)
            parts |= {"text_encoder": transformers.CLIPTextModel(clip)}
            parts |= {"text_encoder_2": _t5("T5", 24), "tokenizer_2": _tokenizer()}
            vae = _picture_vae(diffusers.AutoencoderKL, shift_factor=0.0)
            pipe = diffusers.FluxPipeline(**parts, vae=vae, transformer=transformer(name))
        elif name == "flux2":
            # The pipeline reads layer 27.
            parts |= {
                "text_encoder": _qwen(8, 27),
                "vae": _picture_vae(diffusers.AutoencoderKLFlux2),
            }
            pipe = diffusers.Flux2KleinPipeline(**parts, transformer=transformer(name))
        else:
            pipe = diffusers.LTX2Pipeline(**parts, **_ltx2_parts(), transformer=transformer(name))
    return pipe


def modular(pipe):
    """The modular pipeline that has the parts of `pipe`, a "wan" or a "wan2.2"."""
    is_pair = pipe.transformer_2 is not None
    made = (diffusers.Wan22Blocks if is_pair else diffusers.WanBlocks)().init_pipeline()
    made.update_components(**{name: x for name, x in pipe.components.items() if x is not None})
    made.set_progress_bar_config(disable=True)
    return made


def load(folder, dtype=torch.float32):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def on(device, folder):
    return load(folder, torch.float32 if device.type == "cpu" else torch.bfloat16).to(device)


def generate(pipe, steps=3, seed=0, *, all_passes=True, **options):
    """Pixels from 0 to 1, for 130 to 200 tokens. LTX-2 has two passes besides guidance's own."""
    name = type(pipe).__name__
    if name.startswith("Wan"):
        size = {"height": 128, "width": 144, "num_frames": 5}
    elif name.startswith("Flux"):
        size = {"height": 24, "width": 24}
    else:
        size = {"height": 32, "width": 32, "num_frames": 5}
        if not all_passes:
            size |= {"stg_scale": 0, "modality_scale": 1}
            size |= {"audio_stg_scale": 0, "audio_modality_scale": 1}
    options = {"max_sequence_length": 16, "output_type": "np", **size, **options}
    generator = torch.Generator().manual_seed(seed)
    result = pipe(prompt="a red fox", num_inference_steps=steps, generator=generator, **options)
    return torch.as_tensor(result[0])


def save_with_gates(pipe, folder, names=("to_gate_compress",)):
    """As a VSA checkpoint is stored, in several shards. Returns the gates' tensors."""
    torch.manual_seed(2)
    for block in pipe.transformer.blocks:
        for name in names:
            setattr(block, name, torch.nn.Linear(256, 256))
    pipe.save_pretrained(folder, max_shard_size="3MB")
    return {key: x for key, x in pipe.transformer.state_dict().items() if "to_gate" in key}


@pytest.fixture(scope="session", name="saved")
def saved_fixture(tmp_path_factory):
    """Gives the folder of a pipeline, which is saved once."""
    return functools.partial(_save, tmp_path_factory.getbasetemp())


@functools.cache
def _save(root, name):
    # The name says at what sparsity the gates were trained.
    folder = root / "pipelines" / ("FastWan2.1-T2V-14B" if name == "wan-vsa" else name)
    if name == "wan-vsa":
        save_with_gates(pipeline("wan"), folder)
    else:
        pipeline(name).save_pretrained(folder)
    return folder


def kernel_name(plan):
    """With the router's, since a GPU has one kernel for all routes."""
    return "_".join([plan.kernel, *re.findall(r"(\w+) chooses the routes", plan.reason)])


@pytest.fixture(name="kernels")
def kernels_fixture(monkeypatch, tmp_path):
    """The name of each kernel that the extension runs.

    The tuner is quick, with an empty cache. What it cannot time ties, and so runs as configured.
    """
    monkeypatch.setenv("FOVEA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "BRIEF", timing.Budget(0, 0, min_calls=1))
    monkeypatch.setattr(choice, "times", lambda calls, _: [1.0] * len(calls))
    ran, attention = [], _core.attention

    def spy(plan, *rest):
        ran.append(kernel_name(plan))
        return attention(plan, *rest)

    monkeypatch.setattr(_core, "attention", spy)
    return ran


@pytest.fixture(name="prefer")
def prefer_fixture(monkeypatch, kernels):
    """Makes the tuner rank the candidates whose names begin with these words first, in order."""

    def prefer(*words):
        def trial(candidate, problem, *_):
            if reason := tuning._candidates._refusal(candidate, problem):
                return tuning.Trial(candidate, "unavailable", reason=reason)
            ranks = (rank for rank, word in enumerate(words) if candidate.name.startswith(word))
            return tuning.Trial(candidate, "ok", ms=1 + next(ranks, 9))

        monkeypatch.setattr(tuning._tune, "run_trial", trial)

    prefer("Sage", "exact")
    return prefer


@pytest.fixture(name="registry")
def registry_fixture(monkeypatch):
    """Forgets the adapters that a test registers."""
    monkeypatch.setattr(_registry, "_ADAPTERS", list(_registry._ADAPTERS))


def band(q, k, context):
    """A router: each block of 64 queries sees itself and its two neighbours."""
    block = torch.arange(-(-q.shape[1] // 64), device=q.device)
    return BlockSparse((block[:, None] - block).abs() <= 1)


def replace_dispatch(monkeypatch, model, attend):
    """Makes the stock processors call `attend` for self-attention."""
    module = __import__(type(model).__module__, fromlist=["dispatch_attention_fn"])
    stock = module.dispatch_attention_fn

    def dispatch(q, k, v, **options):
        return attend(q, k, v) if 200 < q.shape[1] == k.shape[1] else stock(q, k, v, **options)

    monkeypatch.setattr(module, "dispatch_attention_fn", dispatch)


class Calls(torch.nn.Module):
    """A model whose layers attend with the Q, K and V that they are given, through diffusers."""

    class Processor:
        _attention_backend = None

        def __call__(self, attn, q, k, v, **options):
            dispatch = diffusers.models.attention_dispatch.dispatch_attention_fn
            return dispatch(q, k, v, backend=self._attention_backend, **options)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.processor = Calls.Processor()

        def forward(self, *qkv, **options):
            return self.processor(self, *qkv, **options)

    def __init__(self, layers=1):
        super().__init__()
        self.layers = torch.nn.ModuleList(Calls.Layer() for _ in range(layers))

    def forward(self, *calls, **options):
        """A call of None skips its layer."""
        pairs = zip(self.layers, calls, strict=True)
        return [qkv and layer(*qkv, **options) for layer, qkv in pairs]


@torch.no_grad()
def spoil(model, layer, heads=slice(None)):
    """Gives the queries of a Wan's layer two channels that no key has, and that set their scale."""
    attn = model.blocks[layer].attn1
    attn.norm_q.weight.view(-1, 128)[heads] *= 10
    attn.norm_q.weight.view(-1, 128)[heads, :2] = 20_000
    attn.norm_k.weight.view(-1, 128)[heads, :2] = 0
    return model


@torch.no_grad()
def soften(model):
    """Leaves a Wan's 8-bit error well under the guard's limit."""
    for block in model.blocks:
        block.attn1.norm_q.weight *= 0.4
    return model


def kind(kernel):
    words = [word for word in ("vsa", "sol", "clustered", "skip", "int8") if word in kernel.lower()]
    return "+".join(words) or "exact"


def kinds(kernels):
    """How often each kind of kernel ran. It empties the list."""
    counts = Counter(map(kind, kernels))
    kernels.clear()
    return dict(counts)
