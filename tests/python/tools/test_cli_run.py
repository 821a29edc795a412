"""`fovea run` and `fovea demo`."""

import math
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fovea
from fovea._measure import modes, problem
from fovea._measure.problem import Problem

from ..support import reference
from ..support.modes import cosine, error

CAPTURE = {"format": "fovea-capture", "version": "1"}


def inputs(queries=70, keys=70, kv_heads=4, dtype=torch.bfloat16, dim=64):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (queries, 4), "k": (keys, kv_heads), "v": (keys, kv_heads)}
    return {n: torch.randn(2, *s, dim, generator=generator).to(dtype) for n, s in shapes.items()}


def write(tensors, metadata=None):
    save_file({name: each.clone() for name, each in tensors.items()}, "in.safetensors", metadata)
    return "in.safetensors"


def layered(layers):
    return {f"layers.{i}.{name}": t for i, layer in layers.items() for name, t in layer.items()}


def in_float64(*args, **options):
    return reference.attention(*args, **options)[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "boolean", "additive"])
@pytest.mark.parametrize(("queries", "keys"), [(33, 33), (20, 47), (47, 20)])
def test_reference_and_baseline(monkeypatch, queries, keys, mask, causal):
    monkeypatch.setattr(problem, "_MAX_SCORES", 200)
    noise = torch.randn(2, 1, 1, keys, generator=torch.Generator().manual_seed(1))
    mask = {None: None, "boolean": noise > -0.5, "additive": noise[0, 0, 0]}[mask]
    tensors = inputs(queries, keys, kv_heads=2, dtype=torch.float32)
    arguments = {**tensors, "mask": mask, "scale": 0.2, "causal": causal}
    case, expected = Problem(**arguments), in_float64(**arguments)
    rows = case.sample_rows(15)
    assert error(case.reference(rows), expected[:, rows]) < 1e-12
    assert error(case.sdpa()(), expected) < 1e-5


