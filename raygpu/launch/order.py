"""What a caller hands to its run's supervisor, through a pipe."""

from dataclasses import dataclass

from raygpu.clusters.target import Target
from raygpu.processes import ProcessId
from raygpu.tracking.store import Store
from raygpu.wire.call import Call


@dataclass(frozen=True)
class Order:
    call: Call
    target: Target
    store: Store | None  # None: not tracked
    mlflow_run_id: str | None
    needs_mlflow_run: bool
    caller: ProcessId | None  # None: the run outlives its caller
