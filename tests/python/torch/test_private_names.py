"""Other libraries' private names change without notice, so one file for each holds those in use."""

import ast
import re
from pathlib import Path

import pytest

import fovea

PACKAGE = Path(fovea.__file__).parent
#: The library that each may ask.
HOMES = {
    "_torch.py": "torch",
    "integrations/_diffusers.py": "diffusers",
    "integrations/_transformers.py": "transformers",
}
#: Python documents these, in spite of their spelling.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_exit"}
#: The names that may be missing. No guard rests on them, and the test named fails if one changes.
OPTIONAL = {
    "_attention_backend": "test_what_fovea_does_not_run_goes_to_the_models_backend",
    "_name_or_path": "test_vsa_gates_are_loaded",
    "_hf_hook": "test_second_transformer_gets_its_own_gates",
    "_old_forward": "test_vae_is_reported",
}
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None and name not in DOCUMENTED


def root(node):
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return getattr(node, "id", None)


def own_names(sources):
    """What fovea defines: its modules, functions and variables, and the attributes of `self`."""
    names = {"_core", *(part.removesuffix(".py") for path in sources for part in path.split("/"))}
    for path, text in sources.items():
        for node in () if path in HOMES else ast.walk(ast.parse(text)):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return names


def foreign_names(text, own):
    """Each private name that is not fovea's, with its library where the code shows it."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for each in node.names:
                path = ".".join(filter(None, (getattr(node, "module", ""), each.name))).split(".")
                if path[0] != "fovea":
                    yield from ((path[0], name) for name in path if is_private(name))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            library = root(node) if root(node) in HOMES.values() else None
            if library or node.attr not in own:
                yield library, node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value.removeprefix(".")
            if is_private(name) and name not in own:
                yield None, name


def read_with_default(text):
    """The private names whose absence would raise nothing."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func).rpartition(".")[2]
            if function in ("hasattr", "get") or (function == "getattr" and len(node.args) == 3):
                texts = (each.value for each in node.args if isinstance(each, ast.Constant))
                yield from (each for each in texts if isinstance(each, str) and is_private(each))


def test_each_librarys_private_names_are_in_its_file():
    own = own_names(SOURCES)
    strays = {
        (path, name)
        for path, text in SOURCES.items()
        for library, name in foreign_names(text, own)
        if path not in HOMES or library not in (None, HOMES[path])
    }
    assert not strays


def test_no_guard_reads_a_private_name_with_a_default():
    read = {name for text in SOURCES.values() for name in read_with_default(text)}
    assert read - own_names(SOURCES) == OPTIONAL.keys()
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].glob("models/*.py"))
    assert all(f"def {name}(" in tests for name in OPTIONAL.values())


@pytest.mark.parametrize(
    "line",
    [
        "from torch.utils._pytree import tree_map",
        "from diffusers.models.attention_dispatch import _Registry",
        "import torch._dynamo",
        "torch._dynamo.reset()",
        "model._parallel_config = None",
        "vars(model)['_hf_hook']",
        "name.replace('._orig_mod', '')",
    ],
)
def test_scan_finds(line):
    assert list(foreign_names(line, own_names({**SOURCES, "new.py": line})))


@pytest.mark.parametrize("line", ["getattr(x, '_a', None)", "hasattr(x, '_a')", "x.get('_a')"])
def test_scan_finds_a_default(line):
    assert list(read_with_default(line)) == ["_a"]
