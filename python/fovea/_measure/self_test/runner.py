"""`fovea info --check`: runs each case on every kernel of a device, and sums up by kernel."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import Tensor

import fovea
from fovea import _display
from fovea._display import Json
from fovea._measure import gradients
from fovea._measure.modes import EXACT, Mode
from fovea._measure.problem import accuracy
from fovea._measure.self_test.attention import CASES as ATTENTION_CASES
from fovea._measure.self_test.attention import Case, Sample
from fovea._measure.self_test.backward import BACKWARD_CASES, BackwardCase, backward_kernel
from fovea._measure.self_test.norm_rope import NORM_ROPE_CASES, NormRopeCase

_AnyCase = Case | BackwardCase | NormRopeCase
CASES: list[_AnyCase] = [*ATTENTION_CASES, *BACKWARD_CASES, *NORM_ROPE_CASES]

_GPU_BACKENDS = ("sm90", "sm80", "sm86")
_CPU_KERNEL = "FOVEA_CPU_KERNEL"
#: A path in quotes, which may hold spaces, or a bare one.
_PATH = re.compile(r"""(?<=['"])~?/[^'"]*|(?<![\w.])[~.]*/\S+""")


@dataclass
class _Trial:
    """One call. It passed if it has neither `failure` nor `unavailable`."""

    case: _AnyCase
    mode: Mode
    backend: str
    kernel: str
    bound: float
    error: float | None = None
    failure: str | None = None
    unavailable: str | None = None


def run(device: torch.device) -> Json:
    """The report's `kernels`, `unavailable`, `complete` and `passed`."""
    trials, complete = [], True
    with _display.progress(len(CASES)) as begin:
        for trial in (trial for case in CASES for trial in _trials(case, device, begin)):
            trials.append(trial)
            # After such a fault every call fails, and sound kernels would take the blame.
            if trial.failure and not _responds(device):
                complete = False
                break
    ran = sorted((trial for trial in trials if not trial.unavailable), key=_order)
    kernels = [_sum_up(list(group)) for _, group in itertools.groupby(ran, _order)]
    refusals = Counter((trial.backend, trial.unavailable) for trial in trials if trial.unavailable)
    return {
        "kernels": kernels,
        "unavailable": [
            {"backend": backend, "reason": reason, "cases": count}
            for (backend, reason), count in refusals.items()
        ],
        "complete": complete,
        "passed": bool(kernels) and all(kernel["passed"] for kernel in kernels),
    }


def _trials(case: _AnyCase, device: torch.device, begin: Callable[[str], None]) -> Iterator[_Trial]:
    begin(str(case))
    if isinstance(case, NormRopeCase):
        trial = _Trial(case, EXACT, device.type, f"norm_rope_{case.pairs}", EXACT.bound)
        with _recording(trial):
            arguments = case.arguments(device)
            x = arguments["x"]
            # A GPU's backends share this kernel, so it is listed under the device's own.
            trial.backend = fovea.explain(x, x, x).backend
            out = fovea.norm_rope(**arguments, out=torch.full_like(x, math.nan))
            _judge(trial, out.cpu(), case.answer())
        yield trial
        return
    if isinstance(case, BackwardCase):
        yield from _backward_trials(case, device)
        return
    sample = case.make()
    for (backend, cpu_kernel), mode in itertools.product(_targets(device), case.modes()):
        trial = _Trial(case, mode, backend, f"{cpu_kernel or backend} ({mode.name})", mode.bound)
        with _forcing(cpu_kernel), _recording(trial):
            _attempt(trial, sample, device)
        yield trial


def _backward_trials(case: BackwardCase, device: torch.device) -> Iterator[_Trial]:
    sample = case.make()
    for backend, cpu_kernel in _targets(device):
        name, bound = f"{cpu_kernel or backend} (backward)", gradients.bound(sample.forward.job)
        trial = _Trial(case, EXACT, backend, name, bound)
        with _forcing(cpu_kernel), _recording(trial):
            arguments = sample.forward.arguments(device)
            arguments["backend"] = backend
            trial.kernel = backward_kernel(**arguments)
            answer = sample.answer(device)
            for name, found in sample.gradients(arguments).items():
                _judge(trial, found.cpu(), answer[name], f"the gradient of {name}")
        yield trial


def _forcing(cpu_kernel: str | None) -> AbstractContextManager[object]:
    return patch.dict(os.environ, {_CPU_KERNEL: cpu_kernel} if cpu_kernel else {})


@contextmanager
def _recording(trial: _Trial) -> Iterator[None]:
    """Makes an exception the trial's outcome."""
    try:
        yield
    except NotImplementedError as refusal:
        trial.unavailable = _brief(refusal) or "not implemented"
    except Exception as error:
        trial.failure = f"{type(error).__name__}: {_brief(error)}"


def _attempt(trial: _Trial, sample: Sample, device: torch.device) -> None:
    arguments = sample.arguments(device)
    arguments |= {"quant": trial.mode.quant, "backend": trial.backend}
    trial.kernel = fovea.explain(**arguments).kernel
    # Recycled memory could hold the last kernel's answer, and so hide rows that this one misses.
    out = torch.full_like(arguments["q"], math.nan)
    sample.attend(out, **arguments)
    _judge(trial, out.cpu(), sample.answer(device))


def _judge(trial: _Trial, out: Tensor, answer: Tensor, what: str = "the output") -> None:
    """A trial with several results keeps the largest error."""
    if not out.isfinite().all():
        trial.failure = f"{what} holds NaN or infinity"
        return
    trial.error = max(accuracy(out, answer)[0], trial.error or 0.0)
    if not trial.error <= trial.bound:
        trial.failure = f"error {trial.error:.4f}"


def _targets(device: torch.device) -> list[tuple[str, str | None]]:
    """Each backend, with the instruction set to force on it."""
    if device.type == "cuda":
        return [(backend, None) for backend in _GPU_BACKENDS]
    forced = os.environ.get(_CPU_KERNEL)
    return [("cpu", name) for name in ([forced] if forced else fovea.build_info().cpu_kernels)]


def _responds(device: torch.device) -> bool:
    """False once a fault, such as an illegal address, has ended this process's use of a GPU."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return False
    return True


def _brief(error: Exception) -> str:
    """The message's first line, without paths, which can name the user."""
    return _PATH.sub("<path>", str(error).strip().partition("\n")[0])


def _order(trial: _Trial) -> tuple[str, str, float]:
    """Sorts d64 before d128."""
    return trial.backend, re.sub(r"\d+", lambda n: n[0].zfill(4), trial.kernel), trial.bound


def _sum_up(trials: list[_Trial]) -> Json:
    """One kernel's entry in the report."""
    errors = [trial.error for trial in trials if trial.error is not None]
    failures = [
        {"case": str(trial.case), "reason": trial.failure} for trial in trials if trial.failure
    ]
    return {
        "kernel": trials[0].kernel,
        "backend": trials[0].backend,
        "cases": len(trials),
        "error": max(errors) if len(errors) == len(trials) else None,
        "bound": trials[0].bound,
        "passed": not failures,
        "failures": failures,
    }
