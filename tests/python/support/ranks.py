"""Real processes, one for each rank, that run functions on request. They talk over loopback."""

import atexit
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

#: The seconds that a request may take before it counts as a hang.
LIMIT = 60

# Ranks are forked from a server that has imported PyTorch, which takes longer than most tests.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "fovea", "pytest", "unittest.mock"])


class Raised:
    """What a rank gives in place of a result, if it raised or died."""

    def __init__(self, kind, message, trace=""):
        self.kind, self.message, self.trace = kind, message, trace

    def __repr__(self):
        return self.trace or f"{self.kind}: {self.message}"


def _serve(pipe, rank, size, store, backend, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    while True:
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            result = Raised(type(error).__name__, str(error), traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))


class World:
    def __init__(self, size, backend="gloo", timeout=LIMIT / 2):
        self.size, self.closed = size, False
        self._folder = tempfile.TemporaryDirectory()
        store = str(Path(self._folder.name) / "store")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, rank, size, store, backend, timeout)
            self._processes.append(_context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        atexit.register(self.close)

    def attempt(self, function, *args, limit=LIMIT, **kwargs):
        """Calls a module's function on every rank. Returns each rank's result, or a `Raised`."""
        request, deadline = pickle.dumps((function, args, kwargs)), time.monotonic() + limit
        for pipe in self._pipes:
            pipe.send_bytes(request)
        results = []
        for rank, pipe in enumerate(self._pipes):
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                self.close()
                raise AssertionError(f"rank {rank} hangs; the ranks before it gave {results}")
            try:
                results.append(pickle.loads(pipe.recv_bytes()))
            except EOFError:
                results.append(Raised("died", ""))
        return results

    def run(self, function, *args, **kwargs):
        """`attempt`, where no rank may fail."""
        results = self.attempt(function, *args, **kwargs)
        failed = {rank: each for rank, each in enumerate(results) if isinstance(each, Raised)}
        if failed:
            self.close()  # Its ranks may be out of step.
            raise AssertionError("\n".join(f"rank {rank}: {each}" for rank, each in failed.items()))
        return results

    def close(self):
        self.closed = True
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


_worlds = {}


def world(size, backend="gloo"):
    """Started once, and shared by the tests."""
    if (size, backend) not in _worlds or _worlds[size, backend].closed:
        _worlds[size, backend] = World(size, backend)
    return _worlds[size, backend]


def close_all():
    while _worlds:
        _worlds.popitem()[1].close()
