"""Times one step of a ring, alone and while another stream holds some multiprocessors, as NCCL's
transfer would. See docs/parallel.md."""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import fovea
from fovea._measure.timing import Budget, median_time
from fovea._measure.workloads import WORKLOADS, Input, Workload

DEVICE = torch.device("cuda")
HELD = 16
BUDGET = Budget(warm_up_seconds=0.5, min_seconds=0.5)
HOLD_SECONDS = 1.5
#: A workload, and the sizes of `ulysses` and `ring`.
MESHES = (
    *(("wan-720p", *sizes) for sizes in ((1, 8), (4, 2), (8, 8), (1, 64))),
    *(("wan-480p", *sizes) for sizes in ((1, 4), (1, 8), (4, 2), (4, 16))),
)

_HOLD = f"""
extern "C" __global__ void hold(int* places) {{
  unsigned long long start, now;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(places[blockIdx.x]));
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {{
    __nanosleep(1000);
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  }} while (now - start < {round(HOLD_SECONDS * 1e9)}ULL);
}}
"""


def time_beside(call: Callable[[], object], hold: Callable[..., None]) -> float:
    places, other = torch.zeros(HELD, dtype=torch.int32, device=DEVICE), torch.cuda.Stream()
    call()  # Loading a kernel would wait for the other stream.
    torch.cuda.synchronize()
    hold(grid=(HELD, 1, 1), block=(640, 1, 1), args=[places], stream=other)
    time.sleep(0.005)
    seconds, _ = median_time(call, DEVICE, BUDGET)
    held_throughout = not other.query()
    other.synchronize()
    if not held_throughout or len(places.unique()) != HELD:
        sys.exit(f"the other stream did not hold {HELD} multiprocessors throughout")
    return seconds


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, and PyTorch sees none")
    print(torch.cuda.get_device_name(DEVICE))
    hold = torch.cuda._compile_kernel(_HOLD, "hold")
    for name, ulysses, ring in MESHES:
        tokens, heads = WORKLOADS[name].keys // ring, WORKLOADS[name].heads // ulysses
        shard = Workload(heads=heads, queries=tokens, keys=tokens).make(Input.GAUSS, DEVICE)
        for label, quant in (("exact", None), ("8-bit", fovea.Sage())):
            call = partial(fovea.attend, shard.q, fovea.prepare(shard.k, shard.v, quant=quant))
            alone = median_time(call, DEVICE, BUDGET)[0]
            beside = time_beside(partial(call, shares_gpu=True), hold)
            print(
                f"{name}, ulysses={ulysses}, ring={ring}, {label}: {alone * 1e3:.3f} ms alone, "
                f"{beside * 1e3:.3f} beside, {beside / alone:.2f} times"
            )


if __name__ == "__main__":
    main()
