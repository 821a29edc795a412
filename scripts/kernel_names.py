"""The CUDA kernels that a build of fovea holds, and those that some work launches."""

import re
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from fovea._torch import demangle


def _section(elf: bytes, wanted: bytes) -> bytes:
    """A section of a 64-bit, little-endian ELF file."""
    table, entry_bytes, count, of_names = struct.unpack_from("<40xQ10x3H", elf)
    headers = [struct.unpack_from("<I20x2Q", elf, table + i * entry_bytes) for i in range(count)]
    names = headers[of_names][1]
    for name, start, size in headers:
        if elf.startswith(wanted + b"\0", names + name):
            return elf[start : start + size]
    raise ValueError(f"the library has no section {wanted.decode()}")


def built(library: Path) -> set[str]:
    """Host code registers each kernel by its mangled name, so even a stripped library has them."""
    constants = _section(library.read_bytes(), b".rodata")
    names = re.findall(rb"_ZN5fovea4cuda\w+", constants)
    return {demangle(name.decode()) for name in names}


def launched(work: Callable[[], object]) -> set[str]:
    """Spelled as `built` spells them. PyTorch's own kernels and copies are among them."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return {demangle(event.name) for event in profiler.events()}
