"""Running a command while measuring its wall time and the peak memory of all its processes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

HERE = Path(__file__).parent
RAYGPU = [sys.executable, "-m", "raygpu"]
_SAMPLE_SECONDS = 0.5
_LONGEST_SECONDS = 2 * 3600


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    began: float
    output: str

    def json(self) -> Any:
        return json.loads(self.output)


def script(name: str, *arguments: object) -> list[object]:
    return [sys.executable, HERE / name, *arguments]


def measure(command: list[object], *, memory: bool = True) -> Measurement:
    """Each command gets a new RAYGPU_HOME, so it pays for creating the MLflow store."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as errors:
        began, start = time.time(), time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, "RAYGPU_HOME": home, "MLFLOW_DISABLE_TELEMETRY": "true"},
            cwd=home,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        samples, done = [0], threading.Event()
        if memory:
            threading.Thread(target=_sample, args=(process.pid, samples, done), daemon=True).start()
        try:
            output, _ = process.communicate(timeout=_LONGEST_SECONDS)
        finally:
            done.set()
            process.kill()
        seconds = time.perf_counter() - start
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read()[-4000:]}")
    return Measurement(seconds, max(samples), began, output)


def _sample(pid: int, samples: list[int], done: threading.Event) -> None:
    while not done.wait(_SAMPLE_SECONDS):
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            samples.append(sum(map(_proportional_size, [root, *root.children(recursive=True)])))


def _proportional_size(process: psutil.Process) -> int:
    """PSS: a page that several processes share is counted once in all."""
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0
