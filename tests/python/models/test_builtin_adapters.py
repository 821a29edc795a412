"""The built-in adapters, against what their models really do with their arguments."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fovea
from fovea import Clustered, Config, Sol
from fovea.integrations import Adapter, TokenLayout, _registry, register
from fovea.integrations._runtime.site import Site

from ..support import adapted, reference
from ..support.adapted import CASES, arguments, forward
from ..support.models import (  # noqa: F401
    UNCHANGED_IS_FINE,
    diffusers,
    kernels_fixture,
    kinds,
    registry_fixture,
    slow,
)
from ..support.modes import error

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.filterwarnings("ignore:In CPU autocast"),
    pytest.mark.filterwarnings("error:.* is not used"),
    UNCHANGED_IS_FINE,
]

SPARSE = Config(sparse=Clustered(0.3), kernel="fovea")
#: Refiners and attention to a prompt have fewer queries or fewer keys.
MAIN = 500


def sample(*quick, among=CASES):
    return pytest.mark.parametrize("name", [x if x in quick else slow(x) for x in among])


class Values(TorchFunctionMode):
    """The V of each of PyTorch's attention calls, as [B,S,H*D], with the keys that it shows."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            q, _, v = args or (kwargs[name] for name in ("query", "key", "value"))
            if min(q.shape[2], v.shape[2]) > MAIN // 4:
                self.calls.append(v.transpose(1, 2).flatten(2))
        return func(*args, **kwargs)


def traced(name):
    """Which keys of the stock model's first layer are not being generated, in some batch item."""
    model, first = adapted.model(name), []
    for key, module in model.named_modules():
        # Z-Image's refiner would mix the images' tokens before the first layer sees them.
        if key.startswith("noise_refiner") and key.endswith("attention"):
            module.forward = lambda x, **_: x
    for noise in (0, 1):
        with Values() as values:
            forward(model, arguments(name, noise=noise))
        # VACE's control branch, whose first V this is, starts from the video's tokens too.
        first.append(next(v for v in values.calls if v.shape[1] > MAIN))
    return (first[0] == first[1]).all(2).any(0)


def ranges_of(flags):
    places = flags.nonzero()[:, 0].tolist()
    starts = [each for each in places if each - 1 not in places]
    return tuple(zip(starts, [each + 1 for each in places if each + 1 not in places], strict=True))


@pytest.fixture
def attended(monkeypatch):
    """The layer, Q, K, V, mask and result of each main self-attention under fovea."""
    calls, attend = [], Site.__call__

    def spy(site, q, k, v, mask=None, *rest):
        out = attend(site, q, k, v, mask, *rest)
        if site.place.role == "self" and q.shape[1] > MAIN:
            calls.append((site.place.layer, q, k, v, mask, out.clone()))
        return out

    monkeypatch.setattr(Site, "__call__", spy)
    return calls


@sample("animate", "hunyuan-i2v", "hunyuan15", "skyreels")
def test_exact_matches_stock(name, device):
    model, given = adapted.model(name, device), arguments(name, device=device)
    stock = forward(model, given)
    with fovea.accelerate(model, Config("exact", kernel="fovea")) as handle:
        assert error(forward(model, given), stock) < (3e-6 if device.type == "cpu" else 0.02)
    assert all(row.kernel.startswith("exact on") for row in handle.report())
    assert torch.equal(forward(model, given), stock)


@sample(
    "vace",
    "framepack",
    "hunyuan15",
    "cogvideox",
    "mochi",
    "cosmos2",
    "qwen-edit",
    "cosmos3",
    "qwen21",
    "z-omni",
    "krea2",
)
def test_all_that_is_not_generated_stays_exact(name, attended):
    model, given = adapted.model(name), traced(name)
    fovea.accelerate(model, SPARSE)
    forward(model, arguments(name))
    layers = [layer for layer, *_ in attended]
    assert (layers.count(0), layers.count(1)) == CASES[name].calls
    assert len(layers) == sum(CASES[name].calls)
    for _, q, k, v, mask, out in attended:
        # Mochi's calls differ in how much text they end with.
        exact = given[: k.shape[1]]
        sparse = Clustered(0.3, ranges_of(exact))
        dense, rows = reference.attention(q, k, v, mask=mask)[0], exact[-q.shape[1] :]
        expected = fovea.attention(q, k, v, mask=mask, sparse=sparse)
        assert torch.equal(out[:, ~rows], expected[:, ~rows])
        assert error(out[:, ~rows], dense[:, ~rows]) > 1e-3
        shown = torch.ones(len(k), 1, dtype=torch.bool) if mask is None else mask[:, 0, 0]
        if (kept := rows & shown[:, -q.shape[1] :].expand(len(k), -1)).any():
            assert error(out[kept], dense[kept]) < 1e-5


