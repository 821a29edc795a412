"""CFG parallelism: the two branches of guidance run on different ranks, in a stock pipeline.

A pipeline that doubles its batch has the batch halved. One that calls the model twice shows, in its
first step, how the second call differs from the first. From then on the second rank makes that call
while the first rank makes the first. Its result is used only if the second call then comes with
exactly those arguments, so a wrong guess costs time and changes nothing.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fovea import _torch
from fovea._torch import flatten, map_tensors
from fovea.integrations._adapter import Adapter, Inputs
from fovea.integrations._runtime.swap import subclass
from fovea.integrations._sharding.refusal import without_gradient
from fovea.parallel import Mesh

Run = Callable[..., Any]


@dataclass
class _First:
    """A call that may be the first of a pair. Its tensors are copies."""

    inputs: Inputs
    guess: Inputs | None = None
    result: Any = None


class GuidanceSplit:
    def __init__(self, adapter: Adapter, mesh: Mesh, check: Callable[[Inputs, str], None]) -> None:
        """`check` raises if a call's latents differ along an axis of the mesh."""
        self.adapter, self.mesh, self._check = adapter, mesh, check
        self._first: _First | None = None
        #: The shapes of the last pair's first call, and the arguments that its second changed.
        self._lesson: tuple[object, Inputs] | None = None

    def install(self, parameters: list[str], undo: ExitStack) -> None:
        """Through a subclass, since a hook cannot skip a call."""
        model, stock = self.adapter.model, type(self.adapter.model)
        plan = torch.compiler.disable(self._plan)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own, finish = plan(dict(zip(parameters, args, strict=False)) | kwargs)
            if own is None:
                _empty_frame(torch.empty(0))
            return finish(None if own is None else stock.__call__(module, **own))

        # So that compiling the model compiles its forward, as it would without this.
        _torch.treat_as_module_call(call)
        model.__class__ = subclass(stock, __call__=call)
        undo.callback(setattr, model, "__class__", stock)

    def _plan(self, inputs: Inputs) -> tuple[Inputs | None, Run]:
        """This rank's arguments, if it has a call to make, and what turns its result into all's."""
        own, finish = self._decide(inputs)
        return own, torch.compiler.disable(finish)

    def _decide(self, inputs: Inputs) -> tuple[Inputs | None, Run]:
        latents, timestep = self.adapter.latents_argument, self.adapter.timestep_argument
        self._check(inputs, "cfg")
        if self.adapter.doubles_batch and (batch := len(inputs[latents])) % 2 == 0:

            def half(x: Tensor) -> Tensor:
                return x.chunk(2)[self.mesh.cfg_rank] if x.shape[:1] == (batch,) else x

            return map_tensors(half, inputs), lambda out: self._gather(out, torch.cat)
        if not _torch.can_wait():  # Arguments cannot be compared in graph capture.
            return inputs, self._first_ranks
        first, self._first = self._first, None
        if first is not None and all(
            _same(inputs.get(n), first.inputs.get(n)) for n in (latents, timestep)
        ):
            if first.guess is not None and _same(inputs, first.guess):
                return None, lambda _: first.result
            changed = {n: x for n, x in inputs.items() if not _same(x, first.inputs.get(n))}
            # Two calls with equal arguments differ in something that a guess could not copy.
            self._lesson = (
                (_shapes(first.inputs), map_tensors(Tensor.clone, changed)) if changed else None
            )
            return inputs, self._first_ranks
        if first is not None:
            self._lesson = None  # The last call had no second.
        self._first = pair = _First(map_tensors(Tensor.clone, inputs))
        if self._lesson is None or self._lesson[0] != _shapes(inputs):
            return inputs, self._first_ranks
        guess = pair.inputs | self._lesson[1]

        def finish(out: Any) -> Any:
            both = self._gather(out, torch.stack)
            pair.guess, pair.result = guess, map_tensors(lambda x: x[1], both)
            return map_tensors(lambda x: x[0], both)

        return (guess if self.mesh.cfg_rank else inputs), finish

    def _first_ranks(self, out: Any) -> Any:
        """For a call that both made. Their tuners may disagree, but their latents must not."""
        return self._gather(out, lambda both: both[0])

    def _gather(self, out: Any, join: Callable[[list[Tensor]], Tensor]) -> Any:
        def gather(x: Tensor) -> Tensor:
            halves = [x.new_empty(x.shape) for _ in range(2)]
            dist.all_gather(halves, x.detach().contiguous(), self.mesh.group("cfg"))
            return without_gradient(join(halves), x, "cfg")

        return map_tensors(gather, out)


def _empty_frame(x: Tensor) -> Tensor:
    """With `fullgraph=True`, newer versions of PyTorch refuse a call that ran no compiled frame."""
    return x


def _shapes(inputs: Inputs) -> object:
    leaves, form = flatten(inputs)
    return [x.shape if isinstance(x, Tensor) else None for x in leaves], form


def _same(a: object, b: object) -> bool:
    (ours, form), (theirs, their_form) = flatten(a), flatten(b)
    return form == their_form and all(map(_same_leaf, ours, theirs))


def _same_leaf(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and a.equal(b)
    return a is b or (isinstance(a, (int, float, str)) and type(a) is type(b) and a == b)
