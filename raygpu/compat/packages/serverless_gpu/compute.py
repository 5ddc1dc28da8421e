from raygpu import GPUType

__all__ = ["GPUType"]
