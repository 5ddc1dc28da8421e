"""What the training loop needs from a framework, and from a search."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from raygpu.train.results import Curves, Model, Objective, Trial

Params = Mapping[str, Any]


class WorkerLost(Exception):
    """A worker died or stalled. The trial can go on from its checkpoint, on a new group."""


class TrialFailed(Exception):
    """These parameters don't work, though others may."""


@dataclass(frozen=True)
class Schedule:
    rounds: int
    patience: int | None  # rounds without a better score before stopping
    rewinds: bool  # whether the model can be cut back to its best round


class Group(Protocol):
    """Workers that keep their data from one trial to the next."""

    def start(self, params: Params, checkpoint: bytes | None) -> None: ...

    def advance(self, rounds: int) -> Curves:
        """Train more rounds, and give each metric after each of them."""

    def save(self, rounds: int) -> bytes:
        """The model as it was after this many rounds."""

    def importance(self, rounds: int) -> dict[str, float]: ...

    def constant_metrics(self) -> dict[str, float]:
        """The scores of a model that ignores the features."""

    def is_usable(self) -> bool:
        """False once a failure has left the workers out of step."""


class Job(Protocol):
    """A trainer whose data is prepared and whose resources are planned."""

    @property
    def objective(self) -> Objective: ...
    @property
    def device(self) -> str: ...
    @property
    def workers(self) -> int: ...
    @property
    def concurrent(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """The data: at least "source", "rows", "features" and "warnings"."""

    def summary(self) -> str: ...

    def identity(self) -> dict[str, Any]:
        """All that must be unchanged for a training to be resumed."""

    def params(self, sampled: Params) -> dict[str, Any]:
        """A trial's parameters: the trainer's own, and the sampled ones over them."""

    def schedule(self, params: Params) -> Schedule: ...

    def group(
        self, lane: int, is_wanted: Callable[[], bool]
    ) -> AbstractContextManager[Group | None]:
        """Start workers. None if they stopped being wanted while they waited for a place."""

    def stop(self) -> None:
        """End every group's workers now. Calls that wait on them raise WorkerLost."""

    def beats_constant(self, metrics: Mapping[str, float], constant: Mapping[str, float]) -> bool:
        """Whether the model is better by more than luck."""

    def model(self, saved: bytes) -> Model: ...


class Search(Protocol):
    """Chooses each trial's parameters, and which trials to give up on."""

    def identity(self) -> dict[str, Any]: ...

    def extremes(self) -> Mapping[str, Sequence[Any]]:
        """For each searched parameter, its bounds or choices."""

    def begin(self, job: Job, earlier: Sequence[Trial]) -> None: ...

    def propose(self, number: int) -> dict[str, Any]: ...

    def next_review(self, rounds: int) -> int | None:
        """The first round after this one at which `should_prune` must be asked."""

    def should_prune(self, trial: Trial, rounds: int) -> bool: ...

    def finish(self, trial: Trial) -> None: ...


class Trainer(Protocol):
    track: bool
    storage: str | None
    checkpoint_every: float

    def prepare(
        self,
        scratch: Path,
        *,
        trials: int,
        concurrent: int | None,
        workers: int | None,
        searched: Mapping[str, Sequence[Any]],
    ) -> Job:
        """`workers` is the count to use if the trainer names none."""
