"""`fovea info`."""

from fovea import _display
from fovea._display import Json, figure
from fovea._measure import devices, reports
from fovea._measure.self_test import runner

#: How many of a kernel's failed cases the text shows. The JSON has them all.
_SHOWN_FAILURES = 3


def info(*, check: bool = False, device: str = "auto", as_json: bool = False) -> None:
    """Show the build and which backend serves each device, or test the kernels.

    Args:
        check: Test every kernel on --device against float64.
    """
    if check:
        _check(device, as_json=as_json)
    elif device != "auto":
        raise ValueError(f"--device is {device}, but only --check takes a device; add --check")
    else:
        found = []
        for each in (devices.CPU, *devices.gpus()):
            backend, reason = devices.backend(each)
            found.append({**devices.describe(each), "backend": backend, "reason": reason})
        report = {"format": "fovea-info", "version": 1, "software": devices.software()}
        _display.show({**report, "devices": found}, _print_devices, as_json=as_json)


def _check(name: str, *, as_json: bool) -> None:
    # A GPU that has no kernel is what the report must show, so the CPU never stands in for it.
    device = devices.choose(name, needs_kernel=False)
    # The machine is described first, since a kernel's fault can leave the GPU unable to answer.
    report = reports.header("fovea-check", device)
    report |= runner.run(device)
    _display.show(report, _print_check, as_json=as_json)
    if not report["passed"]:
        raise RuntimeError(_verdict(report))


def _verdict(report: Json) -> str:
    kernels = report["kernels"]
    if not kernels:
        reasons = dict.fromkeys(each["reason"] for each in report["unavailable"])
        return f"no kernel can run on {report['device']['id']}: {'; '.join(reasons)}"
    if failed := sum(not kernel["passed"] for kernel in kernels):
        stopped = "" if report["complete"] else ", and the GPU's fault stopped the check"
        return f"{failed} of {len(kernels)} kernels FAILED{stopped}"
    return f"all {len(kernels)} kernels passed"


def _line(label: str, text: str) -> None:
    _display.say(f"{label:<12} {text}")


def _print_software(software: Json) -> None:
    build = software["fovea"]
    gpu_kernels = f"{', '.join(build['gpu_architectures'])} (CUDA {build['cuda_version']})"
    torch_cuda = f"CUDA {software['torch_cuda']}" if software["torch_cuda"] else "no CUDA"
    _line("fovea", build["version"])
    _line("Compiler", build["compiler"])
    _line("GPU kernels", gpu_kernels if build["cuda_version"] else "none: built for the CPU alone")
    _line("CPU kernels", f"{', '.join(build['cpu_kernels'])} (using {build['cpu_kernel']})")
    _line("PyTorch", f"{software['torch']} ({torch_cuda})")
    _line("Python", software["python"])


def _print_device(device: Json) -> None:
    text = devices.label(device)
    if "capability" in device:
        text += f", compute {device['capability']}, {device['memory_bytes'] / 2**30:.0f} GiB"
    _line(device["id"], text)


def _print_devices(report: Json) -> None:
    _print_software(report["software"])
    _display.say("")
    for device in report["devices"]:
        _print_device(device)
        backend = device["backend"]
        _line("", f"backend {backend}" if backend else f"no backend: {device['reason']}")
    if len(report["devices"]) == 1:
        _line("cuda", "PyTorch sees no GPU")


def _cells(kernel: Json) -> list[str]:
    errors = [figure(kernel[key], ".4f") for key in ("error", "bound")]
    return [kernel["kernel"], str(kernel["cases"]), *errors, "ok" if kernel["passed"] else "FAILED"]


def _print_check(report: Json) -> None:
    _print_software(report["software"])
    _line("System", report["software"]["platform"])
    _print_device(report["device"])
    _display.say("")
    if kernels := report["kernels"]:
        _display.table(["kernel", "cases", "error", "bound", "check"], map(_cells, kernels))
        _display.say("")
    for kernel in kernels:
        for failure in kernel["failures"][:_SHOWN_FAILURES]:
            _display.say(f"{kernel['kernel']} on {failure['case']}: {failure['reason']}")
        if rest := kernel["failures"][_SHOWN_FAILURES:]:
            _display.say(f"{kernel['kernel']} failed on {len(rest)} more")
    for each in report["unavailable"]:
        cases = f"{each['cases']} case{'s' * (each['cases'] > 1)}"
        _display.say(f"Unavailable on {each['backend']}, {cases}: {each['reason']}")
    _line("Result", _verdict(report))
