"""What fovea must ask PyTorch by a private name.

Each is looked up when it is used, so a PyTorch without one fails there, by name, and still imports.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., object])

#: The types whose memory holds their values.
PLAIN = (Tensor, torch.nn.Parameter)


def stock_sdpa() -> Callable[..., Tensor]:
    """PyTorch's own, whatever torch.nn.functional.scaled_dot_product_attention is patched to."""
    return torch._C._nn.scaled_dot_product_attention


def is_tracing() -> bool:
    """Whether anything records or transforms operators, and would miss a direct call of C++."""
    if is_compiling():
        return True
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()
        # Modes that run before autograd have a stack of their own.
        or state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)
        or state._are_functorch_transforms_active()
        or state._get_tracing_state()
    )


@contextmanager
def untraced() -> Iterator[None]:
    """Here new tensors are real, and nothing records what is done with them."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def has_tangent(x: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def is_differentiated_by_transform(x: Tensor) -> bool:
    """Whether `torch.func.grad` tracks it, or nested `jvp`s might, which hide outer tangents."""
    if is_compiling() or not torch._C._are_functorch_transforms_active():
        return False
    functorch = torch._C._functorch
    while functorch.is_batchedtensor(x):
        x = functorch.get_unwrapped(x)
    if not functorch.is_gradtrackingtensor(x):
        return False
    kinds = [level.key() for level in functorch.get_interpreter_stack()]
    is_nested = len(kinds) > 1 and functorch.TransformType.Jvp in kinds
    return is_nested or (x.requires_grad and torch.is_grad_enabled())


def _is_traced(x: object) -> bool:
    """Whether it is what tracers put in the place of a plain tensor."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return isinstance(x, (FakeTensor, FunctionalTensor))


def is_ordinary(x: Any) -> bool:
    """Whether a kernel that reads its memory would see all of it, as it would not a tangent."""
    return (
        (type(x) in PLAIN or _is_traced(x))
        and not x.is_nested
        and x.layout == torch.strided
        # Under `vmap`, `grad` and the like, a tensor does not say what it carries.
        and not torch._C._are_functorch_transforms_active()
        and not has_tangent(x)
    )


def is_real(x: Tensor) -> bool:
    """Whether its storage can be asked for its size, now and with no tracer looking on."""
    return (
        not is_compiling()
        and type(x) in PLAIN
        and torch._C._has_storage(x)
        and not torch._C._get_tracing_state()
    )


def constant_result(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without its second-long import of the compiler."""
    marked: Any = function
    marked._dynamo_marked_constant = True
    return function


@constant_result
def asks_for_math() -> bool:
    """Whether `sdpa_kernel` allows only the math kernel, which alone has second derivatives."""
    flags: Any = torch.backends.cuda
    fused = flags.flash_sdp_enabled, flags.mem_efficient_sdp_enabled, flags.cudnn_sdp_enabled
    return not any(is_enabled() for is_enabled in fused)


def _requires_grad(argument: object) -> bool:
    if isinstance(argument, list):
        return any(map(_requires_grad, argument))
    return isinstance(argument, Tensor) and argument.requires_grad


def autograd_kernel(operator: Any, recorded: Callable[..., object]) -> Callable[..., object]:
    """For the dispatcher: runs `recorded` in the operator's place whenever autograd records."""

    def kernel(keys: Any, *arguments: Any) -> object:
        state: Any = torch._C
        if torch.is_grad_enabled() and any(map(_requires_grad, arguments)):
            return recorded(*arguments)
        with state._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & state._after_autograd_keyset, *arguments)

    return kernel


def keep_in_order(operator: Any) -> None:
    """Tells the compiler that the operator has an effect, so that none of its calls is moved."""
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    _register_effectful_op(operator, _EffectType.ORDERED)


def current_stream(x: Tensor) -> int:
    # torch.cuda.current_stream builds an object, which takes several microseconds.
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0


def timeout_of(group: Any) -> timedelta | None:
    """That of a process group, or None under a backend other than Gloo and NCCL, such as MPI."""
    backend = group._get_backend(group._device_types[0])
    if type(backend).__name__ == "_ProcessGroupWrapper":  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
        backend = backend.wrapped_pg
    return backend.options._timeout if backend.name() in ("gloo", "nccl") else None


def demangle(symbol: str) -> str:
    name: str = torch._C._demangle(symbol)
    return name


def can_wait() -> bool:
    """Whether the host may wait for the device: not in the compiler, nor in CUDA graph capture."""
    if torch.compiler.is_compiling():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """That of the node whose backward pass this thread is in, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@constant_result
def is_tracing_subgraph() -> bool:
    """Whether the compiler is inside such as a checkpoint, where it allows no side effects."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


def function_modes() -> list[Any]:
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    return modes


def flatten(tree: object) -> tuple[list[Any], object]:
    """The leaves of nested containers, and a value that is equal for equal nesting."""
    return torch.utils._pytree.tree_flatten(tree)


def map_tensors(function: Callable[[Tensor], object], tree: object) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper, or `module` itself."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def named_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """As if none of them were inside `torch.compile`'s wrapper."""
    for path, module in model.named_modules():
        if uncompiled(module) is module:
            yield path.replace("._orig_mod", ""), module


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Those that see its output."""
    return list(module._forward_hooks.values())


def is_module_call(frame: FrameType) -> bool:
    """Whether it is the frame that runs a module's hooks and its forward."""
    return frame.f_code.co_name == torch.nn.Module._call_impl.__name__


def treat_as_module_call(function: Callable[..., object]) -> None:
    """For a module's own `__call__`, so that compiling the module still compiles its forward."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    function.__name__ = torch.nn.Module._wrapped_call_impl.__name__


def mark_static(x: Tensor) -> None:
    """Tells the compiler that its address never changes, so CUDA graphs need not copy it."""
    torch._dynamo.mark_static_address(x, guard=False)


def allow_compilations(count: int) -> None:
    """Of one function, before the compiler gives up on it."""
    config = torch._dynamo.config
    config.cache_size_limit = max(config.cache_size_limit, count)
