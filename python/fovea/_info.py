"""What this build holds."""

from dataclasses import dataclass, fields
from typing import Any

from fovea import _core


@dataclass(frozen=True)
class BuildInfo:
    """The result of `build_info`."""

    version: str
    compiler: str
    #: The toolkit that compiled the GPU kernels, such as "13.0"; empty in a CPU-only build.
    cuda_version: str
    #: Such as "sm_90a".
    gpu_architectures: tuple[str, ...]
    #: The CPU kernels that this processor can run, fastest first.
    cpu_kernels: tuple[str, ...]
    #: The one in use: the fastest, or the one that FOVEA_CPU_KERNEL names.
    cpu_kernel: str


def build_info() -> BuildInfo:
    """Describes this build and the CPU kernels that it can run here."""
    info = _core.build_info()
    values: list[Any] = [getattr(info, field.name) for field in fields(BuildInfo)]
    values = [tuple(value) if isinstance(value, list) else value for value in values]
    return BuildInfo(*values)
