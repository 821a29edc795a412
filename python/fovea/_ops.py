"""Defines torch operators, for the compiler, autograd and everything else that traces."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fovea import _call, _torch
from fovea._checks import check_reach

library = torch.library.Library("fovea", "DEF")


def can_bypass(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing here but cost more host time than the call itself."""
    if _torch.is_tracing():
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _torch.PLAIN
            or tensor.is_neg()
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True


def define(
    schema: str, real: Callable[..., object], fake: Callable[..., object], *tags: torch.Tag
) -> Any:
    """Registers an operator whose backward pass raises.

    The schema may begin with the argument `Call call`. `real` and `fake` then get a `Call`, and
    the operator takes `*call.flatten()`.
    """
    arguments = re.findall(r"(\S+) (\w+)", schema[schema.index("(") + 1 : schema.index(") ->")])
    tensors = [(index, name) for index, (kind, name) in enumerate(arguments) if "Tensor" in kind]

    def checked(*values: Any) -> object:
        # A compiled graph comes straight here, and a subclass or a transform hid the storage.
        for index, label in tensors:
            if (value := values[index]) is not None:
                for x in value if type(value) is list else (value,):
                    check_reach(label, x)
        return real(*values)

    run = checked if tensors else real
    if ("Call", "call") in arguments:
        schema = schema.replace("Call call", _call.SCHEMA)
        run, fake = _call.unflattening(run, symbolic=False), _call.unflattening(fake, symbolic=True)
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.fovea, name).default
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    torch.library.register_autograd(operator, _backward, setup_context=_note_sizes, lib=library)
    return operator


def define_ordered(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> Any:
    """`define` for collectives, which the compiler may neither drop nor reorder on any rank."""
    # Nor may it capture them, since a replay would skip what they do on the host.
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    operator = define(schema, real, fake, *tags)
    _torch.keep_in_order(operator)
    return operator


def _note_sizes(ctx: Any, inputs: Sequence[object], output: object) -> None:
    def size(value: object) -> object:
        if isinstance(value, list) and any(isinstance(item, Tensor) for item in value):
            return [size(item) for item in value]
        return value.shape if isinstance(value, Tensor) and value.requires_grad else None

    ctx.sizes = [size(value) for value in inputs]


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[object, ...]:
    # The compiler traces this while it compiles the forward pass, so raising here would stop that
    # too. The operator raises only when it is run.
    def refuse(size: object) -> object:
        if isinstance(size, list):
            return [refuse(item) for item in size]
        return None if size is None else _no_backward([g for g in grads if g is not None], size)

    return tuple(refuse(size) for size in ctx.sizes)


def _refuse_backward(grads: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    raise NotImplementedError(
        "fovea is for inference and has no backward pass; "
        "train with torch.nn.functional.scaled_dot_product_attention"
    )


_no_backward = define(
    "no_backward(Tensor[] grads, SymInt[] size) -> Tensor",
    _refuse_backward,
    lambda grads, size: grads[-1].new_empty(size),
)
