"""Times a block-causal mask and paged caches on a GPU. See docs/performance.md."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from paged import DEVICE, Case, paged, rival, worst_error
from torch.nn.attention import SDPBackend

import fovea
from fovea._measure.problem import Problem
from fovea._measure.timing import SUSTAINED, median_time
from fovea._measure.workloads import Input, Workload

FRAMES = 8
KV_HEADS = 8
MASKED = Workload(heads=24, queries=16384, keys=16384)
CACHED = {
    "decode": Workload(heads=32, queries=1, keys=8192, batch=64),
    "chunk": Workload(heads=32, queries=128, keys=16384, batch=8),
    "prefill": Workload(heads=32, queries=8192, keys=8192, batch=2),
}
#: Page sizes, and whether the cache is E4M3.
CACHES = ((64, False), (1, False), (64, True), (1, True))


def with_cudnn(name: str, problem: Problem) -> Iterator[tuple[str, Case]]:
    return ((f"{name}: cuDNN", case) for case in rival(problem, SDPBackend.CUDNN_ATTENTION))


def masked() -> Iterator[tuple[str, Case]]:
    frame = torch.arange(MASKED.keys, device=DEVICE) * FRAMES // MASKED.keys
    problem = replace(MASKED.make(Input.GAUSS, DEVICE), mask=frame[:, None] >= frame)
    yield from with_cudnn("block-causal", problem)
    for label, quant in (("exact", None), ("8-bit", fovea.Sage())):
        call = partial(fovea.attention, **problem.arguments, quant=quant)
        yield f"block-causal: {label}", ([problem], call)


def cached(name: str) -> Iterator[tuple[str, Case]]:
    q = replace(CACHED[name], keys=1).make(Input.GAUSS, DEVICE).q
    keys = replace(CACHED[name], heads=KV_HEADS, queries=1).make(Input.GAUSS, DEVICE)
    # cuDNN takes no causal mask that is aligned to the last key.
    yield from with_cudnn(name, Problem(q, keys.k, keys.v, causal=name == "prefill"))
    for page_size, fp8 in CACHES:
        k, v = (x.to(torch.float8_e4m3fn) if fp8 else x for x in (keys.k, keys.v))
        label = f"{name}: {'FP8' if fp8 else 'bf16'}, pages of {page_size}"
        yield label, paged(Problem(q, k, v, causal=True), page_size)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, and PyTorch sees none")
    print(torch.cuda.get_device_name(DEVICE))
    for cases in (masked(), *map(cached, CACHED)):
        for name, (requests, call) in cases:
            error = worst_error(requests, call())
            seconds, _ = median_time(call, DEVICE, SUSTAINED)
            print(f"{name:32} {seconds * 1e3:8.3f} ms  error {error:.4f}")


if __name__ == "__main__":
    main()
