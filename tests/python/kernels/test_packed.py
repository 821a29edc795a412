"""What `varlen_attention` and `paged_attention` share: requests of different lengths."""

import math

import pytest
import torch

import fovea

from ..support import reference
from ..support.modes import assert_result
from ..support.packed import Requests, assert_same_result, filled, run

pytestmark = pytest.mark.parametrize("form", ["varlen", "paged"])

# With no queries, with no keys, with more queries than keys, and across the edges of tiles.
QUERIES = [1, 129, 0, 70, 200, 64, 5]
KEYS = [300, 129, 40, 0, 65, 513, 1]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_lengths(random, form, quant, head_dim):
    requests = Requests(random, QUERIES, KEYS, 2, head_dim, kv_heads=1)
    for causal in (False, True):
        requests.check(requests.arguments(form), quant, causal=causal, label=f"{causal=}:")


@pytest.mark.parametrize("head_dim", [33, 80])
def test_odd_head_sizes_in_fp16(random, form, basic_quant, head_dim):
    requests = Requests(random, QUERIES, KEYS, 3, head_dim, kv_heads=3, dtype=torch.float16)
    requests.check(requests.arguments(form), basic_quant)


@pytest.mark.cpu
def test_fp32_on_the_cpu(random, form):
    requests = Requests(random, QUERIES, KEYS, dtype=torch.float32)
    out, _ = run(requests.arguments(form))
    torch.testing.assert_close(out, requests.expected(causal=True)[0].float())


def test_default_of_causal(random, form):
    arguments = Requests(random, [9], [30]).arguments(form)
    result = getattr(fovea, f"{form}_attention")(**arguments, return_lse=True)
    assert_same_result(result, run(arguments, causal=form == "paged"))


def test_window_softcap_and_sinks(random, form, quant):
    requests = Requests(random, QUERIES, KEYS)
    arguments, sinks = requests.arguments(form), random.normal(4, mean=3, dtype=torch.float32)
    requests.check(arguments, quant, causal=False, window=(70, 20), sinks=sinks, scale=0.1)
    requests.check(arguments, quant, window=(150, -1), softcap=0.5)


