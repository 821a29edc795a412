"""What an option with settings of its own, such as a recipe or a sparse method, has to provide."""

from typing import Any, ClassVar

import torch

from fovea import _core


class Record:
    """An immutable value. Python checks the types of its settings, and C++ their values."""

    #: The option of a call that holds it.
    _option: ClassVar[str]
    #: What configs, operators and the bindings know it by.
    _name: ClassVar[str]

    def _settings(self) -> dict[str, Any]:
        """Its attributes as strings, bools, numbers and tuples. Raises for one of another type."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        self._settings()
        # The compiler cannot trace into C++. There the operator checks the values when it runs.
        if not torch.compiler.is_compiling():
            _core.Call({}, {self._option: self})

    @classmethod
    def _restore(cls, settings: dict[str, Any]) -> "Record":
        """The inverse of `_settings`. It checks nothing, so sizes may be symbolic."""
        record = object.__new__(cls)
        vars(record).update(settings)
        return record
