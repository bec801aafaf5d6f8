"""Which untried setting is worth the next trial."""

from __future__ import annotations

import math
from collections.abc import Callable

from autotune.records import Settings
from autotune.search.advisor import Advisor

WORTH_A_TRIAL = 0.008
HOPELESS_FAILURES = 4  # before any trial has worked


def propose(advisor: Advisor, margin: float = WORTH_A_TRIAL) -> Settings | None:
    """None once nothing untried promises `margin` more."""
    tried = advisor.tried()
    if not tried:
        return _first(advisor)
    reachable = _within_reach(advisor)
    untried = [s for s in advisor.candidates if s not in advisor.timings and reachable(s)]
    hopes = {**advisor.speeds([s for s in untried if advisor.is_safe(s)]), **tried}
    best, incumbent = advisor.choose(hopes), advisor.choose(tried)
    if best in tried:
        return None
    if best.batch_size != incumbent.batch_size:
        same_size = {s: v for s, v in tried.items() if s.batch_size == best.batch_size}
        if not same_size:
            return best
        incumbent = advisor.choose(same_size)
    gain = advisor.merit(best, hopes[best]) - advisor.merit(incumbent, hopes[incumbent])
    # The longer the search, and the noisier the job, the more a trial must promise.
    spent = sum(settings.batch_size == best.batch_size for settings in advisor.timings)
    bar = margin + 0.0009 * spent**2 + min(0.03, advisor.noise(incumbent) / 2)
    return best if gain > bar else None


def _first(advisor: Advisor) -> Settings | None:
    """The most modest start: few workers, and the rest as near as can be to what was given."""
    safe = [s for s in advisor.candidates if s not in advisor.timings and advisor.is_safe(s)]
    if advisor.timings and safe:
        near = list(filter(_within_reach(advisor), safe))
        return advisor.choose(advisor.speeds(near or safe[:1]))
    if sum(t.state not in ("out-of-memory", "memory") for t in advisor.failed) >= HOPELESS_FAILURES:
        return None

    def distance(settings: Settings) -> tuple[float, int, float]:
        apart = abs(math.log(settings.size / advisor.given.size))
        return apart, settings.num_workers, advisor.burden(settings)

    return min(safe, key=distance, default=None)


def _within_reach(advisor: Advisor) -> Callable[[Settings], bool]:
    """Steps from what has run are bounded, and shrink towards a worker count that failed."""
    most = max(s.num_workers for s in advisor.timings)
    sizes = [s.size for s in advisor.timings]
    failed = sorted(w for w in {t.settings.num_workers for t in advisor.failed} if w > most)
    ceiling = max(16.0, 4 * most, advisor.limits.cores)
    if failed:
        ceiling = math.sqrt(max(1, most) * failed[0])
    # One count may fail for a reason of its own: look past it once the way up to it is clear.
    is_lone = len(failed) == 1 and failed[0] <= max(2, 2 * most)
    beyond = range(failed[0] + 1, 2 * failed[0] + 1) if is_lone else range(0)
    nearest = min((s.num_workers for s in advisor.candidates if s.num_workers > most), default=0)
    families = {s.family for s in advisor.timings}
    thread_counts = {s.threads for s in advisor.candidates}
    telling = {threads for threads in thread_counts if threads_matter(advisor, threads or 1)}

    def reachable(settings: Settings) -> bool:
        own, workers = settings.family, settings.num_workers
        next_up = workers == nearest and not failed
        return (
            (workers <= ceiling or workers in beyond or next_up)
            and settings.threads in telling
            and min(sizes) / 4 <= settings.size <= 4 * max(sizes)
            and any(sum(a != b for a, b in zip(own, f, strict=True)) <= 1 for f in families)
        )

    return reachable


def threads_matter(advisor: Advisor, threads: int) -> bool:
    """The step shows by its CPU time whether it uses its threads, and could use more."""
    uses = {
        s.threads or 1: t[0].step_cpu / max(t[0].step, 1e-9) for s, t in advisor.timings.items()
    }
    return threads in uses or any(
        busy > (1.15 if threads < known else 0.8 * known) for known, busy in uses.items()
    )


def second_look(advisor: Advisor, winner: Settings) -> Settings | None:
    """Another way to share the cores, where the step computes on them. The model cannot tell
    how much faster the step would be with fewer workers beside it, or with fewer threads."""
    timing, threads = advisor.timings[winner][-1], winner.threads or 1
    if timing.step_cpu < 0.5 * timing.period:
        return None
    spare = max(1, int(advisor.limits.cores) - threads)
    rival = winner.change(num_workers=spare)
    if advisor.is_strained(winner):
        rival = winner.change(num_workers=2)
    elif advisor.is_strained(rival) and winner.num_workers > spare:
        return None
    elif winner.num_workers <= spare:
        fewer = max(
            (s.threads or 1 for s in advisor.candidates if (s.threads or 1) < threads), default=0
        )
        if not fewer or not threads_matter(advisor, fewer):
            return None
        rival = winner.change(threads=fewer)
    if rival in advisor.timings or rival not in advisor.candidates or not advisor.is_safe(rival):
        return None
    speeds = advisor.speeds([winner, rival])
    return rival if speeds[rival] > 0.6 * speeds[winner] else None
