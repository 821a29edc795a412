"""Fixtures that run a test on every backend and in every mode."""

import functools

import pytest
import torch

import fovea

from .support import ranks
from .support.modes import MAIN_MODES, MODES, Random, why_no_fp8


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests so marked")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if _is_exhaustive(item)])
        items[:] = [item for item in items if not _is_exhaustive(item)]


def _is_exhaustive(item):
    return item.get_closest_marker("exhaustive") is not None


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "cpu: has nothing to show on a GPU")
    config.addinivalue_line("markers", "ragged: a quick pass over every kernel, for a sanitizer")
    config.addinivalue_line("markers", "unsplit: on a GPU, also runs with the keys in one piece")


@functools.cache
def _why_no_gpu():
    if not torch.cuda.is_available():
        return "no GPU"
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
    try:
        fovea.explain(x, x, x)
    except NotImplementedError as refusal:
        return str(refusal)
    return None


def pytest_generate_tests(metafunc):
    """A test that needs `device` runs on each backend, or on one alone if marked `gpu` or `cpu`."""
    if "device" in metafunc.fixturenames:
        gpu = pytest.param("cuda", marks=pytest.mark.gpu)
        names = ["cuda"] if metafunc.definition.get_closest_marker("gpu") else ["cpu", gpu]
        if metafunc.definition.get_closest_marker("cpu"):
            names = ["cpu"]
        if metafunc.definition.get_closest_marker("unsplit"):
            names.append(pytest.param("cuda-unsplit", marks=pytest.mark.gpu))
        metafunc.parametrize("device", names, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test skips where it reaches an FP8 recipe on a GPU that has none."""
    try:
        return (yield)
    except NotImplementedError as refusal:
        if "device" in item.funcargs and str(refusal) == why_no_fp8(item.funcargs["device"]):
            pytest.skip(str(refusal))
        raise


def pytest_runtest_teardown(nextitem):
    """Idle ranks would take time, and GPU memory, from the tests that follow."""
    if nextitem is None or nextitem.path.parent.name != "parallel":
        ranks.close_all()


@pytest.fixture
def device(request, monkeypatch):
    name, _, unsplit = request.param.partition("-")
    if name == "cuda" and _why_no_gpu():
        pytest.skip(_why_no_gpu())
    if unsplit:
        # A GPU splits the keys when queries are few, and then no accumulator runs for long.
        monkeypatch.setenv("FOVEA_SPLITS", "1")
    return torch.device(name)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def random(device):
    return Random(device)


@pytest.fixture(params=MAIN_MODES)
def quant(request):
    """One mode for each kind of kernel."""
    return MODES[request.param]


@pytest.fixture(params=list(MODES))
def any_quant(request):
    return MODES[request.param]


@pytest.fixture(params=["exact", "int8"])
def basic_quant(request):
    """Exact and the default recipe, for tests that are slow or do not depend on the kernel."""
    return MODES[request.param]


@pytest.fixture
def returns_memory(device):
    """Hands the GPU's memory back afterwards, since other test processes share it."""
    yield
    if device.type == "cuda":
        torch.cuda.empty_cache()


@pytest.fixture
def large_memory(device, returns_memory):
    if device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < 30e9:
        pytest.skip("needs a GPU with 30 GB")
