"""`fovea info --check`."""

import os
import re
from pathlib import Path

import pytest
import torch

import fovea
from fovea._measure import devices
from fovea._measure.self_test import runner
from fovea._measure.self_test.attention import CASES, Case
from fovea._measure.self_test.backward import BACKWARD_CASES, BackwardCase
from fovea._measure.self_test.norm_rope import NORM_ROPE_CASES

from ..support.gradients import skip_without_backward

PLAIN, MASKED = Case("bf16", 64, "plain"), Case("bf16", 64, "dense mask")


@pytest.fixture
def few_cases(monkeypatch):
    """Two cases, and on the CPU one instruction set."""
    monkeypatch.setattr(runner, "CASES", [PLAIN, MASKED])
    monkeypatch.setenv("FOVEA_CPU_KERNEL", fovea.build_info().cpu_kernel)


def intercept(monkeypatch, replacement, *, when=lambda call: True):
    """Has `replacement(attention, call)` serve the calls that `when` picks."""
    real = fovea.attention
    monkeypatch.setattr(
        fovea, "attention", lambda **call: replacement(real, call) if when(call) else real(**call)
    )


def exact_and_masked(call):
    return call["quant"] is None and "mask" in call


def raising(error):
    def replacement(*_, **__):
        raise error

    return replacement


def kernel_of(case, device, **options):
    return fovea.explain(**case.make().arguments(device) | options).kernel


def failed(report):
    return {each["kernel"]: each for each in report["kernels"] if not each["passed"]}


def test_every_kernel_passes(cli, device, monkeypatch):
    monkeypatch.delenv("FOVEA_CPU_KERNEL", raising=False)
    outcome = cli("info", "--check", "--device", device, "--json")
    report = outcome.json()
    assert failed(report) == {}
    assert (outcome.status, report["passed"], report["complete"]) == (0, True, True)
    assert (report["format"], report["version"]) == ("fovea-check", 1)
    assert report["device"]["id"].startswith(device.type)
    assert "FOVEA_CPU_KERNEL" not in os.environ

    names = [each["kernel"] for each in report["kernels"]]
    assert len(set(names)) == len(names)
    for each in report["kernels"]:
        assert 0 < each["error"] <= each["bound"], each
        assert each["bound"] in ((0.01, 0.02) if "backward" in each["kernel"] else (0.005, 0.055))
    for case in CASES:
        if case.head_dim <= 128 or case.variant in ("plain", "dense mask"):
            assert kernel_of(case, device) in names
            assert case.head_dim == 512 or kernel_of(case, device, quant=fovea.Sage()) in names
    instruction_sets = fovea.build_info().cpu_kernels
    if device.type == "cpu":
        assert {f"{name}_exact" for name in instruction_sets} <= set(names)
        assert report["unavailable"] == []
    # Two dtypes, three head sizes, nine calls and five kinds of arithmetic; exact attention
    # on small pages; and two calls at head size 512.
    tried = sum(each["cases"] for each in report["kernels"] + report["unavailable"])
    targets = len(instruction_sets) if device.type == "cpu" else 3
    assert tried == 2 * (3 * (9 * 5 + 1) + 2) * targets + len(BACKWARD_CASES) * targets + len(
        NORM_ROPE_CASES
    )
    assert {"norm_rope_interleaved", "norm_rope_split"} <= set(names)


def test_text_report(cli, device, few_cases):
    out = cli.ok("info", "--check", "--device", device).out
    assert fovea.__version__ in out
    assert torch.__version__ in out
    assert devices.describe(device)["name"] in out
    assert re.search(rf"^{kernel_of(PLAIN, device)} +\d+ +0\.00\d\d +0\.0050 +ok$", out, re.M)
    assert re.search(r"^Result +all \d+ kernels passed$", out, re.M)
    assert "FAILED" not in out
    assert str(Path.cwd()) not in out


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda attention, call: attention(**call)[1, -1, 1].neg_(), "error 0."),
        (lambda attention, call: attention(**call)[0, 0, 0, :1].fill_(torch.inf), "infinity"),
        (lambda attention, call: fovea.explain(**call), "NaN"),
    ],
    ids=["one wrong row", "one infinity", "nothing written"],
)
def test_corrupted_result_fails(cli, device, few_cases, monkeypatch, corrupt, reason):
    intercept(monkeypatch, corrupt, when=exact_and_masked)
    kernel = kernel_of(MASKED, device)
    outcome = cli("info", "--check", "--device", device)
    assert outcome.status == 1
    assert re.search(rf"^{kernel} .* FAILED$", outcome.out, re.M)
    assert re.search(rf"^{kernel} on {MASKED}: .*{re.escape(reason)}", outcome.out, re.M)
    assert re.search(r" ok$", outcome.out, re.M)
    assert "kernels FAILED" in outcome.err

    report = cli("info", "--check", "--device", device, "--json").json()
    assert (report["passed"], report["complete"]) == (False, True)
    assert kernel in failed(report)
    for each in failed(report).values():
        assert [failure["case"] for failure in each["failures"]] == [str(MASKED)]


