"""fovea's nodes for ComfyUI. Importing them needs no ComfyUI."""

from fovea.integrations.comfyui._nodes import FoveaAttention, FoveaReport

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

NODE_CLASS_MAPPINGS = {"FoveaAttention": FoveaAttention, "FoveaReport": FoveaReport}
NODE_DISPLAY_NAME_MAPPINGS = {"FoveaAttention": "fovea attention", "FoveaReport": "fovea report"}
