"""`fovea.accelerate(mesh=...)`, on real processes. The functions named `_on_rank_*` run on each."""

import functools
import logging.handlers
import multiprocessing
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fovea
from fovea import Clustered, Config, Sol, _core, tuning
from fovea.integrations import Adapter, _registry
from fovea.integrations._runtime import choice

from ..support import models
from ..support.models import FAMILIES, VARIANTS, forward, inputs, saved_fixture, slow, transformer  # noqa: F401
from ..support.modes import cosine, error
from ..support.ranks import world
from ..support.sharded import counting

# Each rank would spend seconds importing these. They probe for CUDA, which breaks it in a fork.
if not torch.cuda.is_available():
    pipelines = ("wan.pipeline_wan", "flux.pipeline_flux", "ltx2.pipeline_ltx2")
    h3 = "diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3"
    multiprocessing.set_forkserver_preload(
        ["fovea", "pytest", h3, *(f"diffusers.pipelines.{name}" for name in pipelines)]
    )

EXACT = Config(kernel="fovea")
MESHES = {
    "ulysses": {"ulysses": 2},
    "ring": {"ring": 2},
    "tp": {"tp": 2},
    "cfg": {"cfg": 2},
    "ulysses+tp": {"ulysses": 2, "tp": 2},
    "ulysses+cfg": {"ulysses": 2, "cfg": 2},
    "attn2d": {"attn2d": (2, 2)},
    "ulysses4": {"ulysses": 4},
}
#: 231 tokens, which split evenly on no mesh.
ODD = (3, 7, 11)


def on(mesh):
    return world(fovea.config.Parallel(**MESHES[mesh]).ranks)


def _on_rank_forward(variant, axes, config, extra=None, *, fused=False):
    """The error against one rank, the cosine with stock, and the report."""
    model = transformer(variant)
    if fused:
        model.fuse_qkv_projections()
    given = inputs(variant, grid=ODD, batch=1 + ("cfg" in axes)) | (extra or {})
    stock = forward(model, given)
    with fovea.accelerate(model, config):
        alone = forward(model, given)
    with fovea.accelerate(model, config, fovea.parallel.Mesh(**axes)) as handle:
        out = forward(model, given)
    assert torch.equal(forward(model, given), stock)
    return error(out, alone), cosine(out, stock.double()), handle.report().rows


@pytest.mark.parametrize(
    ("mesh", "variant"),
    [
        *(
            (slow if variant in ("wan", "ltx2") else pytest.param)(mesh, variant)
            for mesh in ("ulysses", "tp")
            for variant in VARIANTS
        ),
        *(slow(mesh, variant) for mesh in ("ulysses+tp", "attn2d") for variant in FAMILIES),
        ("ring", "wan"),
        ("ulysses4", "flux"),
        ("ulysses+cfg", "ltx2.3"),
    ],
)
def test_matches_one_rank(mesh, variant):
    for wrong, _, rows in on(mesh).run(_on_rank_forward, variant, MESHES[mesh], EXACT):
        assert wrong < 3e-6
        assert (rows[0].scheme is None) == (mesh == "tp")
        assert rows[0].shape[3] == (1 if "tp" in mesh else 2)


@pytest.mark.parametrize("variant", ["wan-i2v", slow("flux"), slow("flux2")])
def test_fused_projections_are_split_part_by_part(variant):
    for wrong, *_ in world(2).run(_on_rank_forward, variant, MESHES["tp"], EXACT, fused=True):
        assert wrong < 3e-6


def test_masks_and_other_arguments_along_the_tokens():
    random = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    flux = {
        "joint_attention_kwargs": {"attention_mask": random(1, 231 + models.TEXT) > 0.5},
        "controlnet_block_samples": [random(1, 231, 256)],
        "controlnet_single_block_samples": [random(1, 231, 256)],
    }
    ltx2 = {
        "video_self_attention_mask": random(1, 231, 231) > 0.5,
        "spatio_temporal_guidance_blocks": [0],
        "perturbation_mask": torch.tensor([0.5]),
    }
    for variant, extra in (("flux", flux), ("ltx2.3", ltx2)):
        for wrong, *_ in world(2).run(_on_rank_forward, variant, MESHES["ulysses"], EXACT, extra):
            assert wrong < 3e-6


