"""Sampling the machine's CPU, memory and GPUs while a call runs."""

import threading
from types import TracebackType

import psutil

from raygpu.hardware.detection import GPU, gpu_usage
from raygpu.remote.output import Relay
from raygpu.wire import events

SAMPLE_SECONDS = 10


class UsageSampler:
    """Reports at intervals and at the end, so that even a short call has a sample."""

    def __init__(self, relay: Relay, gpus: list[GPU]) -> None:
        self._relay = relay
        self._gpus = gpus
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._done.set()
        self._thread.join(SAMPLE_SECONDS)

    def _sample(self) -> None:
        psutil.cpu_percent()  # each call measures the time since the last
        is_last = False
        while not is_last:
            is_last = self._done.wait(SAMPLE_SECONDS)
            memory = psutil.virtual_memory()
            readings = {
                "cpu_utilization_percentage": psutil.cpu_percent(),
                "system_memory_usage_megabytes": memory.used / 1e6,
                "system_memory_usage_percentage": memory.percent,
            }
            self._relay.emit(events.Usage(readings | gpu_usage(self._gpus)))
