"""Closing a run's books: by its supervisor, or by whoever finds that the supervisor is dead."""

import shutil
import time
from dataclasses import replace

from raygpu.clusters.cluster import Cluster
from raygpu.errors import RunLost
from raygpu.launch.records import RunFolder
from raygpu.launch.run_tracking import CLOSE_SECONDS, RunTracking
from raygpu.storage import files, locks
from raygpu.tracking.store import Store
from raygpu.tracking.tracker import Tracker
from raygpu.wire import events
from raygpu.wire.outcome import Outcome


def keep_outcome(folder: RunFolder, fallback: Outcome) -> Outcome:
    """The outcome that the entry point wrote. If it wrote none, `fallback` becomes the outcome."""
    shutil.rmtree(folder.scratch, ignore_errors=True)
    if written := folder.read_outcome(with_pickles=False):
        return written
    files.write_atomically(folder.outcome, *fallback.pack())
    return fallback


def recover(folder: RunFolder) -> None:
    """Stop what a dead supervisor left running, and end its run."""
    lock = locks.acquire(folder.path / "recovery", timeout=2 * CLOSE_SECONDS)
    if lock is None:
        return
    with lock:
        record = folder.read()
        if record.has_ended:
            return
        if cluster := Cluster.find(folder.id):
            cluster.down()
        last_words = files.last_lines(folder.supervisor_log) or folder.log_text()[-2000:]
        error = RunLost(f"The run's supervisor process died. The last output was:\n{last_words}")
        outcome = keep_outcome(folder, Outcome.raised(error, "lost"))
        folder.append(events.note("The run's supervisor process died."))
        if record.tracking_uri:
            store = _store_at(record.tracking_uri)
            with Tracker.started(store) as tracker:
                RunTracking(tracker, store, folder).close(outcome.status)
        failure = outcome.failure and outcome.failure.type
        folder.update(status=outcome.status, ended=time.time(), error=failure)


def _store_at(public_uri: str) -> Store:
    """Records hold no credentials, so those are taken from this process if it uses that store."""
    store = Store.current()
    return store if store.public_uri == public_uri else replace(store, tracking_uri=public_uri)
