"""`fovea.Clustered` as a value, and with `fovea.order` under the compiler."""

import pytest
import torch

import fovea
from fovea import BlockSparse, Clustered, Sage, SkipSoftmax, Sol, Vsa

from ..support.modes import assert_same_bits


def test_it_is_a_value():
    assert {Clustered(0.2, [3, 9]), Clustered(0.2, (3, 9))} == {Clustered(0.2, (3, 9))}
    assert hash(Clustered(sink=[[0, 1], (5, 9)])) == hash(Clustered(sink=((0, 1), (5, 9))))


@pytest.mark.parametrize(
    ("settings", "kind", "saying"),
    [
        ({"density": 0}, ValueError, "density is 0"),
        ({"density": 1.01}, ValueError, "at most 1"),
        ({"density": "0.1"}, TypeError, "density must be a number"),
        ({"sink": 5}, TypeError, "sink must be a tuple"),
        ({"sink": (1, 2, 3)}, ValueError, "sink has 3 entries"),
        ({"sink": [(0, 1), 7]}, TypeError, r"sink\[1\] must be a tuple"),
        ({"sink": [(0, 1), (2, 2.5)]}, TypeError, r"sink\[1\]\[1\] must be an int"),
        ({"sink": [(0, 1), (9, 2)]}, ValueError, "start <= stop"),
        ({"sink": [(i, i + 1) for i in range(9)]}, ValueError, "9 ranges; the limit is 8"),
    ],
)
def test_bad_settings(settings, kind, saying):
    with pytest.raises(kind, match=saying):
        Clustered(**settings)


@pytest.mark.parametrize(
    "sink", [None, [], (7, 9), [(7, 9)], [(9 * i, 9 * i + 2) for i in range(8)]]
)
def test_every_sink_comes_first(random, sink):
    q, k, _ = random.qkv(1, 300, 2, 64)
    ranges = [sink] if isinstance(sink, tuple) else sink or []
    tokens = [token for each in ranges for token in range(*each)]
    for order in fovea.order(q, k, Clustered(sink=sink)):
        assert order[0, :, : len(tokens)].tolist() == [tokens] * 2
        assert order[0].sort().values.tolist() == [list(range(300))] * 2


def test_guard_can_make_it_denser():
    assert Clustered(0.1, (0, 5))._denser(1) == Clustered(0.2, (0, 5))
    assert Clustered(0.1)._denser(3) is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_serves_every_length_and_sink(random):
    def call(video, text):
        joint, length = torch.cat([text, video, text], 1), text.shape[1]
        sparse = Clustered(0.4, [(0, length), (joint.shape[1] - length, joint.shape[1])])
        return (
            fovea.attention(joint, joint, joint, sparse=sparse, quant=Sage()),
            fovea.attention(video, joint, joint, sparse=Clustered(0.4, (0, length))),
            fovea.route(joint, joint, sparse).flatten(),
            torch.cat([each.flatten() for each in fovea.order(video, joint[:, :, :1], sparse)]),
        )

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ((210, 9), (351, 70)):
            tensors = [random.normal(1, tokens, 2, 64) for tokens in lengths]
            for result, expected in zip(compiled(*tensors), call(*tensors), strict=True):
                assert_same_bits(result, expected)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("name", ["vsa", "sol", "clustered", "skip", "pattern"])
def test_tracers_know_the_shape_of_an_order(random, name, layout):
    q, k, _ = random.qkv(2, 210, 4, 64, kv_heads=2)
    q, k = (x if layout == "NHD" else x.transpose(1, 2) for x in (q, k))
    sparse = {
        "vsa": Vsa(),
        "sol": Sol(token_order="hilbert"),
        "clustered": Clustered(),
        "skip": SkipSoftmax(9),
        "pattern": BlockSparse(random.keep(2, 2), 128),
    }[name]
    if name == "vsa":
        k = q
    call = fovea._call.describe({"q": q, "k": k, "layout": layout}, sparse=sparse, grid=(5, 6, 7))
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.fovea.order, call.flatten(), test_utils=checks)
