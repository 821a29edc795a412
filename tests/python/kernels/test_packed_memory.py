"""The workspace of packed and paged calls follows their tokens, however loose their bounds."""

import pytest
import torch

import fovea
from fovea import Sage, _launch
from fovea._call import describe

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
        loose["total_kv_len"] = 16 * 512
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
