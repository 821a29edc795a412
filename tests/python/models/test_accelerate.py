"""`fovea.accelerate` on one transformer's forward."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear

import fovea
from fovea import Config, Sage, SkipSoftmax, Sol, Vsa, tuning
from fovea.integrations._runtime import local

from ..support import models
from ..support.models import (  # noqa: F401
    FAMILIES,
    VARIANTS,
    diffusers,
    forward,
    inputs,
    kernels_fixture,
    kinds,
    replace_dispatch,
    transformer,
)
from ..support.modes import cosine, error

EXACT, EIGHT_BIT = Config(kernel="fovea"), Config("8bit", kernel="fovea")
#: The calls of one forward: to self-attention, and the others.
CALLS = {"wan-i2v": (2, 4), "flux": (2, 0), "flux2": (2, 0), "ltx2": (1, 5), "ltx2.3": (1, 5)}

pytestmark = [pytest.mark.usefixtures("kernels"), models.UNCHANGED_IS_FINE]


def own_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def rounding(dtype):
    return 2e-6 if dtype == torch.float32 else 0.01


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_stock(variant, device, kernels):
    dtype = own_dtype(device)
    model = transformer(variant).to(device, dtype)
    given = inputs(variant, dtype=dtype, device=device)
    stock = forward(model, given)
    main, others = CALLS.get(variant, (2, 2))
    with fovea.accelerate(model, EXACT):
        assert error(forward(model, given), stock) < rounding(dtype)
    assert kinds(kernels) == {"exact": main + others}
    with fovea.accelerate(model, EIGHT_BIT):
        assert cosine(forward(model, given), stock.double()) > 0.999
    assert kinds(kernels) == {"int8": main, **({"exact": others} if others else {})}
    assert torch.equal(forward(model, given), stock)
    assert not kernels


@pytest.mark.parametrize("variant", ["wan-i2v", "flux", "flux2", "ltx2"])
def test_fused_projections(variant):
    model, given = transformer(variant), inputs(variant, batch=1)
    stock = forward(model, given)
    fovea.accelerate(model, EXACT)
    # diffusers cannot fuse LTX-2's attention between streams of different widths.
    for name, module in model.named_modules():
        if hasattr(module, "fuse_projections") and "_to_" not in name:
            module.fuse_projections()
            if hasattr(module, "to_qkv") and variant != "ltx2":
                module.to_k.weight.zero_()
    assert error(forward(model, given), stock) < 2e-6


def test_masks_and_guidance_passes():
    ltx2 = transformer("ltx2.3")
    tokens = 3 * 8 * 11
    mask = torch.rand(2, tokens, tokens, generator=torch.Generator().manual_seed(0)) > 0.3
    cases = [
        (ltx2, "ltx2.3", {"spatio_temporal_guidance_blocks": [0]}),
        (
            ltx2,
            "ltx2.3",
            {"spatio_temporal_guidance_blocks": [0], "perturbation_mask": torch.tensor([0.0, 1])},
        ),
        (ltx2, "ltx2.3", {"isolate_modalities": True, "video_self_attention_mask": mask}),
        (
            transformer("flux"),
            "flux",
            {"joint_attention_kwargs": {"attention_mask": torch.arange(288).expand(2, -1) > 9}},
        ),
    ]
    for model, variant, extra in cases:
        stock = forward(model, inputs(variant) | extra)
        assert error(stock, forward(model, inputs(variant))) > 1e-3
        with fovea.accelerate(model, EXACT):
            assert error(forward(model, inputs(variant) | extra), stock) < 2e-6


def test_autocast(kernels):
    model, given = transformer("flux"), inputs("flux", batch=1)
    stock = forward(model, given)
    with fovea.accelerate(model, EXACT), torch.autocast("cpu"):
        assert error(forward(model, given), stock) < 0.02
    assert kinds(kernels) == {"exact": 2}


@pytest.mark.parametrize("variant", ["wan", "wan-ti2v", "flux", "flux2", "ltx2", "ltx2.3"])
def test_phase_follows_the_largest_timestep(variant, kernels):
    model = transformer(variant)
    handle = fovea.accelerate(
        model, Config(sparse=Sol(), disabled_until_timestep=0.5, kernel="fovea")
    )
    for timestep, is_sparse in ((0.9, False), (0.499, True), (0.5, False)):
        forward(model, inputs(variant, timestep, batch=1))
        assert ("sol" in kinds(kernels)) == is_sparse
        assert handle.phase(timestep) == ("late" if is_sparse else "early")
    with handle.at_timestep(0.1):
        forward(model, inputs(variant, 0.9, batch=1))
    assert "sol" in kinds(kernels)
    with pytest.raises(ValueError, match="timestep holds nan"):
        forward(model, inputs(variant, torch.nan))
    with pytest.raises(RuntimeError, match="not its forward method"):
        model.forward(**inputs(variant, batch=1))


@pytest.mark.parametrize("variant", FAMILIES)
def test_sol_gets_the_grid_and_the_text(variant, monkeypatch):
    model, given = transformer(variant), inputs(variant, batch=1)
    dense = forward(model, given)
    with fovea.accelerate(model, Config(sparse=Sol(token_order="hilbert"), kernel="fovea")):
        out = forward(model, given)
    grid, sink = ((1, 24, 11), (0, models.TEXT)) if "flux" in variant else (models.GRID, None)
    sparse = Sol(token_order="hilbert", sink=sink)
    replace_dispatch(monkeypatch, model, lambda *x: fovea.attention(*x, sparse=sparse, grid=grid))
    assert error(out, forward(model, given)) < 2e-6 < 1e-3 < error(out, dense)


def test_sol_says_when_it_cannot_run(kernels):
    model = transformer("ltx2")
    given = inputs("ltx2") | {"video_self_attention_mask": torch.ones(2, 264, 264).tril()}
    with fovea.accelerate(model, Config(sparse=Sol())) as handle:
        with pytest.warns(UserWarning, match="Sol is not used"):
            forward(model, given)
        assert handle.report().rows[0].why.startswith("dense: ")
    fovea.accelerate(model, Config(sparse=Sol(), kernel="fovea"))
    with pytest.raises(ValueError, match="mask"):
        forward(model, given)
    assert "sol" not in kinds(kernels)


def test_report(kernels):
    model = transformer("wan", num_layers=4)
    config = Config(
        "8bit",
        sparse=Sol(),
        dense_layers="0,2",
        disabled_until_timestep=0.6,
        kernel="fovea",
        overrides=[{"roles": "cross", "kernel": "sdpa"}, {"layers": 3, "sparse": SkipSoftmax(9)}],
    )
    handle = fovea.accelerate(model, config)
    assert not handle.report().rows
    for timestep in (0.9, 0.5, 0.1):
        forward(model, inputs("wan", timestep, batch=1))
    rows = handle.report().rows
    assert [(row.role, row.phase, row.layers, row.kernel, row.calls) for row in rows] == [
        ("self", "early", (0, 1, 2, 3), "Sage() on cpu", 4),
        ("cross", "early", (0, 1, 2, 3), "sdpa", 4),
        ("self", "late", (0, 2), "Sage() on cpu", 4),
        ("cross", "late", (0, 1, 2, 3), "sdpa", 8),
        ("self", "late", (1,), "Sol + Sage() on cpu", 2),
        ("self", "late", (3,), "SkipSoftmax + Sage() on cpu", 2),
    ]
    assert kinds(kernels) == {"int8": 8, "sol+int8": 2, "skip+int8": 2}
    assert all(row.ms > 0 for row in rows)
    assert rows[0].density == 1 > rows[4].density >= 13 / 25
    assert re.search(
        r"self +0,2 +late +1x264x264x2x128 .* dense: dense_layers", str(handle.report())
    )


@pytest.mark.parametrize("fastest", ["sdpa", "exact on cpu", "Sage() on cpu"])
def test_runs_the_tuners_choice(fastest, kernels, monkeypatch):
    def trial(candidate, *_):
        return tuning.Trial(candidate, "ok", ms=1 if candidate.name == fastest else 2)

    monkeypatch.setattr(tuning._tune, "run_trial", trial)
    model, given = transformer("flux"), inputs("flux", batch=1)
    # The guard checks each 8-bit layer against exact attention.
    checked = {"int8": 2, "exact": 2}
    expected = {"sdpa": {}, "exact on cpu": {"exact": 2}, "Sage() on cpu": checked}[fastest]
    for why in ("timed here", "by the tuning cache"):
        with fovea.accelerate(model, Config("8bit", max_quant_error=0.2)) as handle:
            forward(model, given)
        (row,) = handle.report()
        assert (row.kernel, row.why, kinds(kernels)) == (fastest, f"fastest, {why}", expected)
    with fovea.accelerate(model, "exact"):
        forward(model, given)
    assert "int8" not in kinds(kernels)


def test_device_without_a_kernel_keeps_pytorch(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no kernel for 7.5")

    monkeypatch.setattr(local, "explain", refuse)
    model, given = transformer("flux"), inputs("flux", batch=1)
    stock = forward(model, given)
    handle = fovea.accelerate(model)
    assert error(forward(model, given), stock) < 2e-6
    (row,) = handle.report()
    assert row.kernel == "sdpa"
    assert "no kernel for 7.5" in row.why


def snapshot(model):
    hooks = len(model._forward_pre_hooks), len(model._forward_hooks)
    return model.attn_processors, list(model.state_dict()), set(vars(model)), hooks


def test_second_config_replaces_the_first(kernels):
    model = transformer("flux")
    before = snapshot(model)
    first, second = fovea.accelerate(model, EXACT), fovea.accelerate(model, EIGHT_BIT)
    first.remove()
    forward(model, inputs("flux", batch=1))
    assert kinds(kernels) == {"int8": 2}
    second.remove()
    second.remove()
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("variant", "settings", "saying"),
    [
        ("wan", {"sparse": "sol", "dense_layers": "0-3"}, "dense_layers has 2-3, but transformer"),
        ("flux", {"overrides": [{"layers": 2, "quant": True}]}, "overrides[0].layers has 2"),
        ("wan", {"overrides": [{"roles": "image"}]}, "overrides[0].roles has image"),
        ("wan", {"overrides": [{"transformer": "transformer_2"}]}, "overrides[0].transformer is"),
        ("flux", {"sparse": "vsa"}, "must have been trained with"),
        ("wan", {"sparse": {"algorithm": "skip_softmax", "target_sparsity": 0.5}}, "no skip-soft"),
    ],
)
def test_config_that_does_not_fit_changes_nothing(variant, settings, saying):
    model = transformer(variant)
    before = snapshot(model)
    with pytest.raises(ValueError, match=re.escape(saying)):
        fovea.accelerate(model, settings)
    assert snapshot(model) == before


def test_refused_targets():
    with pytest.raises(TypeError, match="pipeline_or_transformer must be"):
        fovea.accelerate("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    with pytest.raises(NotImplementedError, match="has no attention"):
        fovea.accelerate(torch.nn.Linear(1, 1))
    model = transformer("flux")
    fovea.accelerate(model)
    split = diffusers.ContextParallelConfig(ulysses_degree=2)
    model._parallel_config = diffusers.ParallelConfig(context_parallel_config=split)
    for attempt in (lambda: fovea.accelerate(model), lambda: forward(model, inputs("flux"))):
        with pytest.raises(NotImplementedError, match="context parallelism"):
            attempt()


def test_processor_that_a_loader_makes_anew_says_what_to_do():
    for model in (transformer("flux"), models.other("pixart")[0]):
        fovea.accelerate(model)
        attn = next(module for module in model.modules() if hasattr(module, "processor"))
        with pytest.raises(RuntimeError, match="remove first"):
            type(attn.processor)()


def test_rope_that_pairs_channels_of_two_heads_is_the_models_own(kernels):
    model = transformer("ltx2", audio_num_attention_heads=4, audio_cross_attention_dim=256)
    stock = forward(model, inputs("ltx2", batch=1))
    with fovea.accelerate(model, EXACT):
        assert error(forward(model, inputs("ltx2", batch=1)), stock) < 2e-6
    assert kinds(kernels) == {"exact": 6}


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("FastWan2.1-T2V-1.3B-Diffusers")
    names = ("to_gate_compress", "to_gate_fine")
    return folder, models.save_with_gates(models.pipeline("wan"), folder, names)


@pytest.mark.parametrize("source", ["pipeline", "subfolder", "offloaded"])
def test_vsa_gates_are_loaded(gated, source, kernels, monkeypatch):
    folder, weights = gated
    if source == "subfolder":
        model = diffusers.WanTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    else:
        model = models.load(folder).transformer
    if source == "offloaded":
        pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    before, given = snapshot(model), inputs("wan", batch=1)
    with fovea.accelerate(model, Config("fast", quant=None, kernel="fovea")):
        out = forward(model, given)
    assert kinds(kernels) == {"vsa": 2, "exact": 2}
    assert snapshot(model) == before

    seen = []
    for block in model.blocks:
        block.attn1.register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    def attend(q, k, v):
        names = (f"blocks.{len(seen) - 1}.to_gate_{kind}" for kind in ("compress", "fine"))
        gates = (linear(seen[-1], weights[f"{n}.weight"], weights[f"{n}.bias"]) for n in names)
        coarse, fine = (gate.view_as(q) for gate in gates)
        return fovea.attention(
            q, k, v, sparse=Vsa(0.8), grid=models.GRID, gate=coarse, fine_gate=fine
        )

    replace_dispatch(monkeypatch, model, attend)
    assert error(out, forward(model, given)) < 2e-6


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_second_transformer_gets_its_own_gates(is_offloaded, tmp_path):
    for seed, name in enumerate(("transformer", "transformer_2")):
        saved = transformer("wan", seed)
        for block in saved.blocks:
            block.to_gate_compress = torch.nn.Linear(256, 256)
        saved.save_pretrained(tmp_path / name)
    model = type(saved).from_pretrained(tmp_path, subfolder="transformer_2")
    if is_offloaded:
        pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    fovea.accelerate(model, Config(sparse=Vsa(0.8)))
    loaded, own = model.blocks[0].attn1.to_gate_compress, saved.blocks[0].to_gate_compress
    assert torch.equal(loaded.weight, own.weight)


@pytest.mark.parametrize(
    ("heads", "layers", "sparsity"), [(12, 30, 0.8), (24, 30, 0.8), (40, 40, 0.9), (2, 2, None)]
)
def test_fast_runs_vsa_at_the_checkpoints_own_sparsity(heads, layers, sparsity, tmp_path):
    sizes = {"num_attention_heads": heads, "attention_head_dim": 6, "num_layers": layers}
    saved = transformer("wan", **sizes)
    for block in saved.blocks:
        block.to_gate_compress = torch.nn.Linear(6 * heads, 6 * heads)
    saved.save_pretrained(tmp_path / "model")
    model = type(saved).from_pretrained(tmp_path / "model")
    config = Config("fast", quant=None)
    if sparsity is None:
        with pytest.raises(ValueError, match="give the sparsity that it was trained with"):
            fovea.accelerate(model, config)
        sparsity, config = 0.5, Config(sparse=Vsa(0.5))
    handle = fovea.accelerate(model, config)
    forward(model, inputs("wan", grid=(4, 8, 20), batch=1))
    row = handle.report().rows[0]
    assert (row.kernel, row.why) == ("Vsa + exact on cpu", f"sparsity {sparsity}")
    assert row.density == pytest.approx(1 - sparsity)


def test_vsa_without_gates_warns(gated, kernels):
    model = transformer("wan", 1)
    with pytest.warns(UserWarning, match="no VSA gates were found for transformer"):
        fovea.accelerate(model, Config(sparse=Vsa(), kernel="fovea"))
    forward(model, inputs("wan", batch=1))
    assert kinds(kernels)["vsa"] == 2
    model.register_to_config(_name_or_path=str(gated[0]))
    with pytest.warns(UserWarning, match="the model has other weights"):
        fovea.accelerate(model, "fast")
    assert not hasattr(model.blocks[0].attn1, "to_gate_compress")


def test_incomplete_gates_are_refused(gated, tmp_path):
    shutil.copytree(gated[0] / "transformer", tmp_path / "copy")
    model = diffusers.WanTransformer3DModel.from_pretrained(gated[0] / "transformer")
    model.register_to_config(_name_or_path=str(tmp_path / "copy"))
    for path in (tmp_path / "copy").glob("*.safetensors"):
        tensors = {key: x.clone() for key, x in load_file(path).items()}
        tensors.pop("blocks.1.to_gate_compress.bias", None)
        save_file(tensors, path)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"no blocks\.1\.to_gate_compress\.bias"):
        fovea.accelerate(model, Config(sparse=Vsa(0.8)))
    assert snapshot(model) == before


def test_calibration_comes_from_the_saved_config(tmp_path, kernels):
    model = transformer("wan")
    formula = {"formula": "a * target_sparsity", "coefficients": {"a": 100}}
    section = {"threshold_scale_factor": formula, "target_sparsity": 0.5, "ignore": ["blocks.0.*"]}
    model.register_to_config(sparse_attention_config=section)
    model.save_pretrained(tmp_path / "model")
    model = type(model).from_pretrained(tmp_path / "model")
    fovea.accelerate(model, Config(sparse="skip_softmax", kernel="fovea"))
    forward(model, inputs("wan", batch=1))
    assert kinds(kernels) == {"skip": 1, "exact": 3}


@pytest.mark.parametrize("name", models.OTHERS)
def test_other_models(name, kernels):
    model, given = models.other(name)
    bystander, stock, before = transformer("flux"), forward(model, given), snapshot(model)
    with fovea.accelerate(model, EXACT) as handle:
        assert error(forward(model, given), stock) < 2e-6
        forward(bystander, inputs("flux", batch=1))
    assert kinds(kernels) == {"exact": 4}
    assert {(row.role, row.layers) for row in handle.report()} == {
        ("self", (0, 1)),
        ("cross", (0, 1)),
    }
    with fovea.accelerate(model, Config("fast", kernel="fovea")) as handle:
        assert cosine(forward(model, given), stock.double()) > 0.999
    assert f"dense: fovea has no adapter for a {type(model).__name__}" in str(handle.report())
    assert kinds(kernels) == {"int8": 2, "exact": 2}
    assert snapshot(model) == before
    with pytest.raises(NotImplementedError, match=f"sparse is set.*{type(model).__name__}"):
        fovea.accelerate(model, Config(sparse=Sol()))


def test_unknown_processor_keeps_its_own_arithmetic(kernels):
    model, given = transformer("wan"), inputs("wan", batch=1)

    class Halved(type(model.blocks[0].attn1.processor)):
        def __call__(self, *args):
            return super().__call__(*args) / 2

    model.set_attn_processor(Halved())
    stock = forward(model, given)
    handle = fovea.accelerate(model, Config(sparse=Sol(), quant=Sage(), kernel="fovea"))
    assert error(forward(model, given), stock) < 1e-3
    assert kinds(kernels) == {"int8": 2, "exact": 2}
    assert "layout of the tokens is unknown" in handle.report().rows[0].why
