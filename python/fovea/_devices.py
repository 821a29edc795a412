"""Describing a device, for reports and for the tuning cache."""

import platform
from typing import Any

import torch


def describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        # Older versions of PyTorch cannot name the processor.
        capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        name = capabilities.get("cpu_name") or platform.machine()
        return {"id": "cpu", "name": name, "threads": torch.get_num_threads()}
    gpu = torch.cuda.get_device_properties(device)
    return {
        "id": str(device),
        "name": gpu.name,
        "capability": f"{gpu.major}.{gpu.minor}",
        "multiprocessors": gpu.multi_processor_count,
        "memory_bytes": gpu.total_memory,
    }
