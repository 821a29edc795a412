"""fovea's node package for ComfyUI. Copy or link this folder into custom_nodes."""

try:
    from fovea.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except ModuleNotFoundError as error:
    import sys

    raise ImportError(
        f"these nodes need fovea in ComfyUI's Python, which has no {error.name}; in a checkout of "
        f"fovea, run `{sys.executable} -m pip install .`"
    ) from error

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
