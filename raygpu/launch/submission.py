"""The caller's half of a launch: check all that can be checked, then hand over to a supervisor."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from raygpu import processes
from raygpu.clusters.target import Target
from raygpu.launch import script_flags
from raygpu.launch.options import Options
from raygpu.launch.order import Order
from raygpu.launch.records import Record, RunFolder
from raygpu.launch.run import Run
from raygpu.processes import ProcessId
from raygpu.providers.base import Plan
from raygpu.storage import files, locks
from raygpu.tracking.store import Store
from raygpu.wire import pickling
from raygpu.wire.call import Call, Mode


@dataclass(frozen=True)
class Identity:
    """How a run is known, for commands that choose this themselves."""

    name: str
    id: str = field(default_factory=files.new_id)
    mlflow_run_id: str | None = None  # a run to continue, in place of a new one
    needs_mlflow_run: bool = True  # False lets the function start while MLflow is still loading
    tags: Mapping[str, str] = field(default_factory=dict)


class Submission:
    """A call that is pickled and planned. Nothing has been started or written yet."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        mode: Mode,
        options: Options,
        identity: Identity | None = None,
    ) -> None:
        options = options.updated(script_flags.current.overrides)
        self._identity = identity or Identity(getattr(function, "__name__", "function"))
        self._call = Call(
            name=self._identity.name,
            mode=mode,
            resources=options.resources(),
            timeout=options.timeout,
            working_dir=str(options.folder()),
            import_paths=_import_paths(options),
            env=dict(options.env or {}),
            payload=pickling.dump_call(function, args, kwargs),
        )
        self._target = Target.resolve(options.cluster_name())
        self._plan = Plan([]) if mode == "script" else self._target.plan(self._call.resources)
        self._store = Store.current(options.env) if options.track else None

    def describe(self) -> dict[str, Any]:
        """What `--dry-run` prints."""
        return {"name": self._call.name, "request": self._request(), **asdict(self._plan)}

    def detach(self) -> Run[Any]:
        return self._start(caller=None)

    def wait(self) -> Any:
        run: Run[Any] = Run(self._identity.id)
        try:
            self._start(caller=ProcessId.of(os.getpid()))
            run.follow()
        except BaseException:
            if RunFolder(run.id).exists():
                run.cancel()
            raise
        return run.result()

    def _start(self, caller: ProcessId | None) -> Run[Any]:
        if script_flags.current.dry_run:
            raise script_flags.DryRun(self.describe())
        identity, folder = self._identity, RunFolder(self._identity.id)
        order = Order(
            self._call,
            self._target,
            self._store,
            identity.mlflow_run_id,
            identity.needs_mlflow_run,
            caller,
        )
        files.private_folder(folder.path)
        lock = locks.acquire(folder.lock)
        assert lock is not None
        # The supervisor inherits the lock, so the run is never without a living holder.
        with lock, folder.supervisor_log.open("wb") as log:
            record = Record(identity.id, identity.name, self._request(), dict(identity.tags))
            folder.write(record)
            supervisor = processes.start_module(
                "raygpu.launch.supervisor",
                identity.id,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
            )
        threading.Thread(target=supervisor.wait, daemon=True).start()  # leaves no zombie
        assert supervisor.stdin is not None
        with contextlib.suppress(BrokenPipeError), supervisor.stdin:
            pickle.dump(order, supervisor.stdin)
        script_flags.current.launched(identity.id)
        return Run(identity.id)

    def _request(self) -> dict[str, Any]:
        """The call as it is recorded: the names in `env`, and never their values."""
        call = self._call
        return {
            "mode": call.mode,
            **asdict(call.resources),
            "simulate": any(node.simulated for node in self._plan.nodes),
            "cluster": self._target.name,
            "timeout": call.timeout,
            "working_dir": call.working_dir,
            "env": sorted(call.env),
        }


def _import_paths(options: Options) -> list[str]:
    chosen = [str(options.folder())] if options.working_dir else []
    return chosen + [str(Path(entry).absolute()) for entry in sys.path]