# A router takes as many queries as keys, and these two have a prefix that makes none.
@sample(
    "cogvideox15", "krea2", "z-image", among=[x for x in CASES if x not in ("qwen21", "cosmos3")]
)
def test_grid_is_the_pictures(name):
    model, layouts = adapted.model(name), []
    fovea.accelerate(model, Config(sparse=lambda q, k, context: layouts.append(context.layout)))
    forward(model, arguments(name))
    assert {layout.grid for layout in layouts} == {CASES[name].grid}


@sample("hunyuan15", "krea2", among=[name for name, case in CASES.items() if case.padded])
@pytest.mark.parametrize("quant", [False, slow(True)])
def test_padding_never_leaks(name, quant, device):
    model, given = adapted.model(name, device), arguments(name, device=device)
    handle = fovea.accelerate(model, Config(quant=quant, sparse=Clustered(0.3), kernel="fovea"))
    expected = forward(model, given)
    for argument, mask in CASES[name].padded.items():
        hidden = given[argument][given[mask] == 0]
        given[argument][given[mask] == 0] = 30 * hidden.flip(-1) + 5
    # Qwen-Image 2.1's text attends apart, where padded queries share 8-bit scales with the rest.
    # On a GPU a warp's queries round their weights together, the padded ones among them.
    rounding = 0.01 if device.type == "cuda" or (quant and name == "qwen21") else 0
    assert error(forward(model, given), expected) <= rounding
    assert any(row.kernel.startswith("Clustered") and row.density < 1 for row in handle.report())


@pytest.mark.parametrize("name", CASES)
def test_timestep_runs_from_one_to_zero(name):
    adapter = _registry.adapter_for(adapted.built(name), "transformer")
    for timestep in (0.9, 0.25):
        assert adapter.timestep(arguments(name, timestep)) == pytest.approx(timestep, abs=1e-5)


def test_timesteps_of_the_real_schedulers():
    """Mochi's rise, and Cosmos 1's are logarithms."""
    mochi = diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)
    mochi.set_timesteps(sigmas=[1.0, 0.7, 0.2])
    cosmos = diffusers.EDMEulerScheduler()
    cosmos.set_timesteps(5)
    noise = {"mochi": [1.0, 0.7, 0.2], "cosmos1": (1 - 1 / (1 + cosmos.sigmas[:-1])).tolist()}
    for name, scheduler in (("mochi", mochi), ("cosmos1", cosmos)):
        adapter = _registry.adapter_for(adapted.built(name), "transformer")
        read = [adapter.timestep({"timestep": each}) for each in scheduler.timesteps]
        assert read == pytest.approx(noise[name], abs=1e-5)


@sample(
    "hunyuan",
    "z-image",
    among=["hunyuan", "hunyuan15", "framepack", "z-image", "z-omni", "krea2", "mochi"],
)
def test_refiners_are_no_layers_and_stay_exact(name):
    model = adapted.model(name)
    handle = fovea.accelerate(model, Config(quant=True, sparse=Clustered(0.3), kernel="fovea"))
    forward(model, arguments(name))
    rows = handle.report().rows
    assert {(row.role, row.kernel, row.layers) for row in rows} == {
        ("refiner", "exact on cpu", ()),
        ("self", "Clustered + Sage() on cpu", (0, 1)),
    }


@pytest.mark.parametrize("name", ["vace", "animate", "skyreels", "hunyuan", slow("hunyuan15")])
def test_norms_are_fused(name):
    """A norm that is fused is never called, and one with a hook is."""
    model, given = adapted.model(name), arguments(name)
    stock, called = forward(model, given), []
    fovea.accelerate(model, "exact")
    with pytest.MonkeyPatch.context() as patch:
        for kind in (torch.nn.RMSNorm, diffusers.models.normalization.RMSNorm):
            spy = lambda norm, x, call=kind.forward: (called.append(norm), call(norm, x))[1]  # noqa: E731
            patch.setattr(kind, "forward", spy)
        forward(model, given)
    norms = {x for key, x in model.named_modules() if key.endswith("norm_q") and "face" not in key}
    assert norms
    assert norms.isdisjoint(called)
    for norm in norms:
        norm.register_forward_hook(lambda norm, *_: called.append(norm))
    assert error(forward(model, given), stock) < 3e-6
    assert norms <= set(called)


