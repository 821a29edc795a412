"""The share of a generation that the accuracy guard takes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import fovea.integrations
from fovea._display import Json


def mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextmanager
def timing_guard(module: Any, handle: fovea.integrations.Handle) -> Iterator[Json]:
    """How much longer the blocks that the guard checks take than in the next two forwards.

    That counts the checks, the tries that they turn down, and the device's idle time after each.
    """
    log, device = handle._transformers[0].schedule.log, module.device
    log.watches.clear()  # The warm-up has made the first checks.
    runs: dict[object, list[list[Any]]] = defaultdict(list)

    def checks(block: Any) -> int:
        return log.watches[block.attn1.processor.sites[0], log.phase].checks

    def begin(block: Any, _: object) -> None:
        runs[block, log.phase].append([checks(block), mark(device)])

    def end(block: Any, *_: object) -> None:
        run = runs[block, log.phase][-1]
        run[:] = checks(block) - run[0], run[1], mark(device)

    figures: Json = {}
    with ExitStack() as hooks:
        for block in module.blocks:
            hooks.enter_context(block.register_forward_pre_hook(begin))
            hooks.enter_context(block.register_forward_hook(end))
        yield figures
    extra = []
    for calls in runs.values():
        ms = [1e3 * (b - a) if device.type == "cpu" else a.elapsed_time(b) for _, a, b in calls]
        plain = [index for index, (checked, *_) in enumerate(calls) if not checked]
        for index in set(range(len(calls))) - set(plain):
            nearest = sorted(plain, key=lambda other: abs(other - index - 1.5))[:2]
            extra.append(ms[index] - statistics.fmean(ms[other] for other in nearest))
    figures |= {"guard_checks": len(extra), "guard_ms": sum(extra)}
