"""`raygpu run --detach`: the same command as the child of a run, which keeps its output."""

import codecs
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import BinaryIO, TextIO

from raygpu.launch.options import Options
from raygpu.launch.run import Run
from raygpu.launch.submission import Identity, Submission

_CANCEL_SECONDS = 25


def detach(name: str, arguments: Sequence[str]) -> Run[None]:
    """`arguments` are those of `raygpu run`."""
    options, identity = Options(gpus=0, track=False), Identity(name)
    return Submission(_run, (arguments,), {}, "script", options, identity).detach()


def _run(arguments: Sequence[str]) -> None:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "raygpu", "run", *arguments],
        env={**os.environ, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
    )
    pipes = ((child.stdout, sys.stdout), (child.stderr, sys.stderr))
    copiers = [threading.Thread(target=_copy, args=ends, daemon=True) for ends in pipes]
    for copier in copiers:
        copier.start()
    try:
        code = child.wait()
    except KeyboardInterrupt:
        child.wait(_CANCEL_SECONDS)  # it was interrupted too, and is cancelling its launches
        raise
    for copier in copiers:
        copier.join(1)
    if code:
        raise ChildProcessError(f"The script ended with exit code {code}.")


def _copy(pipe: BinaryIO, destination: TextIO) -> None:
    """Not by lines: the last may have no end, and the script's children may keep the pipe open."""
    for text in codecs.iterdecode(iter(lambda: pipe.read(2**16), b""), "utf-8", "replace"):
        destination.write(text)
