"""The parent of every process of a local cluster. It ends them all when it is stopped, or when
its owner or the head node dies."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from raygpu import processes
from raygpu.hardware import host
from raygpu.hardware.nodes import Node
from raygpu.processes import ProcessId
from raygpu.providers.local.dashboard import LazyDashboard
from raygpu.providers.local.state import ClusterFiles, State

if TYPE_CHECKING:
    from raygpu.ray_internals.node import LoopbackNode

_PR_SET_CHILD_SUBREAPER = 36
_OWNER_POLL_SECONDS = 0.2
_OBJECT_STORE_SHARE = 0.3
_SMALLEST_OBJECT_STORE = 80 * 2**20


def main(folder: Path) -> None:
    processes.collect_garbage_rarely()
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    _adopt_orphans()
    paths = ClusterFiles(folder)
    state = replace(paths.read(), keeper=asdict(ProcessId.of(os.getpid())))
    paths.write(state)
    # In a thread, so that a cluster which is still starting can be stopped. It never returns:
    # the kernel kills Ray's processes when the thread that started them ends.
    vital: set[int] = set()
    threading.Thread(target=_start, args=(paths, state, stop, vital), daemon=True).start()

    owner = ProcessId(**state.owner)
    while not stop.wait(_OWNER_POLL_SECONDS) and owner.find():
        if vital & _reap():
            break
    processes.kill_all(lambda: psutil.Process().children(recursive=True))
    _reap()
    state.remove_folders()
    if not owner.find():
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _start(paths: ClusterFiles, state: State, stop: threading.Event, vital: set[int]) -> None:
    try:
        dashboard = LazyDashboard()
        os.environ["RAY_API_SERVER_ADDRESS"] = dashboard.url
        head = _start_node(state.nodes[0], None, state)
        for local in state.nodes[1:]:
            _start_node(local, head, state)
        vital |= head.vital_pids()
        paths.write(replace(state, address=head.gcs_address))
    except BaseException:
        traceback.print_exc()
        stop.set()
        return
    with contextlib.suppress(Exception), contextlib.closing(dashboard):
        dashboard.serve(head.start_dashboard, Path(state.temp_dir))
    threading.Event().wait()


def _start_node(local: dict[str, Any], head: "LoopbackNode | None", state: State) -> "LoopbackNode":
    # Here, so that the keeper can be found and stopped while Ray loads.
    from raygpu.ray_internals.node import LoopbackNode

    node = Node(**local["node"])
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(local["devices"])
    return LoopbackNode(
        head=head,
        temp_dir=state.temp_dir,
        spill_dir=None if state.spill_dir == state.temp_dir else state.spill_dir,
        cpus=int(node.cpus),
        gpus=node.gpus,
        memory=node.memory,
        object_store_memory=_object_store_size(node, len(state.nodes)),
        resources=node.ray_resources(),
        labels=node.ray_labels(),
        system_config=_system_config(),
    )


def _system_config() -> dict[str, Any]:
    return {
        # Each call brings an environment of its own, which no worker started earlier would have.
        "enable_worker_prestart": False,
        "prestart_worker_first_driver": False,
        "num_workers_soft_limit": host.usable_cores(),
        "worker_niceness": 0,
        "enable_metrics_collection": False,
    }


def _object_store_size(node: Node, nodes: int) -> int:
    size = node.memory * _OBJECT_STORE_SHARE
    with contextlib.suppress(OSError):
        size = min(size, 0.9 * shutil.disk_usage("/dev/shm").free / nodes)
    return max(int(size), _SMALLEST_OBJECT_STORE)


def _adopt_orphans() -> None:
    """Make a process whose parent dies our child, so that no daemon escapes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _reap() -> set[int]:
    """The children that have died since the last call."""
    dead = set()
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            dead.add(pid)
    return dead


if __name__ == "__main__":
    main(Path(sys.argv[1]))
