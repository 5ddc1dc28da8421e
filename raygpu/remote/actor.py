"""The process in which the user's function runs."""

import atexit
import logging
import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass

import ray
from threadpoolctl import threadpool_limits

from raygpu.remote import mlflow_hook
from raygpu.remote.environment import WorkerEnvironment
from raygpu.remote.invoke import invoke
from raygpu.remote.output import END_OF_OUTPUT, actor_name
from raygpu.wire.outcome import Outcome


@dataclass(frozen=True)
class Seat:
    """Where Ray put an actor."""

    address: str
    free_port: int
    devices: list[str]  # its own, or if it has none, its node's


@dataclass(frozen=True)
class Report:
    outcome: Outcome
    ended_at: float


class Actor:
    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        # Ray's streams write each piece of a print at once, and its reader would split the line.
        sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        # Registered before the function's own exit handlers, and so run after them.
        atexit.register(_mark_end_of_output)

    def __repr__(self) -> str:
        return actor_name(self._rank)

    def seat(self) -> Seat:
        own = ray.get_runtime_context().get_accelerator_ids().get("GPU")
        devices = own or os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        address = ray.util.get_node_ip_address()
        with socket.socket() as probe:
            probe.bind((address, 0))
            return Seat(address, probe.getsockname()[1], devices)

    def enter(self, environment: WorkerEnvironment) -> None:
        """For one that was started before its call was known."""
        environment.apply()

    def run(self, payload: bytes, variables: Mapping[str, str], log_level: int) -> Report:
        os.environ.update(variables)
        if (threads := variables["OMP_NUM_THREADS"]).isdigit():
            threadpool_limits(int(threads))  # Ray has loaded NumPy, which read the variable then
        if log_level < logging.WARNING:
            logging.basicConfig(level=log_level)
        mlflow_hook.launch_run.is_on_offer = True
        return Report(invoke(payload, self._rank), time.time())

    def leave(self) -> None:
        """Exit as a script does, so that exit handlers run and buffered files are written."""
        ray.actor.exit_actor()


def _mark_end_of_output() -> None:
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        if not stream.closed:
            stream.flush()
        os.write(descriptor, f"{END_OF_OUTPUT}\n".encode())
