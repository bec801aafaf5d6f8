"""Where a plan goes beyond what its run measured."""

from collections.abc import Iterator

from autotune.planning.forecast import Forecast, Forecaster
from autotune.planning.scenario import Scenario, as_measured, waits_on_storage
from autotune.schema.records import Finding
from autotune.schema.units import format_bytes, plural

NOTABLE_GAIN = 1.1
POOR_FIT = 0.2  # between the model and the run's own measurement
BUSY_STEP = 0.5  # cores


def cautions(forecaster: Forecaster, planned: Forecast, widest: Scenario) -> Iterator[Finding]:
    """`widest` has the most cores that the plan could have chosen."""
    yield from _about_the_restriction(forecaster, widest)
    yield from _about_workers(forecaster, planned)
    yield from _about_the_machine(forecaster, planned)
    yield from _about_the_step(forecaster, planned)
    yield from _about_the_run(forecaster)


def _about_the_restriction(forecaster: Forecaster, widest: Scenario) -> Iterator[Finding]:
    if not (restriction := forecaster.restriction):
        return
    held, free = forecaster.best(widest), forecaster.best(widest, restricted=False)
    if (gain := free.samples_per_second / held.samples_per_second) > NOTABLE_GAIN:
        yield Finding(
            "workers-held",
            f"The plan is held to {plural(held.settings.num_workers, 'worker')}, since"
            f" {restriction.why}. With {free.settings.num_workers}, and cores for them, the job"
            f" might be {gain:.1f}x as fast. Only a new tuning can tell whether that is safe.",
        )


def _about_workers(forecaster: Forecaster, planned: Forecast) -> Iterator[Finding]:
    most = max(trial.settings.num_workers for trial in forecaster.trials if trial.timing)
    readers = max(1, planned.settings.num_workers) * planned.scenario.ranks
    measured = max(1, most) * forecaster.run.limits.ranks
    if planned.settings.num_workers and not most:
        yield Finding(
            "beyond-measured",
            "No trial had workers, so the cost of starting them and of moving batches is a"
            " guess. Record a run in which some are tried.",
        )
    if readers > measured:
        risk = (
            "Reads mostly wait on storage. If that is shared or throttled, it may not keep up"
            if waits_on_storage(forecaster.costs)
            else "Shared storage or the memory's bandwidth may not keep up"
        )
        yield Finding(
            "beyond-measured",
            f"{readers} processes would read at once on a node, and at most {measured} did in the"
            f" run. {risk}, and the job is then slower.",
        )


def _about_the_machine(forecaster: Forecaster, planned: Forecast) -> Iterator[Finding]:
    measured, scenario = as_measured(forecaster.run), planned.scenario
    if scenario.cores > measured.cores:
        yield Finding(
            "beyond-measured",
            f"The run had {plural(measured.cores, 'core')}. Each of the {scenario.cores:g} is taken"
            " to be as fast as those; hyperthreads of one core are not.",
        )
    if scenario.ranks != measured.ranks:
        yield Finding(
            "beyond-measured",
            f"The run had {plural(measured.ranks, 'rank')} on the node. Each of {scenario.ranks} is"
            " taken to have an epoch of the same length, and a step that waits no longer for the"
            " others. Give --step-time if exchanging gradients changes it.",
        )
    limits = forecaster.limits(scenario)
    if planned.host_memory_bytes > limits.memory:
        yield Finding(
            "memory-limit",
            f"Even the lightest settings need more than the {format_bytes(limits.memory)} that"
            " each rank would have. Use fewer ranks, or a node with more memory.",
        )


def _about_the_step(forecaster: Forecaster, planned: Forecast) -> Iterator[Finding]:
    run, costs, scenario = forecaster.run, forecaster.costs, planned.scenario
    if run.step in ("none", "step_time") and planned.ceiling:
        yield Finding(
            "beyond-measured",
            "No real step ran, so the step is taken to use no core. A real one keeps at least a"
            " part of one busy: add a core for each rank.",
        )
    elif run.step != "none" and scenario.step_seconds is None:
        on_the_cpu = not (run.card or costs.device) and costs.step_cpu > BUSY_STEP * costs.step
        if on_the_cpu and scenario.cores_per_rank != run.limits.cores:
            yield Finding(
                "beyond-measured",
                "The step computes on the CPU. It is taken to need the same CPU time on these"
                " cores, and to gain nothing from more threads.",
            )


def _about_the_run(forecaster: Forecaster) -> Iterator[Finding]:
    if abs(forecaster.fit - 1) > POOR_FIT:
        yield Finding(
            "rough-forecast",
            f"The run measured {forecaster.fit:.0%} of the speed that the model gives for it. The"
            " forecast is corrected for that, but the cause may grow or vanish elsewhere.",
        )
    codes = {finding.code for finding in forecaster.run.findings}
    if doubts := sorted(codes & {"busy-machine", "uncertain", "cold-cache"}):
        yield Finding(
            "rough-forecast",
            f"The run's own figures are in doubt ({', '.join(doubts)}), and the forecast rests on"
            " them. Its report says more.",
        )
