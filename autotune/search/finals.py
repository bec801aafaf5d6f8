"""Which settings are confirmed, how often, and which of them wins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from autotune.records import Quote, Settings
from autotune.search.advisor import BATCH_TIE, Advisor
from autotune.search.quotes import quote

TIE = 0.03
FAR_BEHIND = 1.3
PRECISION = 0.03  # the relative standard error that is enough for the winner
SPELLS = 0.07  # runs that spread by more than this show that the cores change their pace
EXTRA_RUNS_UNTIL = 12.0  # seconds of confirmation; the first two runs of each always take place
MAX_RUNS = 8  # likewise, of all contenders together


def close_rivals(advisor: Advisor, winner: Settings) -> list[Settings]:
    """Those that the short trials could not tell from the winner, the best first."""
    tried = advisor.tried()
    merits = {settings: advisor.merit(settings, speed) for settings, speed in tried.items()}

    def doubt(other: Settings) -> float:
        spread = min(0.05, math.hypot(advisor.noise(winner), advisor.noise(other)))
        if not any(map(advisor.hangs_on_cores, (winner, other))):
            return spread
        differs = other.family != winner.family or not (other.queued and winner.queued)
        return spread + (0.25 if differs or advisor.is_strained(winner) else 0.1)

    close = [s for s in tried if s != winner and abs(merits[winner] - merits[s]) + TIE < doubt(s)]
    return sorted(close, key=lambda settings: -merits[settings])


def is_far_behind(advisor: Advisor, settings: Settings) -> bool:
    if settings not in advisor.timings or not (tried := advisor.tried()):
        return False
    return settings not in tried or FAR_BEHIND * tried[settings] < max(tried.values())


def needs_another_run(advisor: Advisor, settings: Settings, rivals: Sequence[Settings]) -> bool:
    quotes = {s: q for s in rivals if (q := quote(s, advisor)) and q.confirmed}
    own = quotes.get(settings)
    if own is None:
        return True
    if is_far_behind(advisor, settings):
        # With the same workers, one slow spell of the cores could be the whole gap.
        has_twin = any(s != settings and s.num_workers == settings.num_workers for s in rivals)
        doubtful = own.error > 0.05 or (has_twin and advisor.hangs_on_cores(settings))
        return own.runs < 2 and doubtful and advisor.trials[-1].seconds < 5
    if own.runs < 2:
        return True
    spent = [trial.seconds for trial in advisor.trials if trial.stage == "confirm"]
    if sum(spent) > EXTRA_RUNS_UNTIL or len(spent) >= MAX_RUNS:
        return False
    lead = decide(list(quotes.values()), advisor)

    def undecided(other: Quote) -> bool:
        gap = abs(math.log(other.samples_per_second / lead.samples_per_second))
        return other is not lead and gap + TIE < 2 * math.hypot(other.error, lead.error)

    if own is not lead:
        return undecided(own)
    if advisor.hangs_on_cores(settings):
        # A spell of the cores outlasts a run, so the search's own trial is heard too.
        speeds = [timing.samples_per_second for timing in advisor.timings[settings]]
        unsure = own.runs < 3 or stdev(speeds) > SPELLS * fmean(speeds)
    else:
        unsure = own.runs < 3 and own.error > PRECISION
    return unsure or any(map(undecided, quotes.values()))


def decide(quotes: Sequence[Quote], advisor: Advisor) -> Quote:
    """The smallest batch that is as fast; then, among ties, the fewest workers that keep up
    with ease, and fewer threads."""
    fastest = max(q.samples_per_second for q in quotes)
    close = [q for q in quotes if q.samples_per_second * (1 + BATCH_TIE) >= fastest]
    size = min(q.settings.size for q in close)
    close = [q for q in close if q.settings.size == size]
    lead = max(close, key=lambda q: q.samples_per_second)

    def is_tied(other: Quote) -> bool:
        """More threads, or a strained worker, must prove their gain: they stall whenever one of
        their cores does."""
        leaner = other.settings.change(threads=lead.settings.threads) == lead.settings and (
            (other.settings.threads or 1) < (lead.settings.threads or 1)
        )
        relieved = advisor.is_strained(lead.settings) and other.settings.num_workers == 2
        noise = min(0.1, 2 * math.hypot(other.error, lead.error)) if leaner or relieved else 0.0
        return other.samples_per_second * (1 + TIE + noise) >= lead.samples_per_second

    def cost(one: Quote) -> tuple[float, ...]:
        settings = one.settings
        merit = advisor.merit(settings, one.samples_per_second)
        # A strained worker ranks between two workers and three.
        workers = 2.5 if advisor.is_strained(settings) else settings.num_workers
        return workers, settings.threads or 1, settings != advisor.given, -merit

    return min(filter(is_tied, close), key=cost)


def keeping_the_cache(winner: Quote, quotes: Sequence[Quote], advisor: Advisor) -> Quote:
    """No workers in place of ones that restart, for a user who has none, if that is faster from
    the second epoch on, when the dataset has kept every sample."""
    given, cached = advisor.given, advisor.workload.cached_seconds
    restarts = winner.settings.num_workers and not winner.settings.persistent_workers
    without = [q for q in quotes if not q.settings.num_workers]
    if cached is None or not restarts or given.num_workers or not without:
        return winner
    alone = min(without, key=lambda q: (not q.confirmed, q.settings != given))
    timing = advisor.timings[alone.settings][-1]
    later = max(cached * timing.samples_per_batch + timing.step, timing.device)
    fits = advisor.forecast.kept_bytes(alone.settings) <= advisor.limits.memory
    return (
        alone if fits and timing.samples_per_batch / later > winner.samples_per_second else winner
    )
