"""Which settings to recommend: the one rule for `tune` and `adaptive`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from autotune.model.predictor import Predictor
from autotune.model.statistics import compare
from autotune.schema.records import Comparison, PooledResult, Settings
from autotune.search.policy import SearchPolicy
from search_spaces.knobs import KNOBS, WORKER_KNOBS

# Workers, their queue and the batch size are weighed by what they cost, not as a change.
_CHANGES = [knob for knob in KNOBS if knob not in ("batch_size", "num_workers", *WORKER_KNOBS)]


class Contest(NamedTuple):
    """Whether `challenger` may take the place of settings that are nearer to the user's own."""

    challenger: Settings
    incumbent: Settings
    comparison: Comparison | None
    outcome: Literal["won", "lost", "open"]
    keeps: Settings  # as things stand

    @property
    def rounds(self) -> int:
        return self.comparison.rounds if self.comparison else 0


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
        """By predicted speeds. It steers the search; `standings` has the last word."""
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

    def cheapest_of_the_fastest(
        self, speeds: Mapping[Settings, float], doubt: float = 0.0
    ) -> Settings:
        """The smallest batch that is as fast; then no cache, the fewest workers, and threads.
        `doubt` widens the tie."""
        rivals = self._smallest_batches(speeds)
        enough = max(speeds[settings] for settings in rivals) / (1 + self.policy.tie + doubt)

        def cost(one: Settings) -> tuple[float, ...]:
            is_change = one != self.predictor.given
            return (
                one.caches,
                one.num_workers,
                one.threads or 1,
                is_change,
                -self.score(one, speeds[one]),
            )

        return min((settings for settings in rivals if speeds[settings] >= enough), key=cost)

    def _finalists(self) -> dict[Settings, float]:
        """Those with confirmation runs, and the leader if it has none but seems clearly ahead."""
        results = [self.predictor.pooled(settings) for settings in self.tried]
        weight = self.predictor.after_filling
        speeds = {
            r.settings: r.samples_per_second * weight(r.settings) for r in results if r.confirmed
        }
        if self.leader and self.leader not in speeds:
            speed = self.predictor.pooled(self.leader).samples_per_second * weight(self.leader)
            if speed > max(speeds.values(), default=0.0) * (1 + self.policy.obvious_gain):
                speeds[self.leader] = speed
        return speeds

    def contests(self) -> list[Contest]:
        """The best finalist must beat the best with the user's batch size, and what remains must
        beat the user's own settings. Neither holds where those are ruled out."""
        if not (finalists := self._finalists()):
            return []
        given = self.predictor.given
        contests: list[Contest] = []
        best = self.cheapest_of_the_fastest(finalists)
        for speeds in (finalists, self.tried):
            own = {s: speed for s, speed in speeds.items() if s.batch_size == given.batch_size}
            if own and best.batch_size != given.batch_size and not contests:
                contests.append(self.contest(best, self.cheapest_of_the_fastest(own)))
                best = contests[-1].keeps
        if given in self.tried and best != given and all(c.incumbent != given for c in contests):
            contests.append(self.contest(best, given))
        return contests

    def contest(self, challenger: Settings, incumbent: Settings) -> Contest:
        """The incumbent stays unless rounds show a gain, or no loss for fewer resources."""
        policy, pooled = self.policy, self.predictor.pooled
        shown = compare(challenger, incumbent, self.predictor.trials, policy.student_t)
        same_size = challenger.batch_size == incumbent.batch_size
        tie = policy.tie if same_size else policy.batch_tie
        if _takes_less(challenger, incumbent):
            least_ratio, least_low = 1 / (1 + tie), 1 / (1 + policy.tolerated_loss)
        else:
            least_ratio, least_low = 1 + tie, 1.0
        if shown and shown.rounds >= policy.min_rounds:
            if shown.ratio >= least_ratio and shown.low > least_low:
                return Contest(challenger, incumbent, shown, "won", challenger)
            if shown.ratio < least_ratio or shown.rounds >= policy.max_rounds:
                return Contest(challenger, incumbent, shown, "lost", incumbent)
        lead = pooled(challenger).samples_per_second / pooled(incumbent).samples_per_second
        is_obvious = same_size and lead > 1 + policy.obvious_gain
        return Contest(
            challenger, incumbent, shown, "open", challenger if is_obvious else incumbent
        )

    def standings(self) -> list[PooledResult]:
        """The recommendation, then the finalists that lost. Empty if nothing can be recommended."""
        if not (finalists := self._finalists()):
            return []
        contests = self.contests()
        best = contests[-1].keeps if contests else self.cheapest_of_the_fastest(finalists)
        winner = self.predictor.pooled(best)
        if any(c.outcome == "open" and c.challenger == best for c in contests):
            winner = replace(winner, confirmed=False)
        winner = self._keeping_the_datasets_cache(winner, [*map(self.predictor.pooled, self.tried)])
        return [winner, *(self.predictor.pooled(s) for s in finalists if s != winner.settings)]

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
        later = max(cached * timing.samples_per_batch + timing.on_the_host, timing.device)
        fits = predictor.forecast.kept_bytes(alone.settings) <= predictor.limits.memory
        is_faster = timing.samples_per_batch / later > winner.samples_per_second
        return alone if fits and is_faster else winner


def _takes_less(one: Settings, other: Settings) -> bool:
    """A smaller batch; or fewer workers, threads, pinned, cached or queued batches, and no more."""
    if one.size != other.size:
        return one.size < other.size
    mine, theirs = ((s.num_workers, s.threads or 1, s.pin_memory, s.caches) for s in (one, other))
    no_more = all(a <= b for a, b in zip(mine, theirs, strict=True))
    return no_more and (*mine, one.queued) < (*theirs, other.queued)
