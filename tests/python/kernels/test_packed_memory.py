"""The workspace of packed and paged calls follows their tokens, however loose their bounds."""

import pytest
import torch

import fovea
from fovea import Sage, _launch
from fovea._call import describe
from fovea.compat import BatchPrefillWithPagedKVCacheWrapper

from ..support.modes import assert_matches
from ..support.packed import E4M3, Requests, run


def _workspace(arguments, **options):
    return _launch.plan(describe({}, **arguments | options)).workspace_bytes


def _misaligned(x):
    return torch.cat([x[..., :1], x], -1)[..., 1:]


@pytest.mark.parametrize("copied_for", ["8 bits", "alignment"])
@pytest.mark.parametrize("form", ["varlen", "paged"])
def test_a_loose_bound_costs_at_most_a_step_for_each_request(random, form, copied_for):
    requests = Requests(random, [16] * 16, [512] * 16, 2, 128)
    tight = requests.arguments(form)
    quant = Sage() if copied_for == "8 bits" else None
    for name in {"k", "v", "k_cache", "v_cache"} & tight.keys() if quant is None else ():
        tight[name] = _misaligned(tight[name])
    loose = tight | {"max_q_len": 2**20, "max_kv_len": 2**20}
    if form == "paged":
        loose["block_table"] = torch.nn.functional.pad(tight["block_table"], (0, 2000))
        loose["total_kv_len"] = None if tight["q"].is_cpu else 16 * 512
    assert (
        _workspace(loose, quant=quant) <= (1 + 128 / 512) * _workspace(tight, quant=quant) + 2**20
    )
    requests.check(loose, quant)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "sm80"])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("page_size", [1, 5, 64])
def test_exact_attention_copies_no_cache(random, backend, page_size, fp8):
    requests = Requests(random, [64] * 64, [64] * 64, 2, 128)
    if fp8:
        requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    arguments = requests.paged(page_size) | {"max_kv_len": 2**20, "backend": backend}
    arguments["block_table"] = torch.nn.functional.pad(arguments["block_table"], (0, 2000))
    assert _workspace(arguments, total_kv_len=64 * 64) < 64 * 100
    # Without a total, the keys may be split for so few tiles. The parts' results follow Q.
    assert _workspace(arguments) < 9 * requests.q.nbytes


def test_flashinfer_s_plan_gives_the_total(random, monkeypatch):
    """One long request must not get room for its length in every other."""
    lengths, device, found = [2048] + [16] * 31, random.device, []
    requests = Requests(random, [1] * 32, lengths, 2, 128)
    given = requests.paged(16)
    pages = (given["kv_lengths"] // 16).cpu()
    used = torch.arange(given["block_table"].shape[1]) < pages[:, None]
    lists = torch.nn.functional.pad(pages.cumsum(0), (1, 0)), given["block_table"].cpu()[used]
    wrapper = BatchPrefillWithPagedKVCacheWrapper(torch.empty(1, device=device))
    wrapper.plan(given["cu_seqlens_q"], *lists, torch.full((32,), 16), 2, 2, 128, 16, causal=True)
    real = _launch._workspace
    monkeypatch.setattr(
        _launch, "_workspace", lambda plan, q: found.append(plan.workspace_bytes) or real(plan, q)
    )
    out = wrapper.run(requests.q, (_misaligned(given["k_cache"]), _misaligned(given["v_cache"])))
    assert_matches(out, requests.expected(causal=True)[0], None)
    # Threads on the CPU have room of their own.
    fixed = _workspace(given, total_kv_len=0)
    assert found[0] - fixed <= (sum(lengths) + 32 * 128) * 2 * requests.k[0].nbytes


def test_requests_past_the_total_give_nan(random, monkeypatch):
    requests = Requests(random, [5, 5, 5], [256, 256, 900])
    arguments = requests.paged() | {"total_kv_len": 600}
    out = run(arguments, quant=Sage())[0]
    assert_matches(out[:10], requests.expected(causal=True)[0][:10], Sage())
    assert out[10:].isnan().all()
    with pytest.raises(ValueError, match="total_kv_len is -1"):
        run(arguments | {"total_kv_len": -1})
    monkeypatch.setenv("FOVEA_CHECK", "1")
    with pytest.raises(ValueError, match="adds up to 1412 but total_kv_len is 600"):
        fovea.paged_attention(**arguments)
