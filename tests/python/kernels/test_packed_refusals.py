"""What the host can see to be wrong in a packed or paged call gets an error that names it."""

import math

import pytest
import torch

import fovea

from ..support.packed import E4M3, Requests, run


def _change(name, change):
    return lambda given: {name: change(given[name])}


def _set(**values):
    return lambda given: values


def _caches(change):
    return lambda given: {name: change(given[name]) for name in ("k_cache", "v_cache")}


def _like_q(name, make):
    return lambda given: {name: make(given["q"])}


# The error, what its message holds, and the change to a call with q [29,4,64] and two requests.
BOTH = {
    "q rank": (ValueError, "q.*3 dimensions", _change("q", lambda q: q[None])),
    "q dtype": (TypeError, "q.*float64", _change("q", torch.Tensor.double)),
    "heads": (ValueError, "3 heads", _change("q", lambda q: q[:, :3])),
    "head size": (ValueError, "32", _change("q", lambda q: q[..., :32])),
    "offsets dtype": (TypeError, "cu_seqlens_q.*int32", _change("cu_seqlens_q", torch.Tensor.long)),
    "offsets list": (TypeError, "cu_seqlens_q.*Tensor", _set(cu_seqlens_q=[0, 9, 29])),
    "offsets rank": (ValueError, "cu_seqlens_q", _change("cu_seqlens_q", lambda x: x[None])),
    "no offsets": (ValueError, "cu_seqlens_q", _change("cu_seqlens_q", lambda x: x[:0])),
    "lengths count": (ValueError, "kv_lengths", _like_q("kv_lengths", lambda q: q[0, :, 0].int())),
    "lengths dtype": (TypeError, "kv_lengths.*int32", _like_q("kv_lengths", lambda q: q[:2, 0, 0])),
    "max_q_len": (ValueError, "max_q_len.*-1", _set(max_q_len=-1)),
    "max_kv_len": (ValueError, "max_kv_len.*-1", _set(max_kv_len=-1)),
    "limit type": (TypeError, "max_q_len.*int", _set(max_q_len=20.0)),
    "out shape": (ValueError, "out", _like_q("out", lambda q: q[1:].clone())),
    "out is q": (ValueError, "out.*overlap", _like_q("out", lambda q: q)),
    "window": (ValueError, "window.*-2", _set(window=(-2, 0))),
    "softcap": (ValueError, "softcap", _set(softcap=0)),
    "sinks": (ValueError, "sinks", _like_q("sinks", lambda q: q[0, :2, 0].float())),
    "mask": (TypeError, "mask", _set(mask=None)),
    "vsa": (NotImplementedError, "SkipSoftmax", _set(sparse=fovea.Vsa())),
    "sol": (NotImplementedError, "SkipSoftmax", _set(sparse=fovea.Sol())),
}
VARLEN = {
    "k rank": (ValueError, "k.*3 dimensions", _change("k", lambda k: k[None])),
    "v length": (ValueError, "v.*132", _change("v", lambda v: v[1:])),
    "v dtype": (TypeError, "v.*float16", _change("v", torch.Tensor.half)),
    "key offsets count": (ValueError, "cu_seqlens_k", _change("cu_seqlens_k", lambda x: x[:2])),
    "key offsets dtype": (TypeError, "cu_seqlens_k", _change("cu_seqlens_k", torch.Tensor.long)),
}
PAGED = {
    "empty pages": (ValueError, "page size.*is 0", _caches(lambda x: x[:, :0])),
    "huge pages": (
        ValueError,
        "k_cache has 1073741825 tokens",
        _caches(lambda x: x[:, :1].expand(-1, 2**30 + 1, -1, -1)),
    ),
    "cache rank": (ValueError, "k_cache.*4 dimensions", _caches(lambda x: x[0])),
    "cache pages": (ValueError, "v_cache", _change("v_cache", lambda v: v[1:])),
    "cache dtype": (TypeError, "float16", _caches(torch.Tensor.half)),
    "cache dtypes": (TypeError, "v_cache", _change("v_cache", lambda v: v.to(E4M3))),
    "e5m2": (TypeError, "k_cache.*e5m2", _caches(lambda x: x.to(torch.float8_e5m2))),
    "nvfp4": (TypeError, "k_cache.*uint8", _caches(torch.Tensor.byte)),
    "table dtype": (TypeError, "block_table.*int32", _change("block_table", torch.Tensor.long)),
    "table rank": (ValueError, "block_table", _change("block_table", lambda x: x[0])),
    "table rows": (ValueError, "block_table", _change("block_table", lambda x: x[:1])),
    "three tables": (
        ValueError,
        "block_table",
        _change("block_table", lambda x: torch.stack([x] * 3, 1)),
    ),
    "no lengths": (TypeError, "kv_lengths", _set(kv_lengths=None)),
    "layout": (ValueError, "layout is 'nhd'", _set(layout="nhd")),
    "scale dtype": (TypeError, "k_scale.*float32", _like_q("k_scale", lambda q: q[0, 0, :1])),
    "scale size": (ValueError, "v_scale", _like_q("v_scale", lambda q: q[0, 0, :2].float())),
    "scale type": (TypeError, "k_scale", _set(k_scale="1")),
    "k_scale nan": (ValueError, "k_scale", _set(k_scale=math.nan)),
    "v_scale inf": (ValueError, "v_scale", _set(v_scale=math.inf)),
    "out_dtype": (TypeError, "out_dtype.*int8", _set(out_dtype=torch.int8)),
    "out against out_dtype": (
        (TypeError, ValueError),
        "out_dtype",
        lambda given: {"out": torch.empty_like(given["q"]), "out_dtype": torch.float16},
    ),
}
CASES = {"varlen": BOTH | VARLEN, "paged": BOTH | PAGED}