@pytest.mark.parametrize(
    ("variant", "ignored"),
    [
        ("causal with key lengths", {"causal": False}),
        ("causal with key lengths", {"kv_lengths": None}),
        ("dense mask", {"mask": None}),
        ("VSA", {"gate": None}),
        ("VSA", {"sparse": fovea.Vsa(0)}),
        ("SOL", {"sparse": None}),
        ("clustered", {"sparse": None}),
        ("clustered", {"sparse": fovea.Clustered(0.4)}),
        ("skip-softmax", {"sparse": None}),
    ],
)
def test_ignored_argument_fails(cli, device, few_cases, monkeypatch, variant, ignored):
    case = Case("bf16", 64, variant)
    monkeypatch.setattr(runner, "CASES", [case])
    intercept(monkeypatch, lambda attention, call: attention(**call | ignored))
    report = cli("info", "--check", "--device", device, "--json").json()
    (failure,) = failed(report)[kernel_of(case, device)]["failures"]
    assert re.match("error|the output holds NaN", failure["reason"])


@pytest.mark.parametrize(
    ("ignored", "spoiled"),
    [
        ({"pairs": "interleaved"}, ["split"]),
        ({"weight": None}, ["interleaved", "split"]),
        ({"cos": None, "sin": None}, ["interleaved", "split"]),
    ],
)
def test_wrong_norm_rope_fails(cli, device, monkeypatch, ignored, spoiled):
    real = fovea.norm_rope
    monkeypatch.setattr(runner, "CASES", NORM_ROPE_CASES)
    monkeypatch.setattr(fovea, "norm_rope", lambda **call: real(**call | ignored))
    report = cli("info", "--check", "--device", device, "--json").json()
    assert list(failed(report)) == [f"norm_rope_{pairs}" for pairs in spoiled]


@pytest.mark.parametrize(
    ("variant", "spoil"),
    [
        ("plain", lambda call: {"k": call["k"].detach() + 0 * call["k"]}),
        ("causal with key lengths", lambda call: {"causal": False}),
        ("VSA", lambda call: {"gate": call["gate"] * 1.1}),
    ],
)
def test_wrong_gradient_fails(cli, device, few_cases, monkeypatch, variant, spoil):
    skip_without_backward(device)
    case = BackwardCase(Case("bf16", 64, variant))
    monkeypatch.setattr(runner, "CASES", [case])
    intercept(monkeypatch, lambda attention, call: attention(**call | spoil(call)))
    (kernel,) = failed(cli("info", "--check", "--device", device, "--json").json()).values()
    assert [(each["case"], each["reason"][:5]) for each in kernel["failures"]] == [
        (str(case), "error")
    ]


def test_exception_fails_its_case_and_shows_no_path(cli, device, few_cases, monkeypatch):
    error = OSError("no /home/ada/a.so, ~/b or '/home/Ada L/c' for Q/K\nat /home/ada/d")
    intercept(monkeypatch, raising(error), when=exact_and_masked)
    outcome = cli("info", "--check", "--device", device, "--json")
    report = outcome.json()
    assert (outcome.status, report["complete"]) == (1, True)
    kernel = failed(report)[kernel_of(MASKED, device)]
    assert kernel["error"] is None
    assert kernel["failures"] == [
        {"case": str(MASKED), "reason": "OSError: no <path> <path> or '<path>' for Q/K"}
    ]
    assert any(each["passed"] for each in report["kernels"])


def test_exception_before_a_kernel_is_chosen(cli, few_cases, monkeypatch):
    monkeypatch.setenv("FOVEA_CPU_KERNEL", "portable")
    monkeypatch.setattr(fovea, "explain", raising(ValueError("no plan")))
    outcome = cli("info", "--check", "--device", "cpu")
    assert outcome.status == 1
    assert f"portable (exact) on {PLAIN}: ValueError: no plan" in outcome.out
    assert os.environ["FOVEA_CPU_KERNEL"] == "portable"


def test_unavailable_is_no_failure(cli, device, few_cases, monkeypatch):
    intercept(monkeypatch, raising(NotImplementedError("no masks")), when=exact_and_masked)
    out = cli.ok("info", "--check", "--device", device).out
    assert re.search(r"^Unavailable on \w+, 1 case: no masks$", out, re.M)
    assert "FAILED" not in out


def test_nothing_can_run(cli, device, few_cases, monkeypatch):
    monkeypatch.setattr(fovea, "explain", raising(NotImplementedError("no kernel for 7.5")))
    outcome = cli("info", "--check", "--device", device)
    assert outcome.status == 1
    for text in (outcome.out, outcome.err):
        assert re.search(rf"no kernel can run on {device.type}\S*: no kernel for 7\.5$", text, re.M)


def test_lost_gpu_stops_the_check(cli, few_cases, monkeypatch):
    fault = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    monkeypatch.setattr(devices, "choose", lambda *_, **__: torch.device("cuda", 0))
    monkeypatch.setattr(devices, "describe", lambda device: {"id": str(device), "name": "Lost"})
    monkeypatch.setattr(runner, "_attempt", fault)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    outcome = cli("info", "--check", "--json")
    report = outcome.json()
    assert (outcome.status, report["complete"]) == (1, False)
    assert [each["cases"] for each in report["kernels"]] == [1]
    assert "stopped the check" in outcome.err


def test_bad_device(cli):
    cli.refuses("info", "--check", "--device", "tpu", saying="use auto, cpu, cuda or cuda:N")
    cli.refuses("info", "--device", "cpu", saying="add --check")
