"""A process's memory over a soak, and what counts as growth."""

import ctypes
import gc
import itertools
import resource
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch

MIB = 2**20


@dataclass(frozen=True)
class Memory:
    """In bytes. The last two are zero on the CPU."""

    resident: int
    allocated: int = 0
    #: The GPU's memory outside this process's PyTorch. It includes that of other processes.
    outside: int = 0


def measure(device):
    gc.collect()
    on_gpu = ()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()  # the references'
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        on_gpu = (torch.cuda.memory_allocated(), total - free - torch.cuda.memory_reserved())
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Memory(pages * resource.getpagesize(), *on_gpu)


def _steps(readings, name):
    return [getattr(b, name) - getattr(a, name) for a, b in itertools.pairwise(readings)]


def describe(readings):
    """The change from each reading to the next."""
    return "; ".join(
        f"{name} " + " ".join(f"{step / MIB:+.1f}" for step in _steps(readings, name)) + " MiB"
        for name in ("resident", "allocated", "outside")
    )


def assert_no_growth(readings):
    """A leak shows between any two readings. Loading a kernel for its first use shows only once."""
    story = describe(readings)
    assert max(_steps(readings, "allocated")) <= 0, f"PyTorch's allocated bytes grew: {story}"
    assert statistics.median(_steps(readings, "resident")) <= 2 * MIB, f"the RSS grew: {story}"
    # Other processes move this figure both ways, so only a rise that never pauses tells.
    assert min(_steps(readings, "outside")) <= 0, f"the GPU's used memory grew: {story}"