@pytest.mark.parametrize(
    ("count", "rows"), [(1, [8]), (3, [0, 4, 8]), (0, range(9)), (99, range(9))]
)
def test_sampled_rows_include_the_last(count, rows):
    assert Problem(**inputs(queries=9)).sample_rows(count).tolist() == list(rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_reported_error_is_that_of_the_saved_output(cli, dtype, device):
    tensors = inputs(50, 130, kv_heads=2, dtype=dtype)
    flags = ("--causal", "--scale", 0.1, "-o", "out.safetensors", "--json", "--device", device)
    (layer,) = cli.ok("run", write(tensors), *flags).json()["layers"]
    assert layer["cast"] == (device.type == "cuda" and dtype == torch.float32)
    out = load_file("out.safetensors")["out"]
    rounded = (each.to(out.dtype) for each in tensors.values())
    expected = in_float64(*rounded, scale=0.1, causal=True)
    sdpa, exact, eight, *_ = layer["results"]
    assert [sdpa["mode"], exact["mode"], eight["mode"]] == ["sdpa", "exact", "8bit"]
    assert max(sdpa["error"], exact["error"]) < 0.005
    assert exact["error"] < eight["error"] < 0.055
    assert eight["error"] == pytest.approx(error(out, expected), rel=1e-6)
    assert eight["cosine"] == pytest.approx(cosine(out, expected), abs=1e-9)
    assert eight["speedup"] == pytest.approx(sdpa["ms"] / eight["ms"])


def test_worst_head_and_row_are_found(cli, monkeypatch):
    tensors, real = inputs(dtype=torch.float32), fovea.attention

    def spoiled(**arguments):
        out = real(**arguments)
        out[:, :, 1] *= 1.1
        out[1, 46, 3] *= 0.5
        return out

    monkeypatch.setattr(fovea, "attention", spoiled)
    flags = ("-m", "exact", "--rows", 4, "--device", "cpu")
    report = cli.ok("run", write(layered({3: tensors}), CAPTURE), *flags, "--json").json()
    result, summary = report["layers"][0]["results"][1], report["summary"][1]
    assert result["worst_row"] == {"batch": 1, "row": 46, "head": 3, "error": pytest.approx(0.5)}
    report = cli.ok("run", "in.safetensors", *flags, "--rows", 0, "--json").json()
    result = report["layers"][0]["results"][1]
    assert result["worst_head"] == {"head": 1, "error": pytest.approx(0.1, rel=1e-4)}
    assert summary["worst_row"]["layer"] == 3
    assert "h1 0.1000  b1 h3 r46 0.5000" in cli.ok("run", "in.safetensors", *flags, "--rows", 0).out


def test_some_heads_keep_their_keys_and_masks(cli):
    mask = torch.rand(4, 70, 70, generator=torch.Generator().manual_seed(0)) > 0.3
    tensors = {**inputs(kv_heads=2), "mask": mask}
    cli.ok("run", write(tensors), "--heads", "1-3", "-m", "exact", "-o", "out")
    assert error(load_file("out")["out"], in_float64(**tensors)[:, :, 1:]) < 0.005


def test_every_dense_mode_is_within_its_bound(cli):
    summary = cli.ok("run", write(inputs(128, 600)), "-m", "dense", "--json").json()["summary"]
    assert [result["mode"] for result in summary] == [
        "sdpa",
        *modes.GROUPS["dense"],
    ]
    for result in summary[1:]:
        assert 0 < result["error"] < modes.MODES[result["mode"]].bound


def test_capture_settings_reach_the_kernel(cli):
    mask = (torch.arange(70) < 40).view(1, 1, 1, 70)
    layers = {0: inputs(), 2: {**inputs(), "mask": mask}, 10: inputs(30)}
    settings = {"layers.2.scale": "0.05", "layers.10.causal": "True"}
    file = write(layered(layers), CAPTURE | settings)
    flags = ("--layers", "10,2", "-m", "exact", "-o", "out.safetensors", "--json")
    report = cli.ok("run", file, *flags).json()
    saved = load_file("out.safetensors")
    assert set(saved) == {"layers.2.out", "layers.10.out"}
    assert error(saved["layers.2.out"], in_float64(**layers[2], scale=0.05)) < 0.005
    assert error(saved["layers.10.out"], in_float64(**layers[10], causal=True)) < 0.005
    with safe_open("out.safetensors", "pt") as output:
        assert output.metadata() == {"format": "fovea-output", "version": "1", "mode": "exact"}
    errors = {layer["layer"]: layer["results"][1]["error"] for layer in report["layers"]}
    assert list(errors) == [2, 10]
    worst = report["summary"][1]
    assert worst["error"] == errors[worst["worst_layer"]] == max(errors.values())
    assert not cli.ok("run", file, "--no-causal", "--json").json()["layers"][2]["causal"]
    cli.refuses("run", file, "--layers", "0-999999999", saying="no layer 1; use any of 0,2,10")


def test_table_keeps_text_and_figures_whole(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    name = "[bold]x[/oops] :smile: \x1b[2J\nmore"
    file = write(layered({0: inputs(), 1: inputs()}), CAPTURE | {"model": name})
    text = cli.ok("run", file, "--rows", 8).out
    assert r"[bold]x[/oops] :smile: \x1b[2J\nmore" in text
    assert "\x1b" not in text
    assert "8 sampled rows" in text
    report = cli.ok("run", file, "--rows", 8, "--json").json()
    assert report["input"]["model"] == name
    assert f"{report['summary'][2]['error']:.5f}  {report['summary'][2]['cosine']:.6f}" in text


def test_zero_values_are_no_error(cli):
    tensors = inputs()
    tensors["v"].zero_()
    for result in cli.ok("run", write(tensors), "--json").json()["summary"]:
        assert (result["error"], result["cosine"]) == (0, 1)


def test_nan_output_is_null_and_fails(cli, monkeypatch):
    monkeypatch.setattr(fovea, "attention", lambda q, **_: torch.full_like(q, math.nan))
    outcome = cli("run", write(inputs()), "--json")
    assert outcome.status == 1
    assert outcome.json()["summary"][1]["error"] is None
    assert "NaN" in outcome.err
    assert cli("run", write(inputs())).err == outcome.err


def changed(**changes):
    tensors = inputs()
    return tensors | {name: change(tensors["k"]) for name, change in changes.items()}


@pytest.mark.parametrize(
    ("tensors", "metadata", "saying"),
    [
        ({}, None, "no tensor q, k, v"),
        ({"q": torch.ones(1), "k": torch.ones(1)}, None, "no tensor v"),
        (changed(q=lambda t: t[0]), None, "q has shape [70, 4, 64]"),
        (changed(q=lambda t: t[:, :0]), None, "none of them 0"),
        (changed(k=torch.Tensor.int), None, "k is torch.int32"),
        (changed(k=torch.Tensor.half), None, "types differ"),
        (changed(v=lambda t: t[:, :60]), None, "60"),
        (changed(k=lambda t: t[:, :, :3], v=lambda t: t[:, :, :3]), None, "heads"),
        (changed(v=lambda t: t * math.nan), None, "v holds NaN"),
        (changed(q=lambda t: t * math.inf), None, "q holds NaN or infinity"),
        (changed(mask=lambda _: torch.ones(71, dtype=torch.bool)), None, "mask"),
        (changed(mask=lambda _: torch.ones(70, dtype=torch.int64)), None, "mask is torch.int64"),
        (changed(mask=lambda _: torch.full((70,), math.nan)), None, "mask holds NaN"),
        (changed(attn_mask=lambda t: t[0, :, 0, 0]), None, "does not read: 'attn_mask'"),
        (inputs(), {"is_causal": "true"}, "metadata that fovea does not read: 'is_causal'"),
        (inputs(), {"Scale": "0.1"}, "'Scale'"),
        (changed(causal=lambda _: torch.ones(1)), None, "a tensor that fovea does not read"),
        (layered({0: changed(bias=lambda t: t)}), CAPTURE, "'layers.0.bias'"),
        (layered({0: inputs()}), CAPTURE | {"causal": "true"}, "does not read: 'causal'"),
        (inputs(dim=264), None, "264"),
        (inputs(), {"scale": "nan"}, "scale is 'nan'"),
        (inputs(), {"causal": "maybe"}, "causal is 'maybe'"),
        (layered({0: inputs()}), CAPTURE | {"version": "2"}, "version '2'"),
        (layered({0: inputs(), 1: {"q": torch.ones(1)}}), CAPTURE, "layers.1.k"),
        (layered({0: inputs(), 1: changed(k=lambda t: t * math.nan)}), CAPTURE, "layers.1.k"),
    ],
)
def test_bad_contents(cli, tensors, metadata, saying):
    file = write({name: each.contiguous() for name, each in tensors.items()}, metadata)
    cli.refuses("run", file, "-o", "out.safetensors", saying=saying)
    assert [path.name for path in Path().iterdir()] == [file]


def test_entries_are_passed_over_by_name(cli):
    tensors = layered({0: changed(lse=lambda t: t), 1: changed(mask=lambda t: t)})
    file = write(tensors, CAPTURE | {"author": "me"})
    flags = ("-m", "exact", "--json", "--ignore", "lse, author,layers.1.mask")
    assert [each["masked"] for each in cli.ok("run", file, *flags).json()["layers"]] == [False] * 2
    cli.ok("run", write(inputs(), {"format": "pt"}), "-m", "exact")


def test_bad_files(cli):
    whole = Path(write(inputs())).read_bytes()
    cli.refuses("run", "missing\nfile", saying="does not exist")
    cli.refuses("run", ".", saying="is a folder")
    os.mkfifo("pipe")
    cli.refuses("run", "pipe", saying="pipe; name a file")
    for contents in (b"", whole[:5], whole[:50], whole[:-1], b"plain text\n" * 9):
        Path("bad").write_bytes(contents)
        cli.refuses("run", "bad", saying="truncated or not a safetensors" if contents else "empty")


def test_bad_options(cli):
    file = write(inputs())
    before = Path(file).read_bytes()
    Path("link").symlink_to(file)
    cli.refuses("run", file, "-o", file, saying="also an input")
    cli.refuses("run", file, "-o", "link", saying="also an input")
    cli.refuses("run", file, "-o", "no/such/folder", saying="cannot write")
    cli.refuses("run", file, "-o", ".", saying="is a folder")
    cli.refuses("run", file, "--scale", "inf", saying="--scale")
    for layers in ("", "a", "3-1", "1,,2"):
        cli.refuses("run", file, "--layers", layers, saying="such as 0,3-5")
    assert Path(file).read_bytes() == before


def test_out_of_memory(cli, monkeypatch):
    monkeypatch.setattr(fovea, "attention", lambda **_: torch.empty(2**60, dtype=torch.uint8))
    cli.refuses("run", write(inputs()), "--device", "cpu", saying="out of memory")


def test_demo_is_labelled_and_accurate(cli):
    lines = cli.ok("demo").out.splitlines()
    assert "synthetic" in lines[0]
    table = {
        cells[0]: cells for cells in map(str.split, lines) if cells and cells[0] in modes.MODES
    }
    assert list(table) == ["exact", "8bit", *modes.GROUPS["sparse"]]
    assert float(table["exact"][4]) < 0.005
    assert float(table["8bit"][4]) < 0.055
    assert 10 <= float(table["vsa"][3].rstrip("%")) < 11
    assert any("only an approximation" in line for line in lines)
