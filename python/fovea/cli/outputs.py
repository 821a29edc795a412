"""A command's output files. None may be an input, and none is replaced unless all goes well."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fovea import _display, _files
from fovea._files import replacing
from fovea.tuning import cache_folder


class Outputs(ExitStack):
    """`claim` each output before the work. Then write its `draft` within a `with` block.

    The drafts become the outputs when the block ends without an exception.
    """

    def __init__(self, inputs: Iterable[Path | None] = (), model: str | None = None) -> None:
        """`model` is the hub name or the folder of a model that the command loads."""
        super().__init__()
        self._inputs = [path for path in inputs if path is not None and path.exists()]
        self._folders = [cache_folder()]
        self._caches = {"the tuning cache": cache_folder()}
        self._claimed: list[Path] = []
        if model is not None:
            from huggingface_hub.constants import HF_HUB_CACHE

            self._caches["the hub's cache"] = Path(HF_HUB_CACHE)
            downloaded = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
            self._folders += [Path(model), downloaded]

    def claim(self, path: Path, *, picture: bool = False) -> None:
        """Refuses an output that is an input, is another output, or could not be written."""
        for name, folder in self._caches.items():
            # The second is for a link in the cache that leads out of it.
            if any(each.resolve().is_relative_to(folder.resolve()) for each in (path, path.parent)):
                raise ValueError(f"the output {path} is in {name}; put it somewhere else")
        for other in self._claimed:
            exist = path.exists() and other.exists()
            if path.resolve() == other.resolve() or (exist and path.samefile(other)):
                raise ValueError(
                    f"the outputs {other} and {path} are one file; give each its own name"
                )
        inputs = itertools.chain(self._inputs, *map(_files_within, self._folders))
        (_files.check_picture if picture else _files.check_writable)(path, inputs=inputs)
        self._claimed.append(path)

    def draft(self, path: Path) -> Path:
        """Where to write `path`. A failure discards it."""
        return self.enter_context(replacing(path))

    def lasting_draft(self, path: Path) -> Path:
        """As `draft`, for costly work: a failure leaves it under a name that was free."""
        return self.enter_context(_beside(path)) if path.exists() else path


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    target = path.resolve()
    numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (target.with_name(f"{target.stem}.partial{each}{path.suffix}") for each in numbers)
    partial = next(name for name in names if not os.path.lexists(name))
    partial.touch(target.stat().st_mode & 0o777 | 0o600, exist_ok=False)
    try:
        yield partial
        with replacing(path) as draft:
            shutil.copyfile(partial, draft)
        partial.unlink()
    except BaseException:
        if partial.stat().st_size:
            _display.note(f"{path} is unchanged; what this run made is in {partial}")
        else:
            partial.unlink()
        raise


def _files_within(folder: Path) -> Iterator[Path]:
    """Follows links, of which a model's folder is often made."""
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            children.clear()
        seen.add(real)
        yield from (path for name in names if (path := Path(parent, name)).exists())
