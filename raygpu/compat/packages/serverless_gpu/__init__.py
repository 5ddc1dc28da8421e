"""raygpu, under the names that code written for `serverless_gpu` imports."""

from serverless_gpu import compute, launcher, ray, runtime
from serverless_gpu.compute import GPUType
from serverless_gpu.launcher import distributed

__all__ = ["GPUType", "compute", "distributed", "launcher", "ray", "runtime"]
