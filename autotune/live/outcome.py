"""From what a live tuner knows to its run."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from autotune.diagnosis.conclusion import conclude
from autotune.diagnosis.findings import Evidence
from autotune.live import choices, stopwatch
from autotune.live.program_time import lost_seconds
from autotune.live.run_directory import RunDirectory
from autotune.live.shortcuts import LiveShortcuts
from autotune.model.predictor import Predictor
from autotune.schema.records import Finding, PooledResult, Program, Run, Settings, Workload
from autotune.schema.units import format_bytes, format_rate, format_seconds
from autotune.search.decision import Ranking
from search_spaces.knobs import READ_KNOBS

if TYPE_CHECKING:
    from autotune.live.tuner import LiveTuner

SUMMED_ERROR = 0.15  # of a speed that is added up from two measurements
NOTABLE_GAIN = 1.2


def run_of(tuner: LiveTuner, ranking: Ranking, best: PooledResult) -> Run:
    predictor, profile, shortcuts = ranking.predictor, tuner.checks.profile, tuner.shortcuts
    best = _timed(tuner, predictor, best)
    if best.settings == tuner.given:  # it needs no proof
        best = replace(best, confirmed=tuner.is_final)
    pinning = ("pin_memory",) if len({s.pin_memory for s in predictor.candidates}) > 1 else ()
    opened = tuple(knob for knob in READ_KNOBS if getattr(tuner.space, knob) != "keep")
    first_speed = tuner.stopwatch.first_speed(_samples_per_batch(tuner))
    shown = tuner.given, best.settings
    others = (result for result in ranking.standings() if result.settings not in shown)
    run = Run(
        given=tuner.given,
        tuned=("num_workers", "prefetch_factor", *pinning, *opened),
        cache=shortcuts.use(tuner.workload.shortcuts, first_speed)
        if best.settings.caches
        else None,
        static_data=tuner.space.static_data,
        keep_dir=tuner.space.keep_dir,
        also_on=shortcuts.untuned_knobs,
        recommended=best,
        yours=_yours(tuner, predictor, best),
        limits=predictor.limits,
        workload=_workload(tuner),
        fingerprint=tuner.fingerprint,
        seconds=tuner.clock.now() - tuner.began,
        step="live",
        trials=tuple(tuner.trials),
        others=tuple(_timed(tuner, predictor, result) for result in others),
    )
    found = (*urgent_findings(tuner, best), *_about_the_draws(tuner))
    if best.settings.is_fast and not (
        best.settings.num_workers or tuner.passes.is_on_the_main_thread
    ):
        run = replace(run, cache=None, workload=replace(run.workload, shortcuts=None))
        found += (ON_A_THREAD,)
    seen = Evidence(
        found,
        reads=profile.reads,
        epoch_hook=profile.epoch_hook,
        is_final=tuner.settled,
        is_launched=bool(RunDirectory.of_this_program()),
        is_rebuilt=tuner.rebuilds.loader,
    )
    return conclude(run, ranking, seen)


def run_by_now(tuner: LiveTuner, best: PooledResult) -> Run:
    """With the steps of the whole epochs that have run since the trials."""
    trials = [
        stopwatch.with_steps_of(tuner.stopwatch.later_epochs(trial.settings, tuner.retunes), trial)
        for trial in tuner.recent_trials
    ]
    return run_of(tuner, choices.ranking(tuner, trials), best)


def program_of(tuner: LiveTuner) -> Program:
    """Its `seconds` are for `autotune run` to fill in."""
    time, has_tried = tuner.time, any(trial.settings != tuner.given for trial in tuner.trials)
    cost = time.own_seconds + (lost_seconds(tuner.trials) if has_tried else 0.0)
    return Program(0.0, time.loop_seconds, time.batches * _samples_per_batch(tuner), cost)


def _samples_per_batch(tuner: LiveTuner) -> float:
    timings = [trial.timing for trial in tuner.trials if trial.timing]
    return tuner.stopwatch.samples_per_batch() or timings[-1].samples_per_batch


def _workload(tuner: LiveTuner) -> Workload:
    workload, counted = tuner.workload, tuner.stopwatch.samples_per_batch()
    if counted and workload.batches and not workload.samples:
        workload = replace(workload, samples=counted * workload.batches)
    found = workload.shortcuts
    if found and tuner.time.batches * _samples_per_batch(tuner) >= found.rows:
        workload = replace(workload, shortcuts=tuner.shortcuts.as_stored(found))
    if workload.shortcuts and tuner.rebuilds.dataset and not tuner.shortcuts.are_open:
        # Nobody has looked whether the datasets are equal, so this must not be promised.
        workload = replace(workload, shortcuts=replace(workload.shortcuts, cut="", can_reuse=False))
    if workload.shortcuts and tuner.shortcuts.reads and tuner.shortcuts.reads.restarts_workers:
        workload = replace(workload, shortcuts=replace(workload.shortcuts, can_reuse=False))
    return workload


def _timed(tuner: LiveTuner, predictor: Predictor, result: PooledResult) -> PooledResult:
    if result.settings not in predictor.timings:
        return result
    trial = predictor.timings[result.settings][-1]
    epochs = tuner.stopwatch.later_epochs(result.settings, tuner.retunes)
    never_changed = tuner.why_untuned and all(t.settings == tuner.given for t in tuner.trials)
    if never_changed and not epochs and (later := tuner.time.later_part()).batches > trial.batches:
        epochs = [stopwatch.TimedEpoch(later, None, result.settings, 0)]  # it shows no epochs
    return stopwatch.timed_by(epochs, result, trial)


def _yours(tuner: LiveTuner, predictor: Predictor, best: PooledResult) -> PooledResult | None:
    """Measured where the user's settings ran, else estimated from single reads."""
    given, inline = predictor.given, tuner.checks.inline_seconds()
    if given in predictor.timings:
        return best if best.settings == given else _timed(tuner, predictor, predictor.pooled(given))
    timing, memory = predictor.timings[best.settings][-1], predictor.forecast.host_bytes(given)
    if given.num_workers and any(best.settings.read_knobs):
        # An earlier trial may have shared its cores with the checks, or have filled a cache.
        latest = [trial for trial in predictor.trials if trial.timing is timing]
        models = predictor, choices.ranking(tuner, latest).predictor
        speed = max(one.likely_speed(given, tuner.checks.new_workers_cpu) for one in models)
        waiting = max(0.0, 1 - timing.step_pace * speed / timing.samples_per_batch)
        return PooledResult(given, speed, SUMMED_ERROR, waiting, memory, 1, replayed=True)
    if given.num_workers or not inline:
        return None
    period = max(inline + timing.on_the_host, timing.device)  # loading overlaps queued work
    speed, waiting = timing.samples_per_batch / period, 1 - timing.step_pace / period
    return PooledResult(given, speed, SUMMED_ERROR, waiting, memory, 1, replayed=True)


