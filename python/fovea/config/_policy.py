"""A config applied to one model: the setting of each call site, and why."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from fovea._sage import Sage
from fovea._sparse import Method, SkipSoftmax, Sol, _calibration
from fovea.config import _values as read
from fovea.config._algorithms import Calibrated, Router
from fovea.config._config import Config
from fovea.config._sections import Override

# What "auto" takes with SOL: TensorRT-LLM's documented recipe for Wan.
SOL_DENSE_LAYERS = (0, 2, 3, 4)
SOL_CUTOFF = 0.6
# Routing has a fixed cost and a block's neighbours are always exact: short sequences gain little.
SOL_MIN_TOKENS = 8192


@dataclass(frozen=True)
class Routed:
    """Stands in a setting for a router, and answers as a method does.

    It leaves the function out, so a setting stays a plain value, which the compiler can guard on.
    """

    #: Where the config has it, such as "overrides[1].sparse".
    key: str
    name: str

    _is_trained, _reads_tokens, _needs_grid = False, True, True

    def _fit(self, grid: object, sink: object) -> tuple["Routed", str]:
        return self, "its own pattern"

    def _denser(self, halvings: float) -> None:
        return None


Sparsity = Method | Routed


@dataclass(frozen=True)
class Setting:
    quant: Sage | None = None
    sparse: Sparsity | None = None
    kernel: str = "auto"

    @property
    def insists(self) -> bool:
        """Whether dense attention may not replace its method, on which weights may rely."""
        return self.kernel == "fovea" or (self.sparse is not None and self.sparse._is_trained)


@dataclass(frozen=True)
class Limits:
    """The largest errors that the guard lets a setting have. None runs as it is set."""

    quant: float | None = None
    sparse: float | None = None
    #: Whether the sparse error is measured for the report, though it has no limit.
    reports_sparse: bool = False


@dataclass(frozen=True)
class Place:
    """Where in a model attention is called."""

    role: str
    layer: int | None
    #: The attention module's name, such as "blocks.0.attn1".
    module: str = ""


@dataclass(frozen=True)
class Traits:
    """What a config's meaning depends on."""

    name: str = "transformer"
    #: Whether the timestep and the tokens' layout are known, without which nothing is sparse.
    adapted: bool = True
    #: Gives the method that the weights were trained with, if any. It may read their files.
    trained_method: Callable[[], Method | None] = lambda: None
    #: The model's config.json, for a skip-softmax calibration.
    checkpoint: Mapping[str, object] = field(default_factory=dict)
    #: Its class's name.
    kind: str = "model"
    #: Such as a ControlNet. The config's sparsity, layers and phases are not meant for it.
    is_companion: bool = False


