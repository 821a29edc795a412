"""Requests of different lengths, packed end to end or laid out in pages."""

import itertools
import math

import torch

import fovea

from . import reference
from .modes import assert_result, assert_same_bits, mild

E4M3 = torch.float8_e4m3fn
# Table entries that no key needs.
NO_PAGE = 2**30


def offsets_of(lengths):
    return list(itertools.accumulate(lengths, initial=0))


def filled(shape, value, like):
    return torch.tensor(value).to(like.dtype).to(like.device).expand(shape).contiguous()


def _wide(x):
    return x.half() if x.dtype == E4M3 else x


class Requests:
    """`q`, `k` and `v` are [tokens, heads, head size], with the requests in order."""

    def __init__(self, random, queries, keys, heads=4, head_dim=64, *, kv_heads=2, **options):
        self.random, self.queries, self.keys = random, list(queries), list(keys)
        self.q_offsets, self.k_offsets = offsets_of(queries), offsets_of(keys)
        self.q, self.k, self.v = self._draw(heads, head_dim, kv_heads, **options)

    def _draw(self, heads, head_dim, kv_heads, **options):
        shape = (1, sum(self.queries), heads, head_dim)
        inputs = self.random.qkv(*shape, keys=sum(self.keys), kv_heads=kv_heads, **options)
        return (x[0] for x in mild(*inputs))

    def rows(self, request):
        return slice(*self.q_offsets[request : request + 2])

    def own_keys(self, request):
        return slice(*self.k_offsets[request : request + 2])

    def _common(self):
        return {
            "q": self.q,
            "cu_seqlens_q": self.random.lengths(*self.q_offsets),
            "max_q_len": max(self.queries),
            "max_kv_len": max(self.keys),
        }

    def varlen(self):
        """Arguments of `varlen_attention`."""
        offsets = self.random.lengths(*self.k_offsets)
        return self._common() | {"k": self.k, "v": self.v, "cu_seqlens_k": offsets}

    def paged(self, page_size=16, *, layout="NHD", separate=False, fill=math.nan, spare=2):
        """Arguments of `paged_attention`, with shuffled pages and `fill` in every unused slot.

        With `separate`, K and V have their own tables into one pool.
        """
        counts = torch.tensor([-(-length // page_size) for length in self.keys])
        used = torch.arange(max(counts.max().item(), 1)) < counts[:, None]
        sides, needed = 1 + separate, counts.sum().item()
        pages = sides * needed + spare
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(pages))
        tables = torch.full((sides, *used.shape), NO_PAGE)
        tables[:, used] = order[: sides * needed].view(sides, needed)

        inner = (page_size, self.k.shape[1]) if layout == "NHD" else (self.k.shape[1], page_size)
        pools = [filled((pages, *inner, self.k.shape[2]), fill, self.k) for _ in range(3 - sides)]
        present = torch.arange(used.shape[1] * page_size) < torch.tensor(self.keys)[:, None]
        request, token = present.nonzero().T
        for side, tokens in [(0, self.k), (-1, self.v)]:
            pool = pools[side] if layout == "NHD" else pools[side].transpose(1, 2)
            place = tables[side][request, token // page_size], token % page_size
            # As bytes, since not every version of PyTorch can index E4M3.
            pool.view(torch.uint8)[place] = tokens.view(torch.uint8)
        table = tables.transpose(0, 1).contiguous() if separate else tables[0]
        return self._common() | {
            "k_cache": pools[0],
            "v_cache": pools[-1],
            "block_table": table.int().to(self.q.device),
            "kv_lengths": self.random.lengths(*self.keys),
            "layout": layout,
        }

    def arguments(self, form):
        """`form` is "varlen" or "paged"."""
        return getattr(self, form)()

    def expected_of(self, request, **options):
        """One request's output [queries,H,D] and LSE [H,queries], in float64."""
        keys = self.own_keys(request)
        inputs = (self.q[self.rows(request)], self.k[keys], self.v[keys])
        out, lse = reference.attention(*(_wide(x)[None] for x in inputs), **options)
        return out[0], lse[0]

    def expected(self, **options):
        parts = [self.expected_of(request, **options) for request in range(len(self.keys))]
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)

    def check(self, arguments, quant, *, causal=True, label="", **options):
        """Compares a call's output and LSE with the reference, and returns both."""
        result = run(arguments, quant=quant, causal=causal, **options)
        assert result[0].dtype == self.q.dtype
        assert result[0].is_contiguous()
        assert_result(result, self.expected(causal=causal, **options), quant, label)
        return result


def run(arguments, **options):
    """The output and LSE of the function that `arguments` are for. The default is causal."""
    function = fovea.paged_attention if "block_table" in arguments else fovea.varlen_attention
    return function(**{"causal": True, "return_lse": True} | arguments | options)


def assert_same_result(result, expected):
    assert_same_bits(result[0], expected[0])
    assert_same_bits(result[1], expected[1])


def assert_rounded_to_e4m3(out, expected):
    """Three bits of mantissa, steps of 2^-9 below 2^-6, and saturation at 448."""
    assert (out.dtype, out.shape) == (E4M3, expected.shape)
    expected = expected.clamp(-448, 448)
    # The last term is the exact kernel's own error.
    allowed = (expected.abs() / 16).clamp(min=2**-10) + 0.005 * expected.abs().amax(-1, True)
    excess = (out.float() - expected).abs() / allowed
    assert (excess <= 1).all(), f"{excess.max().item():.3g} times the allowed error"
