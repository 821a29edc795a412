"""Checking the user's paths, and writing a file whole or not at all."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def check_replaceable(path: Path) -> None:
    """Renaming over a file needs no right to the file itself, so this asks for one."""
    if not path.exists():
        return
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or pipe"
        raise OSError(errno.EINVAL, f"it is {kind}; name a file", str(path))
    # The mode too, since root has access to everything.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only", str(path))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` only if the block succeeds.

    A file that is there keeps its mode and, where the user may set them, its group and owner.
    """
    check_replaceable(path)
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fovea-") as folder:
        draft = Path(folder, path.name)
        draft.touch()
        # Taken now, since safetensors makes its files private, whatever the umask.
        like = (target if target.exists() else draft).stat()
        yield draft
        with suppress(OSError):
            os.chown(draft, -1, like.st_gid)
            os.chown(draft, like.st_uid, -1)
        draft.chmod(stat.S_IMODE(like.st_mode))
        draft.replace(target)


def check_readable(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or pipe"
        raise ValueError(f"{path} is {kind}; name a file")
    if not os.access(path, os.R_OK):
        raise PermissionError(f"cannot read {path}: permission denied")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")


def check_writable(path: Path, *, inputs: Iterable[Path] = ()) -> None:
    """Refuses an output that could not be written, before the work that would fill it."""
    if path.is_file() and (source := next(filter(path.samefile, inputs), None)):
        alias = "" if source == path else f" ({source})"
        raise ValueError(f"the output {path} is also an input{alias}; give it another name")
    try:
        check_replaceable(path)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error


def check_picture(path: Path, *, inputs: Iterable[Path] = ()) -> None:
    """As `check_writable`, for a chart, whose name gives its format."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {path}; end its name in .png, .svg or .pdf")
    check_writable(path, inputs=inputs)