@pytest.mark.parametrize("variant", ["wan", slow("flux"), slow("flux2"), slow("ltx2")])
def test_eight_bits_and_sol(variant):
    sparse = Config(sparse=Sol(token_order="hilbert"), disabled_until_timestep=0.6, kernel="fovea")
    for wrong, _, rows in world(2).run(_on_rank_forward, variant, MESHES["ring"], sparse):
        assert wrong < 3e-6
        assert (rows[0].phase, rows[0].kernel[:5]) == ("late", "Sol +")
    arguments = (variant, MESHES["ulysses"], Config("8bit", kernel="fovea"))
    for _, likeness, rows in world(2).run(_on_rank_forward, *arguments):
        assert likeness > 0.999
        assert rows[0].kernel.startswith("Sage()")


@pytest.mark.parametrize("variant", ["flux", slow("wan"), slow("flux2"), slow("ltx2")])
def test_clustered_under_ulysses(variant):
    config = Config(sparse=Clustered(0.3), kernel="fovea")
    for wrong, _, rows in world(2).run(_on_rank_forward, variant, MESHES["ulysses"], config):
        assert wrong < 3e-6
        assert (rows[0].kernel[:11], rows[0].scheme[:7]) == ("Clustered +", "ulysses")


@pytest.mark.parametrize("mesh", ["tp", "cfg"])
def test_router_runs_where_the_sequence_is_whole(mesh):
    config = Config(sparse=models.band, kernel="fovea")
    for wrong, _, rows in on(mesh).run(_on_rank_forward, "wan", MESHES[mesh], config):
        assert wrong < 3e-6
        assert (rows[0].kernel, rows[0].density) == ("band + exact on cpu", 10 / 16)


def _on_rank_bytes(ranks, is_async):
    heads = {"num_attention_heads": 4, "attention_head_dim": 64, "audio_num_attention_heads": 4}
    model = transformer("ltx2", **heads, audio_cross_attention_dim=256)
    given, logged = inputs("ltx2", batch=1), logging.handlers.BufferingHandler(9)
    stock, marks = forward(model, given), []
    config = Config(kernel="fovea", parallel={"ulysses": ranks, "async_ulysses": is_async})
    handle = fovea.accelerate(model, config)
    attn = model.transformer_blocks[0].video_to_audio_attn
    logger = logging.getLogger("fovea.parallel")
    with counting() as sent, mock.patch.object(logger, "handlers", [logged]):
        attn.register_forward_pre_hook(lambda *_: marks.append(len(sent)))
        attn.to_v.register_forward_pre_hook(lambda *_: marks.append(len(sent)))
        attn.register_forward_hook(lambda *_: marks.append(len(sent)))
        for _ in range(2):
            assert error(forward(model, given), stock) < 3e-6
    start, before_v, stop = marks[-3:]
    rows = {row.role: row for row in handle.report()}
    return sum(sent[start:stop]), before_v - start, rows, [r.getMessage() for r in logged.buffer]


@pytest.mark.parametrize(("ranks", "is_async"), [(2, False), (2, True), slow(4, False), (4, True)])
def test_video_to_audio_sends_the_ulysses_bytes(ranks, is_async):
    queries, keys = (tokens * 4 * 64 * 4 for tokens in (12, 264))
    expected = (ranks - 1) * 2 * (queries + keys) / ranks**2
    for sent, early, rows, logged in world(ranks).run(_on_rank_bytes, ranks, is_async):
        assert sent == rows["video_to_audio"].bytes_sent == expected
        assert rows["video_to_audio"].scheme == f"ulysses ({'async' if is_async else 'separate'})"
        assert early == (2 if is_async else 0)
        assert (rows["audio_to_video"].scheme, rows["cross"].scheme) == ("all_gather", None)
        assert (
            sum("264 queries and 12 keys" in line and "all_gather" in line for line in logged) == 1
        )


def _on_rank_pipeline(folder, axes, config, runs, device="cpu"):
    """For each run: the error against one rank, and the kernels that ran alone and on the mesh."""
    pipe = models.on(torch.device(device), folder)
    results = []
    for mesh in (None, fovea.parallel.Mesh(**axes)):
        with (
            fovea.accelerate(pipe, config, mesh),
            mock.patch.object(_core, "attention", wraps=_core.attention) as spy,
        ):
            for options in runs:
                out = models.generate(pipe, **options)
                results.append((out, [models.kernel_name(call.args[0]) for call in spy.mock_calls]))
                spy.reset_mock()
    pairs = zip(results[: len(runs)], results[len(runs) :], strict=True)
    return [(error(out, alone), whole, own) for (alone, whole), (out, own) in pairs]


