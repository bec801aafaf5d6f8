"""A machine and a step to forecast for, and a run's costs as they would be there."""

from dataclasses import dataclass, replace
from statistics import fmean

from autotune.model.queue import Costs, crowding_at
from autotune.schema.records import Run
from search_spaces.knobs import KNOBS

_WORKER_COUNTS = KNOBS["num_workers"].ladder[1:]
# About what the arena's runs with workers measure:
_TENSOR_SECONDS = 1e-3  # to send a tensor to another process, and to receive it
_SHARED_BYTES_A_SECOND = 1e9  # written to new shared memory
_RECEIVE_OVER_CPU = 2  # with free cores: the worker does as much to hand a batch over as the loop


@dataclass(frozen=True)
class Scenario:
    cores: float  # of the node, which its ranks share
    ranks: int
    step_seconds: float | None = None  # None: the step that was measured

    @property
    def cores_per_rank(self) -> float:
        return self.cores / self.ranks


def as_measured(run: Run) -> Scenario:
    ranks = run.limits.ranks
    return Scenario(round(run.limits.cores * ranks, 1), ranks)


def waits_on_storage(costs: Costs) -> bool:
    cpu, blocked = _mean_read(costs)
    return blocked > cpu


def costs_under(scenario: Scenario, costs: Costs, run: Run) -> Costs:
    if not costs.startups:  # no trial had workers
        costs = _with_usual_handover(costs, run)
    if scenario.step_seconds is not None:
        costs = _with_step(costs, scenario.step_seconds, run.step != "none")
    costs = _with_other_readers(costs, scenario, as_measured(run))
    cores = scenario.cores_per_rank
    if cores > run.limits.cores and not waits_on_storage(costs):
        # Where reads fill the cores, most of the wait to receive a batch is a wait for a core.
        return replace(costs, receive=min(costs.receive, _RECEIVE_OVER_CPU * costs.receive_cpu))
    if cores >= run.limits.cores:
        return costs
    # The queue model shares the cores out only where there are workers.
    cpu, blocked = _mean_read(costs)
    own_cpu = costs.inline_read * cpu / max(cpu + blocked, 1e-12)
    return replace(
        costs,
        step=max(costs.step, costs.step_cpu / cores),
        inline_read=costs.inline_read + own_cpu * max(0.0, 1 / cores - 1),
    )


def _mean_read(costs: Costs) -> tuple[float, float]:
    return fmean(cpu for cpu, _ in costs.reads), fmean(blocked for _, blocked in costs.reads)


def _with_usual_handover(costs: Costs, run: Run) -> Costs:
    """The search hopes that workers cost nothing, so that it tries them. A plan tries nothing."""
    size = run.recommended.settings.batch_size
    footprints = [trial.footprint for trial in run.trials if trial.settings.batch_size == size]
    handover = _TENSOR_SECONDS * max((one.tensors for one in footprints), default=1)
    writing = max((one.batch for one in footprints), default=0) / _SHARED_BYTES_A_SECOND
    return replace(
        costs,
        reads=tuple((cpu + writing, blocked) for cpu, blocked in costs.reads),
        receive=max(costs.receive, handover),
        receive_cpu=max(costs.receive_cpu, handover),
        send_cpu=handover,
    )


def _with_step(costs: Costs, seconds: float, was_measured: bool) -> Costs:
    if not was_measured:
        return replace(costs, step=seconds, step_cpu=0.0, device=0.0, step_pattern=())
    # A faster device does not speed up the host's work of queueing for it.
    host = min(costs.step, seconds) if costs.device > costs.step else seconds
    return replace(
        costs,
        step=host,
        step_cpu=costs.step_cpu * host / max(costs.step, 1e-9),
        device=seconds if costs.device else 0.0,
    )


def _with_other_readers(costs: Costs, scenario: Scenario, measured: Scenario) -> Costs:
    """Storage is crowded by the workers of all ranks, and a core by the workers that share it."""
    if waits_on_storage(costs):
        weight = scenario.ranks / measured.ranks
    else:
        weight = measured.cores_per_rank / scenario.cores_per_rank
    if weight == 1:
        return costs

    def slowdown(workers: int) -> float:
        return crowding_at(costs.crowding, round(workers * weight))

    alone = slowdown(1)  # the model takes a single worker to be uncrowded
    return replace(
        costs,
        reads=tuple((cpu, blocked * alone) for cpu, blocked in costs.reads),
        inline_read=costs.inline_read + _mean_read(costs)[1] * (alone - 1),
        crowding=tuple((workers, slowdown(workers) / alone) for workers in _WORKER_COUNTS),
    )
