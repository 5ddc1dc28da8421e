"""Where this process stands in its launch. Outside a launch, the world is this one process."""

import os

from raygpu import settings
from raygpu.hardware.detection import visible_gpus

__all__ = [
    "get_device",
    "get_global_rank",
    "get_local_rank",
    "get_local_world_size",
    "get_node_rank",
    "get_world_size",
]


def get_global_rank() -> int:
    """This process's number among all ranks."""
    return int(os.environ.get("RANK", 0))


def get_local_rank() -> int:
    """This process's number among the ranks on its node."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_size() -> int:
    """How many ranks there are."""
    return int(os.environ.get("WORLD_SIZE", 1))


def get_local_world_size() -> int:
    """How many ranks are on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_node_rank() -> int:
    """This node's number among the launch's nodes."""
    return int(os.environ.get("GROUP_RANK", 0))


def get_device() -> str:
    """The device to compute on, as Torch and XGBoost spell it: "cuda:N", or "cpu" if simulated."""
    kind = os.environ.get(settings.DEVICE) or ("cuda" if visible_gpus() else "cpu")
    return f"cuda:{get_local_rank()}" if kind == "cuda" else kind