def test_guidance_runs_on_two_ranks_once_its_second_call_is_known(saved):
    base = {"steps": 3, "height": 32, "width": 48, "output_type": "latent"}
    changes = [{}, {"seed": 1}, {"negative_prompt": "a fox"}, {"guidance_scale": 1}]
    runs = [base | each for each in changes]
    for results in world(2).run(_on_rank_pipeline, saved("wan"), MESHES["cfg"], EXACT, runs):
        assert [wrong for wrong, *_ in results] == [0] * 4
        assert [len(own) / len(whole) for _, whole, own in results] == [4 / 6, 3 / 6, 4 / 6, 1]


def _on_rank_hidden_differences():
    """Two steps of two calls with equal arguments, on ranks that run different kernels."""
    model, outs = transformer("wan", num_layers=1), []
    config = Config(quant=bool(dist.get_rank()), kernel="fovea", parallel={"cfg": 2})
    fovea.accelerate(model, config)
    for timestep in (0.9, 0.5):
        given = inputs("wan", timestep, (1, 8, 9), batch=1)
        outs.append(forward(model, given))
        with model.proj_out.register_forward_hook(lambda _, __, out: -out):
            assert torch.equal(forward(model, given), -outs[-1])
    return torch.cat(outs)


def test_guidance_keeps_the_ranks_equal_and_guesses_only_from_arguments():
    assert torch.equal(*world(2).run(_on_rank_hidden_differences))


PIPELINES = {
    "wan2.2": {"height": 32, "width": 48},
    "wan-vsa": {"height": 96, "width": 96, "guidance_scale": 1},
    "flux": {"height": 16, "width": 16, "true_cfg_scale": 2, "negative_prompt": "a"},
    # Some ranks have only text.
    "flux2": {"height": 4, "width": 4},
    "ltx2": {},
}


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        *(slow(name, mesh) for name in ("wan2.2", "flux") for mesh in ("ulysses", "ulysses+cfg")),
        ("wan-vsa", "ulysses"),
        slow("wan-vsa", "tp"),
        ("flux2", "ulysses"),
        slow("ltx2", "ulysses+cfg"),
        slow("flux2", "ulysses+cfg"),
        slow("ltx2", "ulysses"),
    ],
)
def test_whole_pipeline(name, mesh, saved):
    config = Config(sparse="vsa" if name == "wan-vsa" else None, kernel="fovea")
    arguments = (saved(name), MESHES[mesh], config, [{"steps": 2, **PIPELINES[name]}])
    for ((wrong, whole, own),) in on(mesh).run(_on_rank_pipeline, *arguments):
        assert wrong < 3e-5
        assert models.kinds(own).keys() == models.kinds(whole).keys() != set()


PHASED = Config("fast", min_tokens=0, dense_layers=[], kernel="fovea")


def check_phases(folder, mesh, device):
    """Each rank runs the kernels of one rank alone, in the same order."""
    runs = [{"steps": 2, "guidance_scale": 1, "all_passes": False}]
    arguments = (folder, MESHES[mesh], PHASED, runs, device)
    for ((wrong, whole, own),) in on(mesh).run(_on_rank_pipeline, *arguments):
        assert wrong < 0.05
        assert list(map(models.kind, own)) == list(map(models.kind, whole))
        assert {"int8", "clustered+int8"} <= models.kinds(own).keys()


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("flux", "ulysses"),
        *(slow(name, "ulysses") for name in ("wan2.2", "flux2", "ltx2")),
        *(slow(name, "ulysses+cfg") for name in FAMILIES),
    ],
)
def test_each_step_has_its_phase(name, mesh, saved):
    check_phases(saved(name), mesh, "cpu")


def _on_rank_fast(axes):
    model, given = transformer("wan"), inputs("wan", 0.1, batch=1)
    with fovea.accelerate(model, replace(PHASED, sparse=fovea.Sol())):
        alone = forward(model, given)
    handle = fovea.accelerate(model, PHASED, fovea.parallel.Mesh(**axes))
    return error(forward(model, given), alone), handle.report().rows[0]


@pytest.mark.parametrize("mesh", ["ring", slow("attn2d")])
def test_fast_runs_sol_where_clustered_cannot(mesh):
    for wrong, row in on(mesh).run(_on_rank_fast, MESHES[mesh]):
        assert wrong < 0.05
        assert row.kernel == "Sol + Sage() on cpu"
        assert row.why.startswith("this mesh cannot run Clustered; tau 1")


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("mesh", ["ulysses", "tp", "cfg"])
def test_ranks_that_share_a_gpu(name, mesh, saved, device):
    check_phases(saved(name), mesh, device.type)


