"""The one entry point: read a call from standard input, run it, and write its outcome."""

import os
import signal
import sys
import threading
from pathlib import Path

from raygpu.processes import collect_garbage_rarely
from raygpu.remote.environment import WorkerEnvironment
from raygpu.remote.invoke import invoke
from raygpu.remote.output import Relay
from raygpu.storage import files
from raygpu.wire import events
from raygpu.wire.call import Call
from raygpu.wire.outcome import Outcome
from raygpu.wire.redaction import Redactor


def main(outcome_path: Path) -> None:
    # A shell's background jobs inherit SIGINT ignored, and it is how a job is stopped.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    call = Call.read(sys.stdin.buffer)
    _exit_with_parent()
    relay = Relay.installed()
    try:
        call.check_versions()
        outcome = _run(call, relay)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        outcome = Outcome.raised(error)
    redact = Redactor({**os.environ, **call.env})
    files.write_atomically(outcome_path, *outcome.redacted(redact).pack())
    relay.flush()
    # Ray frees a job's actors and GPUs when its driver is gone. A shutdown only takes longer.
    os._exit(0)


def _run(call: Call, relay: Relay) -> Outcome:
    environment = WorkerEnvironment.of(call)
    if call.mode == "script":
        relay.emit(events.Started())
        return invoke(call.payload)
    collect_garbage_rarely()
    # Read when Ray is imported. Ranks print the same lines on purpose, so none may be dropped.
    os.environ.update(RAY_DEDUP_LOGS="0", RAY_COLOR_PREFIX="0")
    os.environ["TQDM_DISABLE"] = "1"  # Ray would redraw its workers' bars here, into the log
    from raygpu.remote.execution import execute

    return execute(call, environment, relay)


def _exit_with_parent() -> None:
    """Standard input closes when the parent dies. The call itself gets an empty one."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
