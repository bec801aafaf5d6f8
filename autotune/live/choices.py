"""Which settings a loader in training may move to. All of this only reads its tuner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from autotune.checks.preflight import Check
from autotune.live.first_workers import first_workers, workers_to_fill
from autotune.machine import device as devices
from autotune.model.predictor import Predictor
from autotune.schema.records import Settings, Trial
from autotune.search.decision import Ranking
from autotune.search.grid import lay_out

if TYPE_CHECKING:
    from autotune.live.tuner import LiveTuner

SURPLUS = 2  # times the workers that fill the cores
BAD_GUESS = 3  # times the expected wait


def permits(tuner: LiveTuner, settings: Settings) -> bool:
    return tuner.checks.clearance.permits(settings, tuner.given, tuner.given)


def why_held_back(tuner: LiveTuner, check: Check) -> str:
    """By checks that the tuner has adopted."""
    given = tuner.given
    others = (given.change(num_workers=count) for count in (1, given.num_workers + 1))
    if check.failure and check.failure.cause == "writes":
        return check.failure.reason
    if check.failure:
        return f"workers failed in a trial ({check.failure.reason})"
    if not any(permits(tuner, other) for other in others if other != given):
        return "other workers could change what the program sees"
    if given.persistent_workers and tuner.checks.profile.effects.lasting_writes:
        return "new workers would lose what reads have written"
    if tuner.wanted != given and not permits(tuner, tuner.wanted):
        return "workers would now change the data"
    return ""


def with_workers(tuner: LiveTuner) -> list[Settings]:
    """All that the space and the checks allow."""
    space = tuner.space
    if devices.device_in_use().why_no_pinning:
        space = space.model_copy(update={"pin_memory": "keep"})
    grid = lay_out(space, tuner.given, {}, replace(tuner.workload, shortcuts=None), tuner.limits)
    shortened = dict.fromkeys(map(tuner.shortcuts.on, grid.settings()))
    return [s for s in shortened if s.num_workers and permits(tuner, s)]


def ranking(tuner: LiveTuner, recent: Iterable[Trial] = ()) -> Ranking:
    # The probe had no step, so only its memory counts.
    trials = [replace(tuner.checks.probe, timing=None)] if tuner.checks.probe else []
    trials += recent or tuner.recent_trials
    predictor = Predictor(trials, _candidates(tuner), tuner.given, tuner.workload, tuner.limits)
    # A leap that overshoots is paid for by the training, so the first one is shorter.
    return Ranking(predictor, replace(tuner.policy, first_leap=tuner.policy.first_workers))


def _candidates(tuner: LiveTuner) -> list[Settings]:
    given, found = tuner.given, tuner.workload.shortcuts
    if tuner.why_untuned:
        return [given]
    # A read in this process may open a handle that breaks later workers.
    has_read_here = any(t.timing and not t.settings.num_workers for t in tuner.trials)
    may_return = tuner.workload.stream or (  # a stream is checked after such reads
        tuner.checks.profile.leaves_no_trace and (tuner.adds_workers or _was_a_bad_guess(tuner))
    )
    candidates = [] if has_read_here and not may_return else with_workers(tuner)
    if has_read_here or (tuner.shortcuts.knobs and (may_return or given.num_workers)):
        candidates = list(dict.fromkeys([*candidates, given, tuner.shortcuts.on(given)]))
    # Stock reads are the faster while a cache fills, and would never fill it.
    return [s for s in candidates if s.caches or not (found and found.is_filling)]


def _was_a_bad_guess(tuner: LiveTuner) -> bool:
    """Whether loading takes far longer than the few reads by which workers were ruled out."""
    waits = [t.timing.wait for t in tuner.trials if t.timing and not t.settings.num_workers]
    return max(waits, default=0.0) > max(BAD_GUESS * tuner.checks.inline_seconds(), 0.005)


def has_ruled_out_workers(tuner: LiveTuner) -> bool:
    """By a guess, where reads in this process now keep them out."""
    may_come = tuner.checks.profile.leaves_no_trace or tuner.workload.stream
    return not (tuner.why_untuned or may_come) and bool(with_workers(tuner))


def most_first_workers(tuner: LiveTuner, probe: Trial) -> int:
    """For a loader that has none. 0 where they would not pay."""
    # Moving a batched read from a worker costs more than making it.
    if tuner.wanted.batched_reads or not with_workers(tuner):
        return 0
    inline = tuner.checks.inline_seconds(tuner.workload.cached_seconds)
    return first_workers(probe, inline, tuner.workload, tuner.limits.cores, tuner.policy)


def largest_modest(options: Iterable[Settings], most_workers: int) -> Settings | None:
    """Among those with no deeper a queue than torch's own."""
    modest = (s for s in options if s.num_workers <= most_workers and s.queued <= 2 * s.num_workers)
    return max(modest, key=lambda s: (s.num_workers, s.queued), default=None)


def without_surplus(tuner: LiveTuner, probe: Trial) -> Settings:
    """Far more workers than the cores can feed would each pay for a start and for buffers."""
    if not (tuner.shortcuts.knobs and probe.timing and probe.timing.reads):
        return tuner.wanted
    enough = workers_to_fill(tuner.limits.cores, probe.timing.reads) + 1
    fewer = tuner.wanted.change(num_workers=enough)
    is_surplus = tuner.given.num_workers > SURPLUS * enough and fewer in with_workers(tuner)
    return fewer if is_surplus else tuner.wanted
