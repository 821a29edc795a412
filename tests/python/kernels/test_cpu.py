"""What is particular to the CPU: a kernel for each instruction set, fp32 inputs, and threads."""

import pytest
import torch

import fovea

from ..support import reference, sparse_methods
from ..support.modes import MODES, Random, additive, assert_result, assert_same_bits, check, error


@pytest.fixture
def random():
    return Random(torch.device("cpu"))


@pytest.fixture(params=fovea.build_info().cpu_kernels)
def kernel(request, monkeypatch):
    monkeypatch.setenv("FOVEA_CPU_KERNEL", request.param)
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_kernel(random, kernel, quant, dtype):
    assert fovea.build_info().cpu_kernel == kernel
    for head_dim in (33, 128):
        q, k, v = random.qkv(2, 131, 2, head_dim, keys=333, kv_heads=1, dtype=dtype)
        assert kernel in fovea.explain(q, k, v, quant=quant).kernel
        check(q, k, v, quant)
        check(q, k, v, quant, causal=True, kv_lengths=random.lengths(300, 70))
        check(q, k, v, quant, mask=random.keep(2, 1, 1, 333))
        check(q, k, v, quant, mask=additive(random.keep(131, 333)))


def sparse_case(name, random, head_dim, dtype=torch.bfloat16):
    q, k, v = sparse_methods.make_inputs(name, random, 1, 450, 2, head_dim, kv_heads=1, dtype=dtype)
    return sparse_methods.make_method(name, random, q, k, v, grid=(5, 9, 10)), q, k, v


@pytest.mark.parametrize("name", sparse_methods.METHODS)
def test_each_kernel_when_sparse(random, kernel, name):
    for quant, head_dim, dtype in [
        (None, 33, torch.float32),
        (None, 256, torch.bfloat16),
        (fovea.Sage(), 64, torch.bfloat16),
        (fovea.Sage(pv="fp8"), 72, torch.float16),
    ]:
        method, q, k, v = sparse_case(name, random, head_dim, dtype)
        assert kernel in fovea.explain(q, k, v, quant=quant, **method.arguments()).kernel
        sparse_methods.check(method, q, k, v, quant, gauss=name != "skip", close_calls=True)


@pytest.mark.parametrize("name", sparse_methods.METHODS)
def test_sparse_fp32_keeps_its_precision(random, name):
    method, q, k, v = sparse_case(name, random, 64, torch.float32)
    out, routes = sparse_methods.check(method, q, k, v, None, gauss=False)
    assert error(out, method.attention(q, k, v, routes)[0]) < 1e-5


def test_fp32_keeps_its_precision(random, kernel):
    q, k, v = random.qkv(1, 100, 2, 64, keys=1000, dtype=torch.float32)
    assert error(fovea.attention(q, k, v), reference.attention(q, k, v)[0]) < 1e-5


def test_buffer_prepared_under_another_kernel(random, kernel, monkeypatch):
    q, k, v = random.qkv(1, 100, 2, 64)
    prepared = fovea.prepare(k, v, quant=MODES["int8"])
    monkeypatch.delenv("FOVEA_CPU_KERNEL")
    assert_result(fovea.attend(q, prepared), reference.attention(q, k, v), MODES["int8"])


def test_unknown_kernel(random, monkeypatch):
    monkeypatch.setenv("FOVEA_CPU_KERNEL", "mmx")
    with pytest.raises(ValueError, match=r"FOVEA_CPU_KERNEL.*mmx.*portable"):
        fovea.attention(*random.qkv(1, 8, 1, 64))


def assert_threads_agree(q, k, v, **options):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(fovea.attention(q, k, v, **options))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


def test_thread_count_does_not_change_the_bits(random, quant):
    assert_threads_agree(*random.qkv(1, 500, 3, 64, keys=2500), quant=quant)


@pytest.mark.parametrize("name", sparse_methods.METHODS)
def test_thread_count_does_not_change_sparse_bits(random, quant, name):
    method, q, k, v = sparse_case(name, random, 128)
    assert_threads_agree(q, k, v, quant=quant, **method.arguments())
