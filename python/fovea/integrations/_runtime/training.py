"""The calls of a forward that needs gradients.

A checkpoint runs such a call again in the backward pass, and must get the same kernel and the same
bits. So nothing here depends on the step or on the data: there is no phase, guard or router, and a
shape's kernel is chosen once. The compiler traces all of it, and so finds the gradients itself.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fovea import _attention, _torch
from fovea._backward import is_wasteful, why_no_backward
from fovea._call import Call, describe
from fovea._measure.problem import Problem
from fovea._sage import Sage
from fovea._sparse import Method
from fovea.config._policy import Routed, Setting
from fovea.integrations._diffusers import SDPA
from fovea.integrations._layout import TokenLayout
from fovea.integrations._runtime import choice
from fovea.integrations._runtime.choice import Gates, label
from fovea.integrations._sharding.exchange import Shares
from fovea.parallel import Mesh, _gradient, _run
from fovea.parallel._shard import Shard

#: What the report has in the place of such a call's phase.
PHASE = "training"
#: Beyond these sizes, the ratio of two kernels' times changes little.
_MOST_TIMED_TOKENS, _MOST_TIMED_BATCH = {"cpu": 4096, "cuda": 16384}, 16
#: A model's host runs ahead of its GPU, so a lone call would count delays that training never sees.
_QUEUED_CALLS = {"cpu": 1, "cuda": 4}

#: Is told which kernel runs ("sdpa", "dense" or "sparse"), and why.
Tell = Callable[[str, str], None]


@dataclass(frozen=True)
class Training:
    """What is left of a site's setting when gradients are needed."""

    kernel: str = "auto"
    quant: Sage | None = None
    sparse: Method | None = None
    #: Given only with `sparse`.
    layout: TokenLayout | None = None
    #: Its shape is 0 and the layout's grid. The compiler would take a module's ints as constants,
    #: and compile for each grid.
    grid: Tensor | None = None

    @staticmethod
    def of(setting: Setting, layout: TokenLayout | None) -> tuple["Training", list[str]]:
        """With what the report says of the rest."""
        quant, sparse, notes = setting.quant, setting.sparse, []
        if quant is not None and setting.kernel != "fovea":
            quant = None
            notes.append("not 8-bit: the guard cannot check gradients")
        elif quant is not None and quant.pv == "auto":
            # So it is where autograd records, which a reentrant checkpoint's first run does not.
            quant = replace(quant, pv="16bit")
        if sparse is None:
            return Training(setting.kernel, quant), notes
        if isinstance(sparse, Routed):
            notes.append("dense: a router is not called for gradients")
        elif not sparse._has_backward:
            notes.append(f"dense: {label(sparse)} has no backward pass")
        else:
            tokens = layout or TokenLayout(0)
            fitted, why = sparse._fit(tokens.grid, tokens.sink, tokens.videos)
            grid = torch.empty(0, *tokens.grid, device="cpu") if tokens.grid else None
            return Training(setting.kernel, quant, fitted, layout, grid), [*notes, why]
        return Training(setting.kernel, quant), notes

    def why_left(self, host: str) -> str | None:
        """Why the model's own code should run the call, which diffusers' backend `host` would."""
        if self.kernel == "fovea" or self.sparse is not None:
            return None
        if host != SDPA:
            return "it needs gradients, and has a kernel of its own"
        if _torch.asks_for_math():
            return "PyTorch's math kernel is asked for, as for second derivatives"
        return None

    def attend(self, problem: Problem, gates: Gates, tell: Tell) -> Tensor:
        if refusal := problem.why_unplannable():
            tell(SDPA, refusal)
            return problem.sdpa()()
        return self._attend(self._describe(problem, gates, problem.k.shape[1]), tell)

    def exchange(
        self, problem: Problem, gates: Gates, tell: Tell, mesh: Mesh, shares: Shares
    ) -> Tensor:
        """`attend` for a sharded sequence. Its backward pass raises unless under Ulysses."""
        call = self._describe(problem, gates, sum(shares[1]))
        shard = Shard(call, mesh, *shares, "mesh", return_lse=False)
        if _gradient.is_possible(shard):
            # PyTorch takes no gates, and every rank must send back the same gradients.
            if why_no_backward(call):
                shard = replace(shard, call=call.replace(gate=None, fine_gate=None))
            return _gradient.run(shard, lambda own: [self._attend(own, tell)])[0]
        tell(_kind(call), "this mesh has no backward pass")
        out: Tensor = _run.dispatch(shard, {})[0]
        return out

    def _describe(self, problem: Problem, gates: Gates, keys: int) -> Call:
        needed = {"q": problem.q, "k": problem.k, "v": problem.v, "causal": problem.causal}
        options: dict[str, Any] = {"mask": problem.mask, "scale": problem.scale}
        layout = self.layout
        if self.sparse is not None and not (layout and layout._is_prefix(keys)):
            grid = None if self.grid is None else tuple(self.grid.shape[1:])
            options.update(sparse=self.sparse, grid=grid, gate=gates[0], fine_gate=gates[1])
        return describe({**needed, "layout": "NHD", "backend": "auto"}, quant=self.quant, **options)

    def _attend(self, call: Call, tell: Tell) -> Tensor:
        q, k, v, mask = call.q, call.tensors["k"], call.tensors["v"], call.tensors.get("mask")
        problem = Problem(q, k, v, mask, call.options.get("scale"), call.options["causal"])
        if self.kernel == "sdpa":
            is_ours, why = False, "kernel is sdpa"
        elif refusal := why_no_backward(call):
            is_ours, why = False, refusal
        elif self.kernel == "fovea" or "sparse" in call.options:
            is_ours, why = True, "kernel is fovea" if self.kernel == "fovea" else ""
        else:
            is_ours, why = _race(problem)
        tell(_kind(call) if is_ours else SDPA, why)
        out: Tensor = _attention.run(call, False, None) if is_ours else problem.sdpa()()
        return out


