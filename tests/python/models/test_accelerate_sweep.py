"""Every preset on a tiny instance of each of diffusers' models."""

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode

import fovea
from fovea import Config

from ..support import models, zoo
from ..support.models import diffusers, kernels_fixture, prefer_fixture, slow  # noqa: F401
from ..support.modes import error

#: One for each way in which a model calls attention.
SAMPLE = (
    "AnyFlowFARTransformer3DModel",
    "CosmosTransformer3DModel",
    "HunyuanVideo15Transformer3DModel",
    "Kandinsky5Transformer3DModel NABLA",
    "MochiTransformer3DModel",
    "SanaVideoTransformer3DModel",
    "SanaWMTransformer3DModel",
    "ChromaTransformer2DModel",
    "Krea2Transformer2DModel",
    "UNet2DConditionModel",
)

pytestmark = [
    pytest.mark.usefixtures("prefer"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    models.UNCHANGED_IS_FINE,
]


class Count(TorchFunctionMode):
    """PyTorch's attention calls, and its softmaxes."""

    calls = softmaxes = 0
    #: Between two exact results. SANA-WM attends in bfloat16 whatever its own type is.
    rounding = 2e-5

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.calls += 1
            if (args[0] if args else kwargs["query"]).dtype == torch.bfloat16:
                self.rounding = 0.005
        self.softmaxes += getattr(func, "__name__", "") == "softmax"
        return func(*args, **kwargs or {})


def count_calls(run, monkeypatch):
    count = Count()

    def flex(query, *_, **__):
        count.calls += 1
        return query

    with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"), count:
        patch.setattr(flex_attention, "flex_attention", flex)
        run()
    return count


@pytest.mark.parametrize("name", [name if name in SAMPLE else slow(name) for name in zoo.MODELS])
def test_presets(name, monkeypatch):
    model, run = zoo.build(name)
    count, stock = count_calls(run, monkeypatch), run()
    for preset in ("exact", "8bit", "fast"):
        with fovea.accelerate(model, preset) as handle:
            assert error(run(), stock) < (count.rounding if preset == "exact" else 0.05)
        rows = handle.report().rows
        assert rows
        assert sum(row.calls for row in rows if any(row.shape)) == count.calls
        # A softmax is attention that the model writes out, or NABLA's choice of blocks for flex.
        assert not count.softmaxes or {"flex", "the model's own"} & {row.kernel for row in rows}
        # The tuner prefers fovea here, so only what it cannot take is another's.
        others = (row for row in rows if " on cpu" not in row.kernel)
        assert all(row.kernel in ("flex", "the model's own") for row in others)
    assert torch.equal(run(), stock)


def test_zoo_has_every_video_model():
    classes = {name.split()[0] for name in zoo.MODELS}
    denoisers = ("Transformer3DModel", "UNet3DConditionModel", "MotionModel")
    assert {name for name in dir(diffusers) if name.endswith(denoisers)} <= classes
    assert len(classes) >= 40


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("SD3Transformer2DModel", {("self", 26, 26), ("self", 16, 16)}),
        ("OmniGenTransformer2DModel", {("self", 27, 27)}),
        ("Kandinsky5Transformer3DModel", {("self", 10, 10), ("self", 48, 48), ("cross", 48, 10)}),
        ("QwenImage21Transformer2DModel", {("self", 10, 10), ("self", 48, 58)}),
    ],
)
def test_roles_come_from_the_call(name, roles):
    model, run = zoo.build(name)
    handle = fovea.accelerate(model, Config("8bit", kernel="fovea"))
    run()
    assert {(row.role, *row.shape[1:3]) for row in handle.report()} == roles
    assert all(row.kernel.startswith("Sage") == (row.role == "self") for row in handle.report())


@pytest.mark.parametrize("words", [64, 100])
def test_text_as_long_as_the_picture_is_still_cross(words):
    model, given = models.other("pixart")
    given |= {"encoder_hidden_states": torch.randn(2, words, 16), "encoder_attention_mask": None}
    handle = fovea.accelerate(model)
    models.forward(model, given)
    assert [(row.role, row.calls) for row in handle.report()] == [("self", 2), ("cross", 2)]


@pytest.mark.parametrize(
    "name", ["HunyuanVideo15Transformer3DModel", "Ideogram4Transformer2DModel"]
)
def test_models_own_padding_runs_as_a_key_mask(name):
    model, run = zoo.build(name)
    for module in model.modules():  # Variants, for which no adapter has a replacement.
        if hasattr(module, "processor"):
            module.processor = type("Variant", (type(module.processor),), {})()
    handle = fovea.accelerate(model)
    run()
    assert all("as a key mask" in row.why for row in handle.report())


@pytest.mark.exhaustive
def test_wan_animate_2_is_refused_under_kernel_fovea():
    model, run = zoo.build("WanAnimate2Transformer3DModel")
    fovea.accelerate(model, Config(kernel="fovea"))
    with pytest.raises(NotImplementedError, match="flex attention"):
        run()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", zoo.MODELS)
def test_what_compiled_still_does(name, monkeypatch):
    model, run = zoo.build(name)
    count = count_calls(run, monkeypatch)
    has_blocks = getattr(model, "_repeated_blocks", None)
    (model.compile_repeated_blocks if has_blocks else model.compile)(
        fullgraph=True, backend="eager"
    )
    try:
        stock = run()
    except torch._dynamo.exc.TorchDynamoException:
        pytest.skip("it does not compile without fovea")
    handle = fovea.accelerate(model, "exact")
    assert error(run(), stock) < count.rounding
    assert sum(row.calls for row in handle.report() if any(row.shape)) == count.calls
