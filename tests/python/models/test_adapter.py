"""Adapters from outside the package, written with public names alone."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fovea
from fovea import Config, Sol
from fovea.integrations import (
    Adapter,
    AttentionModule,
    Operand,
    Processor,
    Rope,
    Stream,
    TokenLayout,
    register,
)

from ..support import models, sparse_reference
from ..support.models import (  # noqa: F401
    band,
    forward,
    kernels_fixture,
    kinds,
    registry_fixture,
)
from ..support.modes import error

GRID, TEXT = (3, 12, 13), 20
SOL = Config(sparse=Sol(token_order="hilbert"), kernel="fovea")

pytestmark = [pytest.mark.usefixtures("kernels", "registry"), models.UNCHANGED_IS_FINE]


def sdpa(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class Mixer(nn.Module):
    """Neither its name nor its own code says that it attends."""

    def __init__(self):
        super().__init__()
        self.qkv, self.attend = nn.Linear(128, 384), sdpa

    def forward(self, x):
        return x + self.attend(*self.qkv(x).unflatten(-1, (3, 2, 64)).unbind(2)).flatten(2)


class SelfAttention(Mixer):
    pass


class Plain(nn.Module):
    """It owes nothing to diffusers. Its text follows its video."""

    def __init__(self, block=SelfAttention):
        super().__init__()
        self.blocks = nn.Sequential(block(), block())

    def forward(self, video, text, sigma):
        return (self.blocks(torch.cat((video.flatten(1, 3), text), 1)),)


class PlainAdapter(Adapter):
    models = (Plain,)
    timestep_argument, noisiest = "sigma", 1.0

    def layout(self, inputs):
        grid, text = inputs["video"].shape[1:4], inputs["text"].shape[1]
        return TokenLayout(math.prod(grid) + text, grid, (math.prod(grid), math.prod(grid) + text))


def plain(block=SelfAttention, sigma=0.5):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        given = {"video": 2 * torch.randn(1, *GRID, 128), "text": torch.randn(1, TEXT, 128)}
        return Plain(block).requires_grad_(False), given | {"sigma": torch.tensor(sigma)}


def variant(**members):
    return register(type("Variant", (PlainAdapter,), members))


def test_plain_module_is_sparse_where_its_adapter_says(kernels):
    (model, given), sink = plain(), (468, 488)
    stock = forward(model, given)
    with pytest.raises(NotImplementedError, match="none for a Plain"):
        fovea.accelerate(model, SOL)
    assert register(PlainAdapter) is PlainAdapter
    config = Config(
        sparse=SOL.sparse, dense_layers=[0], disabled_until_timestep=0.6, kernel="fovea"
    )
    with fovea.accelerate(model, config):
        assert error(forward(model, given | {"sigma": torch.tensor(0.7)}), stock) < 2e-6
        assert kinds(kernels) == {"exact": 2}
        out = forward(model, given)
        assert kinds(kernels) == {"exact": 1, "sol": 1}
    assert torch.equal(forward(model, given), stock)

    def attend(q, k, v):
        routes = fovea.route(q, k, Sol(sink=sink, token_order="hilbert"), grid=GRID)
        blocks = sparse_reference.sol_blocks(488, q.device, "hilbert", GRID, sink)
        return sparse_reference.sol_attention(q, k, v, routes, blocks)[0].float()

    model.blocks[1].attend = attend
    assert error(out, forward(model, given)) < 2e-6
    assert error(out, stock) > 1e-3


@pytest.mark.oldest
@pytest.mark.usefixtures("fresh_compiler")
def test_plain_module_compiles(kernels):
    model, given = plain()
    register(PlainAdapter)
    fovea.accelerate(model, SOL)
    expected = forward(model, given)
    model.compile(fullgraph=True, backend="eager")
    assert torch.equal(forward(model, given), expected)
    assert kinds(kernels) == {"sol": 4}


def test_plain_module_needs_no_diffusers():
    script = """
import sys, torch, fovea
from fovea.integrations import Adapter, TokenLayout, register
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
@register
class Own(Adapter):
    models = (Model,)
    def layout(self, inputs):
        return TokenLayout(inputs["x"].shape[2])
