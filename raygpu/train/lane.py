"""One group of resident workers, training one trial after another."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from raygpu.errors import TrainingError
from raygpu.train.board import Board
from raygpu.train.protocols import Group, Job, Schedule, TrialFailed, WorkerLost
from raygpu.train.results import Trial, TrialStatus

MOST_RESTARTS = 3
# Workers are asked for about this much training at a time, which makes the asking cost nothing.
_STEP_SECONDS = 0.5


class Lane:
    def __init__(
        self,
        number: int,
        job: Job,
        board: Board,
        checkpoint_every: float,
        say: Callable[[str], None],
    ) -> None:
        self._number = number
        self._job = job
        self._board = board
        self._checkpoint_every = checkpoint_every
        self._say = say

    def run(self) -> None:
        fruitless = 0
        while self._board.has_work():
            try:
                with self._job.group(self._number, self._board.has_work) as group:
                    fruitless = 0
                    while group and (trial := self._board.take()) and self._train(trial, group):
                        pass
            except WorkerLost as error:
                if (fruitless := fruitless + 1) > MOST_RESTARTS:
                    raise TrainingError(f"Workers keep dying as they start: {error}") from None

    def _train(self, trial: Trial, group: Group) -> bool:
        """False if the group can't be used again."""
        attempt = _Attempt(trial, group, self._job, self._board, self._checkpoint_every)
        try:
            attempt.run()
        except TrialFailed as error:
            self._board.finish(
                replace(attempt.trial, status="failed", metrics={}, error=str(error))
            )
        except WorkerLost as error:
            if not self._board.is_aborted:
                self._restart(attempt.stored, error)
            return False
        return group.is_usable()

    def _restart(self, stored: Trial, error: WorkerLost) -> None:
        if stored.restarts >= MOST_RESTARTS:
            cause = f"lost its workers {MOST_RESTARTS + 1} times: {error}"
            if not any(trial.rounds for trial in self._board.trials()):
                raise TrainingError(f"No round could be trained. Trial {stored.number} {cause}")
            self._board.finish(replace(stored, status="failed", metrics={}, error=cause))
        else:
            self._say(f"Trial {stored.number} restarts from round {stored.rounds}: {error}")
            self._board.hand_back(replace(stored, restarts=stored.restarts + 1))


class _Attempt:
    """Trains one trial, from its checkpoint to its end."""

    def __init__(
        self, trial: Trial, group: Group, job: Job, board: Board, checkpoint_every: float
    ) -> None:
        self.trial = self.stored = trial
        self._group = group
        self._board = board
        self._objective = job.objective
        self._schedule: Schedule = job.schedule(trial.params)
        self._checkpoint_every = checkpoint_every
        self._pace = 1

    def run(self) -> None:
        self._group.start(self.trial.params, self._board.checkpoint(self.trial))
        self._board.measure_constant(self._group.constant_metrics)
        stored_at = time.monotonic()
        status: TrialStatus | None = None
        while status is None and not self._board.is_aborted:
            if time.monotonic() - stored_at >= self._checkpoint_every and self.trial.rounds:
                self._board.store(self.trial, self._group.save(self.trial.rounds))
                self.stored, stored_at = self.trial, time.monotonic()
            status = self._step()
        if status:
            self._finish(status)

    def _step(self) -> TrialStatus | None:
        """Train up to the next round at which something may be decided, and decide it."""
        done, review = self.trial.rounds, self._board.next_review(self.trial.rounds)
        self._advance(min(self._last_round(), done + self._pace, review or 2**62) - done)
        score = self.trial.metrics[self._objective.metric]
        if not math.isfinite(score):
            raise TrialFailed(f"its {self._objective.metric} is {score}")
        if self.trial.rounds >= self._last_round():
            return "succeeded"
        if self.trial.rounds == review and self._board.should_prune(self.trial):
            return "pruned"
        return "stopped" if self._board.is_out_of_time() else None

    def _advance(self, rounds: int) -> None:
        began = time.monotonic()
        new = self._group.advance(rounds)
        seconds = time.monotonic() - began
        self._pace = max(1, min(4 * self._pace, int(rounds * _STEP_SECONDS / seconds)))
        curves = {name: [*self.trial.curves.get(name, []), *more] for name, more in new.items()}
        longer = replace(self.trial, curves=curves, seconds=self.trial.seconds + seconds)
        self.trial = _at_round(longer, longer.rounds_trained)
        self._board.show(self.trial)

    def _last_round(self) -> int:
        if self._schedule.patience is None:
            return self._schedule.rounds
        return min(self._schedule.rounds, self._best_round() + self._schedule.patience)

    def _best_round(self) -> int:
        return self._objective.best_round(self.trial.curves.get(self._objective.metric, []))

    def _finish(self, status: TrialStatus) -> None:
        trial = replace(self.trial, status=status)
        if self._schedule.patience is not None and self._schedule.rewinds:
            trial = _at_round(trial, self._best_round())
        if not self._board.would_win(trial):
            self._board.finish(trial)
            return
        trial = replace(trial, importance=self._group.importance(trial.rounds))
        self._board.finish(trial, self._group.save(trial.rounds))


def _at_round(trial: Trial, rounds: int) -> Trial:
    metrics = {name: curve[rounds - 1] for name, curve in trial.curves.items()}
    return replace(trial, rounds=rounds, metrics=metrics)
