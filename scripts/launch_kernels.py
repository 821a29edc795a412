"""Launches a small case of every CUDA kernel, for compute-sanitizer to watch.

Inputs are made on the host and results are copied back, so the GPU runs nothing but fovea, and
initcheck sees any output that was left unwritten. `fovea info --check` checks the values.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import kernel_names
import torch
from torch import Tensor

import fovea
from fovea import _backward, _core
from fovea._call import describe
from fovea._measure.self_test.attention import CASES, DTYPES, Case
from fovea._measure.self_test.norm_rope import NORM_ROPE_CASES, NormRopeCase

#: Gives the results of some calls on a device and a backend.
Launch = Callable[[torch.device, str], Iterator[Tensor]]

_GRID = (3, 7, 9)
_TOKENS = 189
#: Past 3,072, tokens are cut into chunks before they are clustered.
_CHUNKED_TOKENS = 3300
#: More than four for each of an H100's 132 thread blocks, from where causal tiles go in pairs.
_MANY_TILES = 541
#: From 4,096, thread blocks work in teams. Eight such heads leave a last round to be shared.
_TEAM_QUERIES = 4100
#: From 8,192, each round has thread blocks of its own.
_WAVE_KEYS = 8200
#: No multiple of a thread's eight, and a factor that takes three heads past a thread block's 64.
_FEW_ANGLES, _MORE_HEADS = 21, 23


def _checked_case(case: Case, device: torch.device, backend: str) -> Iterator[Tensor]:
    """Between them, these reach every attention loop."""
    sample = case.make()
    for mode in case.modes():
        arguments = sample.arguments(device)
        arguments |= {"quant": mode.quant, "backend": backend}
        out = torch.empty_like(arguments["q"])
        try:
            sample.attend(out, **arguments)
        except NotImplementedError:  # Such as sparse attention at head size 256.
            continue
        yield out


def _norm_rope(case: NormRopeCase, device: torch.device, _backend: str) -> Iterator[Tensor]:
    """Forward and backward: as it is, with narrow tables, and with more heads than a block has."""
    given = case.arguments(device)
    x, weight = given["x"].cpu(), given["weight"].cpu()
    narrow = {name: given[name][..., :_FEW_ANGLES] for name in ("cos", "sin")}
    wide = {"x": x.repeat(1, 1, _MORE_HEADS, 1).to(device)}
    wide["weight"] = weight.repeat(_MORE_HEADS if case.across_heads else 1).to(device)
    for arguments in (given, given | narrow, given | wide):
        inputs = [arguments[name].requires_grad_() for name in ("x", "weight")]
        out = fovea.norm_rope(**arguments)
        yield out
        yield from torch.autograd.grad(out, inputs, out.detach())


class Calls:
    """The calls that reach the other kernels, and the loops' other ways of reading memory."""

    def __init__(self, dtype: torch.dtype, head_dim: int, device: torch.device, **options: Any):
        self.dtype, self.head_dim, self.device, self.options = dtype, head_dim, device, options
        self.generator = torch.Generator().manual_seed(0)
        self.q, self.k, self.v = (self.noise(2, _TOKENS, heads) for heads in (2, 1, 1))

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(*shape, self.head_dim, generator=self.generator)
        return values.to(dtype or self.dtype).to(self.device)

    def keep(self, *shape: int) -> Tensor:
        return (torch.rand(shape, generator=self.generator) < 0.7).to(self.device)

    def ints(self, *values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def dense(self) -> Iterator[Tensor]:
        """Modifiers and a key mask; keys enough to be split; rounds of tiles; teams; a tail."""
        options: dict[str, Any] = {**self.options, "return_lse": True}
        sinks, mask = torch.zeros(2).to(self.device), self.keep(2, 1, 1, _TOKENS)
        yield from fovea.attention(
            self.q, self.k, self.v, mask=mask, window=(70, 9), sinks=sinks, **options
        )
        long = self.noise(2, 2100, 1)
        yield from fovea.attention(self.q[:, :9], long, long, softcap=5.0, **options)
        many = self.noise(_MANY_TILES, 9, 1)
        yield from fovea.attention(many, many, many, causal=True, **options)
        teamed = self.noise(2, _TEAM_QUERIES, 4)
        yield from fovea.attention(teamed, self.k, self.v, mask=mask, **options)
        if self.device.type == "cuda" and options["backend"] == "sm90":
            longest = self.noise(2, _WAVE_KEYS, 1)
            yield from fovea.attention(teamed, longest, longest, **options)
            prepared = fovea.prepare(long, long, **self.options)
            yield from fovea.attend(self.noise(2, _TEAM_QUERIES, 6), prepared, shares_gpu=True)

    def sinks(self) -> Iterator[Tensor]:
        """A leading key with a small value, before and after a window has ended."""
        q, k, v = self.noise(1, 70, 1).cpu(), *self.noise(2, 1, 700, 1).cpu()
        q[..., 0], k[:, ::600, :, 0], v[:, ::600] = 4, 40, 0
        yield fovea.attention(*(x.to(self.device) for x in (q, k, v)), **self.options)

    def stages(self) -> Iterator[Tensor]:
        """`merge` has a kernel for few parts, and one for many."""
        prepared = fovea.prepare(self.k, self.v, kv_lengths=self.ints(0, 131), **self.options)
        out, lse = fovea.attend(self.q, prepared)
        for parts in (2, 9):
            yield from fovea.merge([out] * parts, [lse] * parts, dtype=self.dtype)

    def packed(self) -> Iterator[Tensor]:
        """Requests of very different lengths leave much of the workspace unwritten."""
        q, k, v = (x.flatten(0, 1) for x in (self.q, self.k, self.v))
        offsets = self.ints(0, 1, 1, 300)
        options: dict[str, Any] = {"max_q_len": 299, "max_kv_len": 299, "return_lse": True}
        options |= self.options
        yield from fovea.varlen_attention(q, k, v, offsets, offsets, causal=True, **options)
        cache = self.noise(4, 128, 1, dtype=torch.float8_e4m3fn)
        table, lengths = self.ints([3, -1, -1], [-1, -1, -1], [2, 0, 1]), self.ints(5, 0, 299)
        yield from fovea.paged_attention(q, cache, cache, table, lengths, offsets, **options)
        # Pages that are read key by key, and in runs of 16 keys.
        for size, last in ((1, 3), (5, 14), (48, 130)):
            cache, lengths = self.noise(4, size, 1), self.ints(1, 0, last)
            yield from fovea.paged_attention(q, cache, cache, table, lengths, offsets, **options)

    def gathered(self) -> Iterator[Tensor]:
        """Heads that share a tile, beside a key mask; and votes on odd pages."""
        q, mask = self.noise(2, 3, 6), self.keep(2, 1, 1, _TOKENS)
        yield fovea.attention(q, self.k, self.v, mask=mask, causal=True, **self.options)
        paged = self.ints([2, 0, 1]), self.ints(299), self.ints(0, _TOKENS)
        options: dict[str, Any] = self.options | {"max_q_len": _TOKENS, "max_kv_len": 299}
        options["sparse"] = fovea.SkipSoftmax(9)
        for dtype in (self.dtype, torch.float8_e4m3fn):
            cache = self.noise(3, 100, 1, dtype=dtype)
            yield fovea.paged_attention(self.q[0], cache, cache, *paged, **options)

    def masks(self) -> Iterator[Tensor]:
        """Of each type, with blocks that are hidden, whole and mixed."""
        keep = torch.ones(2, 1, _TOKENS, _TOKENS, dtype=torch.bool).tril()
        bias = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)
        for mask in (keep, bias, bias.to(self.dtype)):
            yield fovea.attention(self.q, self.k, self.v, mask=mask.to(self.device), **self.options)

    def sparse(self) -> Iterator[Tensor]:
        """Each router and each form of pattern, with its routes; and routing in stages."""
        means = self.noise(2, 2, 1)
        bsr = (self.ints(0, 1, 1), self.ints(1))
        masked = {"mask": self.keep(2, 1, 1, _TOKENS), "kv_lengths": self.ints(_TOKENS, 70)}
        calls: list[dict[str, Any]] = [
            {"sparse": fovea.Vsa(0.5), "grid": _GRID},
            {"sparse": fovea.Sla(0.5)},
            {"sparse": fovea.Sol(1.0, "exact", token_order="hilbert"), "grid": _GRID, **masked},
            {"sparse": fovea.SkipSoftmax(_TOKENS), "causal": True, **masked},
            {"sparse": fovea.BlockSparse(self.keep(3, 3)), "causal": True, **masked},
            {"sparse": fovea.BlockSparse.from_bits(self.ints([5], [0], [2]))},
            {"sparse": fovea.BlockSparse.from_bsr(*bsr, 128, k_summary=means, v_summary=means)},
        ]
        for call in calls:
            yield from fovea.attention(
                self.q, self.k, self.v, return_lse=True, **call, **self.options
            )
            yield fovea.route(self.q, self.k, quant=self.options["quant"], **call)
        # Most of these tiles end in a block without tokens.
        prefixed = fovea.Vsa(0.5, (4, 4, 8), (_TOKENS - 120, (2, 5, 6)))
        wide: dict[str, Any] = {"sparse": prefixed, "grid": (1, 6, 10)}
        yield fovea.attention(self.q, self.k, self.v, gate=self.q, **wide, **self.options)
        yield from fovea.pool(self.k, **wide)
        q_means, _ = fovea.pool(self.q, dtype=torch.float32)
        k_means, counts = fovea.pool(self.k, mask=masked["mask"], kv_lengths=masked["kv_lengths"])
        yield fovea.select(q_means, k_means, fovea.Sol(), counts=counts)
        yield fovea.select(q_means, k_means, fovea.Vsa(0.5))

    def clustered(self) -> Iterator[Tensor]:
        """With and without sinks and padding, in one chunk and in two, with the order."""
        long = self.noise(1, _CHUNKED_TOKENS, 1)
        for q, k in [(self.q, self.k), (long, long), (self.q[:1], long)]:
            lengths = self.ints(*[k.shape[1] - 70] * len(k))
            padded = {"mask": self.keep(k.shape[1]), "kv_lengths": lengths}
            calls: list[dict[str, Any]] = [
                {"sparse": fovea.Clustered(0.1)},
                {"sparse": fovea.Clustered(0.1, [(3, 9), (40, 120)]), **padded},
            ]
            for call in calls:
                yield from fovea.attention(q, k, k, return_lse=True, **call, **self.options)
                yield from fovea.order(q, k, **call)
        yield from fovea.order(self.q, self.k, fovea.Vsa(0.5), grid=_GRID)

    def backward(self) -> Iterator[Tensor]:
        """Each walk in both modes, and no keys at all. Autograd would add kernels of its own."""
        q, k, v = self.q, self.k, self.v
        masked = {"mask": self.keep(2, 1, 1, _TOKENS), "kv_lengths": self.ints(_TOKENS, 70)}
        bias = self.noise(2, 1, 1, _TOKENS)[..., 0]
        gates = {"gate": self.noise(2, _TOKENS, 2), "fine_gate": self.noise(2, _TOKENS, 2)}
        offsets, long = self.ints(130, 131, 131, 370), self.noise(2, 700, 1)
        # Most of these tiles end in a block without tokens.
        prefixed = fovea.Vsa(0.5, (4, 4, 8), (_TOKENS - 120, (2, 5, 6)))
        packed = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1), "causal": True}
        packed |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        calls: list[dict[str, Any]] = [
            {"k": long, "v": long},
            {"q": self.noise(2, 2100, 2)},
            {"k": k[:, :0], "v": v[:, :0]},
            {"causal": True, **masked},
            {"window": (70, 9), "mask": bias},
            {"max_q_len": 299, "max_kv_len": 299, **packed},
            {"sparse": fovea.BlockSparse(self.keep(3, 3)), "causal": True, **masked},
            {"sparse": fovea.BlockSparse(self.keep(2, 2), 128)},
            {"sparse": fovea.Vsa(0.5), "grid": _GRID},
            {"sparse": fovea.Vsa(0.5), "grid": _GRID, **gates},
            {"sparse": prefixed, "grid": (1, 6, 10), **gates},
            {"sparse": fovea.Sla(0.5)},
        ]
        for given, deterministic in itertools.product(calls, (False, True)):
            arguments = {"q": q, "k": k, "v": v, "layout": "NHD", **given, **self.options}
            call = describe({"deterministic": deterministic}, **arguments)
            if _backward.why_no_backward(call) is not None:
                continue
            out, lse, routes, ungated = _backward.forward(call, None)
            d_lse = self.noise(*lse.shape, dtype=torch.float32)[..., 0] if deterministic else None
            saved = out if ungated is None else ungated, lse, routes
            yield from _backward.backward(call, *saved, out, d_lse, gates).values()


