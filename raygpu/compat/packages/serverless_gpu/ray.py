from raygpu import ray_launch

__all__ = ["ray_launch"]
