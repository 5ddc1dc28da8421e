"""Tables: reading them, choosing features, encoding and splitting."""

from raygpu.data.text import TextOptions

__all__ = ["TextOptions"]
