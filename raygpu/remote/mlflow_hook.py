"""Keeping the launch's MLflow run within reach, however the function logs.

MLflow deletes MLFLOW_RUN_ID the first time it uses it, and refuses to start a run that is already
active. Left alone, a bare `log_metric` would break a later `start_run(run_id=...)`, and after
that block a bare `log_metric` would go to a stray new run.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

_VARIABLE = "MLFLOW_RUN_ID"


def install() -> None:
    """Takes effect if and when the function imports MLflow."""
    if run_id := os.environ.get(_VARIABLE):
        from wrapt import register_post_import_hook

        register_post_import_hook(lambda mlflow: _LaunchRun(mlflow, run_id).patch(), "mlflow")


class _LaunchRun:
    def __init__(self, mlflow: Any, run_id: str) -> None:
        self._mlflow = mlflow
        self._id = run_id
        self._start_run = mlflow.start_run
        self._claimed = False

    def patch(self) -> None:
        mlflow, fluent = self._mlflow, self._mlflow.tracking.fluent
        mlflow.end_run = fluent.end_run = self._keeping_id(mlflow.end_run, mlflow.end_run)
        mlflow.start_run = self._keeping_id(self._start, self._start_run)
        fluent.start_run = self._keeping_id(self._start_for_bare_call, self._start_run)

    def _start_for_bare_call(self, *args: Any, **kwargs: Any) -> Any:
        return self._start(*args, **kwargs) if args or kwargs else self._start(self._id)

    def _start(self, run_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """The first plain `start_run()` is the launch's run, and later ones are its children."""
        active = self._mlflow.active_run()
        if active is None or active.info.run_id == self._id:
            is_plain = not (run_id or kwargs.get("nested") or kwargs.get("parent_run_id"))
            if is_plain and not self._claimed:
                run_id, self._claimed = self._id, True
            elif run_id is None and not kwargs.get("parent_run_id"):
                kwargs["parent_run_id"] = self._id
            kwargs["nested"] = True
        return self._start_run(run_id, *args, **kwargs)

    def _keeping_id(self, call: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(like)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            os.environ.pop(_VARIABLE, None)
            try:
                return call(*args, **kwargs)
            finally:
                os.environ[_VARIABLE] = self._id

        return wrapper
