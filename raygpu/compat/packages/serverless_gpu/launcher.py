from raygpu import distributed

__all__ = ["distributed"]
