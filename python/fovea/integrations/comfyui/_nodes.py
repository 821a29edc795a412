"""The nodes. Saved workflows rely on their inputs' names and order."""

import importlib
from typing import Any

from fovea._sparse import Clustered
from fovea.config import Auto, Config
from fovea.config._config import PRESETS
from fovea.config._values import spell_layers
from fovea.integrations._report import Row
from fovea.integrations.comfyui._override import AttentionOverride

_SLOT = "optimized_attention_override"
#: What a model knows fovea's wrappers and attachment by.
_KEY = "fovea"
_CATEGORY = "advanced/model"
_DENSITY, _DENSE_STEPS = Clustered.density, "20%"


def _config(
    preset: str, config_file: str, density: float = _DENSITY, dense_steps: str = _DENSE_STEPS
) -> Config:
    # Windows copies a path with quotes round it.
    if source := config_file.strip().strip('"'):
        return Config.load(source)
    if preset != "fast":
        return Config(preset)
    return Config(preset, sparse=Auto(Clustered(density)), dense_steps=dense_steps)


class FoveaAttention:
    CATEGORY = _CATEGORY
    DESCRIPTION = "Runs the model's attention with fovea: exact, 8-bit or sparse."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        preset = {"default": "8bit", "tooltip": "fast is 8-bit, and sparse on long sequences"}
        file = {"default": "", "tooltip": "A fovea YAML config, in place of the other widgets"}
        density = {"default": _DENSITY, "min": 0.01, "max": 1.0, "step": 0.01}
        steps = {"default": _DENSE_STEPS}
        density_tip = {"tooltip": "For fast: the share of the video that each token sees exactly"}
        steps_tip = {"tooltip": "For fast: the first steps, which are dense, such as 2 or 20%"}
        return {
            "required": {"model": ("MODEL",), "preset": (list(PRESETS), preset)},
            "optional": {
                "config_file": ("STRING", file),
                "density": ("FLOAT", density | density_tip),
                "dense_steps": ("STRING", steps | steps_tip),
            },
        }

    @classmethod
    def IS_CHANGED(cls, preset: str = "8bit", config_file: str = "", **_: object) -> str:
        """So that editing the file runs the node again."""
        return _config(preset, config_file).to_yaml()

    def patch(
        self,
        model: Any,
        preset: str = "8bit",
        config_file: str = "",
        density: float = _DENSITY,
        dense_steps: str = _DENSE_STEPS,
    ) -> tuple[Any]:
        config, clone = _config(preset, config_file, density, dense_steps), model.clone()
        options = dict(clone.model_options.get("transformer_options", {}))
        previous = options.get(_SLOT)
        if isinstance(previous, AttentionOverride):
            previous = previous.previous
        options[_SLOT] = override = AttentionOverride(config, previous)
        clone.model_options["transformer_options"] = options
        clone.set_attachments(_KEY, override)
        wrappers = {"sampler_sample": override.sample, "apply_model": override.forward}
        for kind, wrapper in wrappers.items():
            clone.remove_wrappers_with_key(kind, _KEY)
            clone.add_wrapper_with_key(kind, _KEY, wrapper)
        return (clone,)


class FoveaReport:
    CATEGORY = _CATEGORY
    DESCRIPTION = "Shows what ran each attention call in the model's last sampling, and why."
    FUNCTION = "show"
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT", "STRING")
    RETURN_NAMES = ("latent", "report")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The model that the sampler was given"}),
                "latent": ("LATENT", {"tooltip": "The sampler's result, which passes through"}),
            },
            "hidden": {"node": "UNIQUE_ID"},
        }

    def show(self, model: Any, latent: Any, node: str) -> dict[str, Any]:
        text = _describe(model.get_attachment(_KEY))
        importlib.import_module("server").PromptServer.instance.send_progress_text(text, node)
        return {"ui": {"text": (text,)}, "result": (latent, text)}


def _describe(override: AttentionOverride | None) -> str:
    """In short lines, since a node is too narrow for the table. An error would lose the video."""
    if override is None:
        return "This model has not passed through a fovea attention node."
    # The sparse rows come first, since the node shows about ten lines at once.
    rows = sorted(override.report(), key=lambda row: (row.density or 1, row.role != "self"))
    if not rows:
        return "No attention call reached fovea. A later node may have replaced the attention."
    heading = []
    if (stage := override.stage) is not None:
        first, last = stage.before + 1, stage.steps - stage.after
        heading = [f"Steps {first} to {last} of {stage.steps}"]
    return "\n\n".join([*heading, *map(_paragraph, rows)])


def _paragraph(row: Row) -> str:
    _, queries, keys, *_ = row.shape
    where = [
        f"{row.role} attention",
        row.layers and f"layers {spell_layers(row.layers)}",
        row.phase and f"{row.phase} steps",
    ]
    figures = [
        f"{row.calls:,} calls of {queries:,} by {keys:,} tokens",
        row.ms and f"{row.ms:.1f} ms each",
        row.density and f"density {row.density:.0%}",
        row.error and f"error {row.error:.3f}",
    ]
    heading, counts = (", ".join(str(x) for x in parts if x) for parts in (where, figures))
    return f"{heading}: {row.kernel}\n{counts}\n{row.why}"
