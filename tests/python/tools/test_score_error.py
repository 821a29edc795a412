"""The table of what INT8 scores cannot hold, with one head."""

import importlib
from pathlib import Path


def test_finer_scales_mend_only_the_long_key(monkeypatch, device, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    importlib.import_module("score_error").main(heads=1, device=device.type)
    rows = capsys.readouterr().out.splitlines()[2:]
    errors = [[float(cell) for cell in row.split("|")[3:-1]] for row in rows]
    assert [finer < default / 2 for default, finer, _, _ in errors] == [False, True, False]
    for default, _, wide_values, exact in errors:
        assert exact <= 0.003 < default / 2 < wide_values
