"""The whole config, and its presets."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from fovea._checks import wrong_type
from fovea._files import replacing
from fovea.config import _sections, _trtllm
from fovea.config import _values as read
from fovea.config._algorithms import is_auto, is_for_self_alone, is_trained, read_sparse
from fovea.config._sections import KERNELS, Override, Parallel, read_override, read_quant
from fovea.config._values import HERE, Count, Fraction, Limit, Steps

PRESETS: Mapping[str, Mapping[str, object]] = {
    "exact": {},
    "8bit": {"quant": True},
    "fast": {"quant": True, "sparse": "auto"},
}

_VERSION = 1
_MAX_OVERRIDES = 1024
_INHERITED = ("quant", "sparse", "kernel")


def _entries(value: object) -> object:
    if not isinstance(value, (list, tuple)):
        raise read.bad(HERE, value, "a list, with '- ' before each entry in YAML")
    if len(value) > _MAX_OVERRIDES:
        raise ValueError(f"{HERE} has {len(value):,} entries; the limit is {_MAX_OVERRIDES:,}")
    return value


_Layers = Annotated[tuple[int, ...], PlainValidator(partial(read.layers, HERE))]
_Entry = Annotated[Override, PlainValidator(read_override)]


@dataclass(frozen=True, init=False)
class Config:
    """What `fovea.accelerate` may do at each call site. It takes the keys of a YAML file.

    Attributes:
        quant: The `Sage` that self-attention may use, or None. True is `Sage()`.
        sparse: Self-attention's sparse method, a `fovea.config.Calibrated`, or None. "auto" is the
            method that the weights were trained with, and else `Clustered(0.15)` on long
            sequences, or the method of a `fovea.config.Auto`. In Python it may also be a function
            of Q, K and the call's place, which returns a `BlockSparse` or None.
        dense_layers: Layers that are never sparse: a list, or text such as "0,2-4".
        dense_steps: How many of a generation's first steps are dense: a count, or a share below 1.
            They are its early phase, and the others its late one.
        disabled_until_timestep: The early phase also lasts until the timestep, which runs from 1
            to 0, falls below this.
        min_tokens: Shorter sequences are dense.
        kernel: "auto" runs the fastest that is allowed, PyTorch's included. "fovea" runs fovea's
            as set, and "sdpa" PyTorch's.
        max_quant_error: Under the kernel "auto", a layer whose measured error in 8 bits is above
            this runs exact. False is no limit.
        max_sparse_error: Likewise for the sparsity that "auto" picks, which becomes denser.
        overrides: `fovea.config.Override`s or mappings, for other roles, layers and phases. Later
            ones win.
        parallel: A `fovea.config.Parallel` or a mapping.
    """

    quant: Annotated[Any, PlainValidator(read_quant)] = None
    sparse: Annotated[Any, PlainValidator(read_sparse)] = None
    dense_layers: _Layers | None = None
    dense_steps: Steps | None = None
    disabled_until_timestep: Fraction | None = None
    min_tokens: Count | None = None
    kernel: Annotated[str, read.one_of(*KERNELS)] = "auto"
    max_quant_error: Limit = 0.06
    max_sparse_error: Limit = 0.25
    overrides: Annotated[tuple[_Entry, ...], BeforeValidator(_entries)] = ()
    parallel: Parallel = Parallel()  # noqa: RUF009 (it is frozen)

    def __init__(self, preset: str | None = None, /, **settings: object) -> None:
        """Starts from "exact", "8bit" or "fast", and changes `settings`."""
        if preset is not None and settings.setdefault("preset", preset) != preset:
            raise ValueError("preset is given twice; keep one")
        values, unused = _read(settings)
        read.parse_fields(self, values)
        self._check()
        if unused:
            warnings.warn(
                f"TensorRT-LLM's {', '.join(unused)} {'have' if unused[1:] else 'has'} no effect: "
                "fovea takes only the settings of attention, and of sharding the transformer",
                stacklevel=2,
            )

    @classmethod
    def load(cls, source: "Config | str | os.PathLike[str] | Mapping[str, object]") -> "Config":
        """From a preset's name, the path of a YAML file, or a mapping."""
        if isinstance(source, Config):
            return source
        if isinstance(source, Mapping):
            return cls(**{str(key): value for key, value in source.items()})
        if not isinstance(source, (str, os.PathLike)):
            raise wrong_type("config", source, "a preset's name, a YAML path or a fovea.Config")
        path = Path(source)
        if isinstance(source, str) and source.strip().lower() in PRESETS:
            return cls(source)
        if isinstance(source, str) and not (path.suffix or path.parent.name or path.is_file()):
            read.word("config", source, [*PRESETS, "the path of a YAML file"])
        if not path.is_file():
            raise FileNotFoundError(f"config is {source}, which is no file")
        from fovea.config import _yaml  # Here, to keep `import fovea` quick.

        with read.within(f"{path}: "):
            settings = _yaml.load(path)
            if not isinstance(settings, Mapping):
                raise read.bad("the config", settings, "keys and values, such as 'preset: 8bit'")
            return cls.load(settings)

    def to_yaml(self) -> str:
        """The text of a file that loads as an equal config."""
        from fovea.config import _yaml

        return _yaml.dump(self, _VERSION)

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as draft:
            draft.write_text(self.to_yaml(), encoding="utf-8")

    def _check(self) -> None:
        _sections.check_kernel(self.kernel, self.quant, self.sparse)
        cutoff = self.disabled_until_timestep
        methods = [self.sparse, *(each.sparse for each in self.overrides)]
        used = [method for method in methods if method not in (None, "inherit")]
        phased = [index for index, each in enumerate(self.overrides) if each.phase]
        if phased and cutoff is None and self.dense_steps is None and not is_auto(self.sparse):
            raise ValueError(
                f"overrides[{phased[0]}].phase needs disabled_until_timestep or dense_steps, "
                "to part the phases"
            )
        if cutoff == 0 and any(is_for_self_alone(each) and not is_trained(each) for each in used):
            raise read.bad("disabled_until_timestep", cutoff, "above 0, or nothing would be sparse")
        parting = () if phased else ("dense_steps", "disabled_until_timestep")
        for name in ("dense_layers", *parting, "min_tokens"):
            if getattr(self, name) in (None, ()) or (
                name == "dense_steps" and not self.dense_steps
            ):
                continue
            if not used:
                raise ValueError(f"{name} is set but sparse is not; set sparse, or leave it out")
            if trained := [each._name for each in used if is_trained(each)]:
                raise ValueError(
                    f"{name} is set with {trained[0]}, whose weights are trained to be sparse in "
                    "every layer and step; leave it out"
                )


