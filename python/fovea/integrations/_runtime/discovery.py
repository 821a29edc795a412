"""Finding the attention in a model that nobody has described."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType

from torch import nn

from fovea import _torch

PYTORCH, DISPATCHER = "scaled_dot_product_attention", "dispatch_attention_fn"


def attention_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in _torch.named_modules(model):
        if has_processor(module) or _attends_by_itself(module):
            yield name, module


def block_of(name: str) -> str:
    """The name up to its last index: "blocks.3" for "blocks.3.attn1"."""
    return re.sub(r"(\.[0-9]+)(\.[^.0-9][^.]*)+$", r"\1", name)


def has_processor(module: nn.Module) -> bool:
    return callable(getattr(module, "processor", None))


@functools.cache
def mentions(kind: type) -> frozenset[str]:
    """The names in its methods' code, apart from the checks in `__init__`."""
    codes = [
        inspect.unwrap(member).__code__
        for base in kind.__mro__
        if base is not nn.Module
        for name, member in vars(base).items()
        if inspect.isfunction(member) and name != "__init__"
    ]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(name for code in codes for name in code.co_names)


def _attends_by_itself(module: nn.Module) -> bool:
    """Whether it computes attention with no processor, as many autoencoders' blocks do."""
    kind: type = type(module)
    if not mentions(kind).isdisjoint((PYTORCH, DISPATCHER)):
        return True
    if not re.search(r"(Attention|Attn)(Block|Pool|Pooling|[1-3][dD])?$", kind.__name__):
        return False
    inner = (each for each in module.modules() if each is not module)
    return not any(has_processor(each) or _attends_by_itself(each) for each in inner)