@pytest.mark.parametrize(("form", "case"), [(f, case) for f in CASES for case in CASES[f]])
def test_refusal(random, form, case):
    kind, message, change = CASES[form][case]
    given = Requests(random, [9, 20], [33, 100]).arguments(form)
    with pytest.raises(kind, match=message):
        run(given | change(given))


@pytest.mark.parametrize("form", CASES)
def test_head_size_limits(random, form):
    for head_dim, limit, quant in [(513, 512, None), (264, 256, fovea.Sage())]:
        given = Requests(random, [2], [3], 2, head_dim).arguments(form)
        with pytest.raises(NotImplementedError, match=f"{head_dim}.*{limit}"):
            run(given, quant=quant)


@pytest.mark.gpu
@pytest.mark.parametrize("form", CASES)
def test_head_size_limit_of_skip_softmax(random, form, basic_quant):
    given = Requests(random, [2], [3], 2, 136).arguments(form)
    with pytest.raises(NotImplementedError, match=r"136.*128"):
        run(given, quant=basic_quant, sparse=fovea.SkipSoftmax(1.0))


def test_paged_backward_raises(random):
    given = Requests(random, [9, 20], [33, 100]).paged()
    expected, _ = run(given)
    out, _ = run(given, q=given["q"].clone().requires_grad_())
    assert out.equal(expected)
    with pytest.raises(NotImplementedError, match="pages, for which fovea has no backward pass"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("form", CASES)
def test_tensor_on_the_host(random, form):
    given = Requests(random, [9, 20], [33, 100]).arguments(form)
    given["sinks"] = random.normal(4, dtype=torch.float32)
    if form == "paged":
        given |= {"k_scale": given["sinks"][:1], "v_scale": given["sinks"][:1]}
    for name, tensor in given.items():
        if torch.is_tensor(tensor):
            with pytest.raises(ValueError, match=r"(?i)cpu"):
                run(given | {name: tensor.cpu()})
