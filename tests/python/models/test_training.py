"""Training an accelerated model. Its gradients are compared with the stock model's."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fovea
from fovea import Clustered, Config, Sol, Vsa
from fovea._backward import why_no_kernel
from fovea.integrations import add_gates
from fovea.integrations._runtime import choice, training

from ..support import minimax_h3, models, sparse_reference
from ..support.models import (  # noqa: F401
    VARIANTS,
    forward,
    inputs,
    kernels_fixture,
    kinds,
    slow,
    transformer,
)
from ..support.modes import error
from ..support.training import (  # noqa: F401
    backwards_fixture,
    collect,
    gradients,
    loss_of,
    use_checkpoints,
)

EXACT, EIGHT_BIT = Config(kernel="fovea"), Config("8bit", kernel="fovea")
#: Two grids with as many tokens, which VSA cuts differently.
WIDE, TALL = (3, 7, 11), (3, 11, 7)
TIMES = choice.times

pytestmark = [pytest.mark.usefixtures("kernels", "backwards"), models.UNCHANGED_IS_FINE]


def trainable(name, **changes):
    if name in models.OTHERS:
        model, given = models.other(name)
    elif name == "h3":
        model, given = minimax_h3.transformer(1), minimax_h3.inputs() | {"return_dict": False}
    else:
        model, given = transformer(name, **changes), inputs(name, grid=WIDE, batch=1)
    return model.requires_grad_(), given


def gated(**changes):
    model, given = trainable("wan", **changes)
    generator = torch.Generator().manual_seed(0)
    for x in add_gates(model, Vsa(0.6)):
        torch.nn.init.normal_(x, std=0.05, generator=generator)
    return model, given


def rows_of(handle, role="self"):
    return [(row.kernel, row.why) for row in handle.report() if row.role == role]


@pytest.mark.oldest
@pytest.mark.parametrize(
    "name",
    [
        *(name if name in ("wan", "flux", "ltx2.3") else slow(name) for name in VARIANTS),
        *models.OTHERS,
        "h3",
    ],
)
def test_every_weight_gets_stocks_gradient(name, backwards):
    model, given = trainable(name)
    loss_of(model, given).backward()
    expected = {key: x.grad for key, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    handle = fovea.accelerate(model, EXACT)
    loss_of(model, given).backward()
    largest = max(x.norm() for x in expected.values())
    for key, x in model.named_parameters():
        assert (x.grad is not None) == (key in expected)
        if key in expected:  # A bias of the keys has a gradient of zero, but for rounding.
            assert (x.grad - expected[key]).norm() < 1e-4 * expected[key].norm() + 1e-7 * largest
    rows = list(handle.report())
    assert {row.phase for row in rows} == {"training"}
    assert len(backwards) == sum(row.calls for row in rows if row.kernel == "exact on cpu") > 0


@pytest.mark.parametrize("config", [EXACT, EIGHT_BIT], ids=["exact", "8bit"])
@pytest.mark.parametrize("checkpoints", [None, "plain"])
def test_under_autocast(device, config, checkpoints, backwards):
    if refusal := why_no_kernel(device, torch.bfloat16, 128):
        pytest.skip(refusal)
    model = models.soften(transformer("wan", num_layers=1)).to(device).requires_grad_()
    given = inputs("wan", grid=WIDE, batch=1, device=device)
    expected = gradients(use_checkpoints(model, checkpoints), given)
    fovea.accelerate(model, config)
    with torch.autocast(device.type, torch.bfloat16):
        loss = loss_of(model, given)
    loss.backward()
    assert error(collect(model), expected) < 0.02
    assert len(backwards) == 2


def test_vsa_and_its_gates_against_autograd_in_float64(monkeypatch):
    model, given = gated(num_layers=1)
    with fovea.accelerate(model, "fast") as handle:
        ours = gradients(model, given)
    assert rows_of(handle) == [
        ("Vsa + exact on cpu", "not 8-bit: the guard cannot check gradients; sparsity 0.6")
    ]
    attn, seen = model.blocks[0].attn1, []
    attn.register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    def attend(q, k, v):
        routes = fovea.route(q.detach(), k.detach(), Vsa(0.6), grid=WIDE)
        blocks = sparse_reference.tiles(WIDE, q.device)
        members = torch.nn.functional.one_hot(blocks).double()
        q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        fine = sdpa(q, k, v, routes[:, :, blocks][..., blocks])
        coarse = members @ sdpa(*((members / members.sum(0)).T @ x for x in (q, k, v)))
        gate = attn.to_gate_compress(seen[0]).unflatten(-1, (2, 128))
        return (fine.transpose(1, 2) + gate * coarse.transpose(1, 2)).float()

    models.replace_dispatch(monkeypatch, model, attend)
    loss_of(model, given).backward()
    assert attn.to_gate_compress.weight.grad.any()
    assert error(ours, collect(model)) < 1e-4


@pytest.mark.parametrize(
    ("sparse", "why"),
    [
        (Sol(), "dense: Sol has no backward pass"),
        (Clustered(0.2), "dense: Clustered has no backward pass"),
        (models.band, "dense: a router is not called for gradients"),
    ],
)
def test_what_has_no_gradient_or_needs_the_guard_is_dense_and_exact(sparse, why):
    model, given = trainable("wan", num_layers=1)
    expected = gradients(model, given)
    handle = fovea.accelerate(model, Config("8bit", sparse=sparse, dense_steps=0.5))
    assert error(gradients(model, given), expected) < 1e-5
    ((kernel, reason),) = rows_of(handle)
    assert kernel == "exact on cpu"
    assert reason.startswith(f"{why}; not 8-bit")


@pytest.mark.parametrize(("ms", "kernel"), [([1, 2], "exact on cpu"), ([2, 1], "sdpa")])
def test_the_faster_kernel_trains_and_is_timed_once(monkeypatch, ms, kernel, backwards):
    races = []
    monkeypatch.setattr(choice, "times", lambda *race: races.append(TIMES(*race)) or ms)
    model, given = trainable("wan")
    # The race must leave alone the checkpoint that it runs in, and the random numbers.
    expected = gradients(use_checkpoints(model, "plain"), given)
    handle, seed = fovea.accelerate(model, "exact"), torch.get_rng_state()
    assert error(gradients(model, given), expected) < 1e-5
    assert torch.equal(torch.get_rng_state(), seed)
    assert rows_of(handle) == [(kernel, "fastest forward and backward, timed here")]
    assert len(races) == 2
    backwards.clear()
    gradients(model, inputs("wan", grid=(3, 8, 9), batch=1))
    assert (len(races), len(backwards)) == (2, 0 if kernel == "sdpa" else 4)


@pytest.mark.parametrize("cause", ["mask", "head size", "float64", "device"])
def test_call_with_no_backward_kernel_goes_to_pytorch(cause, monkeypatch, backwards):
    if cause == "device":
        monkeypatch.setattr(training, "why_no_backward", lambda call: "this device has none")
    model, size = models.Calls(), 256 if cause == "head size" else 64
    qkv = torch.randn(3, 1, 70, 2, size, dtype=torch.float64 if cause == "float64" else None)
    options = {"attn_mask": torch.randn(70, 70)} if cause == "mask" else {}

    def gradient():
        return torch.autograd.grad(model(qkv.requires_grad_().unbind(), **options)[0].sum(), qkv)[0]

    expected, handle = gradient(), fovea.accelerate(model, EIGHT_BIT)
    assert torch.equal(gradient(), expected)
    ((kernel, why),) = rows_of(handle)
    assert (kernel, cause in why, backwards) == ("sdpa", True, [])


def test_vsa_with_no_backward_kernel_warns(monkeypatch):
    monkeypatch.setattr(training, "why_no_backward", lambda call: "this device has none")
    model, given = gated(num_layers=1)
    expected, handle = gradients(model, given), fovea.accelerate(model, "fast")
    with pytest.warns(UserWarning, match="Vsa is not used for gradients: this device has none"):
        assert error(gradients(model, given), expected) < 1e-5
    assert rows_of(handle)[0][0] == "sdpa"


@pytest.mark.gpu
def test_many_short_sequences_are_not_raced(device):
    q = torch.empty(512, 16, 2, 64, dtype=torch.bfloat16, device=device)
    is_ours, why = training._race(training.Problem(q, q, q, None, None, False))
    assert (is_ours, "many short sequences" in why) == (False, True)


def test_backward_hook_of_a_norm_is_called():
    (model, given), called = trainable("wan"), []
    model.blocks[0].attn1.norm_q.register_full_backward_hook(lambda *_: called.append(True))
    with fovea.accelerate(model, EXACT):
        loss_of(model, given).backward()
    assert called == [True]


def test_backend_of_the_users_choice_is_kept():
    model, given = trainable("wan", num_layers=1)
    for attn in (model.blocks[0].attn1, model.blocks[0].attn2):
        attn.set_attention_backend("_native_math")
    expected, handle = gradients(model, given), fovea.accelerate(model)
    assert torch.equal(gradients(model, given), expected)
    assert {row.kernel for row in handle.report()} == {"_native_math"}


def test_second_derivatives_under_the_math_kernel():
    model, given = trainable("wan", num_layers=1)
    latents = given["hidden_states"].requires_grad_()

    def penalty():
        with sdpa_kernel(SDPBackend.MATH):
            (first,) = torch.autograd.grad(loss_of(model, given), latents, create_graph=True)
        first.square().sum().backward()
        return collect(model)

    expected, handle = penalty(), fovea.accelerate(model)
    assert torch.equal(penalty(), expected)
    assert "second derivatives" in rows_of(handle)[0][1]


@pytest.mark.oldest
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("checkpoints", "compiled"),
    [("plain", False), ("reentrant", False), ("plain", True), slow("reentrant", True)],
)
def test_checkpoints_run_what_the_forward_ran_whatever_comes_between(checkpoints, compiled):
    model, wide = gated(num_layers=1)
    tall = inputs("wan", 0.9, TALL, batch=1)
    early = {"roles": ["self"], "phase": "early", "quant": None}
    fovea.accelerate(model, Config("fast", kernel="fovea", dense_steps=0.5, overrides=[early]))

    def both():
        loss = loss_of(model, wide) + loss_of(model, tall)
        forward(model, tall)
        loss.backward()
        return collect(model)

    expected = both()
    if compiled:
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
    use_checkpoints(model, checkpoints)
    assert error(both(), expected) < 1e-6


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("checkpoints", "compiled"), [("plain", False), ("reentrant", False), slow("plain", True)]
)
def test_loss_on_a_blocks_features(checkpoints, compiled):
    """As a discriminator's is. Its backward pass does not come through the model's output."""
    (model, wide), features = gated(num_layers=1), []
    fovea.accelerate(model, "fast")
    model.norm_out.register_forward_pre_hook(lambda _, args: features.append(args[0]))

    def gradient():
        features.clear()
        model(**wide)
        forward(model, inputs("wan", grid=TALL, batch=1))
        features[0].square().mean().backward()
        return collect(model)

    expected = gradient()
    use_checkpoints(model, checkpoints)
    assert error(gradient(), expected) < 1e-6
    if compiled:
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
        with pytest.raises(RuntimeError, match="did not come through its output"):
            gradient()


def test_vsa_needs_the_model_to_be_called():
    model, given = gated(num_layers=1)
    fovea.accelerate(model, "fast")
    with pytest.raises(RuntimeError, match="not its forward method"):
        model.forward(**given)


def test_inference_afterwards_is_as_it_was(kernels):
    model, given = trainable("wan", num_layers=1)
    fovea.accelerate(model, Config("8bit", sparse=Sol(), kernel="fovea"))
    before = forward(model, given)
    gradients(model, given)
    kernels.clear()
    assert torch.equal(forward(model, given), before)
    assert kinds(kernels) == {"sol+int8": 1, "exact": 1}


@pytest.mark.oldest
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("name", "how", "checkpoints", "backend"),
    [
        ("vsa", "whole", "plain", "aot_eager"),
        slow("ltx-video", "blocks", "plain", "aot_eager"),
        slow("vsa", "blocks", "plain", "aot_eager"),
        slow("vsa", "blocks", "reentrant", "aot_eager"),
        slow("flux", "whole", None, "aot_eager"),
        slow("pixart", "whole", None, "aot_eager"),
        slow("vsa", "blocks", "plain", "inductor"),
    ],
)
def test_compiled(name, how, checkpoints, backend, backwards):
    model, given = gated(num_layers=1) if name == "vsa" else trainable(name)
    with fovea.accelerate(use_checkpoints(model, checkpoints), "fast") as eager:
        expected = gradients(model, given)
    ran, handle = backwards.copy(), fovea.accelerate(model, "fast")
    compile = model.compile if how == "whole" else model.compile_repeated_blocks
    compile(fullgraph=True, backend=backend)
    backwards.clear()
    assert error(gradients(model, given), expected) < 1e-5
    assert sorted(backwards) == sorted(ran) != []
    assert set(handle.report()) == set(eager.report())


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.exhaustive
def test_one_graph_serves_many_grids():
    (model, _), graphs = gated(num_layers=2), []
    fovea.accelerate(model, "fast")
    given = [inputs("wan", grid=grid, batch=1) for grid in (WIDE, TALL, (4, 6, 9), (5, 5, 8))]
    expected = [gradients(model, each) for each in given]
    model.compile_repeated_blocks(
        fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for each, wanted in zip(given, expected, strict=True):
        assert error(gradients(model, each), wanted) < 1e-5
    assert len(graphs) <= 2