def _other_calls(dtype: str, head_dim: int, device: torch.device, backend: str) -> Iterator[Tensor]:
    for quant in (None, fovea.Sage(pv="auto" if dtype == "bf16" else "16bit")):
        calls = Calls(DTYPES[dtype], head_dim, device, quant=quant, backend=backend)
        yield from itertools.chain(
            calls.dense(), calls.sinks(), calls.stages(), calls.packed(), calls.sparse()
        )
        yield from itertools.chain(calls.clustered(), calls.gathered(), calls.masks())


def _gathered_calls(dtype: str, device: torch.device, backend: str) -> Iterator[Tensor]:
    return Calls(DTYPES[dtype], 64, device, backend=backend).gathered()


def _backward_calls(
    dtype: str, head_dim: int, device: torch.device, backend: str
) -> Iterator[Tensor]:
    return Calls(DTYPES[dtype], head_dim, device, backend=backend).backward()


def jobs() -> dict[str, Launch]:
    found: dict[str, Launch] = {str(case): functools.partial(_checked_case, case) for case in CASES}
    found |= {str(case): functools.partial(_norm_rope, case) for case in NORM_ROPE_CASES}
    # No kernel reads a head of 33 in place.
    for dtype, head_dim in itertools.product(DTYPES, (33, 128)):
        name = f"{dtype}, head size {head_dim}, other calls"
        found[name] = functools.partial(_other_calls, dtype, head_dim)
        name = f"{dtype}, head size {head_dim}, backward"
        found[name] = functools.partial(_backward_calls, dtype, head_dim)
    for dtype in DTYPES:
        found[f"{dtype}, head size 64, gathered"] = functools.partial(_gathered_calls, dtype)
    return found


