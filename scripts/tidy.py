"""Runs clang-tidy on every C++ and CUDA source of a configured build folder."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("src", "python", "tests", "examples")


def cuda_flags(entry: dict[str, str]) -> list[str]:
    """Restates an nvcc command for clang, which reads both host and device code in one pass."""
    toolkit = Path(re.findall(r"(\S*)/bin/nvcc ", entry["command"])[0]).resolve()
    options = re.findall(r" (-D|-I|-isystem)[ =]?(\S+)", entry["command"])
    return [
        "-xcuda",
        "-std=c++20",
        "--cuda-device-only",
        "--cuda-gpu-arch=sm_90a",
        f"--cuda-path={toolkit}",
        "-Wno-unknown-cuda-version",
        *(word for option in options for word in option),
    ]


def tidy(entry: dict[str, str], build: Path) -> bool:
    """Checks one source, and prints what was found."""
    if entry["file"].endswith(".cu"):
        flags = ["--", *cuda_flags(entry)]
    else:
        # clang-tidy comes without omp.h, so it borrows the compiler's.
        compiler = shlex.split(entry["command"])[0]
        headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True)
        flags = [f"-p={build}", f"--extra-arg=-idirafter{headers.strip()}"]
    result = subprocess.run(
        ["clang-tidy", "--quiet", entry["file"], *flags], capture_output=True, text=True
    )
    found = f"\n{result.stdout}{result.stderr}" if result.returncode else ""
    print(f"clang-tidy {Path(entry['file']).resolve().relative_to(ROOT)}{found}", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder that holds compile_commands.json")
    parser.add_argument("paths", nargs="*", default=FOLDERS, help="check only these")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    entries = [
        entry
        for entry in json.loads((args.build / "compile_commands.json").read_text())
        if any(Path(entry["file"]).resolve().is_relative_to(ROOT / path) for path in args.paths)
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        clean = list(pool.map(lambda entry: tidy(entry, args.build), entries))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} sources are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
