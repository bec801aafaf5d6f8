"""Which settings run again after the search, and how often."""

import math
from collections.abc import Sequence

from autotune.schema.records import PooledResult, Settings
from autotune.search.decision import Ranking


def close_rivals(ranking: Ranking, winner: Settings) -> list[Settings]:
    """Those that the short trials could not tell from the winner, the best first."""
    noise, policy = ranking.predictor.noise, ranking.policy
    scores = {settings: ranking.score(settings, speed) for settings, speed in ranking.tried.items()}

    def is_close(other: Settings) -> bool:
        doubt = min(policy.max_doubt, math.hypot(noise(winner), noise(other)))
        return other != winner and abs(scores[winner] - scores[other]) + policy.tie < doubt

    return sorted(filter(is_close, scores), key=lambda settings: -scores[settings])


def needs_another_run(ranking: Ranking, settings: Settings, contenders: Sequence[Settings]) -> bool:
    predictor, policy = ranking.predictor, ranking.policy
    pooled = (predictor.pooled(one) for one in contenders if one in predictor.timings)
    results = {result.settings: result for result in pooled if result.confirmed}
    own = results.get(settings)
    if own is None:
        return True
    if ranking.is_far_behind(settings):
        return False
    if own.runs < 2:
        return True
    spent = [trial.seconds for trial in predictor.trials if trial.stage == "confirm"]
    if sum(spent) > policy.extra_run_seconds or len(spent) >= policy.max_runs:
        return False
    lead = ranking.winner(list(results.values()))

    def is_undecided(other: PooledResult) -> bool:
        gap = abs(math.log(other.samples_per_second / lead.samples_per_second))
        return other is not lead and gap + policy.tie < 2 * math.hypot(other.error, lead.error)

    if own is not lead:
        return is_undecided(own)
    is_rough = own.runs < 3 and own.error > policy.precision
    return is_rough or any(map(is_undecided, results.values()))


def is_settled(ranking: Ranking) -> bool:
    """Whether nothing that is still unconfirmed looks clearly better than what is."""
    tried, leader = ranking.tried, ranking.leader
    if leader is None:
        return True
    confirmed = {t.settings for t in ranking.predictor.trials if t.stage == "confirm"}
    rivals = [s for s in confirmed & tried.keys() if s.batch_size == leader.batch_size]
    close = any(tried[s] * (1 + 2 * ranking.policy.tie) > tried[leader] for s in rivals)
    return close and ranking.standings()[0].confirmed
