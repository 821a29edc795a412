"""The gradients of QK-norm and RoPE, against autograd in float64."""

import pytest
import torch

import fovea

from ..support.modes import assert_same_bits, fovea_operator_calls
from .test_norm_rope import expected, form, tables

MODELS = ["wan", "flux", "ltx2", "h3"]


def gradients(function, grad, x, arguments, names=("x", "weight")):
    """Those of the named arguments. A float64 `grad` makes them float64."""
    arguments = arguments | {"x": x}
    for name in names:
        value = arguments[name].detach()
        arguments[name] = (
            value.double() if grad.dtype == torch.float64 else value
        ).requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(function(**arguments), [arguments[n] for n in names], grad)


def assert_right(results, grad, x, arguments, names=("x", "weight")):
    """Each is rounded once, but for fp32's error in sums whose terms cancel."""
    answers = gradients(expected, grad.double(), x, arguments, names)
    for name, result, exact in zip(names, results, answers, strict=True):
        assert result.dtype == (arguments | {"x": x})[name].dtype
        size = max(exact.abs().max().item(), 1) if exact.numel() else 0
        half_step = torch.finfo(result.dtype).eps / 2
        torch.testing.assert_close(result.double(), exact, rtol=half_step, atol=1e-5 * size)


def check(random, x, arguments, names=("x", "weight")):
    grad = random.normal(*x.shape, dtype=x.dtype)
    assert_right(gradients(fovea.norm_rope, grad, x, arguments, names), grad, x, arguments, names)


@pytest.mark.ragged
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("heads", "size"), [(40, 128), (3, 64), (1, 2), (3, 12), (2, 72), (70, 128), (35, 512)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_model(random, model, heads, size, dtype):
    x = random.normal(2, 9, heads, size, dtype=dtype)
    x *= random.normal(2, 9, heads, 1, dtype=dtype).exp()
    check(random, x, form(model, random, *x.shape))


@pytest.mark.ragged
@pytest.mark.parametrize("model", ["wan", "h3"])
def test_more_tokens_than_parts_give_the_same_bits_each_time(random, model):
    x, grad = random.normal(2, 3, 3001, 2, 16)
    arguments = form(model, random, *x.shape)
    arguments["weight"] = arguments["weight"].float()
    first = gradients(fovea.norm_rope, grad, x, arguments)
    assert_right(first, grad, x, arguments)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        second = gradients(fovea.norm_rope, grad, x, arguments)
    finally:
        torch.set_num_threads(threads)
    for one, other in zip(first, second, strict=True):
        assert_same_bits(one, other)


@pytest.mark.parametrize("pairs", ["interleaved", "split"])
@pytest.mark.parametrize(
    "names", [("x",), ("weight",), ("cos",), ("sin",), ("x", "weight", "cos", "sin")]
)
def test_any_inputs_may_want_one(random, names, pairs):
    x = random.normal(2, 5, 3, 64)
    arguments = {"weight": random.normal(64), "eps": 0.5, "pairs": pairs}
    check(random, x, arguments | tables(random, 5, 1, 21), names)


@pytest.mark.parametrize(
    ("kept", "names"),
    [
        (["weight"], ["x", "weight"]),
        (["cos", "sin"], ["x"]),
        (["cos", "sin"], ["sin"]),
        ([], ["x"]),
    ],
)
def test_either_step_alone(random, kept, names):
    x = random.normal(1, 33, 4, 64)
    check(random, x, {name: form("wan", random, *x.shape)[name] for name in kept}, names)


@pytest.mark.ragged
@pytest.mark.parametrize("model", MODELS)
def test_views_change_no_bits(random, model):
    x, grad = random.normal(2, 2, 9, 3, 64)
    arguments = form(model, random, *x.shape)
    plain = gradients(fovea.norm_rope, grad, x, arguments)

    def by_head(x, cos, sin, **rest):
        x, cos, sin = (each.transpose(-3, -2) for each in (x, cos, sin))
        return fovea.norm_rope(x, cos=cos, sin=sin, layout="HND", **rest).transpose(1, 2)

    odd = [torch.cat((each[..., :1], each), -1)[..., 1:] for each in (grad, x)]
    spaced = [each.repeat_interleave(2, -1)[..., ::2] for each in (grad, x)]
    for case in ((fovea.norm_rope, *odd), (fovea.norm_rope, *spaced), (by_head, grad, x)):
        for result, wanted in zip(gradients(*case, arguments), plain, strict=True):
            assert_same_bits(result, wanted)


def test_a_sum_whose_gradient_is_one_number(random):
    x = random.normal(1, 6, 2, 64)
    arguments, ones = form("flux", random, *x.shape), x.new_ones(()).expand(x.shape)
    assert_right(gradients(fovea.norm_rope, ones, x, arguments), ones, x, arguments)


def test_no_tokens_give_the_weight_zeros(random):
    x = random.normal(2, 0, 3, 64)
    x_grad, weight_grad = gradients(fovea.norm_rope, x, x, form("wan", random, *x.shape))
    assert x_grad.shape == x.shape
    assert weight_grad.tolist() == [0] * 192


@pytest.mark.oldest
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("names", [("x",), ("x", "weight", "cos")])
def test_through_an_out_of_another_type(random, compiled, names):
    x, grad = random.normal(1, 10, 2, 64), random.normal(1, 10, 2, 64, dtype=torch.float32)
    arguments = form("ltx2", random, *x.shape)

    def call(x, **arguments):
        joined = x.new_zeros(1, 13, 2, 64, dtype=torch.float32)
        fovea.norm_rope(x, out=joined[:, 3:], **arguments)
        return joined[:, 3:]

    function = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    assert_right(gradients(function, grad, x, arguments, names), grad, x, arguments, names)


def test_the_operators_describe_themselves(random):
    x = random.normal(1, 10, 2, 64)
    arguments = form("h3", random, *x.shape)
    calls = fovea_operator_calls(lambda: gradients(fovea.norm_rope, x, x, arguments))
    assert len(calls) == 2
    for operator, given in calls:
        given = [each.detach() if torch.is_tensor(each) else each for each in given]
        torch.library.opcheck(operator, given, test_utils=("test_schema", "test_faketensor"))


def test_a_second_derivative_raises(random):
    x = random.normal(1, 3, 2, 64).requires_grad_()
    out = fovea.norm_rope(x, weight=random.normal(64))
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="backward"):
        first.sum().backward()
