"""The fixture that runs the command line."""

import json
from dataclasses import dataclass

import pytest

from fovea._measure import timing
from fovea.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        def refuse(literal):
            raise AssertionError(f"{literal} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


class Cli:
    def __init__(self, capfd):
        self.capfd = capfd

    def __call__(self, *args):
        self.capfd.readouterr()
        status = main([str(arg) for arg in args])
        return Outcome(status, *self.capfd.readouterr())

    def ok(self, *args):
        outcome = self(*args)
        assert outcome.status == 0, outcome.err
        return outcome

    def refuses(self, *args, saying):
        outcome = self(*args)
        assert outcome.status != 0
        assert outcome.out == ""
        assert outcome.err.startswith("fovea: error: ")
        assert outcome.err.count("\n") == 1
        assert saying in outcome.err


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs commands in this process and in an empty folder, timing each call only once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FOVEA_TRACEBACK", raising=False)
    for method in ("BRIEF", "SUSTAINED"):
        monkeypatch.setattr(timing, method, timing.Budget(0, 0, min_calls=1))
    return Cli(capfd)
