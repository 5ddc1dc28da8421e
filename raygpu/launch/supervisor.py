"""The process that sees one run through: cluster, entry point, log, MLflow and last status.

It is not the caller, so that a submitted run can outlive the caller and a blocking one can be
cleaned up after it.
"""

import contextlib
import math
import os
import pickle
import sys
import time
from dataclasses import replace

from raygpu import settings
from raygpu.clusters.job import Job
from raygpu.errors import ClusterError, RunLost, RunTimeout
from raygpu.launch.ending import keep_outcome
from raygpu.launch.interruption import Interrupted, Interruption
from raygpu.launch.order import Order
from raygpu.launch.records import RunFolder
from raygpu.launch.run_tracking import RunTracking
from raygpu.processes import wait_until
from raygpu.providers.base import Endpoint
from raygpu.tracking.tracker import Tracker
from raygpu.wire import events
from raygpu.wire.outcome import Outcome
from raygpu.wire.redaction import Redactor

# The entry point keeps its own deadlines. These catch an entry point that is itself stuck.
_START_BACKSTOP_SECONDS = 1500
_TIMEOUT_BACKSTOP_SECONDS = 60


class Supervisor:
    def __init__(self, folder: RunFolder, order: Order) -> None:
        self._folder = folder
        self._order = order
        self._call = order.call
        self._redact = Redactor({**os.environ, **order.call.env})
        self._interruption = Interruption(folder, order.caller)
        self._tracking: RunTracking | None = None
        self._deadline = math.inf

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            if store := self._order.store:
                tracker = stack.enter_context(Tracker.started(store))
                self._tracking = RunTracking(tracker, store, self._folder)
                self._tracking.begin_opening(self._order.mlflow_run_id)
            outcome = keep_outcome(self._folder, self._attempt().redacted(self._redact))
            if outcome.failure:
                self._folder.append(events.Traceback(outcome.failure.summary()))
            if self._tracking:
                self._tracking.close(outcome.status, self._interruption.is_due)
        error = outcome.failure and str(outcome.failure)
        self._folder.update(status=outcome.status, ended=time.time(), error=error)

    def _attempt(self) -> Outcome:
        """Run the call and stop its cluster. Returns the outcome in case the job wrote none."""
        try:
            with contextlib.ExitStack() as stack:
                with self._interruption.at_any_moment():
                    endpoint = self._reach_cluster(stack)
                    variables = self._variables()
                call = replace(self._call, env={**self._call.env, **variables})
                self._redact = Redactor({**os.environ, **call.env})
                cause = self._follow(Job(call, endpoint, self._folder.outcome), endpoint)
        except Interrupted as interrupted:
            return interrupted.outcome
        except Exception as error:
            return Outcome.raised(error)
        message = f"{cause} The last output was:\n{self._folder.log_text()[-2000:]}"
        return Outcome.raised(RunLost(message), "lost")

    def _reach_cluster(self, stack: contextlib.ExitStack) -> Endpoint:
        if self._call.mode == "script":
            return Endpoint({})
        resources, target = self._call.resources, self._order.target
        simulated = resources.gpus and self._folder.read().request["simulate"]
        how = ", simulated on CPUs" if simulated else ""
        self._note(f"Run {self._folder.id}: {self._call.name} on {target}, {resources}{how}")
        cluster = stack.enter_context(target.acquire(resources, self._folder.id))
        return stack.enter_context(cluster.connect())

    def _variables(self) -> dict[str, str]:
        if self._call.mode == "script":
            return {}  # it is a caller, not a part of a launch
        self._folder.scratch.mkdir()
        variables = {
            settings.HOME: str(settings.home()),
            settings.RUN_ID: self._folder.id,
            settings.GPUS: str(self._call.resources.gpus),
            settings.SCRATCH: str(self._folder.scratch),
        }
        if self._tracking:
            if self._order.needs_mlflow_run:
                self._tracking.wait_for_answer()
            variables |= self._tracking.variables()
        return variables

    def _follow(self, job: Job, endpoint: Endpoint) -> str:
        """Returns what happened, should the job turn out to have written no outcome."""

        def is_over() -> bool:
            self._take_events(job)
            if self._tracking:
                self._tracking.has_answered()
            self._interruption.check()
            self._check_deadline()
            return job.exit_code() is not None or not endpoint.is_up()

        self._deadline = time.monotonic() + _START_BACKSTOP_SECONDS
        try:
            wait_until(is_over, math.inf)
        finally:
            job.stop()
            self._take_events(job)
        if not endpoint.is_up():
            return "The run's cluster died."
        return f"The run's entry point died with exit code {job.exit_code()}."

    def _take_events(self, job: Job) -> None:
        for event in job.new_events():
            if isinstance(event, events.Started):
                limit = self._call.timeout or math.inf
                self._deadline = time.monotonic() + limit + _TIMEOUT_BACKSTOP_SECONDS
                self._folder.update(status="running", started=time.time())
            elif not isinstance(event, events.Usage):
                self._folder.append(replace(event, text=self._redact(event.text)))
            elif self._tracking:
                self._tracking.log_usage(event.readings)

    def _check_deadline(self) -> None:
        if time.monotonic() < self._deadline:
            return
        if self._folder.read().started:
            raise RunTimeout(f"{self._call.name} ran past its timeout and its cluster is stuck.")
        raise ClusterError(f"The function had not started after {_START_BACKSTOP_SECONDS} s.")

    def _note(self, text: str) -> None:
        self._folder.append(events.note(text))


def main(run_id: str) -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    # Credentials for MLflow that were given to the function are the tracker's too.
    os.environ.update({k: v for k, v in order.call.env.items() if k.startswith("MLFLOW_")})
    # A launch from inside a launch belongs to neither the outer run nor its cluster.
    for name in (*settings.RUN_VARIABLES, *(["MLFLOW_RUN_ID"] if order.store else [])):
        os.environ.pop(name, None)
    Supervisor(RunFolder(run_id), order).run()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
