"""The Optuna study that records a search, and the sampler that reads it through the model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from autotune.errors import TuneError
from autotune.schema.records import Settings, Trial
from autotune.search.grid import Grid
from search_spaces.knobs import Value

Space = dict[str, BaseDistribution]


@dataclass(frozen=True)
class _Record:
    """All that was measured, as an attribute of Optuna's trial."""

    number: int
    trial: Trial

    def __deepcopy__(self, memo: object) -> _Record:
        return self  # Optuna copies attributes on most reads


def _records(study: optuna.Study) -> list[_Record]:
    inside = [t.user_attrs.get("record") for t in study.get_trials(deepcopy=False)]
    records = [*filter(None, inside), *study.user_attrs.get("outside the space", ())]
    return sorted(records, key=lambda record: record.number)


def _comparable(study: optuna.Study) -> list[Trial]:
    first = study.user_attrs.get("comparable from", 0)
    return [r.trial for r in _records(study) if r.number >= first or r.trial.failure]


def _parameters(settings: Settings, grid: Grid, space: Space) -> dict[str, Value]:
    """A knob that is void without workers still needs a value."""
    values = {knob: getattr(settings, knob) for knob in space}
    return {knob: grid.of(knob)[0] if value is None else value for knob, value in values.items()}


def _space_of(grid: Grid) -> Space:
    return {
        knob: CategoricalDistribution(values)
        if isinstance(values[0], bool)
        else IntDistribution(values[0], values[-1])
        for knob, values in grid.values.items()
        if len(values) > 1
    }


class ModelSampler(BaseSampler):
    """Samples what `propose` makes of the study's trials, and prunes when that is nothing."""

    def __init__(self, grid: Grid, propose: Callable[[Sequence[Trial]], Settings | None]) -> None:
        self._grid, self._propose = grid, propose

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Space:
        return _space_of(self._grid)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Value]:
        settings = self._propose(_comparable(study))
        if settings is None:
            raise optuna.TrialPruned
        return _parameters(settings, self._grid, search_space)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Value:
        raise AssertionError(f"{name} is sampled together with the other knobs")


@contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        optuna.logging.set_verbosity(level)


class Study:
    """A trial is COMPLETE with its samples a second, FAIL, or PRUNED if it was not launched."""

    def __init__(self, grid: Grid, sampler: BaseSampler) -> None:
        if not isinstance(sampler, BaseSampler):
            raise TuneError(
                f"optuna_sampler takes an Optuna sampler, like TPESampler(), not {sampler!r}."
            )
        self._grid, self._space, self._is_exhausted = grid, _space_of(grid), False
        with _quietly():
            self.optuna = optuna.create_study(direction="maximize", sampler=sampler)

    @property
    def trials(self) -> list[Trial]:
        return [record.trial for record in _records(self.optuna)]

    @property
    def history(self) -> list[Trial]:
        """The trials whose speeds can be compared, and all that failed."""
        return _comparable(self.optuna)

    def set_aside_speeds(self) -> None:
        self.optuna.set_user_attr("comparable from", len(self.trials))

    def ask(self) -> Settings | None:
        """Answer with `tell` or `skip`. None: the sampler has nothing more to ask."""
        if self._is_exhausted:
            return None
        try:
            with _quietly():
                self._asked = self.optuna.ask(self._space)
        except optuna.TrialPruned:
            with _quietly():
                last = self.optuna.get_trials(deepcopy=False)[-1]
                self.optuna.tell(last.number, state=TrialState.PRUNED)
            return None
        except Exception as error:
            if isinstance(self.optuna.sampler, ModelSampler):
                raise
            knobs = ", ".join(self._space)
            raise TuneError(f"optuna_sampler failed to choose {knobs}: {error}") from error
        return self._grid.nearest(self._asked.params)

    def tell(self, trial: Trial) -> None:
        self._asked.set_user_attr("record", _Record(len(self.trials), trial))
        self._finish(*_outcome(trial))

    def skip(self, known_speed: float | None = None) -> None:
        """Answer without running a trial. Samplers that ignore FAIL learn from PRUNED."""
        self._finish(TrialState.COMPLETE if known_speed else TrialState.PRUNED, known_speed)

    def _finish(self, state: TrialState, speed: float | None) -> None:
        try:
            with _quietly():
                self.optuna.tell(self._asked, speed, state)
        except RuntimeError:  # exhaustive samplers stop the study this way
            self._is_exhausted = True

    def add(self, trial: Trial) -> None:
        """One that no sampler asked for, such as a confirmation run."""
        record = _Record(len(self.trials), trial)
        if not self._grid.spans(trial.settings):  # samplers accept only points of their space
            outside = self.optuna.user_attrs.get("outside the space", ())
            self.optuna.set_user_attr("outside the space", (*outside, record))
            return
        state, speed = _outcome(trial)
        finished = optuna.trial.create_trial(
            state=state,
            value=speed,
            params=_parameters(trial.settings, self._grid, self._space),
            distributions=self._space,
            user_attrs={"record": record},
        )
        self.optuna.add_trial(finished)


def _outcome(trial: Trial) -> tuple[TrialState, float | None]:
    if trial.timing:
        return TrialState.COMPLETE, trial.timing.samples_per_second
    return TrialState.FAIL, None
