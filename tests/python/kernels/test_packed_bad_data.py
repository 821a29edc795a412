"""Page numbers, lengths and offsets that are wrong, and that only the device can see."""

import pytest
import torch

from ..support.modes import assert_matches
from ..support.packed import E4M3, Requests, assert_same_result, run

QUERIES, KEYS = [20, 70, 9], [33, 100, 50]

# The form, the tensor, which entry becomes what, and the requests that this spoils.
FAULTS = {
    "page past the pool": ("paged", "block_table", (1, 0), 16, {1}),
    "last page far past the pool": ("paged", "block_table", (1, 6), 2**31 - 1, {1}),
    "negative page": ("paged", "block_table", (0, 2), -3, {0}),
    "length past the table": ("paged", "kv_lengths", 1, 113, {1}),
    "huge length": ("paged", "kv_lengths", 2, 2**31 - 1, {2}),
    "negative length": ("paged", "kv_lengths", 0, -7, {0}),
    "length past its span": ("varlen", "kv_lengths", 0, 34, {0}),
    "negative used length": ("varlen", "kv_lengths", 2, -(2**31), {2}),
    "key offset past the end": ("varlen", "cu_seqlens_k", 3, 184, {2}),
    "negative key offset": ("varlen", "cu_seqlens_k", 0, -5, {0}),
    "huge key offset": ("varlen", "cu_seqlens_k", 1, 2**31 - 1, {0, 1}),
    "query offsets descend": ("paged", "cu_seqlens_q", 1, 95, {0, 1, 2}),
    "query offset past the end": ("varlen", "cu_seqlens_q", 3, 12345, {0, 1, 2}),
    "negative query offset": ("paged", "cu_seqlens_q", 0, -(2**31), {0, 1, 2}),
}


def _good_and_bad(requests, fault):
    form, name, index, value, _ = FAULTS[fault]
    good = requests.arguments(form) | {"max_kv_len": 1000}
    good.setdefault(name, requests.random.lengths(*KEYS))
    changed = good[name].clone()
    changed[index] = value
    return good, good | {name: changed}


def _assert_spoils(spoiled, good, bad, **options):
    """Those requests' rows are NaN, and the others are as before."""
    expected, (out, lse) = run(good, **options), run(bad, **options)
    rows = torch.tensor([b in spoiled for b, count in enumerate(QUERIES) for _ in range(count)])
    out, lse, *expected = (x.cpu().float() for x in (out, lse, *expected))
    assert expected[0].isfinite().all()
    assert out[rows].isnan().all()
    assert lse[:, rows].isnan().all()
    assert out[~rows].equal(expected[0][~rows])
    assert lse[:, ~rows].equal(expected[1][:, ~rows])


@pytest.mark.ragged
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_gives_nan_rows(random, basic_quant, fault):
    requests = Requests(random, QUERIES, KEYS)
    _assert_spoils(FAULTS[fault][-1], *_good_and_bad(requests, fault), quant=basic_quant)


@pytest.mark.parametrize("fault", ["negative page", "huge length", "query offsets descend"])
def test_nan_survives_every_ending(random, monkeypatch, fault):
    """A sink, a scale of zero, saturation and the merge of splits could each hide it."""
    requests = Requests(random, QUERIES, KEYS)
    requests.k, requests.v = requests.k.to(E4M3), requests.v.to(E4M3)
    calls = (FAULTS[fault][-1], *_good_and_bad(requests, fault))
    options = {"sinks": random.normal(4, dtype=torch.float32), "window": (3, 0), "v_scale": 0.0}
    for splits in ("1", "3"):
        monkeypatch.setenv("FOVEA_SPLITS", splits)
        _assert_spoils(*calls, out_dtype=E4M3, **options)


@pytest.mark.parametrize("side", [0, 1])
def test_bad_page_in_one_of_two_tables(random, basic_quant, side):
    good = Requests(random, QUERIES, KEYS).paged(separate=True)
    table = good["block_table"].clone()
    table[2, side, 3] = len(good["k_cache"])
    _assert_spoils({2}, good, good | {"block_table": table}, quant=basic_quant)


@pytest.mark.ragged
@pytest.mark.parametrize("page_size", [1, 5, 48])
def test_bad_page_of_any_size(random, basic_quant, page_size):
    good = Requests(random, QUERIES, KEYS).paged(page_size)
    for column, page in [(0, -1), ((KEYS[1] - 1) // page_size, len(good["k_cache"]))]:
        table = good["block_table"].clone()
        table[1, column] = page
        _assert_spoils({1}, good, good | {"block_table": table}, quant=basic_quant)


@pytest.mark.parametrize("form", ["varlen", "paged"])
@pytest.mark.parametrize(("limit", "length"), [("max_q_len", 70), ("max_kv_len", 100)])
def test_request_past_a_limit(random, monkeypatch, basic_quant, form, limit, length):
    requests = Requests(random, QUERIES, KEYS)
    good, rows = requests.arguments(form), requests.rows(1)
    for value in (length - 1, 50):
        out, lse = run(good | {limit: value}, quant=basic_quant)
        assert out[rows].isnan().all()
        assert lse[:, rows].isnan().all()
        for other in (0, 2):
            expected = requests.expected_of(other, causal=True)[0]
            assert_matches(out[requests.rows(other)], expected, basic_quant)
    monkeypatch.setenv("FOVEA_CHECK", "1")
    with pytest.raises(ValueError, match=rf"\b{length}\b"):
        run(good | {limit: 50}, quant=basic_quant)


@pytest.mark.parametrize("fault", FAULTS)
def test_fovea_check_names_the_value(random, monkeypatch, fault):
    _, name, _, value, _ = FAULTS[fault]
    good, bad = _good_and_bad(Requests(random, QUERIES, KEYS), fault)
    expected = run(good)
    monkeypatch.setenv("FOVEA_CHECK", "1")
    with pytest.raises(ValueError, match=rf"{name}.*{value}\b"):
        run(bad)
    # Nor does it object to the table's unused entries.
    assert_same_result(run(good), expected)
