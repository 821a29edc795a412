"""Any combination of shapes and options matches the reference."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ..support.modes import MODES, Random, additive, check, modes_on
from ..support.properties import seeded

LENGTHS = st.integers(1, 400) | st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193, 256])
SIDES = st.integers(-1, 2) | LENGTHS
RARELY = st.sampled_from([False, False, False, True])


def _draw_mask(draw, random, shape):
    shape = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, 3)) :]
    keep = random.keep(*shape, share=draw(st.sampled_from([0.1, 0.5, 0.95])))
    dtype = draw(st.sampled_from([torch.bool, torch.bfloat16, torch.float16, torch.float32]))
    if dtype == torch.bool:
        return keep
    return additive(keep, dtype) + random.normal(*shape, std=0.5, dtype=dtype)


@seeded(200)
@given(data=st.data())
def test_any_call_matches(device, data):
    draw = data.draw
    random = Random(device, seed=draw(st.integers(0, 1000)))
    quant = MODES[draw(st.just("exact") | st.sampled_from(modes_on(device)))]
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = draw(LENGTHS), draw(LENGTHS)
    head_dim = draw(st.integers(24, 256) | st.sampled_from([64, 128]))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    padding = draw(st.sampled_from([0, 0, 3, 8]))
    inputs = random.qkv(
        batch,
        queries,
        kv_heads * group,
        head_dim + padding,
        keys=keys,
        kv_heads=kv_heads,
        dtype=dtype,
    )
    q, k, v = (x[..., padding:] for x in inputs)
    # The bounds are on averages, and a call may have just one row. These leave room for chance.
    q *= 0.5
    v += 0.25

    options = {"causal": draw(st.booleans()), "layout": draw(st.sampled_from(["NHD", "HND"]))}
    if options["layout"] == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if draw(st.booleans()):
        options["scale"] = draw(st.floats(-1, 1)) * head_dim**-0.5
    if draw(st.booleans()):
        options["kv_lengths"] = random.lengths(*(draw(st.integers(0, keys)) for _ in range(batch)))
    if draw(st.booleans()):
        options["mask"] = _draw_mask(draw, random, (batch, kv_heads * group, queries, keys))
    if draw(RARELY):
        options["window"] = (draw(SIDES), draw(SIDES))
    if draw(RARELY):
        options["softcap"] = draw(st.floats(0.25, 50))
    if draw(RARELY):
        options["sinks"] = random.normal(kv_heads * group, mean=2, dtype=torch.float32)
    check(q, k, v, quant, **options)
