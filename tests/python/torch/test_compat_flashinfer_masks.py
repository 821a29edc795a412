"""Custom masks in FlashInfer's two wrappers."""

import math
from random import Random

import numpy as np
import pytest
import torch

from fovea.compat import BatchPrefillWithPagedKVCacheWrapper as Paged
from fovea.compat import BatchPrefillWithRaggedKVCacheWrapper as Ragged

from ..support.modes import assert_matches, assert_result, fovea_operator_calls
from ..support.packed import E4M3, NO_PAGE, Requests, assert_same_result, offsets_of

FORMS = ["ragged", "paged"]


class Case:
    """Requests with a random mask each, and a wrapper for them."""

    def __init__(self, requests, form, *, layout="NHD", page_size=5, **options):
        self.requests, lengths = requests, requests.random.lengths
        generator = torch.Generator().manual_seed(len(requests.k))
        shapes = zip(requests.queries, requests.keys, strict=True)
        self.masks = [torch.rand(shape, generator=generator) < 0.6 for shape in shapes]
        sizes = (requests.q.shape[1], *requests.k.shape[1:])
        if form == "ragged":
            self.wrapper = Ragged(requests.q, layout, **options)
            self.lists = [lengths(*requests.q_offsets), lengths(*requests.k_offsets), *sizes]
            self.keys = [x.transpose(0, int(layout == "HND")) for x in (requests.k, requests.v)]
        else:
            paged = requests.paged(page_size, layout=layout)
            table = paged["block_table"]
            pages = offsets_of(-(-length // page_size) for length in requests.keys)
            last = ((length - 1) % page_size + 1 for length in requests.keys)
            self.wrapper = Paged(requests.q, layout, paged_kv_indices_buf=table, **options)
            self.lists = [paged["cu_seqlens_q"], lengths(*pages), table[table != NO_PAGE]]
            self.lists += [lengths(*last), *sizes, page_size]
            self.keys = [(paged["k_cache"], paged["v_cache"])]

    def flat(self):
        return torch.cat([mask.flatten() for mask in self.masks]).to(self.requests.q.device)

    def packed(self):
        parts = [np.packbits(mask.numpy().flatten(), bitorder="little") for mask in self.masks]
        return torch.from_numpy(np.concatenate(parts)).to(self.requests.q.device)

    def plan(self, **options):
        self.wrapper.plan(*self.lists, **{"custom_mask": self.flat()} | options)
        return self

    def run(self, **options):
        form = {"return_lse": True, "lse_base": "ln", "lse_layout": "HN"}
        return self.wrapper.run(self.requests.q, *self.keys, **form | options)

    def expected(self, **options):
        parts = [
            self.requests.expected_of(request, mask=mask.to(self.requests.q.device), **options)
            for request, mask in enumerate(self.masks)
        ]
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)


@pytest.fixture
def requests(random):
    """The first three are padded to one size."""
    return Requests(random, [9, 15, 12, 70, 0, 20, 1], [100, 65, 127, 70, 16, 0, 3])


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("form", FORMS)
def test_mask_replaces_causal(requests, form, layout):
    case = Case(requests, form, layout=layout)
    case.masks[0][4] = False
    result = case.plan(causal=True).run()
    assert (result[0].dtype, result[0].is_contiguous()) == (requests.q.dtype, True)
    assert_result(result, case.expected(), None)
    assert result[0][4].eq(0).all()

    # The packed mask wins, and a plan without a mask forgets it.
    case.plan(custom_mask=~case.flat(), packed_custom_mask=case.packed())
    assert_same_result(case.run(), result)
    assert_result(case.plan(custom_mask=None).run(), requests.expected(), None)


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_with_a_window_and_a_cap(random, seed):
    dice = Random(seed)
    count, longest = dice.randint(1, 9), dice.choice([3, 20, 150])
    queries, keys = ([dice.randint(least, longest) for _ in range(count)] for least in (1, 0))
    requests = Requests(random, queries, keys)
    case = Case(requests, FORMS[seed % 2], page_size=dice.choice([1, 5, 16, 48]))
    left = dice.randint(0, longest)
    case.plan(window_left=left, logits_soft_cap=2.0, sm_scale=0.2)
    assert_result(case.run(), case.expected(window=(left, -1), softcap=2.0, scale=0.2), None)


@pytest.mark.parametrize("form", FORMS)
def test_plan_keeps_its_own_copy(requests, form):
    """Of a buffer that is longer than the batch needs."""
    case = Case(requests, form)
    buffer = torch.cat([case.flat(), case.flat()])
    case.plan(custom_mask=buffer)
    buffer.zero_()
    assert_result(case.run(), case.expected(), None)


@pytest.mark.parametrize("form", FORMS)
def test_padding_reads_no_other_request(requests, form):
    for x in (requests.k, requests.v):
        x[requests.own_keys(1)] = math.nan
    requests.q[requests.rows(1)] = math.nan
    case = Case(requests, form).plan()
    out, expected = case.run()[0], case.expected()[0]
    for request in (0, 2):
        assert_matches(out[requests.rows(request)], expected[requests.rows(request)], None)


@pytest.mark.parametrize("narrow", ["kv", "qkv"])
def test_fp8_cache_with_scales_and_sinks(device, random, requests, narrow):
    for name in narrow:
        setattr(requests, name, getattr(requests, name).to(E4M3))
    case, sinks = Case(requests, "paged").plan(), random.normal(4, dtype=torch.float32)
    out = torch.empty_like(requests.q, dtype=torch.float16)
    scales = {"k_scale": torch.full((1,), 0.5, device=device), "v_scale": 3.0}
    result = case.run(out=out, sinks=sinks, window_left=30, **scales)
    assert result[0] is out
    expected, lse = case.expected(scale=0.0625, sinks=sinks, window=(30, -1))
    assert_result(result, (3 * expected, lse), None)


@pytest.mark.cpu
def test_similar_requests_share_a_call(random):
    case = Case(Requests(random, [8] * 40, range(70, 110)), "paged").plan()
    assert len(fovea_operator_calls(case.run)) == 1


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("form", FORMS)
def test_compile_without_a_break(requests, fresh_compiler, form):
    case = Case(requests, form).plan()
    compiled = torch.compile(case.run, fullgraph=True, backend="aot_eager")
    assert_same_result(compiled(), case.run())


@pytest.mark.parametrize("form", FORMS)
def test_refusals(requests, form):
    case = Case(requests, form)
    with pytest.raises(ValueError, match=f"custom_mask has {len(case.flat()) - 1} entries"):
        case.plan(custom_mask=case.flat()[1:])
    with pytest.raises(TypeError, match=r"custom_mask.*bool"):
        case.plan(custom_mask=case.flat().float())
    whole = torch.from_numpy(np.packbits(case.flat().cpu().numpy(), bitorder="little"))
    with pytest.raises(ValueError, match="segment_packbits"):
        case.plan(packed_custom_mask=whole)
    with pytest.raises(NotImplementedError, match=r"custom_mask.*use_cuda_graph"):
        Case(requests, form, use_cuda_graph=True).plan()


def test_bad_pages_are_never_followed(requests):
    case = Case(requests, "paged")
    for page in (-1, len(case.keys[0][0])):
        case.lists[2][7] = page
        with pytest.raises(ValueError, match=f"names page {page};"):
            case.plan().run()
    lengths = requests.random.lengths
    for message, length in [("negative", -1), ("131.*at most 130", 131)]:
        with pytest.raises(ValueError, match=f"seq_lens.*{message}"):
            case.plan(seq_lens=lengths(length, *[0] * 6))
