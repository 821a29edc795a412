"""fovea inside other people's models, through `accelerate` or ComfyUI, and how to add a model."""

from fovea.integrations._accelerate import Handle, accelerate
from fovea.integrations._adapter import Adapter, AttentionModule, WeightCut
from fovea.integrations._gate_layers import add_gates, load_gates, save_gates
from fovea.integrations._layout import RouterContext, TokenLayout
from fovea.integrations._processor import Operand, Processor, Rope, Stream
from fovea.integrations._registry import register
from fovea.integrations._report import Report, Row

__all__ = [
    "Adapter",
    "AttentionModule",
    "Handle",
    "Operand",
    "Processor",
    "Report",
    "Rope",
    "RouterContext",
    "Row",
    "Stream",
    "TokenLayout",
    "WeightCut",
    "accelerate",
    "add_gates",
    "load_gates",
    "register",
    "save_gates",
]