def urgent_findings(tuner: LiveTuner, best: PooledResult) -> tuple[Finding, ...]:
    """Those that are worth a line in the log of a training."""
    found = tuple(tuner.checks.clearance.findings)
    if tuner.shortcuts.untuned_knobs:
        found += (_also_on(tuner.shortcuts, best),)
    if (
        best.waiting > 0.5
        and not best.settings.num_workers
        and choices.has_ruled_out_workers(tuner)
    ):
        found += (NO_LATER_WORKERS,)
    return (_not_adapted(tuner, best.waiting), *found) if tuner.why_untuned else found


def _not_adapted(tuner: LiveTuner, waiting: float) -> Finding:
    message = (
        f"This loader keeps its settings: {tuner.why_untuned}. The loop waits for it"
        f" {waiting:.0%} of the time."
    )
    if waiting <= tuner.policy.idle_waiting or tuner.is_held_for_safety:
        return Finding("not-adapted", message)
    advice = "Find better settings before training, with autotune.tune."
    if RunDirectory.of_this_program():
        advice = f"It has num_workers={tuner.given.num_workers}: try others where it is built."
        if not tuner.shortcuts.are_open:
            advice += " --space fast leaves its workers alone, and may speed up what they do."
    return Finding("not-adapted", f"{message} {advice}")


def _about_the_draws(tuner: LiveTuner) -> tuple[Finding, ...]:
    is_seeded = tuner.is_seeded and not (tuner.is_exact or tuner.workload.stream)
    if not (is_seeded and tuner.checks.profile.draws):
        return ()
    exact = "--exact" if RunDirectory.of_this_program() else "exact=True"
    message = (
        "Each batch was seeded by itself, so that no worker count changes it. The random draws of"
        " its reads therefore differ from plain Python's"
    )
    if not tuner.given.num_workers:
        message += ", as does the order of a sampler that shares a generator with them"
    message += f". {exact} keeps those."
    return (Finding("other-draws", message),)


def kept_for_exactness(given: Settings) -> Finding:
    why = "its reads draw random numbers, or round otherwise on a worker's one thread"
    message = (
        f"The worker count stays at {given.num_workers}:"
        f" {'its workers persist' if given.persistent_workers else why}. Other workers could change"
        " a batch. To have it tuned, leave out --exact (exact=True), or set it yourself."
    )
    return Finding("exact", message)


def _also_on(shortcuts: LiveShortcuts, best: PooledResult) -> Finding:
    knobs, hits, before = shortcuts.untuned_knobs, shortcuts.hit_share, shortcuts.filling_speed
    message = f"It had {', '.join(knobs)} turned on, so no figure here is that of the plain loader."
    if hits is not None and not shortcuts.is_filling(None):
        message += f" The call cache has answered {hits:.0%} of the calls."
        if shortcuts.untuned and (seconds := shortcuts.untuned.answered_seconds):
            message += f" Those would have taken ~{format_seconds(seconds)} of CPU time."
        if shortcuts.untuned and (size := shortcuts.untuned.call_counts()["bytes"]):
            message += f" It has stored {format_bytes(size)} for this loader, not in the table."
        if before and (gain := best.samples_per_second / before) > NOTABLE_GAIN:
            message += (
                f" The loop is now {gain:.1f}x as fast as while that filled, at"
                f" {format_rate(before)} samples/s."
            )
    return Finding("shortcuts", message)


NO_LATER_WORKERS = Finding(
    "not-adapted",
    "Workers were not tried: the first reads did not promise a gain, and reads in this process open"
    " or keep something that later workers would inherit. Give the loader a worker yourself: the"
    " count is then tuned from there.",
)
ON_A_THREAD = Finding(
    "not-cached",
    "No cache or kernel is in use: this loader has no workers, and is read on another thread than"
    " the main one. Give it a worker.",
)
