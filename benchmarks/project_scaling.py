"""Projects dense attention to many GPUs, from the times measured on one. It measures nothing.

A rank computes its share of the one-GPU time, and sends the bytes of docs/parallel.md at an assumed
rate. No transfer overlaps the compute. Latency, packing and merging are left out.
"""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path

from fovea._display import Json
from fovea._measure.workloads import WORKLOADS, Workload

FIGURES = Path(__file__).resolve().parent.parent / "docs" / "figures.json"
GPUS_TO_A_NODE = 8
#: The assumed GB/s from a GPU, within a node and between nodes.
NODE_RATE, NETWORK_RATE = 300.0, 40.0
#: The most that a ring sends of its 16-bit bytes when it passes keys and values in 8 bits.
PREPARED = 0.55


@dataclass(frozen=True)
class Axes:
    ulysses: int = 1
    ring: int = 1
    rows: int = 1
    columns: int = 1

    @property
    def context(self) -> int:
        return self.ring * self.rows * self.columns

    def __str__(self) -> str:
        sizes = {"ulysses": self.ulysses, "ring": self.ring, "attn2d": (self.rows, self.columns)}
        return ", ".join(f"{name}={n}" for name, n in sizes.items() if n not in (1, (1, 1)))


MESHES = {
    "wan-720p": [
        *(Axes(8), Axes(ring=8), Axes(rows=4, columns=2)),
        *(Axes(8, ring=8), Axes(8, rows=4, columns=2), Axes(ring=64), Axes(64)),
    ],
    "wan-480p": [Axes(8), Axes(4, ring=2), Axes(4, ring=16), Axes(4, rows=4, columns=4)],
}


def project(
    work: Workload, mesh: Axes, alone: float, *, eight_bit: bool, node: float, network: float
) -> tuple[float, float]:
    """The milliseconds of a call, and the bytes that the rank with the most heads sends."""
    ranks, heads = mesh.ulysses * mesh.context, math.ceil(work.heads / mesh.ulysses)
    rows = work.batch * heads * work.queries / mesh.context
    tensor = rows * work.head_dim * 2

    def ms(size: float, span: int) -> float:
        """A group that spans several nodes goes at the network's pace."""
        return size / (node if span <= GPUS_TO_A_NODE else network) / 1e6

    ulysses = (mesh.ulysses - 1) / mesh.ulysses * 4 * tensor
    ring = (mesh.ring - 1) * 2 * tensor * (PREPARED if eight_bit else 1)
    row = (mesh.columns - 1) * (2 * tensor + 4 * rows)
    column = (mesh.rows - 1) * 2 * tensor
    compute = alone * heads / work.heads / mesh.context
    total = compute + ms(ring, ranks) + ms(ulysses, mesh.ulysses)
    total += ms(row, mesh.ulysses * mesh.columns) + ms(column, ranks)
    return total, ulysses + ring + row + column


def table(dense: Json, *, node: float = NODE_RATE, network: float = NETWORK_RATE) -> str:
    """In Markdown, from the saved figures' dense section. It leaves out what has no times."""
    lines = [
        "| Workload | GPUs | Mesh | MiB sent, exact | Exact, projected ms (speed-up) "
        "| 8-bit, projected ms (speed-up) |",
        "|---|---|---|---|---|---|",
    ]
    for name, meshes in MESHES.items():
        times = [dense.get(name, {}).get(mode, {}).get("ms") for mode in ("exact", "8bit")]
        for mesh in meshes if all(times) else ():
            results = [
                project(
                    WORKLOADS[name], mesh, alone, eight_bit=bool(index), node=node, network=network
                )
                for index, alone in enumerate(times)
            ]
            cells = [f"`{name}`", str(mesh.ulysses * mesh.context), f"`{mesh}`"]
            cells.append(f"{results[0][1] / 2**20:,.0f}")
            cells += [
                f"{ms:.3g} ({t / ms:.1f}x)" for t, (ms, _) in zip(times, results, strict=True)
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--node", type=float, default=NODE_RATE, help="GB/s from a GPU within a node"
    )
    parser.add_argument(
        "--network", type=float, default=NETWORK_RATE, help="GB/s from a GPU between nodes"
    )
    print(table(json.loads(FIGURES.read_text())["sections"]["dense"], **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
