"""What fovea must know of a model's class."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fovea.integrations._processor import Processor
from fovea.integrations._runtime.site import Layout, Lengths
from fovea.parallel import Mesh

#: A forward's arguments, by name.
Inputs = dict[str, Any]
#: The lengths of each stream of tokens: "main", which self-attention runs on, and others.
Shards = dict[str, Lengths]


class Adapter:
    """This base serves a model of which nothing is known."""

    #: The diffusers classes that it serves, and the processors that replace their stock ones.
    models: ClassVar[tuple[str, ...]] = ()
    processors: ClassVar[Mapping[str, type[Processor]]] = {}
    #: What the `timestep` argument is at pure noise.
    noisiest: ClassVar[float] = 1000.0
    #: Whether its pipelines put both branches of guidance in one batch.
    doubles_batch: ClassVar[bool] = False
    #: For a sharded sequence: modules whose outputs are cut, with the axis where the tokens begin,
    #: and those whose outputs are gathered, with their stream.
    split_after: ClassVar[Mapping[str, int]] = {}
    gather_after: ClassVar[Mapping[str, str]] = {}

    def roles(self, name: str, attn: Any) -> tuple[str, ...]:
        """One for each call that the module makes. With both of these, each call's shape says."""
        return ("self", "cross")

    def layout(self, model: Any, inputs: Inputs, *, may_wait: bool) -> Layout | None:
        """`may_wait` allows reading from the device, if the grid cannot be had otherwise."""
        return None

    def split(self, model: Any, inputs: Inputs, mesh: Mesh) -> Shards:
        """Replaces the arguments that run along the tokens by this rank's share."""
        raise NotImplementedError


def diffusers_name(kind: type) -> str | None:
    return kind.__name__ if kind.__module__.startswith("diffusers.") else None


def even_shards(mesh: Mesh, tokens: int, stream: str) -> Lengths:
    if tokens < mesh.sequence_size:
        raise ValueError(
            f"the mesh shards the sequence {mesh.sequence_size} ways, but the {stream} has "
            f"{tokens} tokens; use fewer ranks"
        )
    return mesh.split(tokens)


def cut(inputs: Inputs, mesh: Mesh, lengths: Lengths, axes: Mapping[str, int]) -> None:
    """Shards those of the named arguments that have a value for each token."""
    for name, axis in axes.items():
        x = inputs.get(name)
        if x is not None and x.dim() > axis and x.shape[axis] == sum(lengths):
            inputs[name] = mesh.shard(x, lengths, axis).contiguous()
