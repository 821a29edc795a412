"""Times one rank's work under Ulysses, with packing and unpacking, on a single device.

The exchanges are left out: each hands back a buffer that was filled beforehand. The exit status is
1 if the rank takes more than 1 / (ranks - 1) of the whole call's time, or gives other bits.
"""

import argparse
import sys
from functools import partial

import torch
from torch import Tensor

import fovea
from fovea import _core
from fovea._measure import devices, modes, timing
from fovea._measure.workloads import WORKLOADS
from fovea.parallel import _ulysses, _wire
from fovea.parallel._group import Group, Transfer


class Recorded(Group):
    """The first rank of a group, at which these rows arrive whatever is sent."""

    def __init__(self, ranks: int, arriving: Tensor) -> None:
        super().__init__(None, range(ranks), 0)
        self.arriving = arriving

    def all_to_all(self, rows: Tensor, sent: object, received: object) -> Transfer:
        return Transfer(None, rows, self.arriving, rows.device)


class Rank:
    """The first rank, whose shares of the tokens and of the heads are the largest."""

    def __init__(self, whole: list[Tensor], ranks: int) -> None:
        _, tokens, heads, channels = whole[0].shape
        self.shares = _core.deal_heads(heads, heads, ranks).q
        self.heads = self.shares[0].stop
        self.tokens = [len(part) for part in torch.arange(tokens).tensor_split(ranks)]
        self.shard = [x[:, : self.tokens[0]].contiguous() for x in whole]
        self.there = Recorded(ranks, _wire.join(*(x[:, :, : self.heads] for x in whole)))
        self.back = Recorded(ranks, self.shard[0].reshape(-1, channels).clone())

    def exchange(self) -> list[Tensor]:
        return _ulysses.Scatter(self.there, self.shard, self.shares, self.tokens).wait()

    def restore(self, out: Tensor) -> None:
        _ulysses.restore(self.back, out, self.shares, self.tokens, torch.empty_like(self.shard[0]))

    def copies(self) -> None:
        self.restore(_wire.empty(self.exchange()[0]))

    def attention(self, quant: fovea.Sage | None) -> Tensor:
        q, k, v = self.exchange()
        out: Tensor = fovea.attention(q, k, v, quant=quant, out=_wire.empty(q))
        self.restore(out)
        return out


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    square = [name for name, each in WORKLOADS.items() if each.queries == each.keys]
    parser.add_argument("workload", nargs="?", default="wan-720p", choices=square)
    parser.add_argument("--ranks", type=int, default=8, choices=range(2, 65), metavar="N")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    device = devices.choose(args.device)
    problem = WORKLOADS[args.workload].make("gauss", device)
    whole = [problem.q, problem.k, problem.v]
    rank = Rank(whole, args.ranks)
    print(f"{args.workload} on {devices.label(devices.describe(device))}")
    print(f"rank 0 of {args.ranks}: {rank.tokens[0]:,} tokens in, {rank.heads} heads to compute")
    copies = timing.median_time(rank.copies, device, timing.BRIEF)[0]
    print(f"packing and unpacking alone: {1e3 * copies:.3f} ms")
    passed = True
    for mode in (modes.EXACT, modes.EIGHT_BIT):
        calls = (
            partial(fovea.attention, *whole, quant=mode.quant),
            partial(rank.attention, mode.quant),
        )
        same = torch.equal(calls[0]()[:, :, : rank.heads], calls[1]())
        alone, shared = (timing.median_time(call, device, timing.SUSTAINED)[0] for call in calls)
        passed &= same and shared <= alone / (args.ranks - 1)
        print(
            f"{mode.name}: one device {1e3 * alone:.1f} ms, one rank {1e3 * shared:.2f} ms, "
            f"1/{alone / shared:.2f} of it; {'the same' if same else 'OTHER'} bits"
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