def launch(chosen: dict[str, Launch], device: torch.device) -> None:
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    own = fovea.explain(x, x, x).backend
    for name, job in chosen.items():
        print(name, flush=True)  # The sanitizer's reports then follow their case.
        for backend in ["sm90", "sm80", "sm86"] if own == "sm90" else [own]:
            if any(result.cpu().isnan().any() for result in job(device, backend)):
                sys.exit(f"{name} gave NaN on {backend}")


def _shard(text: str) -> slice:
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/4")
    return slice(int(index) - 1, None, int(count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shard", type=_shard, default="1/1", metavar="I/N", help="run one part")
    parser.add_argument(
        "--coverage",
        action="store_true",
        help="fail if a built kernel is never launched; use it without a sanitizer",
    )
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if arguments.coverage and arguments.device == "cpu":
        parser.error("--coverage counts CUDA kernels, so it needs --device cuda")
    chosen = dict(list(jobs().items())[arguments.shard])
    work = functools.partial(launch, chosen, torch.device(arguments.device))
    if not arguments.coverage:
        work()
        print(f"Ran {len(chosen)} cases")
        return
    built = kernel_names.built(Path(_core.__file__))
    missed = built - kernel_names.launched(work)
    for name in sorted(missed):
        print(f"Never launched: {name}")
    print(f"Launched {len(built) - len(missed)} of {len(built)} kernels")
    sys.exit(1 if missed or not built else 0)


if __name__ == "__main__":
    main()
