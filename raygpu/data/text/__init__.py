"""Delimited text as people save it, converted to one typed Parquet file."""

from typing import TYPE_CHECKING

from raygpu.data.text.options import TextOptions

if TYPE_CHECKING:
    from raygpu.data.text.conversion import column_names, convert

__all__ = ["TextOptions", "column_names", "convert"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that importing TextOptions doesn't import pyarrow.
    if name in __all__:
        from raygpu.data.text import conversion

        return getattr(conversion, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
