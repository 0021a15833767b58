"""The packages of the `testing` extra. On lists of batches, the laws run without them."""

import importlib
from typing import Any


class Needed:
    """A module that is imported when it is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        try:
            return getattr(importlib.import_module(self._name), attribute)
        except ImportError as error:
            raise ImportError(
                "This part of stepfn.testing needs its extra: pip install hypothesis cloudpickle"
            ) from error
