"""Shows that the settings in use beat the user's, by running both in turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.live.program_time import ProgramTime, lost_seconds
from autotune.schema.records import PooledResult, Settings, Trial
from autotune.search.decision import Ranking
from autotune.search.policy import SearchPolicy


class Rounds:
    def __init__(self, policy: SearchPolicy) -> None:
        self._policy = policy
        self.challenger: Settings | None = None  # in use, but not yet shown to be the faster
        self.to_run: list[Settings] = []  # of the round that is under way

    def cancel(self) -> None:
        self.challenger, self.to_run = None, []

    def awaits(self, settings: Settings) -> bool:
        return self.to_run[:1] == [settings]

    def counted(self, trial: Trial) -> Trial:
        """Marked, if it is the round's next."""
        if not self.awaits(trial.settings):
            return trial
        self.to_run.pop(0)
        return replace(trial, stage="confirm")

    def decide(self, ranking: Ranking, began_with_others: bool) -> Settings | None:
        """While a contest with the user's settings is open, the faster side is used."""
        predictor, self.challenger = ranking.predictor, None
        for contest in ranking.contests():
            is_ahead = self._is_ahead(
                *map(predictor.pooled, (contest.challenger, contest.incumbent))
            )
            if contest.outcome == "open" and (is_ahead or contest.rounds):
                self.challenger = contest.challenger
                return contest.challenger
        best = next((result.settings for result in ranking.standings()), None)
        if began_with_others and predictor.given in predictor.untried():
            self.challenger = best
        elif best == predictor.given:
            self.challenger = self._unbeaten_shortcuts(ranking)
        return self.challenger or best

    def _unbeaten_shortcuts(self, ranking: Ranking) -> Settings | None:
        """They skip work, and a cache may still be filling. So they are given up only for a loss
        beyond the trials' noise, or after rounds that show no gain."""
        predictor, tried = ranking.predictor, ranking.tried
        given, fast = predictor.given, [settings for settings in tried if settings.is_fast]
        best = max(fast, key=tried.__getitem__, default=None)
        if not best or predictor.pooled(given).waiting <= self._policy.idle_waiting:
            return None
        own, theirs = (predictor.pooled(one).samples_per_second for one in (best, given))
        doubt = self._policy.tie + math.hypot(predictor.noise(best), predictor.noise(given))
        is_beaten = own * (1 + doubt) < theirs or ranking.contest(best, given).outcome == "lost"
        return None if is_beaten else best

    def recommended(self, ranking: Ranking) -> PooledResult | None:
        """Shortcuts that the training runs with, and that are ahead, are not reported as unused."""
        best = next(iter(ranking.standings()), None)
        if best and best.settings == ranking.predictor.given and self.challenger:
            own = ranking.predictor.pooled(self.challenger)
            if own.settings.is_fast and self._is_ahead(own, best):
                return replace(own, confirmed=False)
        return best

    def _is_ahead(self, own: PooledResult, theirs: PooledResult) -> bool:
        return own.samples_per_second > (1 + self._policy.tie) * theirs.samples_per_second

    def start_if_affordable(
        self,
        given: Settings,
        recent: Sequence[Trial],
        time: ProgramTime,
        modelled_speed: Callable[[], float],
    ) -> bool:
        """`modelled_speed` is that of the user's settings, for when they have not run."""
        if self.challenger is None or self.to_run:
            return False
        policy, last = self._policy, {trial.settings: trial for trial in recent if trial.timing}
        own = last[self.challenger]
        pair = [last.get(given) or self._expected(own, given, modelled_speed()), own]
        cost = lost_seconds([*pair, *(trial for trial in recent if trial.stage == "confirm")])
        slow, fast = (trial.timing.period for trial in pair if trial.timing)
        saved = max(0.0, slow - fast) * time.batches
        if cost < policy.confirm_cost * time.loop_seconds + policy.confirm_savings * saved:
            self.to_run = [given, self.challenger]
        return bool(self.to_run)

    def _expected(self, own: Trial, given: Settings, speed: float) -> Trial:
        assert own.timing
        period = own.timing.samples_per_batch / speed
        # A queue is used up before the timing begins, and another after it ends.
        batches = 2 * given.queued + max(self._policy.live.min_batches, 2 * given.num_workers)
        timing = replace(own.timing, period=period, batches=batches)
        return replace(own, timing=timing, seconds=batches * period + timing.startup_seconds)
