"""FlashInfer's wrapper for packed keys."""

import math

import pytest
import torch

from fovea.compat import BatchPrefillWithRaggedKVCacheWrapper as Wrapper

from ..support import reference
from ..support.modes import assert_matches, assert_result, assert_same_bits
from ..support.packed import E4M3, Requests, assert_rounded_to_e4m3, assert_same_result


@pytest.fixture
def requests(random):
    return Requests(random, [9, 70, 0, 20], [300, 70, 16, 0])


def _lists(requests):
    """What `plan` requires."""
    offsets = (requests.random.lengths(*x) for x in (requests.q_offsets, requests.k_offsets))
    return (*offsets, requests.q.shape[1], *requests.k.shape[1:])


def _planned(requests, layout="NHD", **options):
    wrapper = Wrapper(requests.q, layout)
    wrapper.plan(*_lists(requests), **options)
    return wrapper


def _inputs(requests):
    return requests.q, requests.k, requests.v


def test_it_is_nhd_and_not_causal_with_an_lse_in_base_2(requests):
    out, lse = _planned(requests).run_return_lse(*_inputs(requests))
    assert (out.dtype, out.is_contiguous(), lse.is_contiguous()) == (requests.q.dtype, True, True)
    assert_result((out, lse.T * math.log(2)), requests.expected(), None)


@pytest.mark.parametrize("causal", [False, True])
def test_options(requests, causal):
    lists, wrapper = _lists(requests), Wrapper(requests.q, "HND")
    wrapper.plan(*lists, causal=causal, window_left=40, logits_soft_cap=0.5, sm_scale=0.2)
    for offsets in lists[:2]:  # The caller may reuse them.
        offsets.zero_()
    k, v = (x.transpose(0, 1).contiguous() for x in (requests.k, requests.v))
    result = wrapper.run_return_lse(requests.q, k, v, lse_base="ln", lse_layout="HN")
    expected = requests.expected(causal=causal, window=(40, -1), softcap=0.5, scale=0.2)
    assert_result(result, expected, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_given_tensors_are_filled(requests, dtype):
    wrapper = _planned(requests)
    out = torch.full_like(requests.q, math.nan, dtype=dtype)
    lse = torch.full(out.shape[:2], math.nan, device=out.device)
    assert wrapper.run(*_inputs(requests), out=out, lse=lse) is out
    assert_result((out, lse.T * math.log(2)), requests.expected(), None)


@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (64, 128)])
def test_values_of_another_width(random, head_dim, value_dim):
    """192 and 128 are those of DeepSeek's latent attention."""
    requests = Requests(random, [9, 70], [130, 70], 2, head_dim)
    v = random.normal(200, 2, value_dim)
    wrapper = _planned(requests, head_dim_vo=value_dim, causal=True)
    out = wrapper.run(requests.q, requests.k, v)
    assert (out.shape, out.is_contiguous()) == ((79, 2, value_dim), True)
    for request in range(2):
        rows, keys = requests.rows(request), requests.own_keys(request)
        inputs = (x[None] for x in (requests.q[rows], requests.k[keys], v[keys]))
        assert_matches(out[rows], reference.attention(*inputs, causal=True)[0][0], None)
    assert_same_bits(wrapper.run(requests.q, requests.k, v, out=torch.empty_like(out)), out)


@pytest.mark.parametrize("narrow", ["kv", "qkv"])
def test_fp8_with_scales(requests, narrow):
    for name in narrow:
        setattr(requests, name, getattr(requests, name).to(E4M3))
    scales = {"q_scale": 1.3, "k_scale": 0.7, "v_scale": 0.9, "o_scale": 0.5}
    expected = requests.expected(scale=0.125 * 1.3 * 0.7)[0] * 1.8
    out = _planned(requests).run(*_inputs(requests), **scales)
    assert out.dtype == torch.bfloat16
    assert_matches(out, expected, None)
    wrapper = _planned(requests, o_data_type="float8_e4m3fn")
    out = wrapper.run(*_inputs(requests), **scales | {"v_scale": 900.0})
    assert expected.abs().max() * 1000 > 448
    assert_rounded_to_e4m3(out, expected * 1000)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compile_without_a_break(requests, fresh_compiler):
    wrapper = _planned(requests, causal=True)

    def call(*inputs):
        return wrapper.run(*inputs, return_lse=True, v_scale=0.5)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_same_result(compiled(*_inputs(requests)), call(*_inputs(requests)))


def test_it_replans_under_a_graph(device, random):
    """On the CPU, which has no graphs, only the results of the fixed offsets are checked."""
    first = Requests(random, [30, 30, 30], [160, 160, 160])
    wrapper = Wrapper(first.q, use_cuda_graph=True)
    wrapper.plan(*_lists(first), causal=True)
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = wrapper.run(*_inputs(first))
    for queries, keys in [([1, 88, 1], [7, 463, 10]), ([45, 0, 45], [240, 0, 240])]:
        requests = Requests(random, queries, keys)
        wrapper.plan(*_lists(requests), causal=True)
        if device.type == "cuda":
            for tensor, new in zip(_inputs(first), _inputs(requests), strict=True):
                tensor.copy_(new)
            graph.replay()
        else:
            out = wrapper.run(*_inputs(requests))
        assert_matches(out, requests.expected(causal=True)[0], None)
    for message, queries in [("2 requests.*3", [1, 1]), ("91 queries.*90", [91, 1, 1])]:
        with pytest.raises(ValueError, match=message):
            wrapper.plan(*_lists(Requests(random, queries, queries)))


def test_refusals(requests):
    (q, k, v), lists, wrapper = _inputs(requests), _lists(requests), Wrapper(requests.q)
    with pytest.raises(NotImplementedError, match="jit_args"):
        Wrapper(q, jit_args=["x"])
    with pytest.raises(ValueError, match="call plan first"):
        wrapper.run(q, k, v)
    unsupported = {"prefix_len_ptr": q, "pos_encoding_mode": "ALIBI", "use_token_head_sf": True}
    for name, value in unsupported.items():
        with pytest.raises(NotImplementedError, match=name):
            wrapper.plan(*lists, **{name: value})
    for message, offsets in [("ascend", lists[1].flip(0)), (r"is \[4\]", lists[1][1:])]:
        with pytest.raises(ValueError, match=f"kv_indptr.*{message}"):
            wrapper.plan(lists[0], offsets, *lists[2:])
    repeats = {"seq_lens": lists[1].diff(), "seq_lens_q": lists[0].diff()}
    repeats |= {"v_indptr": lists[1], "o_indptr": lists[0]}
    for name, value in repeats.items():
        with pytest.raises(ValueError, match=f"{name} is"):
            wrapper.plan(*lists, **{name: value + 1})

    wrapper.plan(*lists, **repeats)
    for message, inputs, options in [
        ("q has 98 tokens.*99", (q[1:], k, v), {}),
        ("v has 385 tokens.*386", (q, k, v[1:]), {}),
        (r"k is \[2, 386, 64\].*\[any, 2, 64\]", (q, k.transpose(0, 1), v), {}),
        (r"out is \[1, 4, 64\]", (q, k, v), {"out": q[:1], "v_scale": 2.0}),
        ("o_scale is 0", (q, k, v), {"o_scale": 0.0}),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper.run(*inputs, **options)
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        wrapper.run(q, k, v.to(E4M3))
