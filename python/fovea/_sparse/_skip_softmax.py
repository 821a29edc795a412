"""Skip-softmax."""

from dataclasses import dataclass
from typing import Any

from fovea._checks import to_number
from fovea._sparse._calibration import Config, checkpoint_threshold
from fovea._sparse._method import Method


@dataclass(frozen=True)
class SkipSoftmax(Method):
    """BLASST (arXiv 2512.12087), which computes all scores but skips tiles of negligible weight.

    Attributes:
        threshold_scale_factor: A tile of 64 queries by 128 keys is skipped if, in every row, its
            best weight is below this factor, over the number of keys, of the best so far. Zero or
            less skips nothing.
    """

    threshold_scale_factor: float

    _name = "skip_softmax"
    _has_backward = False
    _amount = "threshold_scale_factor"

    @classmethod
    def from_checkpoint(cls, config: Config, target_sparsity: float | None = None) -> "SkipSoftmax":
        """Takes the factor from a checkpoint's calibration formula, which is parsed and never run.

        The config's `ignore` and `disabled_until_timestep` are not applied: the caller decides
        which layers and steps stay dense.

        Args:
            config: A transformer's config as a mapping, or the path of its config.json or folder.
            target_sparsity: From 0 to 1. The default is the checkpoint's; if that has none either,
                the factor is 0, which skips nothing.
        """
        return cls(checkpoint_threshold(config, target_sparsity))

    def _settings(self) -> dict[str, Any]:
        factor = to_number("threshold_scale_factor", self.threshold_scale_factor)
        return {"threshold_scale_factor": factor}

    def _densest(self) -> Method:
        return SkipSoftmax(0)
