"""Writing a file whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` only if the block succeeds."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fovea-") as folder:
        draft = Path(folder, path.name)
        draft.touch()
        permissions = draft.stat().st_mode
        yield draft
        draft.chmod(permissions)  # safetensors makes its files private, whatever the umask.
        draft.replace(target)
