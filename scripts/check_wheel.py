"""Checks the fovea that Python imports, which must come from a repaired wheel."""

import os
import sys
from importlib.metadata import distribution
from pathlib import Path

import torch

import fovea

PACKAGE = Path(fovea.__file__).parent
#: A phrase from the terms of each third-party component.
TERMS = {
    "nanobind": "Redistributions in binary form",
    "robin-map": "Permission is hereby granted",
    "cutlass": "Redistributions in binary form",
    "cub": "Redistributions in binary form",
    "cuda-runtime": "End User License Agreement",
    "libgomp": "GCC RUNTIME LIBRARY EXCEPTION",
}


def check_threads() -> None:
    """The wheel carries an OpenMP runtime of its own. If the kernels used that one and not
    PyTorch's, they would ignore `torch.set_num_threads`, and two pools of threads would compete."""
    if not list(PACKAGE.parent.glob("fovea_attention.libs/libgomp*")):
        sys.exit(f"{PACKAGE} is not from a wheel that auditwheel has repaired")
    # Enough work for each thread, and a count that no runtime has by default.
    threads = (os.cpu_count() or 1) + 1
    torch.set_num_threads(threads)
    q = torch.zeros(threads, 1, 1, 64)
    reason = fovea.explain(q, q, q).reason
    if f" {threads} threads" not in reason:
        sys.exit(f"PyTorch has {threads} threads, but: {reason}")


def check_licenses() -> None:
    wheel = distribution("fovea-attention")
    for name, phrase in TERMS.items():
        if phrase not in (wheel.read_text(f"licenses/licenses/{name}.txt") or ""):
            sys.exit(f"the wheel lacks the licence of {name}; run `make licenses` before the build")


def main() -> None:
    check_threads()
    check_licenses()
    print(f"{PACKAGE} shares PyTorch's threads, and has its components' licences")


if __name__ == "__main__":
    main()
