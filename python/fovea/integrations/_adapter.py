"""All that fovea knows of a model."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fovea import _torch
from fovea._sparse import Method
from fovea.integrations._diffusers import has_processor
from fovea.integrations._layout import Ranges, TokenLayout
from fovea.integrations._processor import Processor
from fovea.integrations._runtime.scope import attends, is_layer
from fovea.parallel import Mesh

#: A forward's arguments, by name. Those that the caller left out are absent.
Inputs = dict[str, Any]
#: Each rank's share of each stream of tokens. "main" is the one that self-attention runs on.
Shards = dict[str, tuple[int, ...]]
#: A class, or its package and name, as in "diffusers.WanTransformer3DModel", which needs no import.
ClassName = type | str

_BY_SHAPE = ("self", "cross")


@dataclass(frozen=True)
class AttentionModule:
    """A module that calls attention, by itself or through its diffusers processor.

    Attributes:
        layer: Its number in configs and reports. None is outside the blocks.
        roles: One for each call that it makes. With both "self" and "cross", each call's shape
            says which it is.
    """

    module: nn.Module
    layer: int | None
    roles: tuple[str, ...] = ("self",)


@dataclass(frozen=True)
class WeightCut:
    """How tensor parallelism divides some linear layers, or RMS norms over all heads.

    Attributes:
        modules: A regular expression for their whole names.
        side: Each rank keeps a slice of the "outputs", or of the "inputs" and sums with the others.
            With "gathered" it keeps a slice of the outputs, and the ranks join them again.
        parts: The relative widths of what is packed along that side, such as (1, 1, 1) for Q, K
            and V. Each part is divided by itself.
    """

    modules: str
    side: Literal["outputs", "inputs", "gathered"]
    parts: tuple[int, ...] = (1,)


class Adapter:
    """Describes a model to `accelerate`, which makes one for each model. See `register`.

    With `models` and `layout` alone, the model keeps its own code and can be sparse. `processors`
    add fused QK-norm and RoPE, which `split` and `weight_cuts` build on to shard the model.
    This base serves any model of which nothing is known.
    """

    #: The classes that it serves, with their subclasses.
    models: ClassVar[tuple[ClassName, ...]] = ()
    #: What replaces each of the model's own processors. If there are any, then a processor of
    #: another class is taken to be a variant that may reorder the tokens, and is never sparse.
    processors: ClassVar[Mapping[ClassName, type[Processor]]] = {}
    #: The forward's arguments that both branches of guidance share.
    latents_argument: ClassVar[str] = "hidden_states"
    timestep_argument: ClassVar[str] = "timestep"
    #: The timestep argument's values at pure noise and at none. Either may be the larger.
    noisiest: ClassVar[float] = 1000.0
    cleanest: ClassVar[float] = 0.0
    #: False if its arguments cannot be shared out among ranks, as when they hold a cache.
    takes_mesh: ClassVar[bool] = True
    #: Whether its pipelines put both branches of guidance in one batch.
    doubles_batch: ClassVar[bool] = False
    #: For a sharded sequence: the streams of each role's queries and keys. The keys of any other
    #: role are whole on every rank.
    exchanged: ClassVar[Mapping[str, tuple[str, str]]] = {"self": ("main", "main")}
    #: The modules, as regular expressions, whose named arguments are cut like "main" along these
    #: axes, unless they have been cut already.
    split_before: ClassVar[Mapping[str, Mapping[str, int]]] = {}
    #: The modules whose outputs are cut like "main", each with the axis where its tokens begin.
    split_after: ClassVar[Mapping[str, int]] = {}
    #: The modules whose outputs are gathered, each with its stream.
    gather_after: ClassVar[Mapping[str, str]] = {}

    def __init__(self, model: Any, name: str = "transformer") -> None:
        """`name` is the model's in its pipeline."""
        self.model, self.name = model, name

    def attention_modules(self) -> Iterator[AttentionModule]:
        """By default, those that have a diffusers processor or whose code calls attention.

        Layers are the blocks in their order, so FLUX's single blocks follow its double ones. A
        "refiner", which prepares some of the tokens for the blocks, is in no layer.
        """
        found = {name: each for name, each in _torch.named_modules(self.model) if attends(each)}
        is_plain = bool(self.models) and not any(map(has_processor, found.values()))
        layers: dict[str, int] = {}
        for name, module in found.items():
            if not (is_plain or is_layer(module)):
                yield AttentionModule(module, None, _BY_SHAPE)
            elif (roles := self.roles(name, module)) == ("refiner",):
                yield AttentionModule(module, None, roles)
            elif roles:
                # The name up to its last index: "blocks.3" for "blocks.3.attn1".
                block = re.sub(r"(\.[0-9]+)(\.[^.0-9][^.]*)+$", r"\1", name)
                yield AttentionModule(module, layers.setdefault(block, len(layers)), roles)

    def roles(self, name: str, module: Any) -> tuple[str, ...]:
        """Those of a module that `attention_modules` finds. With none, it is left alone."""
        return _BY_SHAPE

    def layout(self, inputs: Inputs) -> TokenLayout | None:
        """Of the forward that has these arguments. None keeps it dense."""
        return None

    def read_grid(self, inputs: Inputs) -> tuple[int, int, int] | None:
        """A grid that `layout` leaves out because it must be read from the device."""
        return None

    def read_conditions(self, inputs: Inputs) -> Ranges:
        """Likewise, any more `conditions`, such as the tokens whose own timestep is 0."""
        return ()

    def timestep(self, inputs: Inputs) -> float:
        """From 1, which is noise, to 0. It is asked only for phases and routers."""
        name = self.timestep_argument
        given = inputs.get(name)
        if not isinstance(given, Tensor) or given.dtype == torch.bool or not given.numel():
            raise ValueError(
                f"{name} is {given!r:.40}, but disabled_until_timestep and routers need a tensor"
            )
        # Conditioning tokens are held clean, and must not end the dense phase.
        value = (given.max() if self.noisiest > self.cleanest else given.min()).item()
        if not math.isfinite(value):
            raise ValueError(f"{name} holds {value}; it must be finite")
        return (value - self.cleanest) / (self.noisiest - self.cleanest)

    def is_trained_sparse(self) -> bool:
        """Whether the weights were trained with a sparse method, and rely on it."""
        return False

    def trained_method(self) -> Method:
        """That method, which `sparse: auto` then means."""
        raise NotImplementedError(f"{type(self).__name__} does not say how {self.name} was trained")

    def note_training(self, method: Method) -> None:
        """Is told at each backward pass through such a method, to record it for the next load.

        From then on the model keeps the layers of `load_gates`, which must return those same ones.
        """

    def load_gates(self) -> Mapping[tuple[nn.Module, str], nn.Module]:
        """The layers that such a method needs, by the module and attribute to hold each."""
        return {}

    def split(self, inputs: Inputs, mesh: Mesh) -> Shards:
        """Replaces each argument that runs along the tokens by this rank's share of it."""
        raise NotImplementedError

    def weight_cuts(self) -> Sequence[WeightCut]:
        """The plan for tensor parallelism. The first that matches a module applies."""
        return ()

    def _replacement(self, module: nn.Module) -> type[Processor] | None:
        """Only for an exact match: a variant, like an IP-Adapter's, computes something else."""
        kind = type(getattr(module, "processor", None))
        if issubclass(kind, Processor):
            return kind
        return next(filter(None, map(self.processors.get, names_of(kind))), None)


def names_of(kind: type) -> tuple[ClassName, ClassName]:
    return kind, f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def even_shards(mesh: Mesh, tokens: int, stream: str) -> tuple[int, ...]:
    if tokens < mesh.sequence_size:
        raise ValueError(
            f"the mesh shards the sequence {mesh.sequence_size} ways, but the {stream} has "
            f"{tokens} tokens; use fewer ranks"
        )
    return mesh.split(tokens)


def cut(inputs: Inputs, mesh: Mesh, lengths: tuple[int, ...], axes: Mapping[str, int]) -> None:
    """Shards those of the named arguments that have a value for each token."""
    for name, axis in axes.items():
        x = inputs.get(name)
        if x is not None and x.dim() > axis and x.shape[axis] == sum(lengths):
            inputs[name] = mesh.shard(x, lengths, axis % x.dim()).contiguous()
