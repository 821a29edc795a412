"""Clustered attention under `fovea.accelerate`."""

import pytest

import fovea
from fovea import Clustered, Config

from ..support import models
from ..support.models import (  # noqa: F401
    FAMILIES,
    forward,
    inputs,
    kernels_fixture,
    kinds,
    replace_dispatch,
    slow,
    transformer,
)
from ..support.modes import assert_same_bits, error

pytestmark = [pytest.mark.usefixtures("kernels"), models.UNCHANGED_IS_FINE]

BY_LAYER = """
kernel: fovea
quant: true
sparse: {algorithm: clustered, density: 0.2}
dense_layers: 0
overrides:
  - {layers: 2, sparse: {algorithm: clustered, density: 0.6}}
"""


@pytest.mark.parametrize("variant", FAMILIES)
def test_self_attention_is_sparse_and_the_text_is_the_sink(variant, monkeypatch):
    model, given = transformer(variant), inputs(variant, batch=1)
    dense = forward(model, given)
    with fovea.accelerate(model, Config(sparse=Clustered(0.3), kernel="fovea")):
        out = forward(model, given)
    sparse = Clustered(0.3, (0, models.TEXT) if "flux" in variant else None)
    replace_dispatch(monkeypatch, model, lambda *x: fovea.attention(*x, sparse=sparse))
    assert error(out, forward(model, given)) < 2e-6 < 1e-3 < error(out, dense)


def test_file_gives_each_layer_its_density(tmp_path, kernels):
    model = transformer("wan", num_layers=3)
    (tmp_path / "config.yaml").write_text(BY_LAYER)
    handle = fovea.accelerate(model, tmp_path / "config.yaml")
    forward(model, inputs("wan", batch=1))
    assert kinds(kernels) == {"int8": 1, "clustered+int8": 2, "exact": 3}
    rows = [row for row in handle.report() if row.role == "self"]
    assert [(row.layers, row.density) for row in rows] == [((0,), 1), ((1,), 0.2), ((2,), 0.6)]
    assert rows[2].kernel == "Clustered + Sage() on cpu"
    assert rows[2].why == "overrides[0]; density 0.6"


def test_other_roles_take_it_without_the_sink():
    model, given = transformer("ltx2"), inputs("ltx2", batch=1)
    override = {"roles": "video_to_audio", "sparse": Clustered(0.4)}
    handle = fovea.accelerate(model, Config(kernel="fovea", overrides=[override]))
    forward(model, given)
    (row,) = (row for row in handle.report() if row.density < 1)
    assert (row.role, row.shape[1:3], row.density) == ("video_to_audio", (12, 264), 0.4)


@pytest.mark.oldest
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("variant", "layers"), [("flux", 1), slow("wan", 10)])
def test_compiled_blocks_equal_eager_ones(variant, layers, kernels):
    """Ten settings are more than the compiler would otherwise compile one function for."""
    model, given = transformer(variant, num_layers=layers), inputs(variant, batch=1)
    overrides = [{"layers": i, "sparse": Clustered(0.05 * (i + 1))} for i in range(layers)]
    fovea.accelerate(model, Config(sparse=Clustered(), kernel="fovea", overrides=overrides))
    expected, ran = forward(model, given), kinds(kernels)
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert_same_bits(forward(model, given), expected)
    assert kinds(kernels) == ran
    assert ran["clustered"] == max(layers, 2)