def _on_rank_compiled(axes):
    torch.compiler.reset()
    model, graphs = transformer("wan", num_layers=1), []
    given = inputs("wan", grid=ODD, batch=1)
    other = given | {"encoder_hidden_states": -given["encoder_hidden_states"]}
    expected = [forward(model, each) for each in (given, other)]
    fovea.accelerate(model, EXACT, fovea.parallel.Mesh(**axes))
    model = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    outs = [forward(model, each) for each in (given, other) * 2]
    # A call that the other rank has made already runs an empty graph.
    busy = [g for g in graphs if any(node.op.startswith("call") for node in g.graph.nodes)]
    return max(map(error, outs, expected * 2)), len(busy)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["ulysses", "tp", "cfg"])
def test_compiles_as_one_graph(mesh):
    for wrong, graphs in on(mesh).run(_on_rank_compiled, MESHES[mesh]):
        assert (wrong < 3e-6, graphs) == (True, 1)


def _on_rank_guard(axes, is_compiled, slowest):
    """Layer 1 has one head that 8 bits spoil, and its tokens are on every rank."""

    def trial(candidate, *_):
        return tuning.Trial(candidate, "ok", ms=3 - bool(candidate.quant) - bool(candidate.backend))

    def times(calls, _):
        """The first rank alone finds that 8 bits are the slower, by `slowest`."""
        return [1.0 if dist.get_rank() else slowest, 2.0]

    model = models.spoil(models.soften(transformer("wan", num_layers=3)), 1, heads=1)
    given = inputs("wan", grid=ODD, batch=1)
    stock = forward(model, given)
    handle = fovea.accelerate(model, "8bit", fovea.parallel.Mesh(**axes))
    if is_compiled:
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
    with (
        mock.patch.object(tuning._tune, "run_trial", trial),
        mock.patch.object(tuning, "lookup", lambda *_: None),
        mock.patch.object(tuning._cache, "save", lambda *_: None),
        mock.patch.object(choice, "times", times),
    ):
        wrong = error(forward(model, given), stock)
        before = {row.kernel: row.calls for row in handle.report() if row.role == "self"}
        forward(model, given)
    rows = [row for row in handle.report() if row.role == "self"]
    return wrong, {row.kernel[:5]: row.calls - before.get(row.kernel, 0) for row in rows}


@pytest.mark.parametrize(
    ("mesh", "is_compiled"),
    [("ulysses", False), ("ring", False), ("tp", False), ("cfg", False), slow("ulysses", True)]
    + [slow(mesh, False) for mesh in ("attn2d", "ulysses+tp", "ulysses4")],
)
def test_ranks_agree_on_the_guards_choice(mesh, is_compiled):
    for wrong, calls in on(mesh).run(_on_rank_guard, MESHES[mesh], is_compiled, 1.0):
        assert wrong < 0.01
        assert calls == {"Sage(": 2, "exact": 1}


def test_ranks_agree_that_8_bits_are_slower():
    for _, calls in world(2).run(_on_rank_guard, MESHES["ulysses"], False, 9.0):
        assert calls == {"exact": 3}


def _on_rank_sparse_guard(is_async):
    model, given = models.soften(transformer("wan")), inputs("wan", 0.1, (4, 12, 13), batch=1)
    model.blocks[1].attn1.to_v.bias += 30  # Summaries keep what all values share.
    config = Config("fast", min_tokens=0, dense_layers=[], max_sparse_error=0.05)
    config = replace(config, parallel={"ulysses": 2, "async_ulysses": is_async})
    handle = fovea.accelerate(model, config)
    with mock.patch.object(choice, "times", lambda calls, _: [1.0] * len(calls)):
        forward(model, given)
    return [(row.layers, row.kernel, row.error) for row in handle.report() if row.role == "self"]


@pytest.mark.parametrize("is_async", [slow(False), True])
def test_ranks_agree_on_denser_attention(is_async):
    first, second = world(2).run(_on_rank_sparse_guard, is_async)
    assert first == second
    assert sorted(row[:2] for row in first) == [
        ((0,), "Sage() on cpu"),
        ((1,), "Clustered + Sage() on cpu"),
    ]


def _on_rank_controlnet():
    net = models.diffusers.FluxControlNetModel(**models.HEADS, **VARIANTS["flux"][1])
    pipe = models.diffusers.FluxControlNetPipeline(
        **models.pipeline("flux").components, controlnet=net
    )
    handle = fovea.accelerate(pipe, Config("8bit", kernel="fovea", parallel={"tp": 2}))
    with torch.no_grad():
        given = inputs("flux", batch=1)
        net(**given, controlnet_cond=given["hidden_states"])
    return [(row.transformer, row.kernel) for row in handle.report()]


