"""Searches the knobs that would change a training, in a program that is thrown away.

An ordinary tuning comes first. It finds the training loader, and checks its data with workers.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from autotune.diagnosis.conclusion import conclude
from autotune.diagnosis.findings import Evidence
from autotune.errors import TuneError
from autotune.launcher.launch import Outcome
from autotune.launcher.program_runner import ProgramRunner
from autotune.live.run_directory import Checked, RunOptions
from autotune.measure.read_profile import ReadProfile
from autotune.report.progress import show_progress
from autotune.schema.records import Run, Settings
from autotune.schema.units import format_seconds
from autotune.schema.wording import describe_settings
from autotune.search.grid import lay_out
from autotune.search.policy import DEFAULT_POLICY
from autotune.search.search import Search
from search_spaces import SearchSpace
from search_spaces.knobs import READ_KNOBS

START_SECONDS = 60  # that a start may take, beyond twice the whole first run


def search_program(
    command: Sequence[str],
    options: RunOptions,
    space: SearchSpace,
    budget: float,
    tuned: Outcome,
) -> dict[str, Run]:
    """The runs of the ordinary tuning, with the search's in place of the training loader's."""
    name, first = next(iter(tuned.runs.items()))
    reports = tuned.training_reports
    checked = next(report.checked for report in reports if not report.own.rank)
    _refuse_if_impossible(first, checked, len(reports))
    given, workload = checked.given, replace(first.workload, shortcuts=None)
    fixed = _fixed(checked)
    if not checked.can_pin:
        space = space.model_copy(update={"pin_memory": "keep"})
    grid = lay_out(space, given, fixed, workload, first.limits)
    # A stream is checked one worker count at a time.
    counts = {given.num_workers, first.recommended.settings.num_workers}

    def permits(settings: Settings) -> bool:
        is_checked = not workload.stream or settings.num_workers in counts
        return is_checked and checked.clearance.permits(settings, given, grid.pinned)

    identities = frozenset(report.checked.identity for report in reports)
    options, began = replace(options, searched_loader=identities), time.monotonic()
    patience = START_SECONDS + 2 * tuned.seconds
    with show_progress(True, lambda: budget - runner.remaining(), budget) as bar:
        runner = ProgramRunner(
            command, options, workload, permits, budget, patience, checked.leaves_a_trace, bar.add
        )
        with closing(runner):
            search = Search(runner, grid, first.limits, DEFAULT_POLICY)
            search.run()
    run = _run_of(search, first, time.monotonic() - began, budget)
    seen = Evidence(
        data=tuple(checked.clearance.findings),
        fixed={knob: why for knob, why in fixed.items() if getattr(space, knob) != "keep"},
        reads=ReadProfile(checked.read_parts),
        epoch_hook=checked.epoch_hook,
        used_attributes=checked.used_attributes,
    )
    return {**tuned.runs, name: conclude(run, search.ranking, seen)}


def _refuse_if_impossible(first: Run, checked: Checked, ranks_here: int) -> None:
    if not checked.is_stock:
        raise TuneError(
            "The training loader iterates in a way of its own, so other settings cannot take its"
            " place in the program. Search them with `autotune tune` and a factory."
        )
    if first.world_size > ranks_here:
        raise TuneError(
            "This search starts the program again, which it cannot do on other nodes. Run it on one"
            " node; the config then serves all."
        )


def _fixed(checked: Checked) -> dict[str, str]:
    """The knobs that cannot change, and why."""
    fixed = dict.fromkeys(READ_KNOBS, "that takes a run of its own, with the batch size settled")
    if checked.given.batch_size is None:
        fixed["batch_size"] = "the loader's batch_sampler or its dataset makes the batches"
    if checked.why_untuned:
        knobs = ("num_workers", "prefetch_factor", "persistent_workers", "in_order")
        fixed |= dict.fromkeys(knobs, checked.why_untuned)
    return fixed


def _run_of(search: Search, first: Run, seconds: float, budget: float) -> Run:
    ranking, given = search.ranking, search.grid.given
    if not (standings := ranking.standings()):
        raise TuneError(_why_nothing(search, budget))
    (best, *others), predictor = standings, ranking.predictor
    is_sound = predictor.is_safe(given) and given in predictor.timings
    fingerprint = first.fingerprint
    if fingerprint.batch_size:
        fingerprint = replace(fingerprint, batch_size=best.settings.batch_size)
    return Run(
        given=given,
        tuned=tuple(search.grid.values),
        recommended=best,
        yours=predictor.pooled(given) if is_sound else None,
        limits=search.limits,
        workload=predictor.workload,
        fingerprint=fingerprint,
        seconds=seconds,
        step="live",
        trials=tuple(search.study.trials),
        others=tuple(result for result in others if result.settings != given),
        world_size=first.world_size,
        static_data=first.static_data,
    )


def _why_nothing(search: Search, budget: float) -> str:
    for trial in search.study.trials:
        if (failure := trial.failure) and trial.state != "out-of-time":
            return (
                f"No setting in the space works. With {describe_settings(trial.settings)}:"
                f" {failure.reason.rstrip('.')}.\n{failure.traceback}"
            ).strip()
    if not search.ranking.predictor.untried():
        return "No setting in the space fits the limits and leaves the data as it is. Widen it."
    return f"No trial finished within {format_seconds(budget)}. Raise --time-budget."
