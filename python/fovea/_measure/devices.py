"""Choosing a device, and describing the machine in reports and in the tuning cache."""

import dataclasses
import os
import platform
import re

import torch

import fovea
from fovea import _display
from fovea._display import Json

CPU = torch.device("cpu")


def gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def probe(device: torch.device, backend: str = "auto") -> fovea.Plan:
    """The plan of a small call. It raises if `backend` cannot serve `device`."""
    x = torch.empty(1, 128, 1, 128, dtype=torch.bfloat16, device=device)
    return fovea.explain(x, x, x, backend=backend)


def backend(device: torch.device) -> tuple[str | None, str]:
    """The backend that serves `device`, if one does, and why."""
    try:
        plan = probe(device)
    except NotImplementedError as error:
        return None, str(error)
    return plan.backend, plan.reason


def choose(name: str, *, needs_kernel: bool = True) -> torch.device:
    """The device that `--device` names, made current. "auto" is the first usable GPU or the CPU."""
    if name == "cpu":
        return CPU
    candidates = gpus() if name == "auto" else [_named_gpu(name)]
    for device in candidates:
        serving, reason = backend(device) if needs_kernel else ("any", "")
        if serving:
            torch.cuda.set_device(device)
            return device
        if name != "auto":
            raise NotImplementedError(f"--device is {name}: {reason}")
        _display.note(f"not using {device}: {reason}")
    if candidates:
        _display.note("using the CPU")
    return CPU


def choose_for_rank(name: str) -> torch.device:
    """As `choose`, under torchrun, where each rank takes the GPU of its own number."""
    is_own = name == "cuda" or (name == "auto" and gpus())
    return choose(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if is_own else name)


def _named_gpu(name: str) -> torch.device:
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if not match:
        raise ValueError(f"--device is {name!r}; use auto, cpu, cuda or cuda:N")
    index, present = int(match[1] or 0), gpus()
    if index >= len(present):
        usable = ", ".join(["cpu", *map(str, present)])
        raise ValueError(f"--device is {name}, but PyTorch sees no such GPU; use {usable}")
    return present[index]


def describe(device: torch.device) -> Json:
    if device.type == "cpu":
        # Older versions of PyTorch cannot name the processor.
        capabilities: Json = getattr(torch.cpu, "get_capabilities", dict)()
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


def label(device: Json) -> str:
    """A result of `describe` in a few words."""
    threads = device.get("threads")
    return str(device["name"]) + (f", {threads} thread{'s' * (threads > 1)}" if threads else "")


def software() -> Json:
    has_gpu = torch.cuda.is_available()
    return {
        "fovea": dataclasses.asdict(fovea.build_info()),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if has_gpu else None,
    }