class Policy:
    def __init__(self, config: Config, traits: Traits) -> None:
        self.config, self.name = config, traits.name
        self.cutoff = config.disabled_until_timestep
        self._dense_layers = config.dense_layers or ()
        self.min_tokens = config.min_tokens or 0
        self._ignored: list[str] = []
        self._traits = traits
        self.routers: dict[Routed, Router] = {}
        self._sparse = None if traits.is_companion else self._resolve("sparse", config.sparse)
        self._overrides = [
            (index, each, self._resolve(f"overrides[{index}].sparse", each.sparse))
            for index, each in enumerate(config.overrides)
            if each.transformer == traits.name or (each.transformer is None and self._shares(each))
        ]
        named = (self._sparse, *(method for _, _, method in self._overrides))
        self.methods = {method for method in named if method is not None}
        #: One that the weights must have been trained with, if there is any.
        self.trained = next((m for m in named if isinstance(m, Method) and m._is_trained), None)
        if not (self.methods or any(each.phase for _, each, _ in self._overrides)):
            self.cutoff = None  # Reading the timestep would wait for the device for nothing.

    def _shares(self, override: Override) -> bool:
        is_general = override.layers is None and override.phase is None
        return not self._traits.is_companion or (
            is_general and override.sparse in (None, "inherit")
        )

    def limits(self, setting: Setting) -> Limits:
        """Exact attention is no measure of a method that the weights were trained with."""
        if setting.insists or setting.kernel == "sdpa":
            return Limits()
        is_picked = self.config.sparse == "auto" and setting.sparse is self._sparse
        return Limits(
            self.config.max_quant_error if setting.quant else None,
            self.config.max_sparse_error if setting.sparse and is_picked else None,
            reports_sparse=isinstance(setting.sparse, Routed),
        )

    def phase(self, timestep: float) -> str | None:
        """`timestep` runs from 1, which is noise, to 0."""
        if self.cutoff is None:
            return None
        return "late" if timestep < self.cutoff else "early"

    def setting(self, place: Place, phase: str | None, tokens: int | None) -> tuple[Setting, str]:
        """With what set it, or kept it dense. `tokens` is None where the layout is unknown."""
        config, is_main = self.config, place.role == "self"
        quant, kernel = config.quant if is_main else None, config.kernel
        sparse, source, why = self._sparse if is_main else None, Override(), ""
        if is_main and config.sparse == "auto" and not self._traits.adapted:
            why = f"dense: fovea has no adapter for a {self._traits.kind}"
        for index, each, method in self._overrides:
            if not _matches(each, place, phase):
                continue
            why = f"overrides[{index}]"
            quant = quant if each.quant == "inherit" else each.quant
            kernel = kernel if each.kernel == "inherit" else each.kernel
            if each.sparse != "inherit":
                sparse, source = method, each
        if kernel == "sdpa":
            return Setting(kernel=kernel), why
        may_be_dense = sparse is not None and (tokens is None or not sparse._is_trained)
        if may_be_dense and (reason := self._why_dense(place, phase, tokens, source)):
            sparse, why = None, f"dense: {reason}"
        return Setting(quant, sparse, kernel), why

    def _why_dense(
        self, place: Place, phase: str | None, tokens: int | None, source: Override
    ) -> str | None:
        if tokens is None:
            return "the layout of the tokens is unknown"
        if tokens < self.min_tokens:
            return f"under {self.min_tokens:,} tokens"
        if phase == "early" and source.phase is None:
            return f"the timestep is not below {self.cutoff}"
        if self._dense_layers and source.layers is None:
            if place.layer is None:
                return "the layer is unknown"
            if place.layer in self._dense_layers:
                return "dense_layers"
        names = (place.module, f"{self.name}.{place.module}")
        if any(fnmatchcase(name, pattern) for name in names for pattern in self._ignored):
            return "the checkpoint's ignore list"
        return None

    def _resolve(self, key: str, method: Any) -> Sparsity | None:
        if isinstance(method, str) or method is None:
            return self._automatic() if method == "auto" else None
        if not self._traits.adapted:
            raise NotImplementedError(
                f"{key} is set, but sparse attention needs an adapter, and fovea has none for a "
                f"{self._traits.kind}; use exact or 8bit, or register a fovea.integrations.Adapter"
            )
        if callable(method):
            routed = Routed(key, _name_of(method))
            self.routers[routed] = method
            return routed
        if isinstance(method, Method) and not isinstance(method, SkipSoftmax):
            return method
        with read.within(f"{key}, in the config.json of {self.name}: "):
            return self._calibrate(method)

    def _automatic(self) -> Method | None:
        if not self._traits.adapted:
            return None
        if (trained := self._traits.trained_method()) is not None:
            self.cutoff = self.cutoff if any(each.phase for each in self.config.overrides) else None
            return trained
        if self.config.dense_layers is None:
            self._dense_layers = SOL_DENSE_LAYERS
        if self.config.min_tokens is None:
            self.min_tokens = SOL_MIN_TOKENS
        self.cutoff = self.cutoff or SOL_CUTOFF
        return Sol()

    def _calibrate(self, method: SkipSoftmax | Calibrated) -> SkipSoftmax | None:
        section = self._traits.checkpoint.get("sparse_attention_config")
        checkpoint = {"sparse_attention_config": section}
        group = _calibration._skip_group(checkpoint)
        beside = _calibration._fields("sparse_attention_config", section)
        for patterns in (group.get("ignore"), beside.get("ignore")):
            self._ignored += [str(pattern).strip() for pattern in read.items(patterns or [])]
        if self.cutoff is None and (cutoff := group.get("disabled_until_timestep")) is not None:
            self.cutoff = read.fraction("disabled_until_timestep", cutoff)
        if isinstance(method, Calibrated):
            method = SkipSoftmax.from_checkpoint(checkpoint, method.target_sparsity)
        return method if method.threshold_scale_factor > 0 else None


def _name_of(function: Router) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _matches(override: Override, place: Place, phase: str | None) -> bool:
    return (
        place.role in override.roles
        and (override.layers is None or place.layer in override.layers)
        and override.phase in (None, phase)
    )


def check_places(
    config: Config, models: Mapping[str, Sequence[Place]], companions: Collection[str] = ()
) -> None:
    """Refuses a config that names a transformer, a role or a layer that is not there."""

    def check_layers(key: str, layers: Collection[int] | None, name: str) -> None:
        present = {place.layer for place in models[name] if place.layer is not None}
        if missing := set(layers or ()) - present:
            raise ValueError(
                f"{key} has {read.spell_layers(missing)}, but {name} has only the layers "
                f"{read.spell_layers(present)}"
            )

    main = [name for name in models if name not in companions]
    for name in main:
        check_layers("dense_layers", config.dense_layers, name)
    for index, each in enumerate(config.overrides):
        key = f"overrides[{index}]"
        if each.transformer is not None:
            read.word(f"{key}.transformer", each.transformer, models)
        names = [each.transformer] if each.transformer else main
        roles = dict.fromkeys(place.role for name in names for place in models[name])
        if missing := [role for role in each.roles if role not in roles]:
            raise ValueError(
                f"{key}.roles has {missing[0]}, but the model has only {', '.join(roles)}"
            )
        for name in names:
            check_layers(f"{key}.layers", each.layers, name)
