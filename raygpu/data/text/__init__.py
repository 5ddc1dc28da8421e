"""Delimited text as people save it, read as typed rows."""

from typing import TYPE_CHECKING

from raygpu.data.text.options import TextOptions

if TYPE_CHECKING:
    from raygpu.data.text.conversion import column_names, read_files

__all__ = ["TextOptions", "column_names", "read_files"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that importing TextOptions doesn't import pyarrow.
    if name in __all__:
        from raygpu.data.text import conversion

        return getattr(conversion, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
