"""Programs are written against signatures.txt. Arguments may be appended, and that is all."""

import inspect
from pathlib import Path

import pytest

import fovea
import fovea.compat
import fovea.integrations
import fovea.tuning

PACKAGES = [fovea, fovea.compat, fovea.config, fovea.integrations, fovea.parallel, fovea.tuning]
#: Only `prepare` and `accelerate` make these.
RESULTS = (fovea.PreparedKV, fovea.integrations.Handle)


def _pinned():
    """Entries are a name and its parameters, with a blank line between two."""
    text = Path(__file__).with_name("signatures.txt").read_text()
    entries = (
        " ".join(entry.split()).removesuffix(")").split("(", 1) for entry in text.split("\n\n")
    )
    return dict(entries)


def _public():
    found = {}
    for package in PACKAGES:
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if package is not fovea and value is getattr(fovea, name, None):
                continue
            if callable(value) and value not in RESULTS:
                found[path] = value
            if inspect.isclass(value):
                methods = inspect.getmembers(value, inspect.isroutine)
                if issubclass(value, tuple):
                    methods = [each for each in methods if not hasattr(tuple, each[0])]
                found |= {f"{path}.{n}": method for n, method in methods if not n.startswith("_")}
    return found


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


PINNED, PUBLIC = _pinned(), _public()


@pytest.mark.parametrize("name", PINNED)
def test_arguments_are_only_appended(name):
    now, pinned = _parameters(PUBLIC[name]), PINNED[name]
    # A new argument goes before a closing **kwargs.
    kept = pinned.split(", **")[0]
    assert not kept or f"{now},".startswith(f"{kept},"), "this would break callers"
    assert now == pinned, "append the new argument in signatures.txt"


def test_everything_public_is_pinned():
    assert PUBLIC.keys() == PINNED.keys()
    others = {name for name in fovea.__all__ if not callable(getattr(fovea, name))}
    assert others - {package.__name__.removeprefix("fovea.") for package in PACKAGES} == {
        "__version__"
    }
