"""fovea inside other people's models: diffusers, through `accelerate`, and ComfyUI."""

from fovea.integrations._accelerate import Handle, accelerate
from fovea.integrations._report import Report, Row

__all__ = ["Handle", "Report", "Row", "accelerate"]
