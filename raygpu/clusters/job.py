"""One run of the entry point, as a child process on this machine."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from raygpu import processes
from raygpu.providers.base import Endpoint
from raygpu.wire import events
from raygpu.wire.call import Call

_EXIT_SECONDS = 30


class Job:
    """The entry point writes its outcome to `outcome`, and exits if this process dies."""

    def __init__(self, call: Call, endpoint: Endpoint, outcome: Path) -> None:
        # A script has launches of its own to cancel. A Ray driver has nothing to put in order.
        self._patience = _EXIT_SECONDS if call.mode == "script" else 0.5
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._process = processes.start_module(
            "raygpu.remote.entry",
            str(outcome),
            env=endpoint.applied_to(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=self._send, args=(call,), daemon=True).start()
        self._reader = threading.Thread(target=self._receive, daemon=True)
        self._reader.start()

    def new_events(self) -> Iterator[events.Event]:
        for _ in range(self._events.qsize()):
            yield self._events.get()

    def exit_code(self) -> int | None:
        """None while the entry point runs."""
        return self._process.poll()

    def stop(self) -> None:
        """End the entry point and its children, and collect the last of its output."""
        self._signal_group(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(self._patience)
        self._signal_group(signal.SIGKILL)
        self._process.wait(_EXIT_SECONDS)
        self._reader.join(1)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _send(self, call: Call) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.writelines(call.pack())
            self._process.stdin.flush()

    def _receive(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            self._events.put(events.decode(line.decode(errors="replace")))
