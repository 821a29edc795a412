"""The autotuner: who wins, what is remembered, and what a bad cache can do."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import fovea
from fovea import Sage, tuning
from fovea._measure import devices, problem, timing
from fovea.tuning import Candidate, Shape, _cache, _candidates

SHAPE = Shape(batch=1, queries=200, keys=200, heads=2, kv_heads=2, head_dim=64)
ALL = ("sdpa", "exact", Sage())
SDPA = Candidate()


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """An empty cache, and one timed call for each candidate."""
    monkeypatch.setenv("FOVEA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "SUSTAINED", timing.Budget(0, 0, min_calls=1))
    return tmp_path / "cache" / "tuning"


@pytest.fixture
def clock(monkeypatch):
    """Sets the seconds that each kind of candidate seems to take."""

    def set_times(*, sdpa, exact, sage):
        def median_time(call, *_):
            candidate = call.func
            return sage if candidate.quant else exact if candidate.backend else sdpa, 1

        monkeypatch.setattr(timing, "median_time", median_time)

    return set_times


@pytest.fixture
def entry(folder):
    """The file of one tuned shape on the CPU."""
    tuning.tune(SHAPE, "cpu")
    (path,) = folder.iterdir()
    return path


def raising(error):
    def function(*_, **__):
        raise error

    return function


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": torch.float16, "causal": True},
        {"keys": 330, "kv_heads": 1, "causal": True},
        {"batch": 2, "mask": "boolean"},
        {"keys": 256, "mask": "additive"},
        {"mask": "boolean matrix"},
        {"batch": 2, "mask": "additive matrix"},
    ],
    ids=str,
)
def test_fastest_wins_and_is_remembered(device, random, changes):
    shape = replace(SHAPE, **changes)
    assert tuning.lookup(shape, device, ALL) is None
    result = tuning.tune(shape, device, ALL)
    trials = {trial.candidate: trial for trial in result.trials}
    backend = fovea.explain(*random.qkv(1, 8, 1, 64)).backend
    for candidate in (SDPA, Candidate(backend), Candidate(backend, Sage())):
        assert trials[candidate].status == "ok", trials[candidate]
        assert trials[candidate].error > 0
        assert 0 < trials[result.winner].ms <= trials[candidate].ms
    assert result.cache_error is None
    assert tuning.lookup(shape, device, ALL[::-1]) == result.winner
    assert tuning.lookup(shape, device) == result.exact_winner


def test_allowed_candidates_decide(clock):
    clock(sdpa=2, exact=3, sage=1)
    result = tuning.tune(SHAPE, "cpu", ALL)
    assert [trial.ms for trial in result.trials] == [2000, 3000, 1000]
    assert tuning.lookup(SHAPE, "cpu", ALL) == Candidate("cpu", Sage())
    assert tuning.lookup(SHAPE, "cpu") == SDPA
    assert tuning.lookup(SHAPE, "cpu", ["exact"]) is None
    assert tuning.lookup(SHAPE, "cpu", ["sdpa", "exact", Sage(smooth=False)]) is None
    clock(sdpa=2, exact=1, sage=3)
    tuning.tune(SHAPE, "cpu", ALL)
    assert tuning.lookup(SHAPE, "cpu", ALL) == Candidate("cpu")


@pytest.mark.parametrize("fault", ["scaled", "unmasked", "nan"])
def test_wrong_candidate_never_wins(device, clock, monkeypatch, fault):
    def broken(q, k, v, *, mask, **options):
        out = fovea.attention(q, k, v, mask=None if fault == "unmasked" else mask, **options)
        if fault == "nan":
            out[0, 1] = torch.nan  # Not a sampled row.
        return out * 1.1 if fault == "scaled" else out

    shape = replace(SHAPE, queries=1000, mask="boolean")
    clock(sdpa=3, exact=2, sage=1)
    assert tuning.tune(shape, device, ALL).winner.quant == Sage()
    assert tuning.tune(shape, device, ["exact"]).winner is not None
    monkeypatch.setattr(_candidates, "attention", broken)
    result = tuning.tune(shape, device, ALL)
    assert result.winner == tuning.lookup(shape, device, ALL) == SDPA
    assert sum(trial.status == "wrong" for trial in result.trials) >= 2
    assert tuning.tune(shape, device, ["exact"]).winner is None
    assert tuning.lookup(shape, device, ["exact"]) is None


def test_pytorch_is_checked_too(clock, monkeypatch):
    clock(sdpa=1, exact=2, sage=3)
    monkeypatch.setattr(problem, "stock_sdpa", lambda: lambda q, *_, **__: q)
    result = tuning.tune(SHAPE, "cpu")
    assert (result.trials[0].status, result.winner) == ("wrong", Candidate("cpu"))


@pytest.mark.parametrize(("module", "name"), [(_candidates, "explain"), (_candidates, "attention")])
def test_device_without_a_kernel(device, monkeypatch, module, name):
    monkeypatch.setattr(module, name, raising(NotImplementedError("no kernel for 7.5")))
    result = tuning.tune(SHAPE, device, ALL)
    assert result.winner == tuning.lookup(SHAPE, device, ALL) == SDPA
    assert {trial.status for trial in result.trials[1:]} == {"unavailable"}
    assert "no kernel for 7.5" in {trial.reason for trial in result.trials}


def test_head_size_that_fovea_refuses(device):
    result = tuning.tune(replace(SHAPE, head_dim=520), device)
    assert result.winner == SDPA
    assert any("520" in trial.reason for trial in result.trials[1:])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), RuntimeError("none")])
def test_pytorch_may_refuse(monkeypatch, error):
    monkeypatch.setattr(problem, "stock_sdpa", lambda: raising(error))
    result = tuning.tune(SHAPE, "cpu")
    assert (result.trials[0].status, result.trials[0].reason) == ("unavailable", str(error))
    assert result.winner == Candidate("cpu")


def test_cuda_failure_is_not_hidden(monkeypatch, folder):
    monkeypatch.setattr(_candidates, "attention", raising(RuntimeError("illegal address")))
    with pytest.raises(RuntimeError, match="illegal address"):
        tuning.tune(SHAPE, "cpu")
    assert not folder.exists()


def test_callers_state_is_neither_used_nor_changed():
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        result = tuning.tune(replace(SHAPE, dtype=torch.float32), "cpu", ["sdpa"])
    assert result.trials[0].error < 1e-5
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_candidates_are_interchangeable(device, random, layout):
    q, k, v = (x.transpose(1, 2) for x in random.qkv(2, 128, 4, 64, keys=192, kv_heads=2))
    mask = random.keep(2, 1, 1, 192)
    scores = 0.1 * q.double() @ k.double().repeat_interleave(2, 1).mT
    visible = mask & torch.ones(128, 192, dtype=torch.bool, device=device).tril(64)
    expected = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    expected = expected @ v.double().repeat_interleave(2, 1)
    if layout == "NHD":
        q, k, v, expected = (x.transpose(1, 2) for x in (q, k, v, expected))
    options = {"layout": layout, "causal": True, "mask": mask}
    assert Shape.of(q, k, v, **options) == Shape(
        batch=2,
        queries=128,
        keys=192,
        heads=4,
        kv_heads=2,
        head_dim=64,
        causal=True,
        mask="boolean",
    )
    for candidate in (SDPA, Candidate("auto")):
        out = candidate(q, k, v, scale=0.1, **options)
        assert (out.double() - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({"queries": 193, "keys": np.int64(224)}, True),
        ({"queries": 192}, False),
        ({"keys": 225}, False),
        ({"batch": 2}, False),
        ({"heads": 4}, False),
        ({"kv_heads": 1}, False),
        ({"head_dim": 128}, False),
        ({"dtype": torch.float16}, False),
        ({"causal": True}, False),
        ({"mask": "boolean"}, False),
    ],
    ids=str,
)
def test_shape_classes(entry, changes, shared):
    assert (tuning.lookup(replace(SHAPE, **changes), "cpu") is not None) == shared


def test_offset_causal_is_a_class_apart():
    square = replace(SHAPE, causal=True)
    tuning.tune(square, "cpu")
    assert tuning.lookup(replace(square, queries=201, keys=201), "cpu") is not None
    assert tuning.lookup(replace(square, keys=201), "cpu") is None


@pytest.mark.parametrize("part", ["torch", "fovea", "kernel", "device", "threads"])
def test_another_machine_or_version_misses(entry, monkeypatch, part):
    build, cpu = fovea.build_info(), devices.describe(torch.device("cpu"))
    assert tuning.lookup(SHAPE, "cpu") is not None
    others = {
        "torch": (torch, "__version__", "9.9"),
        "fovea": (_cache, "build_info", lambda: replace(build, version="9.9")),
        "kernel": (_cache, "build_info", lambda: replace(build, cpu_kernel="other")),
        "device": (devices, "describe", lambda _: cpu | {"name": "Other"}),
        "threads": (devices, "describe", lambda _: cpu | {"threads": cpu["threads"] + 1}),
    }
    monkeypatch.setattr(*others[part])
    assert tuning.lookup(SHAPE, "cpu") is None


def test_lookup_runs_and_writes_nothing(monkeypatch, folder):
    assert tuning.lookup(SHAPE, "cpu") is None
    assert not folder.parent.exists()
    winner = tuning.tune(SHAPE, "cpu").winner
    monkeypatch.setattr(Candidate, "__call__", raising(AssertionError("a kernel ran")))
    assert tuning.lookup(SHAPE, "cpu") == winner
    assert tuning.lookup(SHAPE, "cpu", ALL) is None


def test_attention_ignores_the_cache_that_another_process_reads(entry):
    edit(entry, winner="sdpa")
    script = (
        "import sys, torch, fovea\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        "x = torch.ones(1, 200, 2, 64, dtype=torch.bfloat16)\n"
        "fovea.attention(x, x, x)\n"
        "print('fovea.tuning' in sys.modules)\n"
        "from fovea import tuning\n"
        "print(tuning.lookup(tuning.Shape.of(x, x, x), 'cpu').name, 'fovea.cli' in sys.modules)\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "sdpa", "False"]


DAMAGE = {
    "empty": b"",
    "cut": b'{"format": "fovea-tuning", "vers',
    "binary": b"\xff\x00\x80" * 9,
    "list": b"[1]",
    "deep": b"[" * 200_000,
    "huge": b" " * 2**21,
    "earlier": {"version": 0},
    "no version": {"version": [2]},
    "format": {"format": "other"},
    "key": {"key": {}},
    "not allowed": {"winner": "Sage() on cpu"},
    "no name": {"winner": ["sdpa"]},
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_a_miss_and_is_mended(entry, name):
    if isinstance(DAMAGE[name], bytes):
        entry.write_bytes(DAMAGE[name])
    else:
        edit(entry, **DAMAGE[name])
    assert tuning.lookup(SHAPE, "cpu") is None
    assert tuning.tune(SHAPE, "cpu").winner == tuning.lookup(SHAPE, "cpu")


def test_file_saved_by_a_windows_editor(entry):
    edit(entry, winner="sdpa")
    entry.write_text(entry.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert tuning.lookup(SHAPE, "cpu") == SDPA


def test_later_version_is_left_alone(entry):
    edit(entry, version=2)
    before = entry.read_bytes()
    assert tuning.lookup(SHAPE, "cpu") is None
    result = tuning.tune(SHAPE, "cpu")
    assert result.winner is not None
    assert "later format" in result.cache_error
    assert entry.read_bytes() == before


def test_read_only_cache(entry, monkeypatch):
    before = entry.read_bytes()
    # Permissions would not stop root.
    monkeypatch.setattr(os, "mkdir", raising(OSError(30, "Read-only file system")))
    result = tuning.tune(SHAPE, "cpu")
    assert result.winner is not None
    assert "Read-only file system" in result.cache_error
    assert entry.read_bytes() == before
    assert tuning.lookup(SHAPE, "cpu") is not None


def test_something_else_in_the_way(entry, folder, monkeypatch):
    monkeypatch.setenv("FOVEA_CACHE_DIR", str(entry))
    assert "cannot write" in tuning.tune(SHAPE, "cpu").cache_error
    assert tuning.lookup(SHAPE, "cpu") is None
    monkeypatch.setenv("FOVEA_CACHE_DIR", str(folder.parent))
    entry.unlink()
    entry.mkdir()
    assert "cannot write" in tuning.tune(SHAPE, "cpu").cache_error
    assert tuning.lookup(SHAPE, "cpu") is None
    assert list(folder.iterdir()) == [entry]


def test_concurrent_writers_lose_nothing(folder):
    cpu, trials = torch.device("cpu"), tuning.tune(SHAPE, "cpu", ["sdpa"]).trials
    threads = torch.get_num_threads()

    def write(batch):
        torch.set_num_threads(threads)
        assert _cache.save(replace(SHAPE, batch=batch), cpu, trials) is None
        assert _cache.save(SHAPE, cpu, trials) is None
        return tuning.lookup(SHAPE, cpu, ["sdpa"])

    batches = range(1, 101)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, batches)) == {SDPA}
    assert all(tuning.lookup(replace(SHAPE, batch=batch), cpu, ["sdpa"]) for batch in batches)
    assert len(list(folder.iterdir())) == len(batches)


def test_cache_folder(monkeypatch, tmp_path, folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert tuning.cache_folder() == folder
    monkeypatch.setenv("FOVEA_CACHE_DIR", "")
    assert tuning.cache_folder() == tmp_path / "xdg/fovea/tuning"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert tuning.cache_folder() == tmp_path / ".cache/fovea/tuning"


@pytest.mark.parametrize("fullgraph", [False, True])
def test_no_tuning_under_the_compiler(folder, fullgraph):
    def model(x):
        tuning.tune(SHAPE, "cpu")
        return x + 1

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="call it beforehand"):
        torch.compile(model, backend="eager", fullgraph=fullgraph)(torch.ones(1))
    assert not folder.exists()
    assert tuning.can_tune()


@pytest.mark.parametrize("candidate", [SDPA, Candidate("auto", Sage())], ids=["sdpa", "sage"])
def test_winner_compiles(random, candidate):
    def model(q, k, v):
        return candidate(q, k, v, causal=True), tuning.can_tune()

    q, k, v = random.qkv(1, 128, 2, 64)
    torch.compiler.reset()
    out, could_tune = torch.compile(model, backend="eager", fullgraph=True)(q, k, v)
    torch.testing.assert_close(out, candidate(q, k, v, causal=True))
    assert not could_tune


@pytest.mark.gpu
def test_graph_capture_looks_up_but_never_tunes(device, random):
    q, k, v = random.qkv(1, 200, 2, 64)
    expected = tuning.tune(SHAPE, device, ["exact"]).winner(q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="graph capture"):
            tuning.tune(SHAPE, device)
        out = tuning.lookup(Shape.of(q, k, v), q.device, ["exact"])(q, k, v)
    graph.replay()
    assert torch.equal(out, expected)
    assert tuning.can_tune()
    assert tuning.lookup(SHAPE, device) is None


X = torch.empty(1, 8, 2, 64)


@pytest.mark.parametrize(
    ("call", "error", "saying"),
    [
        (lambda: replace(SHAPE, keys=0), ValueError, "keys is 0"),
        (lambda: replace(SHAPE, heads=2.0), TypeError, "heads"),
        (lambda: replace(SHAPE, kv_heads=3), ValueError, "divide"),
        (lambda: replace(SHAPE, dtype=torch.int8), TypeError, "int8"),
        (lambda: replace(SHAPE, mask=True), ValueError, "boolean"),
        (lambda: Shape.of(X[0], X, X), ValueError, "4 axes"),
        (lambda: Shape.of(X, X, X, layout="BHSD"), ValueError, "BHSD"),
        (lambda: tuning.tune((1, 8, 2, 64), "cpu"), TypeError, "Shape"),
        (lambda: tuning.tune(SHAPE, "meta"), ValueError, "cpu or cuda"),
        (lambda: tuning.tune(SHAPE, "cpu", []), ValueError, "empty"),
        (lambda: tuning.tune(SHAPE, "cpu", "sdpa"), TypeError, "list"),
        (lambda: tuning.lookup(SHAPE, "cpu", ["8bit"]), ValueError, "8bit"),
    ],
)
def test_refusals(call, error, saying):
    with pytest.raises(error, match=saying):
        call()
