"""What `fovea.accelerate` may do at each call site (see docs/config.md)."""

from fovea.config._algorithms import Auto, Calibrated
from fovea.config._config import Config
from fovea.config._sections import Override, Parallel

__all__ = ["Auto", "Calibrated", "Config", "Override", "Parallel"]