def test_controlnet_is_alike_on_the_ranks_of_tp():
    assert world(2).run(_on_rank_controlnet) == [[("controlnet", "sdpa")]] * 2


def _on_rank_refusals():
    model, mesh = transformer("wan"), fovea.parallel.Mesh(ulysses=2)
    for axes in ("ulysses", "tp", "cfg"):
        given = inputs("wan", batch=1)
        given["hidden_states"] *= 1 + dist.get_rank()
        with (
            fovea.accelerate(model, EXACT, fovea.parallel.Mesh(**MESHES[axes])),
            pytest.raises(ValueError, match="same seed"),
        ):
            forward(model, given)
    with (
        fovea.accelerate(model, EXACT, mesh),
        mock.patch.object(model, "_cache_config", models.diffusers.FirstBlockCacheConfig()),
        pytest.raises(NotImplementedError, match="disable_cache"),
    ):
        forward(model, given)
    stock = model.blocks[1].attn1.processor
    with fovea.accelerate(model, EXACT, mesh), pytest.raises(RuntimeError, match="this rank's tok"):
        model.blocks[1].attn1.set_processor(stock)
        forward(model, given)
    with pytest.raises(ValueError, match="parallel: "):
        fovea.accelerate(model, {"parallel": {"ring": 4}})
    with pytest.raises(ValueError, match="leave one out"):
        fovea.accelerate(model, {"parallel": {"ring": 2}}, mesh)
    with pytest.raises(NotImplementedError, match="kernel is sdpa"):
        fovea.accelerate(model, {"kernel": "sdpa"}, mesh)
    with pytest.raises(NotImplementedError, match="mesh needs Wan"):
        fovea.accelerate(models.other("ltx-video")[0], mesh=mesh)
    late = {"overrides": [{"layers": 1, "sparse": models.band}], "min_tokens": 9999}
    with pytest.raises(NotImplementedError, match=r"overrides\[0\].sparse is the function band"):
        fovea.accelerate(model, late, mesh)
    small = type("Small", (Adapter,), {"models": (type(model),)})
    with mock.patch.object(_registry, "_ADAPTERS", [small]):
        for axis, lacking in (("ulysses", "split"), ("tp", "weight_cuts")):
            with pytest.raises(NotImplementedError, match=f"Small has no {lacking}"):
                fovea.accelerate(model, {"parallel": {axis: 2}})
    offloaded = transformer("wan")
    offloaded.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(NotImplementedError, match="no plain linear layer"):
        fovea.accelerate(offloaded, {"parallel": {"tp": 2}})
    with pytest.raises(ValueError, match="must divide the 3 heads"):
        fovea.accelerate(transformer("wan", num_attention_heads=3), {"parallel": {"tp": 2}})
    model.blocks[1].ffn.net[2] = torch.nn.modules.linear.NonDynamicallyQuantizableLinear(64, 256)
    stock = forward(model, inputs("wan", batch=1))
    with pytest.raises(NotImplementedError, match=r"blocks\.1\.ffn\.net\.2 is no plain"):
        fovea.accelerate(model, {"parallel": {"tp": 2}})
    assert torch.equal(forward(model, inputs("wan", batch=1)), stock)


def test_refusals():
    world(2).run(_on_rank_refusals)
    with pytest.raises(ValueError, match="torchrun"):
        fovea.accelerate(transformer("wan"), {"parallel": {"ulysses": 2}})


def _on_rank_generate(folder, config, output):
    from fovea.cli import main

    arguments = ["generate", folder, "--prompt", "a fox", "--size", 24, "--steps", 2, "-d", "cpu"]
    own = output.with_stem(f"rank{dist.get_rank()}")
    # The ranks are connected already, and stay so for the other tests.
    with (
        mock.patch.dict(os.environ, WORLD_SIZE="2"),
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
    ):
        return main([*map(str, arguments), "--config", str(config), "-o", str(own)]), own.exists()


@pytest.mark.exhaustive
def test_generate_writes_on_the_first_rank(saved, tmp_path):
    (tmp_path / "two.yaml").write_text("parallel_config: {ulysses_size: 2}")
    arguments = (saved("flux"), tmp_path / "two.yaml", tmp_path / "out.png")
    assert world(2).run(_on_rank_generate, *arguments) == [(0, True), (0, False)]
