"""The best settings for a scenario, with their speed and memory, from a run's trials."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.errors import TuneError
from autotune.model.predictor import Predictor
from autotune.model.queue import Costs
from autotune.planning.candidates import candidates_for, restriction_of
from autotune.planning.scenario import Scenario, as_measured, costs_under
from autotune.schema.records import Limits, Run, Settings, Trial
from autotune.search.decision import Ranking
from autotune.search.policy import DEFAULT_POLICY

_UNLIMITED = 2**62


@dataclass(frozen=True)
class Forecast:
    """For one rank."""

    scenario: Scenario
    settings: Settings
    samples_per_second: float
    ceiling: float | None  # the samples a second that the step alone allows
    host_memory_bytes: int  # that loading adds, shared memory included
    shared_memory_bytes: int

    @property
    def waiting(self) -> float | None:
        return self.ceiling and max(0.0, 1 - self.samples_per_second / self.ceiling)


class _PredictorElsewhere(Predictor):
    def __init__(self, run: Run, trials: Sequence[Trial], scenario: Scenario, limits: Limits):
        self._run, self._scenario = run, scenario
        super().__init__(trials, (), run.given, run.workload, limits)

    def costs(self, settings: Settings) -> Costs:
        return costs_under(self._scenario, super().costs(settings), self._run)


class Forecaster:
    """With `same_node`, settings must fit the memory that the run's node had."""

    def __init__(self, run: Run, same_node: bool) -> None:
        self.run, self._same_node = run, same_node
        own = run.recommended.settings
        self.trials = [
            trial
            for trial in run.trials
            if trial.settings.read_knobs == own.read_knobs and trial.stage != "first-epoch"
        ]
        timings = [trial.timing for trial in self.trials if trial.timing]
        if not any(timing.reads for timing in timings):
            raise TuneError(
                "This run lacks the times of single reads, which a plan needs: its loader was only"
                " watched from outside. Record one in which the loader is tuned, with"
                " `autotune tune --record` or `autotune run --tune-only --record`."
            )
        self.restriction = restriction_of(run, self.trials)
        self._known: dict[tuple[Scenario, bool], Forecast] = {}
        here = self._predictor(as_measured(run))
        self.costs = here.costs(own)
        [modelled] = here.modelled([self._active(own)])
        self.fit = run.recommended.samples_per_second / modelled  # measured over modelled
        self._waiting = 1 - modelled / self._ceiling(here, own)

    def best(self, scenario: Scenario, restricted: bool = True) -> Forecast:
        """Speed is weighed against workers and memory as in a tuning."""
        if (scenario, restricted) not in self._known:
            self._known[scenario, restricted] = self._best(scenario, restricted)
        return self._known[scenario, restricted]

    def _best(self, scenario: Scenario, restricted: bool) -> Forecast:
        predictor = self._predictor(scenario)
        memory, restriction = predictor.forecast, self.restriction if restricted else None
        every = candidates_for(self.run, self.trials, predictor.limits, restriction)
        fitting = [settings for settings in every if not memory.exceeded(settings)]
        fitting = fitting or [min(every, key=memory.host_bytes)]
        speeds = dict(zip(fitting, predictor.modelled([*map(self._active, fitting)]), strict=True))
        best = Ranking(predictor, DEFAULT_POLICY).best_of(speeds)
        ceiling = self._ceiling(predictor, best)
        whole_cores = max(1, int(scenario.cores_per_rank))
        has_step = self.run.step != "none" or scenario.step_seconds is not None
        return Forecast(
            scenario,
            best.change(threads=best.threads and min(best.threads, whole_cores)),
            self._corrected(speeds[best], ceiling),
            ceiling if has_step else None,
            memory.host_bytes(best),
            memory.shared_bytes(best),
        )

    def limits(self, scenario: Scenario) -> Limits:
        """Of one rank."""
        had, share = self.run.limits, self.run.limits.ranks / scenario.ranks
        limits = Limits(scenario.cores_per_rank, _UNLIMITED, ranks=scenario.ranks)
        if self._same_node:
            shared = had.shared_memory and int(had.shared_memory * share)
            memory = int(had.memory * share)
            limits = replace(limits, memory=memory, shared_memory=shared, open_files=had.open_files)
        if had.memory_source == "memory_limit":  # the user's own, for each process
            limits = replace(limits, memory=had.memory)
        return limits

    def _predictor(self, scenario: Scenario) -> Predictor:
        return _PredictorElsewhere(self.run, self.trials, scenario, self.limits(scenario))

    def _active(self, settings: Settings) -> Settings:
        """Workers beyond a stream's shards read nothing."""
        workers = settings.num_workers
        return settings.change(num_workers=min(workers, self.run.workload.shards or workers))

    def _ceiling(self, predictor: Predictor, settings: Settings) -> float:
        costs = predictor.costs(settings)
        known, [timing, *_] = min(
            predictor.timings.items(), key=lambda item: abs(item[0].size - settings.size)
        )
        samples = timing.samples_per_batch * settings.size / known.size
        return samples / max(costs.step, costs.device, 1e-9)

    def _corrected(self, modelled: float, ceiling: float) -> float:
        """What the model missed in the run, it misses here. A loss is put down to loading, so it
        fades as the loop waits less than it did."""
        waiting = max(0.0, 1 - modelled / ceiling)
        fades = self.fit < 1 and waiting < self._waiting
        return min(ceiling, modelled * self.fit ** (waiting / self._waiting if fades else 1))
