"""Giving each worker of a call the caller's variables, folder and import path."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from raygpu.remote import mlflow_hook
from raygpu.wire.call import Call

# These do nothing unless they are set before the process starts, or before NumPy loads.
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "OMP_", "MKL_", "OPENBLAS_")


@dataclass(frozen=True)
class WorkerEnvironment:
    variables: Mapping[str, str] = field(repr=False)
    working_dir: str
    import_paths: list[str]

    @classmethod
    def of(cls, call: Call) -> Self:
        return cls(call.env, call.working_dir, call.import_paths)

    def apply(self) -> None:
        os.environ.update(self.variables)
        os.chdir(self.working_dir)
        sys.path[:] = dict.fromkeys([*self.import_paths, *sys.path])
        mlflow_hook.launch_run.install()

    def runtime_env(self) -> dict[str, Any]:
        """For the whole job, so that the function's own tasks and actors get it too.

        Ray writes `env_vars` to its logs and to workers' command lines. A setup hook goes to
        neither, so it carries everything that could be a secret.
        """
        early = {k: v for k, v in self.variables.items() if k.startswith(_READ_AT_START)}
        return {"worker_process_setup_hook": self.apply, "env_vars": early}
