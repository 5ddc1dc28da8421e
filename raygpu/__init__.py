"""Run a Python function on GPUs with one decorator.

Importing this package loads none of Ray, MLflow or XGBoost.
"""

from raygpu import runtime
from raygpu.errors import RayGPUError
from raygpu.hardware.catalog import GPUType
from raygpu.launch.function import Function, distributed, ray_launch
from raygpu.launch.run import Run, get_run, list_runs
from raygpu.settings import VERSION

__version__ = VERSION

__all__ = [
    "Function",
    "GPUType",
    "RayGPUError",
    "Run",
    "distributed",
    "get_run",
    "list_runs",
    "ray_launch",
    "runtime",
]
