"""Times paged, ragged, few-query and wide-head attention on a GPU. See docs/performance.md."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fovea
from fovea._measure.problem import Problem, accuracy
from fovea._measure.timing import SUSTAINED, median_time
from fovea._measure.workloads import WORKLOADS, Input, Workload

DEVICE = torch.device("cuda")
PAGE_SIZES = (64, 16)
RAGGED_LENGTHS = (100, 16000, 500, 8000, 1000, 12000, 2000, 4000, 250, 6000)
RIVALS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}

#: The requests that a call serves, and the call, whose result has their rows in order.
Case = tuple[list[Problem], Callable[[], Tensor]]


def offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def paged(problem: Problem, page_size: int) -> Case:
    """The keys lie in pages in a random order."""
    (batch, keys, heads, head_dim), queries = problem.k.shape, problem.q.shape[1]
    order = torch.randperm(batch * keys // page_size, device=DEVICE)
    k, v = (
        x.view(-1, page_size, heads, head_dim).view(torch.uint8)[order].view(x.dtype)
        for x in (problem.k, problem.v)
    )
    table = order.argsort().int().view(batch, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=DEVICE)
    tensors = problem.q.flatten(0, 1), k, v, table, lengths, offsets([queries] * batch)
    return [problem], partial(
        fovea.paged_attention, *tensors, max_q_len=queries, max_kv_len=keys, causal=problem.causal
    )


def ragged(workload: Workload) -> Case:
    requests = [
        replace(workload, batch=1, queries=length, keys=length).make(Input.GAUSS, DEVICE)
        for length in RAGGED_LENGTHS
    ]
    q, k, v = (torch.cat([request.tensors[name][0] for request in requests]) for name in "qkv")
    tensors = q, k, v, *[offsets(list(RAGGED_LENGTHS))] * 2
    most = max(RAGGED_LENGTHS)
    return requests, partial(
        fovea.varlen_attention, *tensors, max_q_len=most, max_kv_len=most, causal=workload.causal
    )


def rival(problem: Problem, backend: SDPBackend) -> Iterator[Case]:
    """Nothing, if the backend refuses the problem."""
    call = sdpa_kernel(backend)(problem.sdpa())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call()
    except RuntimeError:
        return
    yield [problem], call


def cases() -> Iterator[tuple[str, Case]]:
    workloads = {
        "llm-causal": WORKLOADS["llm-causal"],
        "the same, not causal": replace(WORKLOADS["llm-causal"], causal=False),
        "few queries": Workload(heads=32, queries=126, keys=32640, head_dim=64),
        "head size 512": Workload(heads=8, queries=8192, keys=8192, head_dim=512),
    }
    for name, workload in workloads.items():
        problem = workload.make(Input.GAUSS, DEVICE)
        in_pages = workload.batch > 1
        for label in ["cuDNN"] if in_pages else RIVALS:
            yield from ((f"{name}: {label}", case) for case in rival(problem, RIVALS[label]))
        yield f"{name}: contiguous", ([problem], partial(fovea.attention, **problem.arguments))
        if in_pages:
            yield from ((f"{name}: pages of {n}", paged(problem, n)) for n in PAGE_SIZES)
            yield f"{name}: ragged", ragged(workload)


def worst_error(requests: list[Problem], out: Tensor) -> float:
    """Against float64, on sampled rows of each request."""
    parts = out.flatten().split([request.q.numel() for request in requests])
    errors = []
    for request, part in zip(requests, parts, strict=True):
        rows = request.sample_rows(32)
        errors.append(accuracy(part.view(request.q.shape)[:, rows], request.reference(rows))[0])
    return torch.tensor(errors).max().item()


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, and PyTorch sees none")
    print(torch.cuda.get_device_name(DEVICE))
    for name, (requests, call) in cases():
        error = worst_error(requests, call())
        seconds, _ = median_time(call, DEVICE, SUSTAINED)
        rate = sum(request.operations for request in requests) / seconds / 1e12
        print(f"{name:40} {seconds * 1e3:8.3f} ms {rate:5.0f} TFLOPS  error {error:.4f}")


if __name__ == "__main__":
    main()
