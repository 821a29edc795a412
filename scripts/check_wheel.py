"""Checks the fovea that Python imports, which must come from a repaired wheel.

Such a wheel carries an OpenMP runtime of its own. If the kernels used that one and not PyTorch's,
they would ignore `torch.set_num_threads`, and two pools of threads would compete.
"""

import os
import sys
from pathlib import Path

import torch

import fovea


def main() -> None:
    package = Path(fovea.__file__).parent
    if not list(package.parent.glob("fovea_attention.libs/libgomp*")):
        sys.exit(f"{package} is not from a wheel that auditwheel has repaired")
    # Enough work for each thread, and a count that no runtime has by default.
    threads = (os.cpu_count() or 1) + 1
    torch.set_num_threads(threads)
    q = torch.zeros(threads, 1, 1, 64)
    reason = fovea.explain(q, q, q).reason
    if f" {threads} threads" not in reason:
        sys.exit(f"PyTorch has {threads} threads, but: {reason}")
    print(f"{package} shares PyTorch's threads")


if __name__ == "__main__":
    main()
