"""From the trials of a training loop to its run."""

from typing import NamedTuple

from autotune.diagnosis.conclusion import conclude
from autotune.diagnosis.findings import Evidence
from autotune.live.checks import LiveChecks
from autotune.model.predictor import Predictor
from autotune.schema.records import (
    CacheUse,
    Finding,
    Fingerprint,
    PooledResult,
    Run,
    Settings,
    Trial,
)
from autotune.search.decision import Ranking
from search_spaces import SearchSpace

SUMMED_ERROR = 0.15  # of a speed that is added up from two measurements


class Job(NamedTuple):
    fingerprint: Fingerprint
    seconds: float
    trials: tuple[Trial, ...]  # also those from before its pace shifted
    is_settled: bool
    read_knobs: tuple[str, ...] = ()  # that the space opens
    cache: CacheUse | None = None
    space: SearchSpace = SearchSpace()
    also_on: tuple[str, ...] = ()


def run_of(
    ranking: Ranking, best: PooledResult, checks: LiveChecks, found: tuple[Finding, ...], job: Job
) -> Run:
    predictor, profile = ranking.predictor, checks.profile
    pinning = ("pin_memory",) if len({s.pin_memory for s in predictor.candidates}) > 1 else ()
    run = Run(
        given=predictor.given,
        tuned=("num_workers", "prefetch_factor", *pinning, *job.read_knobs),
        cache=job.cache,
        static_data=job.space.static_data,
        keep_dir=job.space.keep_dir,
        also_on=job.also_on,
        recommended=best,
        yours=_yours(predictor, best, checks.inline_seconds()),
        limits=predictor.limits,
        workload=predictor.workload,
        fingerprint=job.fingerprint,
        seconds=job.seconds,
        step="live",
        trials=job.trials,
        others=tuple(r for r in ranking.standings()[1:] if r.settings != predictor.given),
    )
    seen = Evidence(
        found, reads=profile.reads, epoch_hook=profile.epoch_hook, is_final=job.is_settled
    )
    return conclude(run, ranking, seen)


def _yours(predictor: Predictor, best: PooledResult, inline: float) -> PooledResult | None:
    """Measured where the user's settings ran, else estimated from single reads."""
    given = predictor.given
    if given in predictor.timings:
        return best if best.settings == given else predictor.pooled(given)
    timing, memory = predictor.timings[best.settings][-1], predictor.forecast.host_bytes(given)
    if given.num_workers and any(best.settings.read_knobs):
        (speed,) = predictor.modelled([given])
        waiting = max(0.0, 1 - timing.step_pace * speed / timing.samples_per_batch)
        return PooledResult(given, speed, SUMMED_ERROR, waiting, memory, 1, replayed=True)
    if given.num_workers or not inline:
        return None
    period = max(inline + timing.step, timing.device)  # loading overlaps queued work
    speed, waiting = timing.samples_per_batch / period, 1 - timing.step_pace / period
    return PooledResult(given, speed, SUMMED_ERROR, waiting, memory, 1, replayed=True)


def not_adapted(why: str, waiting: float, could_gain: bool) -> Finding:
    message = (
        f"This loader keeps its settings: {why}. The loop waits for it {waiting:.0%} of the time."
    )
    advice = " Find better settings before training, with autotune.tune." if could_gain else ""
    return Finding("not-adapted", message + advice)


def kept_for_exactness(given: Settings) -> Finding:
    why = "its workers persist" if given.persistent_workers else "its reads draw random numbers"
    message = (
        f"The worker count stays at {given.num_workers}: {why}, and other workers could change a"
        " draw. To have it tuned, leave out --exact (exact=True), or set it yourself."
    )
    return Finding("exact", message)


def also_on(knobs: tuple[str, ...], hits: float | None) -> Finding:
    answered = "" if hits is None else f" The call cache has answered {hits:.0%} of the calls."
    message = (
        f"It ran with {', '.join(knobs)} throughout, so no figure here is that of the plain loader."
    )
    return Finding("shortcuts", message + answered)


NO_LATER_WORKERS = Finding(
    "not-adapted",
    "Workers were not tried: the first reads did not promise a gain, and reads in this process open"
    " or keep something that later workers would inherit. Give the loader a worker yourself: the"
    " count is then tuned from there.",
)
