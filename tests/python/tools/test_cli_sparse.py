"""The sparse modes of `fovea run` and `fovea demo`."""

from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

import fovea
from fovea._measure import sparse_check
from fovea._measure.jobs import Job
from fovea._measure.modes import MODES, Settings
from fovea._measure.problem import Problem

from ..support.modes import error
from .test_cli_run import CAPTURE, in_float64, layered, write

GRID = (3, 10, 18)
TOKENS = 540


def inputs(tokens=TOKENS, seed=0):
    """Every block has its own direction, so that all the routers leave some blocks out."""
    generator = torch.Generator().manual_seed(seed)
    q, k, v = torch.randn(3, 1, tokens, 2, 64, generator=generator)
    shared = torch.randn(1, tokens, 2, 64, generator=generator)[:, torch.arange(tokens) // 64]
    return {"q": (q + shared).bfloat16(), "k": (k + shared).bfloat16(), "v": v.bfloat16()}


def share(routes):
    return routes.double().mean().item()


@pytest.fixture
def figures(monkeypatch):
    """The figures that have been saved."""
    saved, real = [], Figure.savefig

    def savefig(figure, *args, **options):
        saved.append(figure)
        real(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", savefig)
    return saved


@pytest.mark.parametrize("quant", [None, fovea.Sage()], ids=["16bit", "8bit"])
@pytest.mark.parametrize(
    ("mode", "flags", "sparse"),
    [
        ("vsa", ["--sparsity", 0.6], fovea.Vsa(0.6)),
        ("sol", ["--tau", 0.2, "--thresh-type", "exact"], fovea.Sol(0.2, "exact")),
        ("sol", ["--token-order", "hilbert"], fovea.Sol(token_order="hilbert")),
        ("sla", ["--sparsity", 0.7], fovea.Sla(0.7)),
        ("clustered", ["--density", 0.3], fovea.Clustered(0.3)),
        ("skip", ["--skip-factor", 300], fovea.SkipSoftmax(300)),
    ],
)
def test_figures_are_those_of_the_call(cli, device, mode, flags, sparse, quant):
    mode, tensors = mode + "-8bit" * bool(quant), inputs()
    flags = [*flags, "-m", mode, "--grid", "3x10x18", "--scale", 0.1, "--rows", 0, "-d", device]
    report = cli.ok("run", write(tensors), *flags, "-o", "out", "--json").json()
    q, k, v = (tensor.to(device) for tensor in tensors.values())
    options = {"sparse": sparse, "grid": GRID, "scale": 0.1, "quant": quant}
    out = fovea.attention(q, k, v, **options).cpu()
    assert load_file("out")["out"].equal(out)
    result = report["summary"][1]
    assert result["error"] == pytest.approx(error(out, in_float64(**tensors, scale=0.1)), rel=1e-6)
    assert result["density"] == pytest.approx(share(fovea.route(q, k, **options)))
    assert 0 < result["density"] < 1


def test_densest_settings_are_exact(cli):
    flags = ("--sparsity", 0, "--tau", -1e6, "--skip-factor", 0, "-m", "vsa,sol,skip", "--json")
    summary = cli.ok("run", write(inputs(), {"grid": "3x10x18"}), *flags).json()["summary"]
    assert [result["density"] for result in summary] == [None, 1, 1, 1]
    assert max(result["error"] for result in summary) < 0.005


def test_density_leaves_out_hidden_blocks(cli):
    file = write(inputs() | {"mask": (torch.arange(TOKENS) < 200).view(1, 1, 1, -1)})
    flags = ("--tau", -1e6, "--skip-factor", 0, "-m", "sol,skip", "--json")
    assert [r["density"] for r in cli.ok("run", file, *flags).json()["summary"]] == [None, 1, 1]
    assert cli.ok("run", file, *flags, "--causal").json()["summary"][1]["density"] == 1


def test_modes_are_skipped_layer_by_layer(cli):
    settings = {"layers.0.grid": "3x10x18", "layers.2.causal": "true"}
    file = write(layered({layer: inputs(seed=layer) for layer in range(3)}), CAPTURE | settings)
    report = cli.ok("run", file, "-m", "vsa,sol,skip", "--json").json()
    skipped = [[each["mode"] for each in layer["skipped"]] for layer in report["layers"]]
    assert skipped == [[], ["vsa"], ["vsa", "sol"]]
    assert "causal" in report["layers"][2]["skipped"][1]["reason"]
    _, vsa, sol, skip = report["summary"]
    assert (vsa["layers"], sol["layers"], skip["layers"]) == ([0], [0, 1], [0, 1, 2])
    assert vsa["speedup"] == pytest.approx(report["layers"][0]["results"][1]["speedup"])
    text = cli.ok("run", file, "-m", "vsa").out
    assert "Skipped vsa: the tokens' grid is not known (layers 1-2)" in text
    assert "only an approximation" in text
    cli.refuses("run", file, "-m", "vsa", "-o", "out", saying="layer 1: cannot save")


def test_sink(cli):
    tensors = inputs(TOKENS + 5)
    file = write(tensors, {"grid": "3x10x18", "sink": "70:75"})
    flags = ("-m", "vsa,sol", "--token-order", "morton", "-o", "out", "--json")
    (layer,) = cli.ok("run", file, *flags).json()["layers"]
    assert "--drop-sink" in layer["skipped"][0]["reason"]
    assert error(load_file("out")["out"][:, 70:75], in_float64(**tensors)[:, 70:75]) < 0.005
    (layer,) = cli.ok("run", file, *flags, "--drop-sink").json()["layers"]
    assert (layer["skipped"], layer["queries"]) == ([], TOKENS)


def test_sink_on_both_sides_of_the_grid(cli):
    tensors = inputs(TOKENS + 12)
    file = write(tensors, {"grid": "3x10x18", "sink": f"0:5, {TOKENS + 5}:{TOKENS + 12}"})
    (layer,) = cli.ok("run", file, "-m", "sol,clustered", "-o", "out", "--json").json()["layers"]
    assert layer["sink"] == [[0, 5], [TOKENS + 5, TOKENS + 12]]
    assert layer["results"][-1]["density"] < 0.6
    sink = [*range(5), *range(-7, 0)]
    assert error(load_file("out")["out"][:, sink], in_float64(**tensors)[:, sink]) < 0.005
    assert "sink 0:5,545:552" in cli.ok("capture", file, "-o", "copy").out
    assert "sink 0:5,545:552" in cli.ok("run", "copy", "-m", "exact").out
    cli.ok("run", file, "--drop-sink", "-m", "exact", "-o", "out")
    expected = in_float64(*(tensor[:, 5:-7] for tensor in tensors.values()))
    assert error(load_file("out")["out"], expected) < 0.005
    cli.refuses("run", file, "--sink", "0:5,3:9", saying="ascending")


@pytest.mark.parametrize("shape", [(70,), (1, 1, 70, 70), (2, 70, 1)])
def test_dropped_sink_leaves_the_mask_too(cli, shape):
    tensors, kept = inputs(70), [*range(3), *range(9, 70)]
    mask = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    file = write(tensors | {"mask": mask})
    cli.ok("run", file, "--sink", "3:9", "--drop-sink", "-m", "exact", "-o", "out")
    mask = mask.expand(1, 2, 70, 70)[:, :, kept][..., kept]
    expected = in_float64(*(tensor[:, kept] for tensor in tensors.values()), mask=mask)
    assert error(load_file("out")["out"], expected) < 0.005


def test_picture_shows_the_routes(cli, figures):
    tensors = inputs()
    file = Path(write(tensors, {"grid": "3x10x18"})).rename(r"$\oops$")
    cli.ok("run", file, "-m", "exact,vsa,sol-8bit,sol", "--routes", "routes.png", "-d", "cpu")
    assert Path("routes.png").read_bytes().startswith(b"\x89PNG")
    q, k, _ = tensors.values()
    expected = [fovea.route(q, k, mode, grid=GRID)[0] for mode in (fovea.Vsa(), fovea.Sol())]
    panels = [axes.images[0].get_array().tolist() for axes in figures[0].axes]
    assert panels == [head.tolist() for routes in expected for head in routes]


def test_picture_puts_clustered_tokens_back_in_place(cli, figures):
    q, k, v = inputs(512).values()
    tensors = {"q": q, "k": k[:, :, :1].clone(), "v": v[:, :, :1].clone()}
    cli.ok("run", write(tensors), "-m", "clustered", "--routes", "routes.png", "-d", "cpu")
    arguments = (q, tensors["k"], fovea.Clustered())
    (routes,), ((queries,), ((keys,),)) = fovea.route(*arguments), fovea.order(*arguments)
    for head, axes in enumerate(figures[0].axes):
        slots = routes[head].repeat_interleave(64, 0).repeat_interleave(64, 1).float()
        scores = slots[queries[head].argsort()][:, keys.argsort()]
        shown = torch.tensor(axes.images[0].get_array().tolist())
        torch.testing.assert_close(shown, scores.view(8, 64, 8, 64).mean((1, 3)))


@pytest.mark.parametrize(
    ("mode", "order"), [("sol", "hilbert"), ("clustered", "native"), ("sla", "native")]
)
def test_check_follows_the_order(device, mode, order):
    """With grouped heads, a sink, more queries than are sampled, and a mean query that matters."""
    q, k, v = (x.to(device) for x in inputs(1270).values())
    problem = Problem(q + 0.5, k[:, :, :1], v[:, :, :1], grid=(4, 15, 20), sink=(100, 170))
    job, rows = Job(problem, MODES[mode], Settings(token_order=order)), problem.sample_rows(99)
    out = fovea.attention(**job.arguments)[:, rows]
    assert error(out, sparse_check.reference(job, job.routes(), rows)) < 0.005
    assert error(out, problem.reference(rows)) > 0.02


def test_demo_takes_a_grid_and_settings(cli):
    flags = ("--grid", "16x32", "--sparsity", 0.5, "-m", "vsa", "--routes", "routes.svg", "--json")
    report = cli.ok("demo", *flags).json()
    assert (report["layers"][0]["grid"], report["summary"][1]["density"]) == ([1, 16, 32], 0.5)
    assert "<svg" in Path("routes.svg").read_text()
    cli.refuses("demo", "--grid", "999x999x999", saying="at most 262,144")


@pytest.mark.parametrize(
    ("flags", "metadata", "saying"),
    [
        (["--grid", "540"], None, "--grid is '540'"),
        (["--grid", "0x3x3"], None, "such as 21x45x80"),
        (["--grid", "3x10x17"], None, "510 tokens and the sink 0, but q has 540"),
        (["--sink", "0:1"], {"grid": "3x10x18"}, "the sink 1, but q has 540"),
        (["--sink", "5:2"], None, "START:STOP"),
        (["--sink", "0:541"], None, "q has 540"),
        (["--sink", "0:540", "--drop-sink"], None, "outside the sink"),
        ([], {"grid": "big"}, "grid is 'big'"),
        ([], {"sink": "-1:2"}, "sink is '-1:2'"),
        (["--sparsity", 1.5], None, "sparsity"),
        (["--density", 0], None, "density is 0"),
        (["--tau", "nan"], None, "tau"),
        (["--skip-factor", "nan"], None, "factor"),
        (["--thresh-type", "full"], None, "diag"),
        (["--token-order", "snake"], None, "hilbert"),
        (["--routes", "routes.txt"], None, ".png"),
        (["--routes", "no/such/folder.png"], None, "cannot write"),
        (["--routes", "a.png", "-o", "a.png"], None, "its own name"),
        (["--routes", "a.png", "-m", "exact"], None, "needs a sparse mode"),
        (["--routes", "a.png", "-m", "vsa"], None, "grid is not known"),
    ],
)
def test_bad_settings(cli, flags, metadata, saying):
    file = write(inputs(), metadata)
    cli.refuses("run", file, *flags, saying=saying)
    assert [path.name for path in Path().iterdir()] == [file]
