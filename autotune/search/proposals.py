"""Which untried setting is worth the next trial."""

import logging
import math
from collections.abc import Callable

from autotune.model.costs import could_use_threads
from autotune.model.predictor import Predictor
from autotune.schema.records import Settings
from autotune.schema.wording import describe_settings
from autotune.search.decision import Ranking
from search_spaces.knobs import KNOBS

log = logging.getLogger(__name__)


def propose(ranking: Ranking, margin: float) -> Settings | None:
    """None once nothing untried promises `margin` more."""
    predictor, policy, tried = ranking.predictor, ranking.policy, ranking.tried
    if (leader := ranking.leader) is None:
        return _first(ranking)
    untried = filter(_within_reach(ranking), predictor.untried())
    optimistic = {**predictor.speeds(list(untried)), **tried}
    best = ranking.best_of(optimistic)
    if best in tried:
        log.debug("nothing untried is predicted to beat %s", describe_settings(leader))
        return None
    same_size = {s: speed for s, speed in tried.items() if s.batch_size == best.batch_size}
    if not same_size:
        log.debug("%s is predicted to be a better batch size", best.batch_size)
        return best
    leader = ranking.best_of(same_size)
    gain = ranking.score(best, optimistic[best]) - ranking.score(leader, optimistic[leader])
    # The longer the search, and the noisier the job, the more a trial must promise.
    spent = sum(settings.batch_size == best.batch_size for settings in predictor.timings)
    noise = min(policy.max_noise_margin, predictor.noise(leader) / 2)
    needed = margin + policy.impatience * spent**2 + noise
    log.debug(
        "%s promises %.1f%%; a trial needs %.1f%%",
        describe_settings(best),
        100 * gain,
        100 * needed,
    )
    return best if gain > needed else None


def _first(ranking: Ranking) -> Settings | None:
    """The most modest start: few workers, and the rest as near as can be to what was given."""
    predictor = ranking.predictor
    safe = predictor.untried()
    if predictor.timings and safe:
        near = list(filter(_within_reach(ranking), safe))
        return ranking.best_of(predictor.speeds(near or safe[:1]))
    failures = sum(t.state not in ("out-of-memory", "memory") for t in predictor.failed)
    if failures >= ranking.policy.hopeless_failures:
        return None

    def distance(settings: Settings) -> tuple[float, int, bool, float]:
        apart = abs(math.log(settings.size / predictor.given.size))
        return (
            apart,
            settings.num_workers,
            settings.threads != predictor.given.threads,
            ranking.price(settings),
        )

    return min(safe, key=distance, default=None)


def _within_reach(ranking: Ranking) -> Callable[[Settings], bool]:
    """Steps from what has run are bounded, and shrink towards a worker count that failed."""
    predictor, leap = ranking.predictor, ranking.policy.max_leap
    most = max(s.num_workers for s in predictor.timings)
    sizes = [s.size for s in predictor.timings]
    # What the step or the pinning failed at says nothing about the workers.
    blamed = [
        t.settings.num_workers
        for t in predictor.failed
        if t.failure and not t.failure.is_the_steps and t.failure.cause != "pinning"
    ]
    failed = sorted({workers for workers in blamed if workers > most})
    ceiling = max(ranking.policy.first_leap, leap * most, predictor.limits.cores)
    if failed:
        ceiling = math.sqrt(max(1, most) * failed[0])
    # One count may fail for a reason of its own: look past it once the way up to it is clear.
    is_lone = len(failed) == 1 and failed[0] <= max(2, 2 * most)
    beyond = range(failed[0] + 1, 2 * failed[0] + 1) if is_lone else range(0)
    nearest = min((s.num_workers for s in predictor.candidates if s.num_workers > most), default=0)
    steps = {s.step_knobs for s in predictor.timings}
    thread_counts = {s.threads for s in predictor.candidates}
    useful_threads = {
        threads for threads in thread_counts if _threads_matter(predictor, threads or 1)
    }

    def reachable(settings: Settings) -> bool:
        own, workers = settings.step_knobs, settings.num_workers
        next_up = workers == nearest and not failed
        return (
            (workers <= ceiling or workers in beyond or next_up)
            and settings.threads in useful_threads
            and min(sizes) / leap <= settings.size <= leap * max(sizes)
            and any(sum(a != b for a, b in zip(own, step, strict=True)) <= 1 for step in steps)
        )

    return reachable


def _threads_matter(predictor: Predictor, threads: int) -> bool:
    known = {s.threads or 1: timings[0] for s, timings in predictor.timings.items()}
    return threads in known or any(could_use_threads(t, had, threads) for had, t in known.items())


def unpredictable(ranking: Ranking) -> Settings | None:
    """An untried variant of the leader that could be better in a way that the model cannot see."""
    if (leader := ranking.leader) is None:
        return None
    untried = ranking.predictor.untried()
    names = [name for name, knob in KNOBS.items() if not knob.modelled]
    for other in untried if names else ():
        if any(leader.change(**{name: getattr(other, name)}) == other for name in names):
            return other
    return _smaller_batch(ranking) or _without_surplus_workers(ranking, leader)


def _smaller_batch(ranking: Ranking) -> Settings | None:
    """A step can slow down past some size and raise nothing, as when a device spills to the host.
    So the batch shrinks until that is clearly slower."""
    smallest = min(settings.size for settings in ranking.tried)
    if all(ranking.is_far_behind(s) for s in ranking.tried if s.size == smallest):
        return None
    smaller = [
        s for s in filter(_within_reach(ranking), ranking.predictor.untried()) if s.size < smallest
    ]
    size = max((settings.size for settings in smaller), default=0)
    speeds = ranking.predictor.speeds([s for s in smaller if s.size == size])
    return ranking.best_of(speeds) if speeds else None


def _without_surplus_workers(ranking: Ranking, leader: Settings) -> Settings | None:
    """Reads that take k times as long in a crowd may only be queueing, as for a lock. A k-th of
    the workers would then be as fast."""
    predictor = ranking.predictor
    slowdown = dict(predictor.costs(leader).crowding).get(leader.num_workers, 1.0)
    enough = math.ceil(leader.num_workers / slowdown)
    timed = {s.num_workers for s in predictor.timings if s.step_knobs == leader.step_knobs}
    fewer = (leader.change(num_workers=count) for count in range(enough, leader.num_workers - 1))
    untried = set(predictor.untried())
    lean = next((s for s in fewer if s in untried and s.num_workers not in timed), None)
    return lean if lean and lean.num_workers <= enough + 1 else None


def what_ifs(predictor: Predictor, best: Settings) -> dict[str, Settings]:
    """For each knob that is closed by default, the change to `best` most likely to gain."""
    changes = {"persistent_workers": best.change(persistent_workers=True)}
    if best.num_workers > 1:
        changes["in_order"] = best.change(in_order=False)
    threads = min(max(1, int(predictor.limits.cores) - best.num_workers), best.threads or 1)
    if _threads_matter(predictor, threads):
        changes["threads"] = best.change(threads=threads, num_workers=max(1, best.num_workers))
    return {k: other for k, other in changes.items() if getattr(other, k) != getattr(best, k)}
