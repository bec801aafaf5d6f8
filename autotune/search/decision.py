"""Which settings to recommend: the one rule for `tune` and `adaptive`."""

import math
from collections.abc import Mapping, Sequence

from autotune.model.predictor import Predictor
from autotune.schema.records import PooledResult, Settings
from autotune.search.policy import SearchPolicy
from search_spaces.knobs import KNOBS, WORKER_KNOBS

# Workers, their queue and the batch size are weighed by what they cost, not as a change.
_CHANGES = [knob for knob in KNOBS if knob not in ("batch_size", "num_workers", *WORKER_KNOBS)]


class Ranking:
    """Weighs speed against processes, memory and change, for one state of the trials."""

    def __init__(self, predictor: Predictor, policy: SearchPolicy) -> None:
        self.predictor, self.policy = predictor, policy
        self.tried = predictor.tried()
        self.leader = self.best_of(self.tried) if self.tried else None

    def price(self, settings: Settings) -> float:
        """What a setting must gain, as a fraction, to be worth what it takes."""
        predictor, policy = self.predictor, self.policy
        threads = (settings.threads or 1) / (predictor.given.threads or 1)
        depth = abs(math.log2((settings.prefetch_factor or 2) / 2))
        changed = sum(getattr(settings, k) != getattr(predictor.given, k) for k in _CHANGES)
        memory = predictor.forecast.host_bytes(settings) / max(1, predictor.limits.memory)
        return (
            policy.doubling_price * math.log2((1 + settings.num_workers) * threads)
            + policy.changed_knob_price * (depth + changed)
            + policy.all_memory_price * min(1, memory)
        )

    def score(self, settings: Settings, speed: float) -> float:
        return math.log(speed) - self.price(settings)

    def best_of(self, speeds: Mapping[Settings, float]) -> Settings:
        """By predicted speeds. It steers the search; `winner` has the last word."""
        return max(self._smallest_batches(speeds), key=lambda s: self.score(s, speeds[s]))

    def _smallest_batches(self, speeds: Mapping[Settings, float]) -> list[Settings]:
        """All with the smallest batch size that is about as fast as any."""
        enough = max(speeds.values()) / (1 + self.policy.batch_tie)
        size = min(settings.size for settings, speed in speeds.items() if speed >= enough)
        return [settings for settings in speeds if settings.size == size]

    def is_far_behind(self, settings: Settings) -> bool:
        if settings not in self.predictor.timings or not self.tried:
            return False
        return self.policy.far_behind * self.tried.get(settings, 0.0) < max(self.tried.values())

    def winner(self, results: Sequence[PooledResult]) -> PooledResult:
        """The smallest batch that is as fast; among ties, the fewest workers, then threads."""
        speeds = {result.settings: result.samples_per_second for result in results}
        rivals = self._smallest_batches(speeds)
        enough = max(speeds[settings] for settings in rivals) / (1 + self.policy.tie)

        def cost(result: PooledResult) -> tuple[float, ...]:
            one = result.settings
            is_change = one != self.predictor.given
            return one.num_workers, one.threads or 1, is_change, -self.score(one, speeds[one])

        tied = [r for r in results if r.settings in rivals and r.samples_per_second >= enough]
        return min(tied, key=cost)

    def standings(self) -> list[PooledResult]:
        """The recommendation, then the finalists that lost. Empty if nothing can be recommended."""
        if self.leader is None:
            return []
        results = [self.predictor.pooled(settings) for settings in self.tried]
        confirmed = [result for result in results if result.confirmed]
        fastest = max((result.samples_per_second for result in confirmed), default=0.0)
        leader = self.predictor.pooled(self.leader)
        is_ahead = leader.samples_per_second > fastest * (1 + self.policy.winners_luck)
        winner = self.winner([*confirmed, leader] if is_ahead else confirmed)
        winner = self._keeping_the_datasets_cache(winner, results)
        return [winner, *(result for result in confirmed if result != winner)]

    def _keeping_the_datasets_cache(
        self, winner: PooledResult, results: Sequence[PooledResult]
    ) -> PooledResult:
        """Prefer zero workers when the dataset caches its samples and that is faster from the
        second epoch on, because restarted workers lose that cache."""
        predictor = self.predictor
        given, cached = predictor.given, predictor.workload.cached_seconds
        restarts = winner.settings.num_workers and not winner.settings.persistent_workers
        without = [result for result in results if not result.settings.num_workers]
        if cached is None or not restarts or given.num_workers or not without:
            return winner
        alone = min(without, key=lambda r: (not r.confirmed, r.settings != given))
        timing = predictor.timings[alone.settings][-1]
        later = max(cached * timing.samples_per_batch + timing.step, timing.device)
        fits = predictor.forecast.kept_bytes(alone.settings) <= predictor.limits.memory
        is_faster = timing.samples_per_batch / later > winner.samples_per_second
        return alone if fits and is_faster else winner
