"""From a finished search to its run, or to the reason why nothing can be recommended."""

from collections.abc import Mapping
from dataclasses import replace

from autotune.diagnosis.conclusion import conclude
from autotune.diagnosis.findings import Evidence
from autotune.errors import TuneError
from autotune.loaders.rebuild import is_stateful
from autotune.loaders.source import Fixed
from autotune.machine.fingerprint import take_fingerprint
from autotune.platform import allocator
from autotune.schema.records import CacheUse, Card, Run, Settings, StepPlace, Timing
from autotune.schema.units import format_bytes, format_seconds, plural
from autotune.search.search import Search
from autotune.tuning.request import Request
from autotune.tuning.runner import RankRunner

_ADVICE = {
    "memory": " Raise memory_limit, or allow a smaller batch or fewer workers.",
    "shared-memory": " Enlarge /dev/shm (docker run --shm-size), or allow num_workers=0.",
    "open-files": " Raise `ulimit -n`, or allow num_workers=0.",
    "out-of-memory": ' Use a smaller batch, or let it be searched: space={"batch_size": "auto"}.',
    "timeout": " If it is only slow, raise time_budget.",
}


def run_of(
    request: Request,
    runner: RankRunner,
    search: Search,
    counters: Mapping[str, float],
    first_epoch: Timing | None = None,
) -> Run:
    """`counters` are the step's plain numbers, as they were before the trials."""
    ranking, given = search.ranking, runner.given
    if not (standings := ranking.standings()):
        raise TuneError(_why_nothing(request, runner, search))
    (best, *others), predictor = standings, ranking.predictor
    sound = runner.permits(given) and predictor.is_safe(given) and given in predictor.timings
    fingerprint = take_fingerprint(request.source.loader, search.limits.ranks)
    if fingerprint.batch_size:
        fingerprint = replace(fingerprint, batch_size=best.settings.batch_size)
    place: StepPlace = "here" if runner.executor.placement.caller else "child"
    if request.step is None:
        place = "step_time" if request.step_time else "none"
    run = Run(
        given=given,
        tuned=tuple(search.grid.values),
        recommended=best,
        yours=predictor.pooled(given) if sound else None,
        limits=search.limits,
        workload=runner.workload,
        fingerprint=fingerprint,
        seconds=request.clock.now() - request.started,
        step=place,
        trials=tuple(search.study.trials),
        others=tuple(result for result in others if result.settings != given),
        card=_card(runner.executor.cards, best.settings),
        world_size=runner.group.size,
        ranks=runner.rank_results(best.settings),
        static_data=request.space.static_data,
        keep_dir=request.space.keep_dir,
    )
    if best.settings.caches:
        room, speed = (
            predictor.forecast.cache_room(best.settings),
            first_epoch.samples_per_second if first_epoch else None,
        )
        run = replace(run, cache=CacheUse(room, request.space.sample_cache_dir, speed))
    return conclude(run, ranking, _evidence(request, runner, best.settings, counters))


def _card(cards: Mapping[Settings, Card], chosen: Settings) -> Card | None:
    return cards.get(chosen) or next((replace(c, utilisation=None) for c in cards.values()), None)


def _evidence(
    request: Request, runner: RankRunner, chosen: Settings, counters: Mapping[str, float]
) -> Evidence:
    executor, no_pinning = runner.executor, runner.executor.placement.no_pinning
    own = executor.calibration_like(chosen)
    pinned = executor.calibration_like(chosen.change(pin_memory=True))
    fixed = {
        knob: why.value
        for knob, why in request.source.fixed.items()
        if getattr(request.space, knob) != "keep" or why is not Fixed.FACTORY
        if not (knob == "pin_memory" and no_pinning)
    }
    heap_matters = not chosen.num_workers and allocator.may_return_memory()
    return Evidence(
        data=tuple(runner.clearance.findings),
        fixed=fixed,
        no_pinning=no_pinning if request.space.pin_memory == "auto" else None,
        copy_seconds=own.copy_seconds if own else 0.0,
        blocking_copy_seconds=pinned.copy_seconds
        if pinned and pinned.cost.blocking_copies
        else None,
        write_cost=allocator.write_cost() if heap_matters else None,
        reads=executor.preflight.profile.reads,
        epoch_hook=executor.preflight.profile.epoch_hook,
        used_attributes=tuple(executor.preflight.profile.effects.used_attributes),
        stateful=is_stateful(request.source.loader),
        unrestored=tuple(n for n, v in request.state.counters().items() if v != counters.get(n, v)),
        warmed=runner.warmed,
    )


def _why_nothing(request: Request, runner: RankRunner, search: Search) -> str:
    trials, predictor = search.study.trials, search.ranking.predictor
    failed = [(t.settings, t.failure) for t in trials if t.failure and t.state != "out-of-time"]
    ran = [trial.settings for trial in trials if trial.timing]
    if not predictor.candidates:
        harms = " ".join(finding.message for finding in runner.clearance.findings)
        return f"No setting in the space leaves the data as it is. {harms}"
    if failed:
        settings, failure = min(
            failed, key=lambda f: (f[1].state != "step-error", not f[1].traceback)
        )
        advice = _ADVICE.get(failure.state, "")
        if failure.state == "step-error":
            hint = ' Try run_step="here".' if failure.cause in ("fork", "device-in-fork") else ""
            return f"The step failed: {failure.reason}{hint}\n{failure.traceback}"
        return (
            f"{'No setting in the space works' if ran else 'Every trial failed'}. With"
            f" {plural(settings.num_workers, 'worker')}: {failure.reason.rstrip('.')}.{advice}"
            f"\n{failure.traceback}"
        ).strip()
    forecast = predictor.forecast
    lightest = min(predictor.candidates, key=forecast.host_bytes)
    if limit := forecast.exceeded(lightest):
        return (
            f"No setting in the space fits the {limit.replace('-', ' ')} limit: the lightest is"
            f" forecast to take {format_bytes(forecast.host_bytes(lightest))}.{_ADVICE[limit]}"
        )
    budget = format_seconds(request.budget)
    return f"No trial finished within the time_budget of {budget}. Raise it."
