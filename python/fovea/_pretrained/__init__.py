"""Loading and running Hugging Face models, and the pictures and videos that they take and give."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def needing_extra(command: str, extra: str) -> Iterator[None]:
    """For imports that need one of fovea's extras. They come late, since they take seconds."""
    try:
        yield
    except ImportError as error:
        raise RuntimeError(
            f"{command} needs more packages ({error}); install fovea-attention[{extra}]"
        ) from error


def check_name(name: str, kind: str) -> None:
    if Path(name).is_file() or (name.startswith((".", "/")) and not Path(name).is_dir()):
        raise ValueError(f"MODEL is {name}, which is no folder; give a {kind}'s folder or hub name")
