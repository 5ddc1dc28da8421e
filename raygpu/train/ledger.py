"""A fit or sweep on disk: what was asked, each trial, and the checkpoints that are still useful.

Files are written whole and never changed in place. A checkpoint counts only once its trial's
file names its round, and that file is written last.
"""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from raygpu import settings
from raygpu.errors import FormatError, ResumeError, RunNotFound, suggest
from raygpu.storage import files, locks
from raygpu.train.results import Trial

FORMAT = 1
# A killed training's processes take a moment to let go.
_LOCK_SECONDS = 20


@dataclass(frozen=True)
class Header:
    identity: dict[str, Any]
    trials: int
    workers: int
    constant_metrics: dict[str, float] = field(default_factory=dict)
    mlflow_run_id: str | None = None


class Ledger:
    def __init__(self, training_id: str) -> None:
        self.id = training_id
        self.path = _root() / training_id
        self._header = self.path / "training.json"
        self._trials = self.path / "trials"
        self._amending = threading.Lock()

    @classmethod
    def find(cls, training_id: str) -> Self:
        if not (files.is_plain_name(training_id) and cls(training_id).exists()):
            known = [path.name for path in _root().glob("*")]
            raise RunNotFound(
                f"There is no fit or sweep {training_id!r} in {_root()}."
                f"{suggest(training_id, known)} One that was stopped before its first trial has "
                "nothing to resume: start it anew."
            )
        return cls(training_id)

    def exists(self) -> bool:
        return self._header.is_file()

    @contextlib.contextmanager
    def held(self, header: Header, *, resuming: bool) -> Iterator[None]:
        """Begin a new training or take over an old one, to the exclusion of other processes."""
        if not resuming:
            self._trials.mkdir(parents=True)
        lock = locks.acquire(self.path / "lock", _LOCK_SECONDS)
        if lock is None:
            raise ResumeError(f"{self.id} is still running. Wait for it, or cancel it first.")
        with lock:
            if resuming:
                self._check_same(header)
                self.amend(trials=header.trials)
            else:
                files.write_document(self._header, FORMAT, asdict(header))
            yield

    def header(self) -> Header:
        return Header(**files.read_document(self._header, FORMAT))

    def amend(self, **changes: Any) -> None:
        with self._amending:
            files.write_document(self._header, FORMAT, asdict(self.header()) | changes)

    def trials(self) -> list[Trial]:
        stored = (files.read_document(path, FORMAT) for path in self._trials.glob("[0-9]*.json"))
        return sorted((Trial(**fields) for fields in stored), key=lambda trial: trial.number)

    def write(self, trial: Trial, checkpoint: bytes | None = None) -> None:
        """Store a trial. A checkpoint of its `rounds` replaces the one before."""
        if checkpoint is not None:
            files.write_atomically(self._checkpoint(trial), checkpoint)
        files.write_document(self._trials / f"{trial.number}.json", FORMAT, asdict(trial))
        if checkpoint is not None:
            self.drop_checkpoints(trial.number, keep=self._checkpoint(trial))

    def checkpoint(self, trial: Trial) -> bytes:
        try:
            return self._checkpoint(trial).read_bytes()
        except FileNotFoundError as error:
            raise FormatError(f"{error.filename} is missing. Restore it, or start anew.") from None

    def drop_checkpoints(self, number: int, keep: Path | None = None) -> None:
        for path in self._trials.glob(f"{number}-*.checkpoint"):
            if path != keep:
                path.unlink()

    def model_folder(self, trial: Trial) -> Path:
        """Kept even when more trials find a better model, since a result may point here."""
        return self.path / "models" / f"trial-{trial.number}"

    def _checkpoint(self, trial: Trial) -> Path:
        return self._trials / f"{trial.number}-{trial.rounds}.checkpoint"

    def _check_same(self, wanted: Header) -> None:
        stored = self.header()
        before = {**stored.identity, "workers": stored.workers}
        now = {**json.loads(json.dumps(wanted.identity)), "workers": wanted.workers}
        if changes := list(_changes(before, now)):
            raise ResumeError(
                f"{self.id} can't be resumed with other data or parameters: {'; '.join(changes)}. "
                "Repeat what it was started with, or leave out resume to start anew."
            )
        if wanted.trials < (begun := len(self.trials())):
            raise ResumeError(f"{self.id} already has {begun} trials. Ask for that many or more.")


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in {**before, **now}:
        old, new = before.get(name), now.get(name)
        if old != new:
            is_digest = name.endswith("data")
            yield f"the {name} changed" if is_digest else f"{name} was {old!r} and is now {new!r}"


def _root() -> Path:
    return settings.home() / "trainings"
