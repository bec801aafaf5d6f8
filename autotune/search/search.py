"""The order of work before training: probe, explore, confirm, ask what if."""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from autotune.model.predictor import Predictor
from autotune.schema.records import Effort, Limits, Settings, Stage, Timing, Trial, Workload
from autotune.schema.wording import describe_settings
from autotune.search.confirmation import is_settled, next_round, rivals_of
from autotune.search.decision import Ranking
from autotune.search.grid import Grid
from autotune.search.policy import SearchPolicy
from autotune.search.proposals import propose, unpredictable, what_ifs
from autotune.search.study import ModelSampler, Study

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

log = logging.getLogger(__name__)


class Runner(Protocol):
    """Owns the clock and the processes."""

    workload: Workload

    def remaining(self) -> float: ...

    def permits(self, settings: Settings) -> bool: ...

    def check_data(self, workers: int) -> list[Trial]:
        """After this, `permits` knows about that count. Returns the check if it failed to run."""

    def run(self, settings: Settings, effort: Effort, stage: Stage) -> Trial: ...

    def warm_cache_if_due(self, settings: Settings) -> bool:
        """True if it filled a cache just now, so that earlier speeds no longer hold."""


class Search:
    def __init__(
        self,
        runner: Runner,
        grid: Grid,
        limits: Limits,
        policy: SearchPolicy,
        sampler: BaseSampler | None = None,
    ) -> None:
        self.runner, self.grid, self.limits, self.policy = runner, grid, limits, policy
        search = weakref.proxy(self)  # a cycle would keep the user's loader, and its workers, alive
        self.study = Study(
            grid,
            ModelSampler(grid, lambda trials: search._propose(trials))
            if sampler is None
            else sampler,
        )
        self._margin = policy.worth_a_trial
        self._sampled: list[Settings] = []  # a user's sampler may leave the grid's ladder
        self._too_big = math.inf  # batch sizes from here on leave no headroom
        self._cached: tuple[object, Ranking] | None = None

    @property
    def ranking(self) -> Ranking:
        return self._rank(self.study.history)

    def _rank(self, history: Sequence[Trial]) -> Ranking:
        workload = self.runner.workload
        key = (len(history), history[-1:], workload, self._too_big)
        if self._cached is None or self._cached[0] != key:
            everything = self.grid.settings(workload.shards) + self._sampled
            candidates = list(filter(self._is_allowed, dict.fromkeys(everything)))
            predictor = Predictor(history, candidates, self.grid.given, workload, self.limits)
            self._cached = key, Ranking(predictor, self.policy)
        return self._cached[1]

    def _is_allowed(self, settings: Settings) -> bool:
        return self.runner.permits(settings) and (settings.batch_size or 0) < self._too_big

    def _propose(self, history: Sequence[Trial]) -> Settings | None:
        ranking = self._rank(history)
        return propose(ranking, self._margin) or unpredictable(ranking)

    def run(self) -> None:
        reserve = self.policy.confirm_share * self.runner.remaining()
        self._probe()
        self._explore(reserve, self.policy.worth_a_trial)
        for _ in range(self.policy.max_passes):
            held = self._confirm()
            # Longer runs may have shown what the short ones missed.
            self._explore_again(reserve / 2, 2 * self.policy.tie if held else 0.0)
            if is_settled(self.ranking):
                break
        self._ask_what_if()
        while (results := self.ranking.standings()) and not self._is_cleared(results[0].settings):
            pass

    def _probe(self) -> None:
        """Without workers first: that shows how large a batch is before any are queued."""
        start = propose(self.ranking, 0.0)
        alone = start and start.change(num_workers=0)
        if alone and self._may_launch(alone):
            self._run(alone, "probe")
        if not self.ranking.predictor.timings and (start := propose(self.ranking, 0.0)):
            self._run(start, "probe")

    def _explore(self, reserve: float, margin: float) -> None:
        """Ask, run, tell, until the sampler is done or only `reserve` seconds would be left."""
        self._margin, trials, repeats = margin, 0, 0
        while self.ranking.predictor.untried() and max(trials, repeats) < self.policy.max_trials:
            ranking, settings = self.ranking, self.study.ask()
            if settings is None:
                return
            known = ranking.predictor.timings.get(settings)
            if known or not (self.grid.is_legal(settings) and self._may_launch(settings)):
                self.study.skip(known[-1].samples_per_second if known else None)
                repeats += 1
            elif self._is_affordable(settings, reserve if ranking.tried else 0.0):
                self._sampled.append(settings)
                trials, repeats = trials + 1, 0
                self._run(settings, "search" if ranking.predictor.timings else "probe", asked=True)
            else:
                return self.study.skip()

    def _explore_again(self, reserve: float, margin: float) -> None:
        """Only the model knows when to stop: another sampler would use up the time."""
        if isinstance(self.study.optuna.sampler, ModelSampler):
            self._explore(reserve, margin)

    def _confirm(self) -> bool:
        """Run the contenders again, in turns. False if there is no winner, or it failed."""
        winner = self._cleared_leader()
        if winner is None:
            return False
        contenders = self._contenders(winner)
        for number in range(self.policy.max_rounds):
            contenders = list(filter(self.ranking.predictor.is_safe, contenders))
            due = [s for s in next_round(self.ranking, contenders) if self._may_launch(s)]
            log.debug("confirming %s", "; ".join(map(describe_settings, due)) or "nothing more")
            # In turns both ways, so that a drift favours neither side.
            ran = [
                self._run(s, "confirm") for s in due[:: (-1) ** number] if self._is_affordable(s)
            ]
            if not any(trial.timing for trial in ran):
                break
        return self.ranking.predictor.is_safe(winner)

    def _cleared_leader(self) -> Settings | None:
        """The best setting tried that also keeps the data the same and leaves headroom."""
        while leader := self.ranking.leader:
            if self._is_cleared(leader) and self._has_headroom(leader):
                return leader
            self._explore_again(0.0, self.policy.worth_a_trial)
        return None

    def _contenders(self, winner: Settings) -> list[Settings]:
        """The winner, its rivals, its twin in pinning, and the user's own settings."""
        contenders = [winner, *filter(self._is_cleared, rivals_of(self.ranking, winner))]
        if self.grid.searches("pin_memory"):
            contenders.append(winner.change(pin_memory=not winner.pin_memory))
        given = self.grid.given
        if self.ranking.predictor.is_safe(given):
            self._check_data(given)
        if self._may_launch(given):
            if given not in self.ranking.predictor.timings and self._is_affordable(given):
                self._run(given, "search")  # in a child first, where it can do no harm
            if given in self.ranking.predictor.timings:
                contenders.append(given)
        return list(dict.fromkeys(contenders))

    def _check_data(self, settings: Settings) -> None:
        for failed in self.runner.check_data(settings.num_workers):
            self.study.add(failed)
        self._cached = None

    def _is_cleared(self, settings: Settings) -> bool:
        self._check_data(settings)
        return settings in self.ranking.tried

    def _has_headroom(self, settings: Settings) -> bool:
        """Where the step has run out of memory, it must be seen to survive a larger batch."""
        history, size = self.study.history, settings.size
        full = [t.settings.size for t in history if t.state == "out-of-memory"]
        if not full or not self.grid.searches("batch_size"):
            return True
        ran = [(t.settings.size, t.footprint.largest_batch) for t in history if t.timing]
        needed = self.policy.batch_headroom * size * max(largest / n for n, largest in ran)
        if max(largest for _, largest in ran) >= needed:
            return True
        larger = math.ceil(size * needed / max(1, *(largest for n, largest in ran if n == size)))
        stress = settings.change(batch_size=larger, num_workers=min(1, settings.num_workers))
        if larger < min(full) and self._run(stress, "headroom").timing:
            return True
        if size == min(self.grid.of("batch_size")):
            return True
        log.debug("dropped batch sizes from %d on: they leave the step no headroom", size)
        self._too_big = size
        return False

    def _ask_what_if(self) -> None:
        """Try the closed knobs that the model expects a gain from, so that the report can say."""
        if not (standings := self.ranking.standings()):
            return
        best = standings[0].settings
        for knob, other in what_ifs(self.ranking.predictor, best).items():
            if knob not in self.grid.values and self._may_launch(other):
                speeds = self.ranking.predictor.speeds([best, other])
                promising = speeds[other] > (1 + self.policy.worth_mentioning) * speeds[best]
                if promising and self._is_affordable(other, self.policy.what_if_reserve):
                    self._run(other, "what-if")

    def has_time_to_gain(self) -> bool:
        """Whether the recommendation still waits for data, and there is time to ask why."""
        waits = any(r.waiting > self.policy.idle_waiting for r in self.ranking.standings()[:1])
        return waits and self.runner.remaining() > self.policy.what_if_reserve

    def time_first_epoch(self) -> Timing | None:
        """Of a recommendation with a cache, which the other trials found full."""
        best = next((result.settings for result in self.ranking.standings()), None)
        if not (best and best.caches and self._is_affordable(best)):
            return None
        # One pass: a second would find the cache full.
        effort = replace(
            self.policy.careful, cutoff_seconds=self.runner.remaining() / 2, is_single_pass=True
        )
        return self.runner.run(best, effort, "first-epoch").timing

    def _may_launch(self, settings: Settings) -> bool:
        why_not = self.ranking.predictor.why_unsafe(settings)
        if not self.runner.permits(settings):
            why_not = "it may change the data"
        if why_not:
            log.debug("dropped %s: %s", describe_settings(settings), why_not)
        return not why_not

    def _is_affordable(self, settings: Settings, reserve: float = 0.0) -> bool:
        if self.runner.remaining() - self.ranking.predictor.shortest_trial(settings) > reserve:
            return True
        log.debug("dropped %s: too little time is left", describe_settings(settings))
        return False

    def _run(self, settings: Settings, stage: Stage, asked: bool = False) -> Trial:
        policy, ranking = self.policy, self.ranking
        is_reported = stage in ("confirm", "what-if") and not ranking.is_far_behind(settings)
        period = ranking.predictor.step_period
        fastest = max(ranking.tried.values(), default=0.0)
        effort = replace(
            policy.careful if is_reported else policy.quick,
            hopeless_below=fastest / policy.far_behind if stage == "search" else 0.0,
            min_batches=2 * period if is_reported else period,
            cutoff_seconds=policy.trial_share * max(0.0, self.runner.remaining()),
        )
        trial = self.runner.run(settings, effort, stage)
        if trial.timing and trial.timing.step_pattern and not period:
            log.debug("the step has a slow call every %d batches", len(trial.timing.step_pattern))
            self.study.set_aside_speeds()  # those trials did not cover whole periods
        (self.study.tell if asked else self.study.add)(trial)
        if trial.timing and self.runner.warm_cache_if_due(settings):
            self.study.set_aside_speeds()
        return trial
