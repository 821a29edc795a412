"""Defines torch operators, for the compiler, autograd and everything else that traces."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fovea import _torch
from fovea._call import SCHEMA, Call
from fovea._checks import check_no_tangent, check_reach

_Result = TypeVar("_Result")

library = torch.library.Library("fovea", "DEF")
#: Tags that keep an operator out of the compiler's CUDA graphs, whose replays skip the host's work.
UNCAPTURED = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []


class Gradient(NamedTuple):
    """The `setup_context` and the `backward` of `torch.library.register_autograd`."""

    save: Callable[..., None]
    backward: Callable[..., tuple[object, ...]]


_Rule = Gradient | Callable[..., object] | str | None


def can_bypass(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing here but cost more host time than the call itself."""
    if _torch.is_tracing():
        return False
    records = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (
            type(x) not in _torch.PLAIN or x.is_neg() or (records and x.requires_grad)
        ):
            return False
    return True


def dispatch(operator: Any, real: Callable[..., _Result], call: Call, *more: Any) -> _Result:
    """Runs an operator on a call, or its `real` function if the dispatcher has nothing to do."""
    if can_bypass(*call.tensors.values(), *(x for x in more if isinstance(x, Tensor))):
        return real(call, *more)
    return cast(_Result, operator(*call.flatten(), *more))


def define(
    schema: str,
    real: Callable[..., object],
    fake: Callable[..., object],
    *tags: torch.Tag,
    gradient: _Rule = None,
) -> Any:
    """Registers an operator.

    The schema may begin with the argument `Call call`. `real` and `fake` then get a `Call`, and
    the operator takes `*call.flatten()`.

    Args:
        gradient: A formula; or a function of the operator's arguments, which runs in its place
            whenever autograd records; or what a backward pass raises, by default with its name.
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
        schema, run, fake = schema.replace("Call call", SCHEMA), _on_call(run), _on_call(fake)
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.fovea, name).default
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    _register_gradient(name, operator, gradient)
    if "Tensor[]" in schema:  # PyTorch has a loop of its own for the others.
        torch.library.register_vmap(operator, functools.partial(_loop, operator), lib=library)
    return operator


def define_ordered(
    schema: str, real: Callable[..., object], fake: Callable[..., object], gradient: _Rule = None
) -> Any:
    """`define` for collectives, which the compiler may neither drop nor reorder on any rank."""
    operator = define(schema, real, fake, *UNCAPTURED, gradient=gradient)
    _torch.keep_in_order(operator)
    return operator


def _register_gradient(name: str, operator: Any, gradient: _Rule) -> None:
    if gradient is None:
        gradient = f"fovea has no backward pass for {name}; detach its inputs"
    if isinstance(gradient, str):
        gradient = Gradient(_note_sizes, functools.partial(_refuse_each, gradient))
    if isinstance(gradient, Gradient):
        backward = functools.partial(_without_tangents, gradient.backward)
        torch.library.register_autograd(
            operator, backward, setup_context=gradient.save, lib=library
        )
    else:
        library.impl(name, _torch.autograd_kernel(operator, gradient), "Autograd", with_keyset=True)


def _without_tangents(backward: Callable[..., _Result], ctx: Any, *grads: object) -> _Result:
    for grad in grads:
        if isinstance(grad, Tensor):
            check_no_tangent("the output's gradient", grad)
    return backward(ctx, *grads)


def _on_call(function: Callable[..., object]) -> Callable[..., object]:
    return lambda tensors, sizes, numbers, form, *rest: function(
        Call.unflatten(tensors, sizes, numbers, form), *rest
    )


def _loop(operator: Any, batch: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    """The rule for `vmap`: a call for each entry of the batch."""

    def entry(index: int, value: Any, axis: Any) -> Any:
        if isinstance(axis, (list, tuple)):
            return [entry(index, *pair) for pair in zip(value, axis, strict=True)]
        return value if axis is None else value.select(axis, index)

    results = [operator(*entry(index, arguments, axes)) for index in range(batch.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    outputs = list(zip(*results, strict=True))
    return (
        tuple(None if parts[0] is None else torch.stack(parts) for parts in outputs),
        tuple(None if parts[0] is None else 0 for parts in outputs),
    )


def _note_sizes(ctx: Any, inputs: Sequence[object], output: object) -> None:
    def size(value: object) -> object:
        if isinstance(value, list) and any(isinstance(item, Tensor) for item in value):
            return [size(item) for item in value]
        return value.shape if isinstance(value, Tensor) and value.requires_grad else None

    ctx.sizes = [size(value) for value in inputs]


def _refuse_each(reason: str, ctx: Any, *grads: Tensor | None) -> tuple[object, ...]:
    def each(size: object) -> object:
        if isinstance(size, list):
            return [each(item) for item in size]
        return None if size is None else refuse([g for g in grads if g is not None], size, reason)

    return tuple(each(size) for size in ctx.sizes)


def _raise(grads: Sequence[Tensor], size: Sequence[int], reason: str) -> Tensor:
    raise NotImplementedError(reason)


#: A gradient of this size that does not exist. The compiler traces a backward pass while it
#: compiles the forward one, so raising there would stop both. This raises only when it is run.
refuse = define(
    "no_backward(Tensor[] grads, SymInt[] size, str reason) -> Tensor",
    _raise,
    lambda grads, size, reason: grads[-1].new_empty(size),
)
