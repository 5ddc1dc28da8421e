"""Tables: reading, writing and generating them, and preparing them for training.

Names load on first use, since every worker imports this package.
"""

import importlib
from typing import TYPE_CHECKING

from raygpu.data.text import TextOptions

if TYPE_CHECKING:
    from raygpu.data.reading import inspect, read, read_arrow
    from raygpu.data.synthetic import generate
    from raygpu.data.writing import write
else:
    _HOMES = {
        **dict.fromkeys(("inspect", "read", "read_arrow"), "reading"),
        "generate": "synthetic",
        "write": "writing",
    }

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["TextOptions", "generate", "inspect", "read", "read_arrow", "write"]
