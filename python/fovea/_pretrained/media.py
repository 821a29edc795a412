"""Reading the user's pictures and videos as RGB."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fovea import _display, _files

_VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}

# OpenCV and FFmpeg would print their own lines about a damaged file.
os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def find(inputs: Sequence[Path], limit: int) -> list[Path]:
    """The files that `inputs` name, with at most `limit` pictures from each folder."""
    files = []
    for path in inputs:
        if not (found := pictures_in(path) if path.is_dir() else [path]):
            raise ValueError(
                f"{path} holds no pictures; name pictures, a folder of them or a video"
            )
        files += [found[index] for index in _spread(len(found), limit, f"pictures in {path}")]
    return files


def clips(inputs: Sequence[Path], limit: int) -> list[list[Path]]:
    """The files of each clip. A video or a folder is one, and so are all the other pictures."""
    whole = [path for path in inputs if path.is_dir() or is_video(path)]
    found = [find([path], limit) for path in whole]
    if loose := [path for path in inputs if path not in whole]:
        found.append([loose[index] for index in _spread(len(loose), limit, "pictures")])
    return found


def read(files: Sequence[Path], limit: int) -> Iterator[Image.Image]:
    """Each picture, and at most `limit` frames of each video."""
    for path in files:
        _files.check_readable(path)
        if is_video(path):
            yield from _frames(path, limit)
        else:
            yield _picture(path)


def _spread(total: int, limit: int, what: str) -> list[int]:
    if total > limit:
        _display.note(f"taking {limit} of the {total} {what}, evenly spaced (see --frames)")
    return [round(index) for index in np.linspace(0, total - 1, min(total, limit))]


def pictures_in(folder: Path) -> list[Path]:
    readable = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return [
        path
        for path in sorted(folder.iterdir(), key=_natural)
        if path.suffix.lower() in readable - _VIDEO_SUFFIXES and not path.name.startswith(".")
    ]


def _natural(path: Path) -> str:
    """Sorts frame 9 before frame 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.name)


def _picture(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path} as a picture: {error}") from error
    if picture.mode.startswith("I;16"):  # Pillow would clip these to 255, not scale them.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    # What is transparent shows as white, not as whatever colour the file hides there.
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _frames(path: Path, limit: int) -> Iterator[Image.Image]:
    import cv2  # Here, since pictures do not need it.

    def decoded() -> Iterator[cv2.VideoCapture]:
        # An absolute path, so that FFmpeg cannot take the name for a URL.
        video = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
        while video.grab():
            yield video

    # Counted, since a container's own frame count is often missing or too high.
    total = sum(1 for _ in decoded())
    if total == 0:
        raise ValueError(f"cannot read {path} as a video: no frames were found")
    wanted = set(_spread(total, limit, f"frames of {path}"))
    for index, video in enumerate(decoded()):
        if index in wanted:
            yield Image.fromarray(cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB))
