"""Random calls of every kind, on several streams at once: no wrong result, hang or leak.

With `--exhaustive` there are 10,000, in shards that can run side by side. FOVEA_SOAK_SEED draws
other calls, and FOVEA_SOAK_CASES=17 or 16-23 has `test_few_calls` replay those.
"""

import faulthandler
import functools
import os
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch

import fovea

from ..support import soak_memory
from ..support.soak_cases import make_case
from ..support.soak_memory import MIB, Memory

SEED = int(os.environ.get("FOVEA_SOAK_SEED", "0"))
CALLS, SHARDS = 10_000, 8
# Calls in flight together, and the streams that they share.
ROUND, STREAMS = 8, 4
# About 2 ms, in which the host queues a whole round.
GATE_CYCLES = 4_000_000
HANG_SECONDS = 120
# A shard's memory is read after each of these parts.
PARTS = 10


def _replay(cases):
    return f"FOVEA_SOAK_SEED={SEED} FOVEA_SOAK_CASES={cases} pytest {__file__} -k few_calls"


@contextmanager
def _watchdog(message):
    """Ends the process, since nothing can interrupt a wait for a kernel that hangs."""
    timer = threading.Timer(HANG_SECONDS - 1, print, [message], {"file": sys.__stderr__})
    timer.start()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        timer.cancel()


def _start(case):
    """A refusal is returned, to fail its own case. It leaves the device fit for the others."""
    try:
        return case.call()
    except (ValueError, NotImplementedError) as refusal:
        return f"refused: {refusal}"


class Soak:
    def __init__(self, device):
        self.device = device
        self.streams = [torch.cuda.Stream() for _ in range(STREAMS) if device.type == "cuda"]
        self.failures = []
        self.rounds = self.rounds_in_flight = 0

    def run(self, numbers):
        for start in range(0, len(numbers), ROUND):
            together = numbers[start : start + ROUND]
            replay = _replay(f"{together[0]}-{together[-1]}")
            try:
                with _watchdog(f"\nThe soak hangs. Replay with {replay}"):
                    self._round(together, replay)
            except Exception as error:
                raise RuntimeError(f"the soak stopped. Replay with {replay}") from error

    def assert_right(self):
        assert not self.failures, f"{len(self.failures)} wrong:\n" + "\n".join(self.failures[:10])

    def _round(self, numbers, replay):
        cases = [make_case(SEED, number, self.device) for number in numbers]
        results = self._on_streams(cases) if self.streams else list(map(_start, cases))
        self.rounds += 1
        for number, case, result in zip(numbers, cases, results, strict=True):
            try:
                if isinstance(result, str):
                    raise AssertionError(result)
                case.check(result)
            except AssertionError as wrong:
                self.failures.append(
                    f"case {number} ({case.description}): {wrong}\n"
                    f"  alone: {_replay(number)}\n  with its round: {replay}"
                )

    def _on_streams(self, cases):
        """The streams wait at a gate while the calls are queued, and then start together."""
        torch.cuda._sleep(GATE_CYCLES)
        gate, results = torch.cuda.current_stream().record_event(), []
        for index, case in enumerate(cases):
            stream = self.streams[index % STREAMS]
            stream.wait_event(gate)
            with torch.cuda.stream(stream):
                results.append(_start(case))
        self.rounds_in_flight += sum(not stream.query() for stream in self.streams) > 1
        torch.cuda.synchronize()
        return results


@functools.cache
def _load_kernels(device):
    """CUDA loads each kernel, PyTorch's too, at its first use, which would read as growth."""
    warm_up = Soak(device)
    warm_up.run(range(CALLS, CALLS + CALLS // SHARDS))
    warm_up.assert_right()


@pytest.fixture
def soak(device, returns_memory):
    return Soak(device)


def test_few_calls(soak, capfd):
    chosen = os.environ.get("FOVEA_SOAK_CASES", "0-39").split("-")
    with capfd.disabled():  # or a hang's report would end with the process
        soak.run(range(int(chosen[0]), int(chosen[-1]) + 1))
    soak.assert_right()


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", range(SHARDS))
def test_many_calls(soak, capfd, shard):
    each, readings = CALLS // SHARDS // PARTS, []
    with capfd.disabled():
        if soak.streams:
            _load_kernels(soak.device)
        began = time.monotonic()
        for part in range(shard * PARTS, (shard + 1) * PARTS):
            soak.run(range(part * each, (part + 1) * each))
            readings.append(soak_memory.measure(soak.device))
        print(
            f"\nShard {shard}: {each * PARTS} calls in {time.monotonic() - began:.0f} s, "
            f"{len(soak.failures)} wrong; {soak.rounds_in_flight} of {soak.rounds} rounds had "
            f"several streams in flight; {soak_memory.describe(readings)}",
            file=sys.stderr,
        )
    soak.assert_right()
    soak_memory.assert_no_growth(readings)
    assert soak.rounds_in_flight > 0 or not soak.streams


@pytest.mark.cpu
def test_wrong_result_names_its_case(soak, monkeypatch):
    real = fovea.merge
    monkeypatch.setattr(fovea, "merge", lambda *parts, **how: [-x for x in real(*parts, **how)])
    soak.run(range(3))
    with pytest.raises(AssertionError, match=r"(?s)1 wrong:.*kind=staged.*FOVEA_SOAK_CASES=1 "):
        soak.assert_right()


@pytest.mark.cpu
def test_refusal_fails_only_its_case(soak, monkeypatch):
    real = fovea.merge
    monkeypatch.setattr(fovea, "merge", lambda *parts, **how: real([], [], **how))
    soak.run(range(3))
    with pytest.raises(AssertionError, match=r"1 wrong:\s+case 1 .*kind=staged.*refused: "):
        soak.assert_right()


def test_leak_is_growth(device):
    leaked, readings = [], []
    for _ in range(PARTS):
        leaked.append(torch.ones(2 * MIB, device=device))
        readings.append(soak_memory.measure(device))
    with pytest.raises(AssertionError, match="grew"):
        soak_memory.assert_no_growth(readings)


def test_one_step_is_no_growth_but_a_steady_rise_is():
    soak_memory.assert_no_growth([Memory(n * MIB, 0, n * MIB) for n in (0, 0, 50, 50)])
    with pytest.raises(AssertionError, match="GPU's used memory grew"):
        soak_memory.assert_no_growth([Memory(0, 0, n * MIB) for n in (0, 2, 4, 6)])


def test_one_release_hides_no_leak():
    with pytest.raises(AssertionError, match="RSS grew"):
        soak_memory.assert_no_growth([Memory(n * MIB) for n in (100, 8, 16, 24)])