def _kind(call: Call) -> str:
    return "sparse" if "sparse" in call.options else "dense"


def _race(problem: Problem) -> tuple[bool, str]:
    """Whether fovea's two passes beat PyTorch's, and the reason to report."""
    (batch, queries, heads, size), (_, keys, kv_heads, _) = problem.q.shape, problem.k.shape
    if is_wasteful(problem.q.device, batch * heads, queries, keys):
        return False, "many short sequences would leave fovea's workspace mostly padding"
    batch = _round_down(batch, _MOST_TIMED_BATCH)
    # `index` fixes a size that the compiler has made symbolic.
    heads, kv_heads, size = operator.index(heads), operator.index(kv_heads), operator.index(size)
    q, has_mask = problem.q, problem.mask is not None
    most = _MOST_TIMED_TOKENS[q.device.type]
    q_shape = (batch, _round_down(queries, most), heads, size)
    kv_shape = (batch, _round_down(keys, most), kv_heads, size)
    return _verdict(q.device, q.dtype, q_shape, kv_shape, problem.causal, has_mask)


def _round_down(count: int, most: int) -> int:
    """To a power of two, and by comparisons, so that a compiled graph serves a range of sizes."""
    while most > 1 and count < most:
        most //= 2
    return most


@_torch.constant_result
def _verdict(*traits: Any) -> tuple[bool, str]:
    return _time_once(*traits)  # The compiler would trace through a cache.


@functools.cache
def _time_once(
    device: torch.device,
    dtype: torch.dtype,
    q_shape: tuple[int, ...],
    kv_shape: tuple[int, ...],
    causal: bool,
    has_mask: bool,
) -> tuple[bool, str]:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False, f"not timed, {choice.IN_CAPTURE}"
    # An enclosing checkpoint must not take the tensors that are saved here for its own.
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with _torch.untraced(), torch.inference_mode(False), torch.enable_grad(), apart:
        noise = {"dtype": dtype, "device": device, "requires_grad": True}
        draw = functools.partial(torch.randn, generator=torch.Generator(device), **noise)
        try:
            q, k, v = inputs = draw(q_shape), draw(kv_shape), draw(kv_shape)
            mask = k.new_ones(len(k), 1, 1, k.shape[1], dtype=torch.bool) if has_mask else None
            problem = Problem(q, k, v, mask, None, causal)
            ours = functools.partial(_attention.attention, **problem.arguments)

            def both_passes(forward: Callable[[], Tensor]) -> Tensor:
                for _ in range(_QUEUED_CALLS[device.type]):
                    dq = torch.autograd.grad(forward(), inputs, q.detach())[0]
                return dq

            rivals = [functools.partial(both_passes, each) for each in (ours, problem.sdpa())]
            ms = choice.times(rivals, device)
        except torch.OutOfMemoryError:
            return False, "not timed, for want of memory"
    return ms[0] <= ms[1], "fastest forward and backward, timed here"