def test_qwen_image_21_is_sparse_with_its_prefix_cached():
    model, given = adapted.model("qwen21"), arguments("qwen21")
    cache = diffusers.models.transformers.transformer_qwenimage21.QwenImage21KVCache(2)
    handle = fovea.accelerate(model, SPARSE)
    with torch.no_grad():
        whole, cached = (
            model(**given, kv_cache=cache, kv_cache_mode=mode).sample
            for mode in ("extract", "cached")
        )
    assert error(cached, whole[:, -cached.shape[1] :]) < 1e-5
    sparse = [row for row in handle.report() if row.kernel.startswith("Clustered")]
    assert [(row.shape[1:3], row.calls) for row in sparse] == [((520, 661), 4)]


@pytest.mark.parametrize("frames_per_block", [1, 3])
def test_skyreels_diffusion_forcing_stays_dense(frames_per_block, kernels):
    model, given = adapted.model("skyreels"), arguments("skyreels")
    model.register_to_config(num_frame_per_block=frames_per_block)
    given["hidden_states"] = given["hidden_states"].reshape(2, 4, 6, 12, 30)
    given |= {"timestep": 100.0 * torch.arange(6).expand(2, -1), "enable_diffusion_forcing": True}
    stock = forward(model, given)
    fovea.accelerate(model, SPARSE)
    assert error(forward(model, given), stock) < 3e-6
    assert kinds(kernels) == {"exact": 4}


@pytest.mark.parametrize("name", ["wan-ti2v", "flux-kontext", slow("hunyuan-i2v")])
def test_conditions_leave_sol_its_grid_and_its_sink(name, attended):
    model, sparse = adapted.model(name), Sol(token_order="hilbert")
    overrides = [{"layers": 1, "sparse": Clustered(0.3)}]
    fovea.accelerate(model, Config(sparse=sparse, kernel="fovea", overrides=overrides))
    forward(model, arguments(name))
    (_, q, k, v, mask, out), grid = attended[0], CASES[name].grid
    sink = {"flux-kontext": (0, adapted.WORDS), "hunyuan-i2v": (540, q.shape[1])}.get(name)
    sparse = Sol(sink=sink, token_order="hilbert" if grid else "native")
    assert torch.equal(out, fovea.attention(q, k, v, mask=mask, sparse=sparse, grid=grid))


def test_conditions_in_graph_capture_are_the_warm_ups(attended, monkeypatch):
    model, given = adapted.model("wan-ti2v"), arguments("wan-ti2v")
    fovea.accelerate(model, SPARSE)
    expected = forward(model, given)
    monkeypatch.setattr(fovea._torch, "can_wait", lambda: False)
    monkeypatch.setattr(torch.Tensor, "nonzero", None)
    assert torch.equal(forward(model, given), expected)


def test_one_model_with_and_without_conditions(attended):
    model, given = adapted.model("wan-ti2v"), arguments("wan-ti2v")
    fovea.accelerate(model, SPARSE)
    for timestep, sink in ((given["timestep"], (0, 180)), (given["timestep"].clamp(min=500), None)):
        forward(model, given | {"timestep": timestep})
        _, q, k, v, _, out = attended[-1]
        assert torch.equal(out, fovea.attention(q, k, v, sparse=Clustered(0.3, sink)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"conditions": ((90, 101),)}, "use ranges within the 100 tokens"),
        ({"conditions": (0, 10)}, "a range of conditions"),
        ({"sink": (0, 10), "droppable": 1}, "the tokens end with 0 of the sink's"),
        ({"sink": (90, 100), "droppable": 11}, "the tokens end with 10 of the sink's"),
    ],
)
def test_bad_layouts_are_refused(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TokenLayout(100, **fields)


def test_flux_refuses_a_trained_method():
    with pytest.raises(ValueError, match="no such FLUX; use clustered"):
        fovea.accelerate(adapted.model("flux-kontext"), Config(sparse=fovea.Vsa(0.9)))


@pytest.mark.usefixtures("registry")
def test_an_adapter_of_ones_own_replaces_a_built_in_one(attended):
    @register
    class Own(Adapter):
        models = (diffusers.CogVideoXTransformer3DModel,)

        def layout(self, inputs):
            return TokenLayout(561, (2, 15, 18), sink=(0, 21))

    model = adapted.model("cogvideox")
    fovea.accelerate(model, Config(sparse=Sol(token_order="hilbert"), kernel="fovea"))
    forward(model, arguments("cogvideox"))
    _, q, k, v, _, out = attended[-1]
    sparse = Sol(sink=(0, 21), token_order="hilbert")
    assert torch.equal(out, fovea.attention(q, k, v, sparse=sparse, grid=(2, 15, 18)))
