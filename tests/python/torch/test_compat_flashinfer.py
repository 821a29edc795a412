"""The conventions of FlashInfer's paged prefill. kernels/test_paged_matrix.py tests accuracy."""

import math

import pytest
import torch

from fovea.compat import BatchPrefillWithPagedKVCacheWrapper as Wrapper
from fovea.compat import trtllm_batch_context_with_kv_cache as context

from ..support import reference
from ..support.modes import assert_matches, assert_result, assert_same_bits
from ..support.packed import E4M3, NO_PAGE, Requests, assert_same_result, offsets_of


@pytest.fixture
def requests(random):
    return Requests(random, [9, 70, 0, 20], [300, 70, 16, 0])


def _arguments(requests, layout="HND"):
    """The twelve that the function requires."""
    paged = requests.paged(layout=layout)
    return {
        "query": requests.q,
        "kv_cache": (paged["k_cache"], paged["v_cache"]),
        "workspace_buffer": torch.zeros(64, dtype=torch.uint8, device=requests.q.device),
        "block_tables": paged["block_table"],
        "seq_lens": paged["kv_lengths"],
        "max_q_len": paged["max_q_len"],
        "max_kv_len": paged["max_kv_len"],
        "bmm1_scale": 0.125,
        "bmm2_scale": 1.0,
        "batch_size": len(requests.keys),
        "cum_seq_lens_q": paged["cu_seqlens_q"],
        "cum_seq_lens_kv": requests.random.lengths(*requests.k_offsets),
    }


