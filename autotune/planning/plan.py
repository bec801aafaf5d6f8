"""A plan: the forecast that was asked for, the fewest cores that will do, and what to request."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from autotune.config import LoaderConfig, config_of
from autotune.errors import TuneError
from autotune.planning.cautions import cautions
from autotune.planning.forecast import Forecast, Forecaster
from autotune.planning.request import BASE_MEMORY, NodeRequest, request_for
from autotune.planning.scenario import Scenario, as_measured
from autotune.schema.records import Finding, Run

CORES_PER_RANK = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
ENOUGH = 0.95  # of the speed on any number of cores


@dataclass(frozen=True)
class Plan:
    run: Run
    planned: Forecast
    enough: Forecast  # on the fewest cores beyond which more gain little
    curve: tuple[Forecast, ...]  # by cores
    request: NodeRequest
    cautions: tuple[Finding, ...]

    @property
    def config(self) -> LoaderConfig:
        run, planned, scenario = self.run, self.planned, self.planned.scenario
        measured, then = as_measured(run), run.fingerprint
        is_same_node = scenario.cores == measured.cores
        memory = then.memory_bytes and then.memory_bytes * measured.ranks // scenario.ranks
        tuned_for = replace(
            then,
            cores=round(scenario.cores_per_rank, 2),
            ranks=scenario.ranks,
            memory_bytes=memory if is_same_node else None,
            gpu=then.gpu if scenario.step_seconds is None else None,
        )
        best = replace(
            run.recommended,
            settings=planned.settings,
            samples_per_second=planned.samples_per_second,
        )
        return config_of(replace(run, recommended=best, fingerprint=tuned_for, ranks=()))


def make_plan(
    run: Run,
    cores: int | None = None,
    ranks: int | None = None,
    step_seconds: float | None = None,
    base_memory: int | None = None,
) -> Plan:
    """For the run's own node, except in what is given. With none of `cores`, `ranks` and
    `step_seconds`, for the fewest cores that keep the step fed."""
    is_asked = (cores, ranks, step_seconds) != (None, None, None)
    if run.step == "none" and not is_asked:
        raise TuneError(
            "This run lacks a step, so no number of cores keeps one fed. Give --step-time, or"
            " --cores for the speed of loading alone."
        )
    measured = as_measured(run)
    asked = Scenario(cores or measured.cores, ranks or measured.ranks, step_seconds)
    anywhere = Forecaster(run, same_node=False)
    curve = [anywhere.best(_with_cores(asked, each)) for each in CORES_PER_RANK]
    enough = _fewest_cores(anywhere, asked, curve)
    forecaster = Forecaster(run, same_node=True) if is_asked and cores is None else anywhere
    planned = forecaster.best(asked) if is_asked else enough
    reach = max(4 * asked.ranks, 2 * enough.scenario.cores, planned.scenario.cores, measured.cores)
    shown = {one.scenario.cores: one for one in (*curve, enough) if one.scenario.cores <= reach}
    return Plan(
        run,
        planned,
        enough,
        tuple(shown[count] for count in sorted(shown)),
        request_for(planned, base_memory or BASE_MEMORY),
        tuple(cautions(forecaster, planned, asked if is_asked else curve[-1].scenario)),
    )


def _with_cores(scenario: Scenario, per_rank: int) -> Scenario:
    return replace(scenario, cores=per_rank * scenario.ranks)


def _fewest_cores(forecaster: Forecaster, asked: Scenario, curve: list[Forecast]) -> Forecast:
    """Whole cores for each rank."""
    needed = ENOUGH * max(one.samples_per_second for one in curve)
    first = next(i for i, one in enumerate(curve) if one.samples_per_second >= needed)
    counts = range(CORES_PER_RANK[first - 1] + 1 if first else 1, CORES_PER_RANK[first] + 1)

    def is_enough(count: int) -> bool:
        return forecaster.best(_with_cores(asked, count)).samples_per_second >= needed

    return forecaster.best(_with_cores(asked, counts[bisect_left(counts, True, key=is_enough)]))
