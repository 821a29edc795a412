"""Where the video lies in the self-attention of ComfyUI's models.

It is worked out from a forward's inputs, which every version of ComfyUI shows. Each model says only
where the video is, so whatever else a call holds stays exact, including conditions unknown here.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from fovea.integrations._layout import TokenLayout

Grid = tuple[int, int, int]
#: A latent of zeros is within this of them after it has been scaled there and back in 16 bits.
_BLANK = 0.02


class Inputs(NamedTuple):
    """Those of one forward."""

    #: The shape of the video's latent: [B,C,T,H,W], or [B,C,H,W] for an image.
    latent: Sequence[int]
    #: How many tokens the prompt has.
    text: int
    #: The model's keyword arguments.
    conditions: Mapping[str, Any]
    #: ComfyUI's `transformer_options`.
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Video:
    """The tokens that are being generated, among those of the main self-attention."""

    grid: Grid
    #: How many tokens come before it, or None if it comes last.
    start: int | None = 0
    #: At least this many others share its attention.
    others: int = 0
    #: Its frames that are conditions, such as the image that it starts from.
    given: Collection[int] = ()
    #: The role of a self-attention that is too short to hold it.
    side_role: str = "refiner"
    #: The layers that make no call for it in this forward.
    skipped: Collection[int] = ()

    def fits(self, tokens: int) -> bool:
        return tokens >= math.prod(self.grid) + max(self.others, self.start or 0)

    def layout(self, tokens: int) -> TokenLayout:
        frames, rows, columns = self.grid
        area = rows * columns
        start = tokens - frames * area if self.start is None else self.start
        sink = ((0, start), (start + frames * area, tokens))
        given = tuple((start + i * area, start + (i + 1) * area) for i in sorted(self.given))
        return TokenLayout(tokens, self.grid, sink, given)


def _grid(latent: Sequence[int], patch: Sequence[int]) -> Grid:
    sizes = (math.ceil(size / step) for size, step in zip(latent[2:], patch, strict=True))
    frames, rows, columns = (1, *sizes)[-3:]
    return frames, rows, columns


def _masked_frames(inputs: Inputs, frames: int) -> set[int]:
    """Those that the sampler's mask keeps cleaner than the rest. It waits for the device."""
    mask = inputs.conditions.get("denoise_mask")
    if mask is None or mask.dim() != 5:
        return set()
    levels = mask.amax((0, 1, 3, 4))[:frames].tolist()
    return {frame for frame, level in enumerate(levels) if level < max(levels)}


def _tokens(latent: Tensor | None, patch: Sequence[int]) -> int:
    return 0 if latent is None else math.prod(_grid(latent.shape, patch))


def _wan(model: Any, inputs: Inputs) -> Video:
    """Fun Control's reference image comes first. Those of S2V, HuMo and Phantom come last."""
    grid = _grid(inputs.latent, model.patch_size)
    reference = None if model.ref_conv is None else inputs.conditions.get("reference_latent")
    start = _tokens(reference, model.patch_size[1:])
    return Video(grid, start, given=_masked_frames(inputs, grid[0]))


def _wan_vace(model: Any, inputs: Inputs) -> Video:
    """A reference image is a frame whose control holds its latent, and nothing after that."""
    video, control = _wan(model, inputs), inputs.conditions.get("vace_context")
    if control is None:
        return video
    # It is [B,C,T,H,W], with an axis for the controls before C in later versions.
    rest = control.movedim(-3, 0)[: video.grid[0], ..., inputs.latent[1] :, :, :]
    is_blank = (rest.flatten(-3).abs().amax(-1) < _BLANK).flatten(1).any(1)
    return replace(video, given={*video.given, *is_blank.nonzero().flatten().tolist()})


def _wan_animate(model: Any, inputs: Inputs) -> Video:
    """Its first frame is the reference image."""
    return Video(_grid(inputs.latent, model.patch_size), given={0})


def _wan_scail(model: Any, inputs: Inputs) -> Video:
    """The reference frames, the video, and then the poses."""
    grid = _grid(inputs.latent, model.patch_size)
    start = _tokens(inputs.conditions.get("reference_latent"), model.patch_size)
    return Video(grid, start, given=_masked_frames(inputs, grid[0]))


def _hunyuan_video(model: Any, inputs: Inputs) -> Video:
    """The text, any reference image, and the video. In older versions the text comes last."""
    grid = _grid(inputs.latent, model.patch_size)
    reference = _tokens(inputs.conditions.get("ref_latent"), model.patch_size)
    is_text_last = getattr(model.double_blocks[0], "flipped_img_txt", False)
    given = {0} if "guiding_frame_index" in inputs.conditions else set()
    return Video(grid, reference if is_text_last else None, reference + inputs.text, given)


def _ltx(model: Any, inputs: Inputs) -> Video:
    """Guide frames end the latent. LTX-2's audio has an attention of its own."""
    frames, rows, columns = _grid(inputs.latent, (1, 1, 1))
    if (guides := inputs.conditions.get("keyframe_idxs")) is not None:
        frames -= guides.shape[2] // (rows * columns)
    return Video(
        (frames, rows, columns),
        given=_masked_frames(inputs, frames),
        side_role="audio_self",
        skipped=inputs.options.get("stg_self_attn_blocks", ()),
    )


def _minimax_h3(model: Any, inputs: Inputs) -> Video:
    """The text, the conditions, the audio, and then the video."""
    grid = _grid(inputs.latent, model.patch_size)
    return Video(grid, None, inputs.text, _masked_frames(inputs, grid[0]))


def _flux(model: Any, inputs: Inputs) -> Video:
    """The text, the image, and then any references."""
    return Video(_grid(inputs.latent, (model.patch_size,) * 2), inputs.text)


#: By the name of ComfyUI's class, which stands for its subclasses too.
_MODELS: Mapping[str, Callable[[Any, Inputs], Video] | None] = {
    "WanModel": _wan,
    "VaceWanModel": _wan_vace,
    "AnimateWanModel": _wan_animate,
    "SCAILWanModel": _wan_scail,
    # These attend a few frames at a time.
    "CausalWanModel": None,
    "WanAnimate2Model": None,
    "HunyuanVideo": _hunyuan_video,
    "LTXVModel": _ltx,
    "MiniMaxH3Model": _minimax_h3,
    "Flux": _flux,
}


def find_video(model: object, inputs: Inputs) -> Video | None:
    """None if the model is unknown."""
    names = (kind.__name__ for kind in type(model).__mro__)
    find = next((_MODELS[name] for name in names if name in _MODELS), None)
    return find(model, inputs) if find else None
