"""One tuning, from a checked request to a run: sets the trials up, searches, and clears away."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

import torch

from autotune.errors import TuneError
from autotune.fast.fast_reads import FastReads
from autotune.fast.options import fast_options_of, opens_shortcuts
from autotune.loaders import rng
from autotune.machine.rank_group import RankGroup
from autotune.process.interrupts import noting_interrupts
from autotune.process.supervisor import Supervisor
from autotune.report.progress import Progress, show_progress
from autotune.result import Result
from autotune.schema.records import Limits, Run, Trial
from autotune.search.grid import lay_out
from autotune.search.search import Search
from autotune.tuning.executor import TrialExecutor
from autotune.tuning.outcome import run_of
from autotune.tuning.request import Request
from autotune.tuning.runner import RankRunner, follow
from autotune.tuning.step_placement import place_step
from search_spaces import SearchSpace


def run_session(
    request: Request, group: RankGroup, limits: Limits, progress: bool | None
) -> tuple[Run, FastReads | None]:
    """Also returns what was learned of this rank's reads."""
    if request.ranks_per_node and group.size > 1:
        raise TuneError("ranks_per_node stands in for ranks. Leave it out inside a process group.")
    rng.seed_globals(request.seed + group.rank)
    budget, started = request.budget, request.started
    deadline = started + budget - min(request.policy.closing_seconds, budget / 5)
    with ExitStack() as stack:
        for context in request.contexts:
            stack.enter_context(context)
        placement = place_step(request, group)
        shown = progress is not False and not group.rank
        bar = stack.enter_context(
            show_progress(shown, lambda: request.clock.now() - started, budget)
        )
        supervisor = Supervisor(limits, deadline, request.clock, bar.tick)
        stack.enter_context(closing(supervisor))
        copies = request.ranks_per_node or 1
        executor = TrialExecutor(request.source, placement, supervisor, budget, copies)
        outcome = follow(executor, group) if group.rank else _lead(request, executor, group, bar)
    if isinstance(outcome, TuneError):
        raise outcome
    return outcome, executor.shortcuts.reads if any(outcome.settings.read_knobs) else None


def _lead(
    request: Request, executor: TrialExecutor, group: RankGroup, bar: Progress
) -> Run | TuneError:
    """On rank 0, which searches and tells the others what to run."""
    source, no_pinning = request.source, executor.placement.no_pinning
    given = source.given.change(threads=torch.get_num_threads())
    given = given.change(pin_memory=False) if no_pinning else given
    interrupts: list[int] = []

    def on_trial(trial: Trial) -> None:
        if interrupts:  # an error about the workers that Ctrl-C ended can displace it
            raise KeyboardInterrupt
        bar.add(trial)

    runner = RankRunner(executor, group, given, on_trial)
    finish: Callable[..., Run] | None = None
    outcome: Run | TuneError
    try:
        with noting_interrupts(interrupts):
            fast_options = fast_options_of(request.space)
            limits = runner.tightest_limits()
            failed = runner.profile_without_workers()
            fixed = {knob: why.value for knob, why in source.fixed.items()}
            space = _space_for(request, no_pinning)
            grid = lay_out(space, given, fixed, runner.workload, limits)
            runner.pinned = grid.pinned
            failed += runner.check_first_workers(grid.of("num_workers"))
            if opens_shortcuts(space):
                runner.survey(fast_options)
                grid = lay_out(space, given, fixed, runner.workload, limits)
            search = Search(runner, grid, limits, request.policy, request.sampler)
            finish = partial(run_of, request, runner, search, request.state.counters())
            for trial in failed:
                search.study.add(trial)
            search.run()
            if not opens_shortcuts(space) and search.has_time_to_gain():
                runner.survey(fast_options)  # for the report to say what they might give
            outcome = finish(search.time_first_epoch())
    except TuneError as error:
        outcome = error
    except KeyboardInterrupt:
        raise _interruption(request, finish) from None
    try:
        group.exchange(outcome)
    except TuneError as error:
        return outcome if isinstance(outcome, TuneError) else error
    return outcome


def _interruption(request: Request, finish: Callable[[], Run] | None) -> KeyboardInterrupt:
    """Still an interrupt, which carries what was measured so far."""
    result = None
    with suppress(TuneError):
        result = Result(finish(), request.source) if finish else None
    so_far = f"Measured so far:\n\n{result}" if result else "No trial had finished."
    interrupt = KeyboardInterrupt(f"Tuning was interrupted. {so_far}")
    interrupt.result = result  # type: ignore[attr-defined]
    return interrupt


def _space_for(request: Request, no_pinning: str | None) -> SearchSpace:
    space = request.space
    changes: dict[str, object] = {}
    if not request.source.has_batch_size and space.batch_size == "keep":
        changes["batch_size"] = "auto"
    if no_pinning and space.pin_memory in ("auto", (False, True)):
        changes["pin_memory"] = "keep" if "pin_memory" in request.source.fixed else (False,)
    return space.model_copy(update=changes)