model = Model()
handle = fovea.accelerate(model, {"sparse": "sol"})
model(torch.randn(1, 1, 300, 64))
print(handle.report().rows[0].kernel, "diffusers" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert said == "Sol + exact on cpu False\n"


def test_it_can_list_its_layers_and_read_its_own_timestep():
    (model, given), seen = plain(Mixer), []
    variant(
        attention_modules=lambda self: [AttentionModule(self.model.blocks[1], 7)],
        timestep=lambda self, inputs: 1 - inputs["sigma"].item() / 2,
    )
    handle = fovea.accelerate(model, Config(sparse=lambda *call: seen.append(call[2])))
    forward(model, given)
    assert [(each.layer, each.timestep) for each in seen] == [(7, 0.75)]
    assert [row.layers for row in handle.report()] == [(7,)]


def test_module_without_roles_is_left_alone_and_uncounted():
    model, given = plain()
    variant(roles=lambda self, name, module: ("self",) if name == "blocks.1" else ())
    handle = fovea.accelerate(model, SOL)
    forward(model, given)
    assert [(row.layers, row.calls) for row in handle.report()] == [((0,), 1)]
    assert type(model.blocks[0]) is SelfAttention


def test_nearest_class_and_then_the_last_registered_wins():
    class Child(Plain):
        pass

    def serving(kind, label):
        variant(models=(kind,), layout=lambda self, inputs: used.append(label))

    used, given = [], plain()[1]
    serving(Child, "child")
    serving(Plain, "first")
    serving(f"{__name__.partition('.')[0]}.Plain", "second")
    for model in (Child(), Plain()):
        with fovea.accelerate(model, SOL) as handle:
            forward(model, given)
    assert used == ["child", "second"]
    assert "the layout of the tokens is unknown" in str(handle.report())


def test_layout_of_another_length_is_not_trusted():
    model, given = plain()
    stock = forward(model, given)
    variant(layout=lambda self, inputs: TokenLayout(468, GRID))
    saying = "layout has 468 tokens, but the call has 488 queries"
    for sparse in (Sol(), band):
        with fovea.accelerate(model, Config(sparse=sparse)) as handle:
            with pytest.warns(UserWarning, match=saying):
                assert error(forward(model, given), stock) < 2e-6
            assert saying in str(handle.report())
    with fovea.accelerate(model, SOL), pytest.raises(ValueError, match=saying):
        forward(model, given)


@pytest.mark.parametrize(
    ("members", "kind", "saying"),
    [
        ({"models": ()}, ValueError, "Variant.models is"),
        ({"models": Plain}, ValueError, "use a tuple"),
        ({"models": ("Plain",)}, ValueError, "names such as"),
        ({"roles": lambda *_: ("slef",)}, ValueError, r"gives blocks\.0 the roles \('slef',\)"),
        ({"roles": lambda *_: "self"}, ValueError, "use a tuple of self, cross"),
        ({"attention_modules": lambda _: [AttentionModule(Mixer(), 0)]}, ValueError, "a Mixer"),
        ({"layout": lambda *_: (488, GRID)}, TypeError, "Variant.layout returned a tuple"),
        ({"layout": lambda *_: TokenLayout(488, GRID)}, ValueError, "488 tokens lie outside"),
        ({"layout": lambda *_: TokenLayout(488, None, (9, 499))}, ValueError, "sink is"),
        ({"layout": lambda *_: TokenLayout(488, (4, 122))}, ValueError, "frames, rows, columns"),
        ({"timestep_argument": "t"}, ValueError, "t is None"),
    ],
)
def test_mistakes_are_named(members, kind, saying):
    model, given = plain()
    with pytest.raises(kind, match=saying):
        variant(**members)
        fovea.accelerate(model, Config(sparse=band))
        forward(model, given)


def test_only_adapter_classes_can_be_registered():
    with pytest.raises(TypeError, match="a subclass of"):
        register(PlainAdapter(plain()[0]))


class LtxVideoProcessor(Processor):
    def __call__(
        self,
        attn,
        hidden_states,
        encoder_hidden_states=None,
        attention_mask=None,
        image_rotary_emb=None,
    ):
        x, size, mask = hidden_states, attn.head_dim, attention_mask
        context = x if encoder_hidden_states is None else encoder_hidden_states
        tables = [t[..., ::2].unflatten(-1, (-1, size // 2)) for t in image_rotary_emb or ()]
        rope = Rope(*tables) if tables else None
        q = Operand([Stream(x, attn.to_q, attn.norm_q)], size, rope)
        k = Operand([Stream(context, attn.to_k, attn.norm_k)], size, rope)
        v = Operand([Stream(context, attn.to_v)], size)
        return attn.to_out[0](self.attend(q, k, v, None if mask is None else mask[:, None]))


def test_full_adapter_fuses_norm_and_rope(kernels):
    @register
    class LtxVideo(Adapter):
        models = ("diffusers.LTXVideoTransformer3DModel",)
        processors = {"diffusers.LTXVideoAttnProcessor": LtxVideoProcessor}  # noqa: RUF012

        def roles(self, name, module):
            return ("self",) if name.endswith("attn1") else ("cross",)

        def layout(self, inputs):
            grid = [inputs[side] for side in ("num_frames", "height", "width")]
            return TokenLayout(math.prod(grid), grid)

    model, given = models.other("ltx-video")
    stock = forward(model, given)
    with fovea.accelerate(model, SOL):
        assert type(model.transformer_blocks[0].attn1.processor) is LtxVideoProcessor
        # Two blocks are each other's neighbours, which SOL keeps.
        assert error(forward(model, given), stock) < 2e-6
    assert kinds(kernels) == {"sol": 2, "exact": 2}
