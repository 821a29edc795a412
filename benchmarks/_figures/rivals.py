"""Other libraries' attention: PyTorch's kernels, and those that are installed beside it."""

import importlib
import importlib.metadata
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fovea import _display
from fovea._measure.problem import Problem, error_bound

LABELS = {
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2",
    "fa3": "FlashAttention-3",
    "sage": "SageAttention",
}
#: For each optional rival: its distribution, and the names that its module has had.
OPTIONAL = {
    "fa3": ("flash_attn_3", ("flash_attn_interface", "flash_attn_3.flash_attn_interface")),
    "sage": ("sageattention", ("sageattention",)),
}
_IN_PYTORCH = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}


def installed() -> dict[str, ModuleType]:
    found = {}
    for name, (_, modules) in OPTIONAL.items():
        for module in modules:
            try:
                found[name] = importlib.import_module(module)
                break
            except Exception as error:  # One built for another PyTorch can raise anything.
                missing = isinstance(error, ModuleNotFoundError) and error.name
                if missing not in (module, module.partition(".")[0]):
                    _display.note(f"{module} is installed, but cannot be imported: {error}")
    return found


def versions(modules: Mapping[str, ModuleType]) -> dict[str, str]:
    def version(name: str) -> str:
        try:
            return importlib.metadata.version(OPTIONAL[name][0])
        except importlib.metadata.PackageNotFoundError:
            return str(getattr(modules[name], "__version__", "of unknown version"))

    return {LABELS[name]: version(name) for name in modules}


def bound(name: str) -> float:
    return error_bound(exact=name != "sage")


def selected(name: str, problem: Problem) -> AbstractContextManager[object]:
    """Holds PyTorch to the named kernel. In a dry run on the CPU, its own choice stands in."""
    forced = name in _IN_PYTORCH and problem.q.is_cuda
    return sdpa_kernel(_IN_PYTORCH[name]) if forced else nullcontext()


def call(name: str, problem: Problem, modules: Mapping[str, ModuleType]) -> Callable[[], Tensor]:
    q, k, v, causal = problem.q, problem.k, problem.v, problem.causal
    if name in _IN_PYTORCH:
        return problem.sdpa()
    if name == "sage":
        # SageAttention 1 centres K in place, and later rows use the same K.
        return partial(
            modules[name].sageattn, q, k.clone(), v, tensor_layout="NHD", is_causal=causal
        )

    def flash() -> Tensor:
        result = modules[name].flash_attn_func(q, k, v, causal=causal)
        # Earlier releases also return the LSE.
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return flash
