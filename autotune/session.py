"""One tuning, from a checked request to a run: sets the bench up, searches, and clears away."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress

import torch

from autotune.conclusion import Conclusion
from autotune.errors import TuneError
from autotune.loaders import rng
from autotune.machine import device as devices
from autotune.machine.device import Device
from autotune.machine.limits import free_memory
from autotune.machine.ranks import process_group
from autotune.records import Limits, Run, Settings, Trial
from autotune.report.progress import Progress, show_progress
from autotune.request import Request
from autotune.result import Result
from autotune.search.grid import lay_out
from autotune.search.search import Search
from autotune.trials import child
from autotune.trials.bench import Bench, Stepping
from autotune.trials.interrupts import noting_interrupts
from autotune.trials.runner import TeamRunner, follow
from autotune.trials.state import Snapshot
from autotune.trials.step import CallerStep, Step, copy_to
from autotune.trials.supervisor import Supervisor
from autotune.trials.team import Team
from search_spaces import SearchSpace

CLOSING_SECONDS = 1.5  # of the budget, kept for ending the last trial and concluding


def run_session(
    request: Request, team: Team, limits: Limits, started: float, progress: bool | None
) -> Run:
    if request.ranks_per_node and team.size > 1:
        raise TuneError("ranks_per_node stands in for ranks. Leave it out inside a process group.")
    rng.seed_globals(request.seed + team.rank)
    device = _device_for(request)
    deadline = started + request.budget - min(CLOSING_SECONDS, request.budget / 5)
    with ExitStack() as stack:
        for context in request.contexts:
            stack.enter_context(context)
        stepping = _stepping(request, device, team, stack)
        shown = progress is not False and not team.rank
        bar = stack.enter_context(show_progress(shown, started, request.budget))
        supervisor = Supervisor(limits, deadline, bar.tick)
        stack.callback(supervisor.janitor.close)
        copies = request.ranks_per_node or 1
        bench = Bench(request.source, stepping, supervisor, request.budget, copies)
        outcome = (
            follow(bench, team) if team.rank else _lead(request, bench, team, device, bar, started)
        )
    if isinstance(outcome, TuneError):
        raise outcome
    return outcome


def _lead(
    request: Request, bench: Bench, team: Team, device: Device, bar: Progress, started: float
) -> Run | TuneError:
    source, limits = request.source, bench.supervisor.limits
    no_pinning = device.why_no_pinning
    given = source.given.change(threads=torch.get_num_threads())
    given = given.change(pin_memory=False) if no_pinning else given
    interrupts: list[int] = []

    def on_trial(trial: Trial) -> None:
        if interrupts:  # an error about the workers that Ctrl-C ended can displace it
            raise KeyboardInterrupt
        bar.add(trial)

    runner = TeamRunner(bench, team, given, on_trial)
    conclusion = None
    outcome: Run | TuneError
    try:
        with noting_interrupts(interrupts):
            runner.look()
            space = _space_for(request, no_pinning)
            grid = lay_out(space, given, source.fixed, runner.workload, limits)
            runner.pinned = grid.pinned
            search = Search(runner, grid, limits, request.sampler)
            conclusion = Conclusion(request, runner, search, no_pinning, started)
            runner.clear_workers(list(grid.of("num_workers")))
            search.run()
            outcome = conclusion.run()
    except TuneError as error:
        outcome = error
    except KeyboardInterrupt:
        raise _interruption(request, conclusion) from None
    try:
        team.exchange((None, outcome))
    except TuneError as error:
        return outcome if isinstance(outcome, TuneError) else error
    return outcome


def _interruption(request: Request, conclusion: Conclusion | None) -> KeyboardInterrupt:
    """Still an interrupt, which carries what was measured so far."""
    result = None
    with suppress(TuneError):
        result = conclusion and Result(conclusion.run(interrupted=True), request.source)
    so_far = f"Measured so far:\n\n{result}" if result else "No trial had finished."
    interrupt = KeyboardInterrupt(f"Tuning was interrupted. {so_far}")
    interrupt.result = result  # type: ignore[attr-defined]
    return interrupt


def _space_for(request: Request, no_pinning: str | None) -> SearchSpace:
    space, changes = request.space, {}
    if not request.source.has_batch_size and space.batch_size == "keep":
        changes["batch_size"] = "auto"
    if no_pinning and space.pin_memory in ("auto", (False, True)):
        changes["pin_memory"] = "keep" if "pin_memory" in request.source.fixed else (False,)  # type: ignore[assignment]
    return space.model_copy(update=changes)


def _device_for(request: Request) -> Device:
    wanted = request.state.device if request.device is None else request.device
    if request.run_step != "child":
        return devices.open_device(wanted)
    if wanted is not None and devices.open_device(wanted).asynchronous:
        raise TuneError('A forked trial cannot use the accelerator. Use run_step="here".')
    return Device()


def _stepping(request: Request, device: Device, team: Team, stack: ExitStack) -> Stepping:
    step, state = request.step, request.state
    if step is None and not device.asynchronous:
        return Stepping(seconds=request.step_time)
    if step is None:
        return Stepping(CallerStep(lambda s: _stand_in(request, device, s), state, device, team))
    if request.run_step == "child":
        if not child.FORKS or process_group():
            why = "a process group does not survive it" if child.FORKS else "only Linux has it"
            raise TuneError(f'run_step="child" needs fork, and {why}. Use run_step="here".')
    elif (
        request.run_step == "here"
        or not child.FORKS
        or process_group()
        or (device.asynchronous or devices.accelerator_visible())
    ):
        return Stepping(CallerStep(lambda settings: step, state, device, team))
    if any(tensor.is_shared() for tensor in state.tensors):  # forks write to these too
        stack.callback(Snapshot(state, free_memory()[0]).restore)
    return Stepping(forked=step, rewind=state.rewinder())


def _stand_in(request: Request, device: Device, settings: Settings) -> Step:
    """Without a step, a batch is still copied to the device."""
    scale = request.source.scale(settings)

    def step(batch: object) -> None:
        copy_to(device, batch)
        if request.step_time:
            time.sleep(request.step_time * scale)

    return step