def _lists(requests, given):
    """What `plan` requires, for the same pages."""
    table, pages = given["block_tables"], [-(-length // 16) for length in requests.keys]
    last = [(length - 1) % 16 + 1 for length in requests.keys]
    lengths = requests.random.lengths
    lists = given["cum_seq_lens_q"], lengths(*offsets_of(pages)), table[table != NO_PAGE]
    return (*lists, lengths(*last), 4, 2, 64, 16)


def _natural(result):
    return result[0], result[1].T * math.log(2)


def test_causal_is_the_24th_argument_and_true(requests):
    required = _arguments(requests).values()
    assert_matches(context(*required), requests.expected(causal=True)[0], None)
    between = (-1, None, None, None, None, "HND", None, None, None, None, True)
    assert len(required) + len(between) == 23
    assert_matches(context(*required, *between, False), requests.expected()[0], None)


def test_scales_sinks_and_base_2_lse(random, requests):
    sinks = random.normal(4, mean=3, dtype=torch.float32)
    given = _arguments(requests) | {"bmm1_scale": 0.3, "bmm2_scale": -2.5}
    result = context(**given, window_left=40, sinks=sinks, return_lse=True)
    assert result[1].is_contiguous()
    out, lse = requests.expected(causal=True, scale=0.3, window=(40, 0), sinks=sinks)
    assert_result(_natural(result), (-2.5 * out, lse), None)


def test_window_on_both_sides(requests):
    out = context(**_arguments(requests), causal=False, window_left=40, window_right=3)
    assert_matches(out, requests.expected(window=(40, 3))[0], None)


def test_buffers_are_filled_and_returned(device, requests):
    given = _arguments(requests)
    out = torch.empty_like(requests.q, dtype=torch.float16)
    lse = torch.full((4, 99, 2), math.nan, device=device)[..., 0].T
    assert context(**given, out=out, lse=lse) is out
    assert_result(_natural((out, lse)), requests.expected(causal=True), None)
    assert context(**given, lse=lse, return_lse=True)[1] is lse
    assert not given["workspace_buffer"].any()


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_forms_of_the_cache(requests, layout):
    given = _arguments(requests, layout) | {"kv_layout": layout}
    k, v = given.pop("kv_cache")
    stacked = context(**given, kv_cache=torch.stack([k, v], 1))
    assert_matches(stacked, requests.expected(causal=True)[0], None)
    assert_same_bits(context(**given, kv_cache=[k, v]), stacked)
    assert_same_bits(context(**given, kv_cache=k[:, None]), context(**given, kv_cache=(k, k)))


def test_hints_change_nothing(requests):
    given = _arguments(requests)
    hints = {
        "cum_seq_lens_kv": given["cum_seq_lens_kv"] // 16,
        "enable_pdl": True,
        "multi_ctas_kv_counter_buffer": given["workspace_buffer"],
        "use_fp16_softmax": True,
        "uses_spcompress": False,
        "backend": "cake",
        "skip_softmax_threshold_scale_factor": 0.0,
        "seq_lens": given["seq_lens"].view(torch.uint32),
    }
    assert_same_bits(context(**given | hints), context(**given))


def test_batch_size_counts_the_requests(requests):
    given = _arguments(requests)
    out = context(**given | {"batch_size": 1})
    assert_matches(out[:9], requests.expected_of(0, causal=True)[0], None)
    assert (out[9:] == 0).all()


def test_skip_softmax_reaches_the_kernel(random):
    requests = Requests(random, [64], [256])
    requests.q.zero_()[..., 0] = 8
    requests.k.zero_()[128:, :, 0] = -2
    first = torch.arange(256, device=random.device) < 128
    given = _arguments(requests)
    out = context(**given, causal=False, skip_softmax_threshold_scale_factor=128)
    assert_matches(out, requests.expected(mask=first)[0], None)
    wrapper = Wrapper(given["workspace_buffer"], "HND")
    wrapper.plan(*_lists(requests, given))
    planned = wrapper.run(requests.q, given["kv_cache"], skip_softmax_threshold_scale_factor=128)
    assert_same_bits(planned, out)


@pytest.mark.gpu
def test_heads_too_wide_for_skip_softmax_run_dense(random):
    q, k, v = random.qkv(1, 64, 2, 256)
    ends, table, workspace = random.lengths(0, 64), random.lengths(0)[None], q
    required = (q[0], (k, v), workspace, table, ends[1:], 64, 64, 1 / 16, 1.0, 1, ends, ends)
    out = context(*required, kv_layout="NHD", skip_softmax_threshold_scale_factor=128)
    assert_matches(out[None], reference.attention(q, k, v, causal=True)[0], None)


_ANY = torch.zeros(1)
REFUSALS = [
    (NotImplementedError, "window_left is 0.*causal=False", {"causal": False, "window_left": 0}),
    (ValueError, "window_right is 3", {"window_right": 3}),
    (NotImplementedError, "out_dtype.*NVFP4", {"out_dtype": "nvfp4"}),
    (NotImplementedError, "o_sf_scale.*NVFP4", {"o_sf_scale": 1.0}),
    (NotImplementedError, "o_sf_vec_size.*NVFP4", {"o_sf_vec_size": 16}),
    (NotImplementedError, "kv_cache_sf.*NVFP4", {"kv_cache_sf": _ANY}),
    (NotImplementedError, "kv_cache.*NVFP4", {"kv_cache": (_ANY.byte(), _ANY.byte())}),
    (NotImplementedError, "uses_spcompress", {"uses_spcompress": True}),
    (NotImplementedError, "variable_window_token_ends", {"variable_window_token_ends": _ANY}),
    (ValueError, "kv_cache.*1 or 2", {"kv_cache": torch.zeros(1, 3, 2, 16, 64)}),
    (TypeError, "kv_cache.*pair", {"kv_cache": (_ANY,)}),
    (ValueError, "kv_layout is 'hnd'", {"kv_layout": "hnd"}),
    (ValueError, r"block_tables.*\[B,2,M\]", {"uses_shared_paged_kv_idx": False}),
    (ValueError, "batch_size needs 5", {"batch_size": 5}),
    (ValueError, "batch_size is -1", {"batch_size": -1}),
    (ValueError, r"lse is \[4, 99\]", {"lse": torch.zeros(4, 99)}),
    (TypeError, "lse.*float32", {"lse": torch.zeros(99, 4).half()}),
    (TypeError, "out_dtype", {"out_dtype": torch.int8}),
]


@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "message", "change"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_refusal(requests, kind, message, change):
    with pytest.raises(kind, match=message):
        context(**_arguments(requests) | change)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compile_without_a_break(requests, fresh_compiler):
    given = _arguments(requests)
    wrapper = Wrapper(given["workspace_buffer"], "HND")
    wrapper.plan(*_lists(requests, given), causal=True)

    def call(given):
        planned = wrapper.run(given["query"], given["kv_cache"], return_lse=True)
        return context(**given, return_lse=True), planned

    for result in torch.compile(call, fullgraph=True, backend="aot_eager")(given):
        assert_same_result(result, context(**given, return_lse=True))


@pytest.mark.cpu
def test_a_compiled_run_serves_plans_of_another_total(random, fresh_compiler):
    wrapper, graphs = Wrapper(torch.empty(1), "HND"), []
    run = torch.compile(
        lambda q, cache: wrapper.run(q, cache),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for keys in (3, 4, 5):
        requests = Requests(random, [1, 1], [32, keys])
        given = _arguments(requests)
        wrapper.plan(*_lists(requests, given))
        assert_matches(run(requests.q, given["kv_cache"]), requests.expected()[0], None)
    assert len(graphs) == 1


def test_wrapper_is_nhd_and_not_causal(requests):
    given = _arguments(requests, "NHD")
    wrapper = Wrapper(given["workspace_buffer"])
    wrapper.plan(*_lists(requests, given))
    result = wrapper.run_return_lse(requests.q, given["kv_cache"])
    assert_result(_natural(result), requests.expected(), None)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_wrapper_equals_the_function_bit_for_bit(random, dtype, causal):
    """With keys enough for a GPU to split them."""
    requests = Requests(random, [9, 70, 0, 20], [2500, 70, 16, 0])
    requests.q, requests.k, requests.v = (x.to(dtype) for x in (requests.q, requests.k, requests.v))
    given = _arguments(requests) | {"bmm1_scale": 0.11 * 1.3 * 0.7, "bmm2_scale": 0.9}
    options = {"sinks": random.normal(4, dtype=torch.float32), "return_lse": True}
    expected = context(**given, causal=causal, out_dtype=torch.float16, **options)

    lists = _lists(requests, given)
    on_host = [x.cpu() if torch.is_tensor(x) else x for x in lists]
    wrapper = Wrapper(given["workspace_buffer"], "HND", backend="trtllm-gen")
    tables = {"seq_lens": given["seq_lens"], "block_tables": given["block_tables"]}
    for required, more in [(lists, {}), (on_host, {}), (lists, tables)]:
        wrapper.plan(*required, causal=causal, sm_scale=0.11, o_data_type="float16", **more)
        scales = {"q_scale": 1.3, "k_scale": 0.7, "v_scale": 0.9}
        assert_same_result(
            wrapper.run(requests.q, given["kv_cache"], **scales, **options), expected
        )


def test_wrapper_options(device, requests):
    given = _arguments(requests)
    wrapper, inputs = Wrapper(given["workspace_buffer"], "HND"), (requests.q, given["kv_cache"])
    lists = _lists(requests, given)
    wrapper.plan(*lists, window_left=40, logits_soft_cap=0.5)
    for tensor in lists[:4]:  # The caller may reuse them.
        tensor.zero_()
    result = wrapper.run_return_lse(*inputs, lse_base="ln", lse_layout="HN")
    assert_result(result, requests.expected(window=(40, -1), softcap=0.5), None)
    out = wrapper.run(*inputs, window_left=-1, k_scale=torch.full((1,), 2.0, device=device))
    assert_matches(out, requests.expected(softcap=0.5, scale=0.25)[0], None)


def test_wrapper_replans_under_a_graph(device, random):
    """On the CPU, which has no graphs, only the results of the fixed tables are checked."""

    def step(queries, keys):
        requests = Requests(random, queries, keys)
        given = _arguments(requests)
        return requests, _lists(requests, given), [requests.q, *given["kv_cache"]]

    _, lists, inputs = step([30, 30, 30], [160, 160, 160])
    wrapper = Wrapper(inputs[0], "HND", True, paged_kv_indices_buf=torch.empty(30))
    wrapper.plan(*lists, causal=True)
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = wrapper.run(inputs[0], inputs[1:])
    for queries, keys in [([1, 88, 1], [7, 440, 10]), ([45, 0, 45], [230, 0, 235])]:
        requests, lists, fresh = step(queries, keys)
        wrapper.plan(*lists, causal=True)
        if device.type == "cuda":
            for tensor, new in zip(inputs, fresh, strict=True):
                tensor.copy_(new)
            graph.replay()
        else:
            out = wrapper.run(fresh[0], fresh[1:])
        assert_matches(out, requests.expected(causal=True)[0], None)

    for message, queries, keys in [
        ("2 requests.*3", [1, 1], [1, 1]),
        ("91 queries.*90", [91, 1, 1], [1, 1, 1]),
        ("481 keys.*480", [1, 1, 1], [481, 1, 1]),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper.plan(*step(queries, keys)[1])


def test_wrapper_refusals(requests):
    given = _arguments(requests)
    workspace, lists = given["workspace_buffer"], _lists(requests, given)
    inputs = (requests.q, given["kv_cache"])
    for name, value in [("jit_args", ["x"]), ("batch_invariant", True)]:
        with pytest.raises(NotImplementedError, match=name):
            Wrapper(workspace, **{name: value})
    with pytest.raises(ValueError, match="paged_kv_indices_buf"):
        Wrapper(workspace, use_cuda_graph=True)

    wrapper = Wrapper(workspace, "HND")
    with pytest.raises(ValueError, match="call plan first"):
        wrapper.run(*inputs)
    unsupported = {
        "prefix_len_ptr": _ANY,
        "pos_encoding_mode": "ROPE_LLAMA",
        "head_dim_vo": 32,
        "use_token_head_sf": True,
    }
    for name, value in unsupported.items():
        with pytest.raises(NotImplementedError, match=name):
            wrapper.plan(*lists, **{name: value})
    for place, message, value in [
        (0, "qo_indptr.*ascend", lists[0].flip(0)),
        (1, r"paged_kv_indptr is \[4\]", lists[1][1:]),
        (2, "paged_kv_indptr.*0 to 24", lists[2][1:]),
        (3, "paged_kv_last_page_len holds 28", lists[3] + 16),
        (7, "page_size is 0", 0),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper.plan(*lists[:place], value, *lists[place + 1 :])
    with pytest.raises(ValueError, match="seq_lens_q"):
        wrapper.plan(*lists, seq_lens_q=given["seq_lens"])

    wrapper.plan(*lists[:7], 32)
    with pytest.raises(ValueError, match=r"paged_kv_cache.*\[any, 2, 32, 64\]"):
        wrapper.run(*inputs)
    wrapper.plan(*lists)
    with pytest.raises(NotImplementedError, match="positional"):
        wrapper.run(*inputs, _ANY)
    with pytest.raises(NotImplementedError, match="kv_cache_sf"):
        wrapper.run(*inputs, kv_cache_sf=_ANY)
    with pytest.raises(ValueError, match="lse_base"):
        wrapper.run(*inputs, lse_base="e")
