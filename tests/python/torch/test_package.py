"""The public values, and the extension behind them."""

import ast
import dataclasses
import pickle
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fovea

from ..support.modes import Random, assert_same_bits


def test_recipe_is_a_value():
    recipe = fovea.Sage(k_block=4)
    assert {recipe, pickle.loads(pickle.dumps(recipe))} == {fovea.Sage(k_block=4)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.k_block = 3


def test_sparse_settings_are_values():
    modes = [fovea.Vsa(0.5), fovea.Sol(sink=[np.int64(0), 7]), fovea.SkipSoftmax(np.float32(3))]
    expected = {fovea.Vsa(0.5), fovea.Sol(sink=(0, 7)), fovea.SkipSoftmax(3)}
    assert {*modes, *pickle.loads(pickle.dumps(modes))} == expected
    with pytest.raises(dataclasses.FrozenInstanceError):
        modes[0].sparsity = 2


def test_pattern_describes_itself():
    ints = torch.zeros(5, dtype=torch.int32)
    pattern = fovea.BlockSparse.from_bsr(ints, ints, 128)
    assert pattern.block_size == 128
    assert repr(pattern) == "BlockSparse(indptr of shape [5], block_size=128)"


def test_build_info():
    info = fovea.build_info()
    assert info.version == fovea.__version__
    assert info.cpu_kernel in info.cpu_kernels
    assert info.cpu_kernels[-1] == "portable"
    assert bool(info.cuda_version) == bool(info.gpu_architectures)


def test_explain(device, random):
    q, k, v = random.qkv(1, 500, 2, 64)
    exact, quantized = fovea.explain(q, k, v), fovea.explain(q, k, v, quant=fovea.Sage())
    backend = exact.backend
    assert backend in {"cpu": ["cpu"], "cuda": ["sm90", "sm80", "sm86"]}[device.type]
    assert quantized.backend == backend
    assert exact.kernel != quantized.kernel
    assert quantized.workspace_bytes >= k.numel() + v.numel()
    assert fovea.explain(q, k, v, backend=backend, return_lse=True).kernel == exact.kernel
    for part in (backend, exact.kernel, exact.reason, f"{exact.workspace_bytes:,}"):
        assert part
        assert part in str(exact)
    for sparse in (fovea.Vsa(0.5), fovea.Sol()):
        plan = fovea.explain(q, k, v, sparse=sparse, grid=(5, 10, 10))
        assert f"{type(sparse).__name__} chooses the routes" in plan.reason


def test_extension_loads_without_pytorch():
    """So one build serves every version of PyTorch."""
    script = (
        "import importlib.util, pathlib, sys\n"
        "spec = importlib.util.spec_from_file_location('_core', sys.argv[1])\n"
        "print(importlib.util.module_from_spec(spec).__name__)\n"
        "print('libtorch' in pathlib.Path('/proc/self/maps').read_text())\n"
    )
    command = [sys.executable, "-I", "-c", script, fovea._core.__file__]
    assert subprocess.check_output(command, text=True).split() == ["_core", "False"]


def test_calls_from_several_threads(random, basic_quant):
    inputs = [random.qkv(1, 200 + i, 2, 64) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda qkv: fovea.attention(*qkv, quant=basic_quant), inputs))
    for qkv, result in zip(inputs, results, strict=True):
        assert_same_bits(result, fovea.attention(*qkv, quant=basic_quant))


def test_other_threads_run_during_a_cpu_call():
    q, k, v = Random(torch.device("cpu")).qkv(1, 8192, 1, 128)
    out = torch.full_like(q, torch.nan)
    worker = threading.Thread(target=fovea.attention, args=(q, k, v), kwargs={"out": out})
    worker.start()
    seen_half_done = False
    while worker.is_alive() and not seen_half_done:
        # tolist keeps the GIL, so it can see a mix only if the call has let go of it.
        missing = [x != x for x in out[0, ::512, 0, 0].tolist()]
        seen_half_done = any(missing) and not all(missing)
        time.sleep(0.001)
    worker.join()
    assert seen_half_done


@pytest.mark.oldest
def test_import_needs_no_private_name_and_loads_no_more_than_attention():
    script = """
import sys, torch

names = ["_len_torch_dispatch_stack", "_dispatch_tls_is_dispatch_key_included", "_has_storage"]
removed = [(torch._C, name) for name in [*names, "_get_tracing_state", "_DisableFuncTorch"]] + [
    (torch._C._nn, "scaled_dot_product_attention"),
    (torch.autograd.forward_ad, "_current_level"),
    (torch.utils._python_dispatch, "_disable_current_modes"),
    (torch._subclasses.fake_tensor, "FakeTensor"),
]
kept = [(owner, name, getattr(owner, name)) for owner, name in removed]
for owner, name in removed:
    delattr(owner, name)
import fovea

lazy = ["fovea.compat", "fovea.config", "fovea.integrations", "fovea.parallel", "pydantic"]
assert not {*lazy, "torch._dynamo"} & sys.modules.keys()
x = torch.ones(1, 1, 1, 8)
try:
    fovea.attention(x, x, x)
except AttributeError as error:
    print(error.name)

for entry in kept:
    setattr(*entry)
assert {"compat", "parallel", "Config", "accelerate"} < set(dir(fovea))
assert fovea.Config is fovea.config.Config
assert fovea.parallel.attention(x, x, x, fovea.parallel.Mesh()).equal(x)
assert fovea.compat.scaled_dot_product_attention(x, x, x).equal(x)
"""
    # The call that needs a missing name says which, and does not go on without its guard.
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "_current_level\n"


def test_no_private_name_is_looked_up_when_its_module_loads():
    module = ast.parse(Path(fovea.__file__).with_name("_torch.py").read_text())
    loaded = [node for node in module.body if not isinstance(node, (ast.FunctionDef, ast.Expr))]
    assert not re.findall(r"\w\._\w+|import _\w+", "\n".join(map(ast.unparse, loaded)))