def _read(settings: Mapping[str, object]) -> tuple[dict[str, object], list[str]]:
    """The fields that `settings` gives, and the keys that are TensorRT-LLM's alone."""
    foreign = ("attention", "attention_config", "parallel_config")
    names = [field.name for field in fields(Config)]
    # A later version may have other keys, and the version is then the cause to name.
    version = next((item for key, item in settings.items() if key.lower() == "version"), _VERSION)
    if read.parse(Count, "version", version) != _VERSION:
        raise ValueError(f"version is {version}, and this fovea reads {_VERSION}; upgrade fovea")
    known = ("version", "preset", *names, *foreign)
    found = read.keys("", settings, known, unread=_trtllm.OTHER_SECTIONS)
    unused = [key for key in found if key not in known]
    values = {
        key: value
        for key, value in found.items()
        if key in known[1:] and not (key in _INHERITED and read.says(value, "inherit"))
    }
    for key in [key for key in ("parallel", *foreign) if key in values]:
        if key.startswith("parallel"):
            parallel, lacking = _trtllm.read_parallel(key, values.pop(key))
            found, unused = {"parallel": parallel}, unused + lacking
        else:
            found = _trtllm.read_attention(key, values.pop(key))
        if twice := [name for name in found if name in values]:
            raise ValueError(f"{key} sets {twice[0]}, which is set elsewhere too; keep one")
        values |= found
    preset = values.pop("preset", None)
    start = {} if read.is_nothing(preset) else PRESETS[read.word("preset", preset, PRESETS)]
    return read.given({**start, **values}), unused
