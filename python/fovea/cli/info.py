"""`fovea info`."""

from fovea.cli import devices, display, options
from fovea.cli.display import Json


def info(*, as_json: options.AsJson = False) -> None:
    """Show the build, and which backend serves each device."""
    found = []
    for device in (devices.CPU, *devices.gpus()):
        backend, reason = devices.backend(device)
        found.append({**devices.describe(device), "backend": backend, "reason": reason})
    software = devices.software()
    if as_json:
        report = {"format": "fovea-info", "version": 1, "software": software, "devices": found}
        print(display.to_json(report))
    else:
        _print(software, found)


def _print(software: Json, found: list[Json]) -> None:
    def line(label: str, text: str) -> None:
        display.say(f"{label:<12} {text}")

    build = software["fovea"]
    gpu_kernels = f"{', '.join(build['gpu_architectures'])} (CUDA {build['cuda_version']})"
    torch_cuda = f"CUDA {software['torch_cuda']}" if software["torch_cuda"] else "no CUDA"
    line("fovea", build["version"])
    line("Compiler", build["compiler"])
    line("GPU kernels", gpu_kernels if build["cuda_version"] else "none: built for the CPU alone")
    line("CPU kernels", f"{', '.join(build['cpu_kernels'])} (using {build['cpu_kernel']})")
    line("PyTorch", f"{software['torch']} ({torch_cuda})")
    line("Python", software["python"])
    display.say()
    for device in found:
        text = devices.label(device)
        if "capability" in device:
            text += f", compute {device['capability']}, {device['memory_bytes'] / 2**30:.0f} GiB"
        line(device["id"], text)
        backend = device["backend"]
        line("", f"backend {backend}" if backend else f"no backend: {device['reason']}")
    if len(found) == 1:
        line("cuda", "PyTorch sees no GPU")
