"""The local provider: a keeper process that holds a private Ray cluster."""

import contextlib
import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from raygpu import processes, settings
from raygpu.errors import ClusterError
from raygpu.hardware import host
from raygpu.hardware.catalog import matches
from raygpu.hardware.detection import GPU, visible_gpus
from raygpu.hardware.resources import Resources
from raygpu.processes import ProcessId
from raygpu.providers.base import Endpoint, Plan, Provider
from raygpu.providers.local import layout
from raygpu.providers.local.state import ClusterFiles, State
from raygpu.storage import files, locks

START_SECONDS = 180
_KEEPER_EXIT_SECONDS = 10
# Ray puts sockets 70 bytes deep in its folder, and a socket's path ends at 107.
_LONGEST_TEMP_DIR = 36


class LocalProvider(Provider):
    simulate: bool = False
    labels: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)

    def simulates(self, resources: Resources) -> bool:
        return self.simulate or resources.simulate

    def available_gpus(self, gpu_type: str | None) -> int:
        return sum(matches(gpu_type, gpu.name) for gpu in visible_gpus())

    def plan(self, resources: Resources) -> Plan:
        gpus = [] if self.simulates(resources) else layout.choose_gpus(resources, visible_gpus())
        return Plan([local.node for local in self._layout(resources, gpus)])

    def up(self, folder: Path, resources: Resources, owner: ProcessId) -> None:
        paths = ClusterFiles(folder)
        files.write_atomically(paths.token, secrets.token_hex(32).encode())
        with contextlib.ExitStack() as held, paths.log.open("wb") as log:
            leases = {} if self.simulates(resources) else _lease_gpus(resources, held)
            nodes = self._layout(resources, list(leases))
            state = State(
                secrets.token_hex(8), *_temp_dirs(), asdict(owner), list(map(asdict, nodes))
            )
            paths.write(state)
            keeper = processes.start_module(
                "raygpu.providers.local.keeper",
                str(folder),
                env=_keeper_env(paths, state, nodes),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=list(leases.values()),
            )
        processes.wait_until(
            lambda: keeper.poll() is not None or paths.read().address, START_SECONDS
        )
        if not paths.read().address:
            raise ClusterError(
                f"Ray did not start on this machine. It said:\n{files.last_lines(paths.log)}"
            )

    @contextlib.contextmanager
    def connect(self, folder: Path) -> Iterator[Endpoint]:
        paths = ClusterFiles(folder)
        state = paths.read()
        if not (state.address and state.find_keeper()):
            raise ClusterError(f'Cluster "{folder.name}" is not running. Start it again.')
        env = _ray_env(paths, state) | {"RAY_ADDRESS": state.address}
        yield Endpoint(env, is_up=lambda: state.find_keeper() is not None)

    def down(self, folder: Path) -> None:
        try:
            state = ClusterFiles(folder).read()
        except FileNotFoundError:
            return
        if keeper := state.find_keeper():
            keeper.terminate()
            processes.wait_until(lambda: not state.find_keeper(), _KEEPER_EXIT_SECONDS)
        # A keeper that was killed, or is stuck, leaves its processes to be found by their mark.
        processes.kill_all(lambda: processes.marked(settings.CLUSTER_MARK, state.mark))
        if state.keeper:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(ProcessId(**state.keeper).pid, os.WNOHANG)
        state.remove_folders()

    def _layout(self, resources: Resources, gpus: list[GPU]) -> list[layout.LocalNode]:
        if self.simulates(resources):
            return layout.simulated_layout(resources)
        return layout.real_layout(resources, gpus, self.labels)


def _lease_gpus(resources: Resources, held: contextlib.ExitStack) -> dict[GPU, int]:
    """Lock GPUs that no other run holds. The keeper inherits the locks, as file descriptors."""
    folder = settings.home() / "locks"
    # One chooser at a time, or two could each take half of what either needs.
    with locks.acquire(folder / "choosing", timeout=30) or contextlib.nullcontext():
        leases = {gpu: folder / re.sub(r"\W", "-", gpu.uuid) for gpu in visible_gpus()}
        busy = [gpu for gpu, path in leases.items() if locks.is_held(path)]
        chosen = layout.choose_gpus(resources, [gpu for gpu in leases if gpu not in busy], busy)
        descriptors = {}
        for gpu in chosen:
            if (lock := locks.acquire(leases[gpu])) is None:
                raise ClusterError(f"Another run has just taken GPU {gpu.id}. Try again.")
            descriptors[gpu] = held.enter_context(lock).fileno()
        return descriptors


def _temp_dirs() -> tuple[str, str]:
    """One for Ray's sockets and logs, and one in the user's TMPDIR for the objects it spills."""
    spill_dir = tempfile.mkdtemp(prefix="raygpu-")
    if re.fullmatch(rf"[\w/.-]{{1,{_LONGEST_TEMP_DIR}}}", spill_dir, flags=re.ASCII):
        return spill_dir, spill_dir
    return tempfile.mkdtemp(prefix="raygpu-", dir="/tmp"), spill_dir


def _ray_env(paths: ClusterFiles, state: State) -> dict[str, str | None]:
    """What every process of the cluster needs, and what would lead it to another cluster."""
    return {
        settings.CLUSTER_MARK: state.mark,
        "SPT_NOENV": "1",  # or Ray's process titles overwrite the environment, and the mark with it
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(paths.token),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps loopback for the public address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "RAY_ADDRESS": None,
        "RAY_API_SERVER_ADDRESS": None,
        "RAY_AUTH_TOKEN": None,
        "RAY_GCS_SERVER_PORT": None,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
        "RAY_OVERRIDE_LABELS": None,
        "RAY_OVERRIDE_RESOURCES": None,
        "RAY_REDIS_ADDRESS": None,
    }


def _keeper_env(paths: ClusterFiles, state: State, nodes: list[layout.LocalNode]) -> dict[str, str]:
    defaults = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # makes CUDA number the cards as NVML does
    if nodes[0].node.simulated:
        # Ray would give an actor a thread for each of its logical CPUs.
        gpus = max(1, sum(local.node.gpus for local in nodes))
        defaults["OMP_NUM_THREADS"] = str(-(-host.usable_cores() // gpus))
    return defaults | Endpoint(_ray_env(paths, state)).applied_to(os.environ)
