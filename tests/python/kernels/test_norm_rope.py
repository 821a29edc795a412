"""QK-norm and RoPE, in each model's form, against complex multiplication in float64."""

import pytest
import torch

import fovea

from ..support.modes import assert_same_bits, fovea_operator_calls


def expected(x, weight=None, eps=1e-6, cos=None, sin=None, pairs="interleaved"):
    y = x.double()
    if weight is not None:
        groups = y.reshape(*x.shape[:2], -1, len(weight))
        groups = groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()
        y = (groups * weight.double()).view(x.shape)
    if cos is None:
        return y
    half = cos.shape[-1]
    places = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    real, imaginary = places if pairs == "interleaved" else (slice(half), slice(half, 2 * half))
    turned = torch.complex(y[..., real], y[..., imaginary]) * (cos.double() + 1j * sin.double())
    y = y.clone()
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


def assert_rounded_once(out, exact):
    half_step = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.double(), exact, rtol=half_step, atol=2e-5)


def tables(random, *shape, dtype=torch.float32):
    angles = random.normal(*shape, std=3, dtype=torch.float32)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def form(model, random, batch, tokens, heads, size):
    """The arguments, with the strides and types that diffusers has them in."""
    weight = random.normal(size if model in ("flux", "h3") else heads * size, mean=1, std=0.3)
    if model == "h3":
        angles = max(size * 3 // 8, 1)
        twice = tables(random, tokens, 1, 2 * angles)
        return {"weight": weight, "pairs": "split"} | {n: t[..., :angles] for n, t in twice.items()}
    if model == "ltx2":
        own = tables(random, batch, heads, tokens, size // 2)
        return {"weight": weight, "pairs": "split"} | {n: t.transpose(1, 2) for n, t in own.items()}
    twice = tables(random, tokens, 1, size, dtype=weight.dtype if model == "wan" else torch.float32)
    return {"weight": weight} | {name: table[..., ::2] for name, table in twice.items()}


@pytest.mark.ragged
@pytest.mark.parametrize("model", ["wan", "flux", "ltx2", "h3"])
@pytest.mark.parametrize(
    ("heads", "size"), [(40, 128), (3, 64), (1, 2), (3, 12), (2, 72), (5, 80), (70, 128), (19, 512)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_model(random, model, heads, size, dtype):
    # Heads and tokens differ in length, so that a norm over the wrong ones shows.
    x = random.normal(2, 7, heads, size, dtype=dtype)
    x *= random.normal(2, 7, heads, 1, dtype=dtype).exp()
    arguments = form(model, random, *x.shape)
    out = fovea.norm_rope(x, **arguments)
    assert (out.dtype, out.is_contiguous()) == (dtype, True)
    assert_rounded_once(out, expected(x, **arguments))


@pytest.mark.ragged
@pytest.mark.parametrize("pairs", ["interleaved", "split"])
@pytest.mark.parametrize(
    ("size", "angles"), [(128, 48), (128, 1), (128, 21), (64, 31), (72, 8), (20, 3), (512, 100)]
)
def test_narrow_tables_turn_the_leading_channels(random, pairs, size, angles):
    x = random.normal(2, 5, 3, size)
    turn = tables(random, 5, 1, angles) | {"pairs": pairs}
    weight = random.normal(size, mean=1, std=0.3)
    assert_rounded_once(fovea.norm_rope(x, weight=weight, **turn), expected(x, weight, **turn))
    x[..., 2 * angles] = torch.inf  # It must not reach a neighbour, as a turn by 0 would let it.
    assert_same_bits(fovea.norm_rope(x, **turn)[..., 2 * angles :], x[..., 2 * angles :])


@pytest.mark.parametrize("kept", [["weight"], ["cos", "sin"], []])
def test_either_step_alone(random, kept):
    x = random.normal(1, 33, 4, 64)
    arguments = {name: form("wan", random, *x.shape)[name] for name in kept}
    assert_rounded_once(fovea.norm_rope(x, eps=0.5, **arguments), expected(x, eps=0.5, **arguments))


@pytest.mark.ragged
@pytest.mark.parametrize("model", ["wan", "flux", "ltx2", "h3"])
def test_views_change_no_bits(random, model):
    x = random.normal(2, 9, 3, 64)
    arguments = form(model, random, *x.shape)
    out = fovea.norm_rope(x, **arguments)
    fused = torch.stack((x, x, x), 2)[:, :, 1]
    odd = torch.cat((x[..., :1], x), -1)[..., 1:]
    spaced = x.repeat_interleave(2, -1)[..., ::2]
    for view in (fused, odd, spaced):
        assert_same_bits(fovea.norm_rope(view, **arguments), out)
        assert_same_bits(fovea.norm_rope(x, out=view.zero_(), **arguments), out)
    for name in ("cos", "sin"):
        arguments[name] = arguments[name].transpose(-3, -2)
    turned = fovea.norm_rope(x.transpose(1, 2), layout="HND", **arguments)
    assert_same_bits(turned.transpose(1, 2), out)


def test_out_joins_two_streams(random):
    text, image = random.normal(2, 5, 2, 128), random.normal(2, 11, 2, 128)
    weight = random.normal(128)
    joined = torch.zeros(2, 16, 2, 128, device=text.device)
    fovea.norm_rope(image, weight=weight, out=joined[:, 5:])
    assert not joined[:, :5].any()
    fovea.norm_rope(text, weight=2 * weight, out=joined[:, :5])
    assert_rounded_once(joined, torch.cat((expected(text, 2 * weight), expected(image, weight)), 1))


@pytest.mark.parametrize(("model", "spoiled"), [("wan", 3 * 64), ("flux", 64)])
def test_zeros_stay_and_nan_keeps_to_its_norm(random, model, spoiled):
    x = torch.zeros_like(random.normal(1, 4, 3, 64))
    x[0, 2, 1, 5] = torch.nan
    out = fovea.norm_rope(x, **form(model, random, *x.shape))
    assert out[0, 2].isnan().sum() == out.count_nonzero() == spoiled


def test_no_tokens(random):
    x = random.normal(2, 0, 3, 64)
    assert fovea.norm_rope(x, **form("wan", random, *x.shape)).shape == x.shape


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles(random):
    x = random.normal(1, 10, 2, 64)
    arguments = form("ltx2", random, *x.shape)

    def call(x):
        return fovea.norm_rope(x, out=torch.empty_like(x), **arguments)

    assert_same_bits(torch.compile(call, fullgraph=True, backend="aot_eager")(x), call(x))
    ((operator, given),) = fovea_operator_calls(call, x)
    torch.library.opcheck(operator, given, test_utils=("test_schema", "test_faketensor"))


X = torch.zeros(2, 5, 3, 32)
TABLE = torch.zeros(5, 1, 16)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": X[0]}, ValueError, "x has shape .* 4 dimensions"),
        ({"x": X[..., :25]}, ValueError, "head size 25; it must be even"),
        ({"weight": torch.ones(64)}, ValueError, r"weight has shape \[64\].*\[32\].*\[96\]"),
        ({"weight": torch.ones(3, 32)}, ValueError, "weight has shape"),
        ({"weight": torch.ones(32).double()}, TypeError, "weight's dtype"),
        ({"cos": TABLE}, ValueError, "sin is missing"),
        ({"cos": TABLE[:, 0], "sin": TABLE}, ValueError, r"cos has shape \[5, 16\]"),
        ({"cos": TABLE, "sin": TABLE[..., :1]}, ValueError, "sin has shape"),
        ({"cos": TABLE, "sin": TABLE[0, 0, 0]}, ValueError, "sin has shape"),
        ({"cos": X, "sin": X}, ValueError, r"cos has shape .* to \[2, 5, 3, 16\]"),
        ({"cos": TABLE[..., :0], "sin": TABLE[..., :0]}, ValueError, "cos has shape"),
        ({"cos": TABLE[..., :8], "sin": TABLE}, ValueError, r"sin has shape .* 3, 8\]"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"pairs": "half"}, ValueError, "pairs is 'half'"),
        ({"out": X}, ValueError, "out overlaps x"),
        ({"out": X[:1].clone()}, ValueError, "out has shape"),
    ],
)
def test_refusals(change, kind, message):
    with pytest.raises(kind, match=message):
        fovea.norm_rope(**{"x": X} | change)
