"""Finding the files that a model was loaded from, for the gates that diffusers dropped."""

import math
import re
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

#: The file and key of each (layer, gate, part).
Index = dict[tuple[int, str, str], tuple[Path, str]]


@dataclass(frozen=True)
class Stored:
    """The gates in files that a model may have come from."""

    #: The file with the fingerprint, and how far that is from the model's.
    path: Path
    distance: float
    index: Index

    @property
    def folder(self) -> Path:
        return self.path.parent


@dataclass(frozen=True)
class Search:
    """For the checkpoint whose weight `fingerprint` is nearest to the model's, which is `live`."""

    fingerprint: str
    live: Tensor
    find_gates: Callable[[Path, Iterable[str]], Index]

    def run(self, source: str, component: str, is_recorded: bool) -> Stored | None:
        """`is_recorded` says that the model was trained with fovea, and so should have gates."""
        folders = _folders(source, component, is_recorded)
        found = [each for folder in folders for each in self._checkpoints(folder)]
        least = min((each.distance for each in found), default=math.inf)
        nearest = [each for each in found if each.distance == least < math.inf]
        stored, message = nearest[0] if nearest and nearest[0].index else None, None
        if stored is not None:
            if rivals := [each for each in nearest[1:] if _differ(each.index, stored.index)]:
                message = (
                    f"the VSA gates beside {stored.path} are used, but {rivals[0].path} has the "
                    "same weights and other gates; load the model from a folder of its own"
                )
        elif not nearest and (others := [each.folder for each in found if each.index]):
            message = f"the VSA gates in {others[0]} are not used: the model has other weights"
        elif source and is_recorded:
            message = (
                f"{component} was trained with VSA, but no safetensors file of {source} has its "
                "gates; save it with safe_serialization, or call load_gates"
            )
        if message is not None:
            warnings.warn(message, stacklevel=3)
        return stored

    def _checkpoints(self, folder: Path) -> Iterator[Stored]:
        """One for each variant in a folder. It reads little but the files' headers."""
        indices, distances = {}, {}
        # The shortest names first, since a variant such as fp16 adds to them.
        for path in sorted(folder.glob("*.safetensors"), key=lambda p: (len(p.name), p)):
            with safe_open(path, "pt") as file:
                indices[path] = self.find_gates(path, keys := file.keys())
                if self.fingerprint in keys:
                    distances[path] = _distance(self.live, file.get_tensor(self.fingerprint))
        for path, distance in (distances or dict.fromkeys(indices, math.inf)).items():
            own = [each for each in indices if _variant(each) == _variant(path)]
            index = ChainMap(*(indices[each] for each in (*own, *indices)))
            yield Stored(path, distance, dict(index))


def _folders(source: str, component: str, is_recorded: bool) -> Iterator[Path]:
    """diffusers does not record the subfolder that a model came from, so each is a guess."""
    if not source:
        return
    names = ["", component, "transformer", "transformer_2", "transformer_ref"]
    if is_recorded:  # A trainer chooses its own names, such as transformer_ema.
        names += sorted(path.parent.name for path in Path(source).glob("*/config.json"))
    for subfolder in dict.fromkeys(names):
        if Path(source).is_dir():
            yield Path(source, subfolder)
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(source, str(Path(subfolder, "config.json")))
            if isinstance(cached, str):
                yield Path(cached).parent


def _variant(path: Path) -> str:
    """What the shards of one checkpoint have in common."""
    return re.sub(r"-[0-9]+-of-[0-9]+", "", path.name)


def _distance(live: Tensor, stored: Tensor) -> float:
    """Infinite unless they differ by about a rounding."""
    if live.is_meta or live.shape != stored.shape:
        return math.inf
    own = live.detach().float().cpu()
    if not torch.allclose(own, stored.float(), rtol=0.01, atol=1e-6):
        return math.inf
    return (own - stored.to(live.dtype).float()).abs().sum().item()


def _differ(index: Index, other: Index) -> bool:
    """Whether their first gates do, by more than a rounding."""
    if not index or index.keys() != other.keys():
        return bool(index)
    ours, theirs = (read_tensor(*each[min(index)]).float() for each in (index, other))
    return ours.shape != theirs.shape or bool((ours - theirs).norm() > 0.01 * ours.norm())


def read_tensor(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