def test_many_short_requests(device, random, form, basic_quant):
    """More requests than a thread block has threads, and more tiles than a GPU has processors."""
    count = 1100 if device.type == "cuda" else 100
    requests = Requests(random, [3, 0, 9, 1] * (count // 4), [20] * count, 2)
    result = run(requests.arguments(form), quant=basic_quant, causal=False)
    # Each query is a batch entry of its own.
    owner = torch.repeat_interleave(torch.tensor(requests.queries)).to(device)
    k, v = (x.unflatten(0, (count, 20))[owner].double() for x in (requests.k, requests.v))
    scores = torch.einsum("thd,tjhd->htj", requests.q.double(), k) / 8
    expected = torch.einsum("htj,tjhd->thd", scores.softmax(-1), v), scores.logsumexp(-1)
    assert_result(result, expected, basic_quant)


def test_loose_limits(random, form, basic_quant):
    """`max_q_len` and `max_kv_len` are upper bounds, as a captured graph needs."""
    requests = Requests(random, QUERIES, KEYS)
    limits = {"max_q_len": 2**30, "max_kv_len": 2**30}
    requests.check(requests.arguments(form) | limits, basic_quant)


def test_requests_do_not_touch(random, form, quant):
    """Not through a tile that runs past its request's end, and not through a mean or a scale."""
    requests = Requests(random, [21, 70, 9], [33, 100, 50])
    rows, before = requests.rows(1), run(requests.arguments(form), quant=quant)
    for request, value in [(0, 1e30), (2, math.nan)]:
        requests.q[requests.rows(request)] = value
        requests.k[requests.own_keys(request)] = requests.v[requests.own_keys(request)] = value
    out, lse = run(requests.arguments(form), quant=quant)
    assert_same_result((out[rows], lse[:, rows]), (before[0][rows], before[1][:, rows]))
    assert out[requests.rows(2)].isnan().all()


@pytest.mark.parametrize("before", [0, 7])
def test_padding_around_the_requests(random, form, quant, before):
    requests = Requests(random, [21, 129], [21, 129], 2)
    arguments = requests.arguments(form)
    for name in ("q", "k", "v") if form == "varlen" else ("q",):
        padded = filled((before + 160, 2, 64), math.nan, requests.q)
        padded[before : before + 150] = arguments[name]
        arguments[name] = padded
    for name in {"cu_seqlens_q", "cu_seqlens_k"} & arguments.keys():
        arguments[name] += before
    buffer = torch.full_like(arguments["q"], math.nan)
    out, lse = run(arguments, quant=quant, causal=False, out=buffer)
    assert out is buffer
    rows = slice(before, before + 150)
    assert_result((out[rows], lse[:, rows]), requests.expected(), quant)
    for padding in (slice(0, before), slice(before + 150, None)):
        assert (out[padding] == 0).all()
        assert (lse[:, padding] == -math.inf).all()


def test_nothing_to_do(random, form, basic_quant):
    requests = Requests(random, [0, 0], [5, 20])
    out, lse = run(requests.arguments(form), quant=basic_quant)
    assert (out.shape, lse.shape) == ((0, 4, 64), (4, 0))

    requests = Requests(random, [3, 70], [0, 0])
    no_keys = requests.arguments(form)
    no_requests = no_keys | {
        name: x[:1] if name.startswith("cu_") else x[:0]
        for name, x in no_keys.items()
        if torch.is_tensor(x) and x.dtype == torch.int32
    }
    for arguments in (no_keys, no_requests):
        out, lse = run(arguments, quant=basic_quant, out=torch.full_like(requests.q, math.nan))
        assert (out == 0).all()
        assert (lse == -math.inf).all()


def _spread(x, step):
    """The same values, `step` elements apart."""
    return torch.stack([torch.full_like(x, 77)] * (step - 1) + [x], -1)[..., -1]


VIEWS = {
    "every third element": lambda x: _spread(x, 3),
    "first half": lambda x: torch.cat([x, torch.full_like(x, 77)], -1)[..., : x.shape[-1]],
    "transposed": lambda x: x.transpose(0, x.dim() // 2).contiguous().transpose(0, x.dim() // 2),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(random, form, basic_quant, view):
    requests = Requests(random, QUERIES, KEYS)
    arguments = requests.arguments(form) | {"out": torch.empty_like(requests.q)}
    views = {name: VIEWS[view](x) for name, x in arguments.items() if torch.is_tensor(x)}
    result = run(arguments | views, quant=basic_quant)
    assert result[0] is views["out"]
    assert_result(result, requests.expected(causal=True), basic_quant)


def test_equal_inputs_give_equal_bits(random, form, quant):
    arguments = Requests(random, [300, 5], [2200, 700], 2, 128).arguments(form)
    copies = {name: x.clone() for name, x in arguments.items() if torch.is_tensor(x)}
    first = run(arguments, quant=quant)
    assert_same_result(run(arguments | copies, quant=quant), first)
    assert run(arguments, quant=quant, return_lse=False).equal(first[0])
    for name, copy in copies.items():
        assert arguments[name].view(torch.uint8).equal(copy.view(torch.uint8)), f"{name} changed"


@pytest.mark.parametrize("head_dim", [64, 128])
def test_skip_threshold_is_per_request(random, form, basic_quant, head_dim):
    """Keys past the first 128 score 3 less. The thresholds are 2 e^-3 and e^-3 / 2."""
    requests = Requests(random, [64, 70], [256, 1024], 2, head_dim)
    requests.q.zero_()[..., 0] = head_dim**0.5
    requests.k.zero_()
    for request in (0, 1):
        requests.k[requests.own_keys(request)][128:, :, 0] = -3
        requests.v[requests.own_keys(request)][128:] += 2
    sparse = fovea.SkipSoftmax(512 * math.exp(-3))
    out, lse = run(requests.arguments(form), quant=basic_quant, sparse=sparse, causal=False)
    inputs = requests.q[None, :64], requests.k[None, :128], requests.v[None, :128]
    assert_result((out[None, :64], lse[None, :, :64]), reference.attention(*inputs), basic_quant)
    assert_result((out[64:], lse[:, 64:]), requests.expected_of(1), basic_quant)


def test_kernel_runs(random, form, any_quant):
    requests = Requests(random, [64] * 4, [64] * 4, 32, 128, kv_heads=32)
    requests.v = random.normal(256, 32, 128, mean=5, std=0.1)
    out, _ = run(requests.arguments(form), quant=any_quant, causal=False)
    assert ((out - 5).abs() < 0.2).all()
