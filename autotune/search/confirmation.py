"""Which settings run again after the search, and how often."""

from collections.abc import Sequence

from autotune.schema.records import Settings
from autotune.search.decision import Ranking


def rivals_of(ranking: Ranking, leader: Settings) -> list[Settings]:
    """The cheapest settings that may be as fast, and the best with the user's own batch size."""
    tried, own = ranking.tried, ranking.predictor.given.batch_size
    luck = min(ranking.policy.max_noise_margin, ranking.predictor.noise(leader))
    rivals = [ranking.cheapest_of_the_fastest(tried, luck)]
    if at_own_size := {s: speed for s, speed in tried.items() if s.batch_size == own}:
        rivals.append(ranking.best_of(at_own_size))
    return [rival for rival in rivals if rival != leader]


def next_round(ranking: Ranking, contenders: Sequence[Settings]) -> list[Settings]:
    """Those that have not run twice, and both sides of each comparison that is still open."""
    policy = ranking.policy
    runs = [trial for trial in ranking.predictor.trials if trial.stage == "confirm"]
    if any(sum(run.settings == one for run in runs) < 2 for one in contenders):
        return list(contenders)
    has_time = sum(run.seconds for run in runs) < policy.extra_run_seconds
    due = {
        side
        for contest in ranking.contests()
        if contest.outcome == "open" and (has_time or contest.rounds < policy.min_rounds)
        for side in (contest.challenger, contest.incumbent)
    }
    return sorted(due, key=lambda settings: (-settings.size, settings.queued, repr(settings)))


def is_settled(ranking: Ranking) -> bool:
    """Whether nothing that is still unconfirmed looks clearly better than what is."""
    tried, leader = ranking.tried, ranking.leader
    if leader is None:
        return True
    confirmed = {t.settings for t in ranking.predictor.trials if t.stage == "confirm"}
    rivals = [s for s in confirmed & tried.keys() if s.batch_size == leader.batch_size]
    return any(tried[s] * (1 + 2 * ranking.policy.tie) > tried[leader] for s in rivals)
