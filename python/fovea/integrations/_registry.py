"""Which adapter serves a model."""

from typing import TypeVar

from torch import nn

from fovea._checks import wrong_type
from fovea.integrations._adapter import Adapter, ClassName, names_of
from fovea.integrations._models.cogvideox import CogVideoX
from fovea.integrations._models.cosmos import Cosmos, Cosmos3
from fovea.integrations._models.flux import Flux, Flux2
from fovea.integrations._models.hunyuan_video import Framepack, HunyuanVideo, HunyuanVideo15
from fovea.integrations._models.krea2 import Krea2
from fovea.integrations._models.ltx2 import Ltx2
from fovea.integrations._models.minimax_h3 import MiniMaxH3
from fovea.integrations._models.mochi import Mochi
from fovea.integrations._models.qwen_image import QwenImage, QwenImage21
from fovea.integrations._models.wan import Wan
from fovea.integrations._models.wan_kin import SkyReels, WanAnimate, WanVace
from fovea.integrations._models.z_image import ZImage

_Kind = TypeVar("_Kind", bound=type[Adapter])

_ADAPTERS: list[type[Adapter]] = [
    *(Wan, WanVace, WanAnimate, SkyReels, Flux, Flux2, Ltx2, MiniMaxH3),
    *(HunyuanVideo, HunyuanVideo15, Framepack, CogVideoX, Mochi, Cosmos, Cosmos3),
    *(QwenImage, QwenImage21, ZImage, Krea2),
]


def register(adapter: _Kind) -> _Kind:
    """Makes `accelerate` use this subclass of `Adapter` for its `models`. It can decorate it.

    The adapter of a model's nearest base class serves it. Of several, the last registered does.
    """
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise wrong_type("adapter", adapter, "a subclass of fovea.integrations.Adapter")
    models = adapter.models
    if not (isinstance(models, (tuple, list)) and models and all(map(_is_class_name, models))):
        raise ValueError(
            f"{adapter.__name__}.models is {models!r}; use a tuple of torch.nn.Module classes, "
            'or of names such as "diffusers.WanTransformer3DModel"'
        )
    _ADAPTERS.append(adapter)
    return adapter


def _is_class_name(name: ClassName) -> bool:
    if isinstance(name, str):
        return name.count(".") == 1
    return isinstance(name, type) and issubclass(name, nn.Module)


def adapter_for(model: nn.Module, name: str) -> Adapter:
    for kind in type(model).__mro__:
        for adapter in reversed(_ADAPTERS):
            if any(each in adapter.models for each in names_of(kind)):
                return adapter(model, name)
    return Adapter(model, name)


def adapted_models() -> str:
    """For a refusal."""
    names = dict.fromkeys(adapter.__name__ for adapter in _ADAPTERS)
    return f"{', '.join(names)} or another model with an adapter"
