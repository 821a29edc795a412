"""A config applied to one model: the setting of each call site, and why."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from fovea._sage import Sage
from fovea._sparse import Clustered, Method, SkipSoftmax, Sol, _calibration
from fovea.config import _values as read
from fovea.config._algorithms import Auto, Calibrated, Router, is_auto, is_for_self_alone
from fovea.config._config import Config
from fovea.config._phases import Moment, Phases
from fovea.config._sections import Override

# What "auto" takes for weights that were not trained to be sparse.
_AUTO_METHOD = Clustered(0.15)
_AUTO_DENSE_LAYERS = (0,)
AUTO_DENSE_STEPS = 0.2
# Ordering and routing take time in proportion to the length, so short sequences gain nothing.
_AUTO_MIN_TOKENS = 8192
# Without an adapter, only its length tells attention over the picture from that over a prompt.
_UNADAPTED_MIN_TOKENS = 2048


@dataclass(frozen=True)
class Routed:
    """Stands in a setting for a router, and answers as a method does.

    It leaves the function out, so a setting stays a plain value, which the compiler can guard on.
    """

    #: Where the config has it, such as "overrides[1].sparse".
    key: str
    name: str

    _is_trained = _takes_gates = _takes_sink = False
    _reads_tokens = _needs_grid = True

    def _fit(self, grid: object, sink: object, videos: object) -> tuple["Routed", str]:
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
    #: Whether the timestep and the tokens' layout are known. If not, the calls show their length.
    adapted: bool = True
    #: Gives the method that the weights were trained with, if any. It may read their files.
    trained_method: Callable[[], Method | None] = lambda: None
    #: The model's config.json, for a skip-softmax calibration.
    checkpoint: Mapping[str, object] = field(default_factory=dict)
    #: Its class's name.
    kind: str = "model"
    #: Such as a ControlNet. The config's sparsity, layers and phases are not meant for it.
    is_companion: bool = False
    #: Whether a rank holds only some of a head's queries, as under a ring.
    splits_queries: bool = False


class Policy:
    def __init__(self, config: Config, traits: Traits) -> None:
        self.config, self.name = config, traits.name
        self._cutoff, self._dense_steps = config.disabled_until_timestep, config.dense_steps or 0
        self._dense_layers = config.dense_layers or ()
        self.min_tokens = 0 if traits.adapted else _UNADAPTED_MIN_TOKENS
        #: What the report says of the config's own `sparse`.
        self._remark = ""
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
        #: Likewise, one whose gates are among the weights.
        self.gated = next((m for m in named if isinstance(m, Method) and m._takes_gates), None)
        if config.min_tokens is not None:
            self.min_tokens = config.min_tokens
        # Weights that were trained to be sparse run as they were trained, in every step.
        is_phased = any(each.phase for _, each, _ in self._overrides)
        is_parted = self._dense_steps or self._cutoff is not None
        is_phased |= bool(is_parted and any(not each._is_trained for each in self.methods))
        #: None if no setting depends on the step, which then need not be known.
        self.phases = Phases(self._dense_steps, self._cutoff) if is_phased else None

    def _shares(self, override: Override) -> bool:
        is_general = override.layers is None and override.phase is None
        return not self._traits.is_companion or (
            is_general and override.sparse in (None, "inherit")
        )

    def limits(self, setting: Setting) -> Limits:
        """Exact attention is no measure of a method that the weights were trained with."""
        if setting.insists or setting.kernel == "sdpa":
            return Limits()
        is_picked = is_auto(self.config.sparse) and setting.sparse is self._sparse
        return Limits(
            (self.config.max_quant_error or math.inf) if setting.quant else None,
            (self.config.max_sparse_error or math.inf) if setting.sparse and is_picked else None,
            reports_sparse=isinstance(setting.sparse, Routed),
        )

    def phase(self, moment: Moment) -> str | None:
        return None if self.phases is None else self.phases.at(moment)

    def call_min_tokens(self, setting: Setting) -> int:
        """The fewest queries that a sparse call has, if no layout tells `setting` their number."""
        is_judged = self._traits.adapted or setting.sparse is None or setting.sparse._is_trained
        return 0 if is_judged else self.min_tokens

    def setting(
        self, place: Place, phase: str | None, tokens: int | None, *, knows_steps: bool = True
    ) -> tuple[Setting, str]:
        """With what set it, or kept it dense. `tokens` is None where the layout is unknown."""
        config, is_main = self.config, place.role == "self"
        quant, kernel = config.quant if is_main else None, config.kernel
        sparse, why = (self._sparse, self._remark) if is_main else (None, "")
        source = Override()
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
        if sparse is not None:
            reason = self._why_too_short(sparse, tokens)
            if not (reason or sparse._is_trained):
                reason = self._why_not_yet(phase, source, knows_steps=knows_steps)
                reason = reason or self._why_excluded(place, source)
            if reason:
                sparse, why = None, f"dense: {reason}"
        return Setting(quant, sparse, kernel), why

    def _why_too_short(self, sparse: Sparsity, tokens: int | None) -> str | None:
        if tokens is None:
            return "the layout of the tokens is unknown" if self._traits.adapted else None
        is_short = tokens < self.min_tokens and not sparse._is_trained
        return f"under {self.min_tokens:,} tokens" if is_short else None

    def _why_not_yet(self, phase: str | None, source: Override, *, knows_steps: bool) -> str | None:
        if self.phases is None or phase != "early" or source.phase is not None:
            return None
        return self.phases.why_early(knows_steps=knows_steps, knows_timestep=self._traits.adapted)

    def _why_excluded(self, place: Place, source: Override) -> str | None:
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
        if is_auto(method):
            return self._automatic(method.method if isinstance(method, Auto) else None)
        if method in (None, "inherit"):
            return None
        if not self._traits.adapted and is_for_self_alone(method):
            raise NotImplementedError(
                f"{key} is set to a method that needs an adapter, and fovea has none for a "
                f"{self._traits.kind}; use clustered, or register a fovea.integrations.Adapter"
            )
        if callable(method):
            routed = Routed(key, _name_of(method))
            self.routers[routed] = method
            return routed
        if isinstance(method, Method) and not isinstance(method, SkipSoftmax):
            return method
        with read.within(f"{key}, in the config.json of {self.name}: "):
            return self._calibrate(method)

    def _automatic(self, method: Method | None) -> Sparsity | None:
        """It guesses no method for a model that has no adapter."""
        config, traits = self.config, self._traits
        if not traits.adapted and (method is None or method._reads_tokens):
            self._remark = f"dense: fovea has no adapter for a {traits.kind}"
            return None
        if config.dense_steps is None and self._cutoff is None:
            self._dense_steps = AUTO_DENSE_STEPS
        if (trained := traits.trained_method()) is not None:
            return trained
        if config.dense_layers is None:
            self._dense_layers = _AUTO_DENSE_LAYERS
        self.min_tokens = _AUTO_MIN_TOKENS
        if method is None and traits.splits_queries:
            method, self._remark = Sol(), "this mesh cannot run Clustered"
        return self._resolve("sparse.method", method or _AUTO_METHOD)

    def _calibrate(self, method: SkipSoftmax | Calibrated) -> SkipSoftmax | None:
        section = self._traits.checkpoint.get("sparse_attention_config")
        checkpoint = {"sparse_attention_config": section}
        group = _calibration._skip_group(checkpoint)
        beside = _calibration._fields("sparse_attention_config", section)
        for patterns in (group.get("ignore"), beside.get("ignore")):
            self._ignored += [str(pattern).strip() for pattern in read.items(patterns or [])]
        is_parted = self._cutoff is not None or self.config.dense_steps is not None
        if not is_parted and (cutoff := group.get("disabled_until_timestep")) is not None:
            self._cutoff = read.fraction("disabled_until_timestep", cutoff)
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
