"""The Optuna study, and the advisor as one of its samplers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import optuna

from autotune.errors import TuneError
from autotune.records import Settings
from autotune.search.grid import Grid


class ModelSampler(optuna.samplers.BaseSampler):
    """Proposes what the model, corrected by the trials, rates best."""

    def __init__(self, propose: Callable[[], Settings], space: dict[str, Any], grid: Grid) -> None:
        self._propose, self._space, self._grid = propose, space, grid

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return self._space

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return _parameters(self._propose(), self._grid, search_space)

    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        raise AssertionError(f"{name} is sampled together with the other knobs")


def _parameters(settings: Settings, grid: Grid, space: dict[str, Any]) -> dict[str, Any]:
    """A knob that no workers make void still needs a value."""
    values = {knob: getattr(settings, knob) for knob in space}
    return {knob: grid.of(knob)[0] if value is None else value for knob, value in values.items()}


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
    """Asks for settings, and is told their samples a second."""

    def __init__(self, grid: Grid, propose: Callable[[], Settings], sampler: Any = None) -> None:
        if sampler is not None and not isinstance(sampler, optuna.samplers.BaseSampler):
            raise TuneError(
                f"optuna_sampler takes an Optuna sampler, like TPESampler(), not {sampler!r}."
            )
        self._grid, self._is_ours = grid, sampler is None
        self._space: dict[str, Any] = {
            knob: optuna.distributions.CategoricalDistribution(values)
            if isinstance(values[0], bool)
            else optuna.distributions.IntDistribution(values[0], values[-1])
            for knob, values in grid.values.items()
            if len(values) > 1
        }
        sampler = sampler or ModelSampler(propose, self._space, grid)
        with _quietly():
            self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self) -> Settings:
        try:
            with _quietly():
                self._trial = self._study.ask(self._space)
        except Exception as error:
            if self._is_ours:
                raise
            knobs = ", ".join(self._space)
            raise TuneError(f"optuna_sampler failed to choose {knobs}: {error}") from error
        values = {knob: values[0] for knob, values in self._grid.values.items()}
        for knob, asked in self._trial.params.items():
            exact = knob == "num_workers" and asked in self._grid.any_workers
            nearest = min(self._grid.of(knob), key=lambda value, asked=asked: abs(value - asked))  # type: ignore[misc]
            values[knob] = asked if exact else nearest
        return self._grid.given.change(**values)

    def tell(self, samples_per_second: float) -> bool:
        """A failure is told as 0, since samplers ignore failed trials. False: no more to ask."""
        with _quietly(), suppress(RuntimeError):  # exhaustive samplers stop the study this way
            self._study.tell(self._trial, samples_per_second)
            return True
        return False
