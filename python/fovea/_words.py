"""Wording a refusal: the value, and what it is about."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

_SHALLOW = reprlib.Repr()
_SHALLOW.maxlevel = 2


def brief(value: object) -> str:
    """As `repr`, but short however large or deep `value` is."""
    text = _SHALLOW.repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


@contextmanager
def prefixing(prefix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Puts `prefix` before the message of a refusal, or of an error of these `kinds`."""
    kinds += (ValueError, NotImplementedError)
    try:
        yield
    except kinds as error:
        raise type(error)(f"{prefix}{error}") from error
