"""`compat.scaled_dot_product_attention` against PyTorch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from fovea.compat import scaled_dot_product_attention as sdpa

from ..support.modes import Random, additive, assert_matches, assert_same_bits, skip_without_hub
from ..support.properties import seeded


def _in_float64(*arguments, **options):
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    with sdpa_kernel(SDPBackend.MATH):
        return torch_sdpa(*wide, **options)


def _thinned(draw, shape):
    """A shape that broadcasts to `shape`."""
    shape = [size if draw(st.integers(0, 2)) else 1 for size in shape]
    return shape[draw(st.integers(0, len(shape))) if draw(st.booleans()) else 0 :]


def _draw_inputs(draw, random, dtype, grouped):
    lengths = st.integers(1, 140) | st.sampled_from([0, 1, 64, 129])
    queries, keys = draw(lengths), draw(lengths)
    head_dim = draw(st.sampled_from([8, 33, 64, 128, 272]))
    value_dim = draw(st.sampled_from([head_dim, head_dim, 24, 80]))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    if grouped:
        heads = [6, *(draw(st.sampled_from([1, 2, 3, 6])) for _ in range(2))]
        leading = [[*_thinned(draw, batch), count] for count in heads]
    else:
        whole = [*batch, draw(st.integers(1, 3))]
        leading = [_thinned(draw, whole) if draw(st.booleans()) else whole for _ in range(3)]
    ends = [(queries, head_dim), (keys, head_dim), (keys, value_dim)]
    inputs = [
        random.normal(*lead, *end, mean=0.25, dtype=dtype)
        for lead, end in zip(leading, ends, strict=True)
    ]
    if draw(st.booleans()):  # tokens before heads in memory, as projections leave them
        swapped = [x.transpose(-2, -3).contiguous() if x.dim() > 2 else x for x in inputs]
        inputs = [x.transpose(-2, -3) if x.dim() > 2 else x for x in swapped]
    scores = leading[0] if grouped else torch.broadcast_shapes(*leading[:2])
    return inputs, (*scores, queries, keys)


@seeded(200)
@given(data=st.data())
def test_any_call_agrees(device, data):
    draw = data.draw
    random = Random(device, seed=draw(st.integers(0, 1000)))
    dtypes = [torch.bfloat16, torch.float16, *[torch.float32] * (device.type == "cpu")]
    dtype, grouped = draw(st.sampled_from(dtypes)), draw(st.booleans())
    inputs, scores = _draw_inputs(draw, random, dtype, grouped)
    options = {"enable_gqa": grouped, "scale": draw(st.none() | st.floats(-0.125, 0.125))}
    causal, mask = draw(st.booleans()), None
    if draw(st.booleans()):
        shape = [
            *_thinned(draw, scores[:-2]),
            *(draw(st.sampled_from([n, 1])) for n in scores[-2:]),
        ]
        mask = random.keep(*shape, share=draw(st.sampled_from([0.1, 0.9])))
        kind = draw(st.sampled_from([torch.bool, dtype, torch.float32]))
        if kind != torch.bool:
            mask = additive(mask, kind) + random.normal(*shape, dtype=kind)

    out = sdpa(*inputs, mask, 0.0, causal, **options)

    if causal and mask is not None:  # Only some of PyTorch's kernels take both.
        seen = torch.ones(scores[-2:], dtype=torch.bool, device=device).tril()
        mask, causal = mask & seen if mask.dtype == torch.bool else mask + additive(seen), False
    expected = _in_float64(*inputs, mask, 0.0, causal, **options)
    assert out.dtype == dtype
    if 0 in scores[-2:]:  # PyTorch then skips broadcasting.
        assert out.shape[-2:] == expected.shape[-2:]
        assert (out == 0).all()
    else:
        assert_matches(out, expected, None)


@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (5, 5)])
def test_causal_is_top_left(device, queries, keys):
    q = torch.zeros(queries, 64, dtype=torch.float16, device=device)
    v = torch.eye(keys, 64, dtype=torch.float16, device=device)
    seen = sdpa(q, v, v, is_causal=True)[:, :keys] > 0
    assert seen.tolist() == [[j <= i for j in range(keys)] for i in range(queries)]


@pytest.mark.cpu
@pytest.mark.parametrize("corner", ["upper_left", "lower_right"])
def test_causal_bias(random, corner):
    from torch.nn.attention import bias

    q, k, v = (x.transpose(1, 2) for x in random.qkv(1, 9, 2, 64, keys=30))
    seen = q.new_ones(9, 30, dtype=torch.bool).tril(21 if corner == "lower_right" else 0)
    out = sdpa(q, k, v, getattr(bias, f"causal_{corner}")(9, 30))
    assert_matches(out, _in_float64(q, k, v, seen), None)


def test_output_is_laid_out_like_the_query(random):
    inputs = [x.transpose(1, 2) for x in random.qkv(2, 30, 4, 64)]
    assert sdpa(*inputs).transpose(1, 2).is_contiguous()
    assert sdpa(*(x.contiguous() for x in inputs)).is_contiguous()


def test_autocast(device, random):
    """A norm leaves Q and K in fp32, while V comes from a 16-bit projection."""
    q, k, v = (x.transpose(1, 2) for x in random.qkv(2, 30, 4, 64))
    with torch.autocast(device.type, torch.bfloat16):
        out = sdpa(q.float(), k.float(), v)
    assert_same_bits(out, sdpa(q, k, v))


@pytest.mark.cpu
@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiles_without_a_break(random, fresh_compiler):
    def call(q, k, v, mask):
        return sdpa(q, k, v[..., :32], mask, is_causal=True, enable_gqa=True)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for queries, keys in [(30, 50), (70, 9)]:
        inputs = random.qkv(2, queries, 4, 64, keys=keys, kv_heads=2)
        inputs = [*(x.transpose(1, 2) for x in inputs), random.keep(queries, keys)]
        assert_same_bits(compiled(*inputs), call(*inputs))


# The arguments that differ from query = key = value = x: [2,4,16,64].
REFUSALS = {
    "rank": (ValueError, r"key is \[64\]", lambda x: {"key": x[0, 0, 0]}),
    "head size": (ValueError, "64.*key's is 32", lambda x: {"key": x[..., :32]}),
    "groups": (ValueError, "key has 2 heads.*enable_gqa", lambda x: {"key": x[:, :2]}),
    "odd groups": (ValueError, "3 heads", lambda x: {"value": x[:, :3], "enable_gqa": True}),
    "batch": (ValueError, "broadcast", lambda x: {"key": x.repeat(2, 1, 1, 1)}),
    "value length": (ValueError, "15", lambda x: {"value": x[:, :, 1:], "is_causal": True}),
    "mask batch": (
        ValueError,
        "attn_mask.*broadcast",
        lambda x: {"query": x[None], "attn_mask": x.new_ones(3, 1, 16, 16)},
    ),
    "mask columns": (
        ValueError,
        "attn_mask has 12 columns",
        lambda x: {"query": x[:, :, :9], "attn_mask": x.new_ones(9, 12), "is_causal": True},
    ),
}


@pytest.mark.cpu
@pytest.mark.parametrize("case", REFUSALS)
def test_refusal(random, case):
    kind, message, change = REFUSALS[case]
    x = random.normal(2, 4, 16, 64)
    with pytest.raises(kind, match=message):
        sdpa(**{"query": x, "key": x, "value": x} | change(x))


def test_pretrained_language_model_gives_the_same_answers(monkeypatch):
    """Causal without a mask, padded with one, and a token at a time from a cache."""
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    skip_without_hub(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa")
    prompts = ["The quick brown fox jumps over the lazy", "One, two, three,"]

    def answers():
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        batches = [tokenizer(p, return_tensors="pt", padding=True) for p in (prompts[:1], prompts)]
        return [model.generate(**batch, max_new_tokens=4, **options) for batch in batches]

    calls = []

    def counted(*arguments, **options):
        calls.append(options)
        return sdpa(*arguments, **options)

    expected = answers()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counted)
    for ours, theirs in zip(answers(), expected, strict=True):
        assert ours.sequences.equal(theirs.sequences)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-3)
    assert len(calls) == 2 * 4 * model.config.n_layer
    assert any(call["is_causal"] for call in calls)
    assert any(call["attn_mask"] is not None for call in calls)
