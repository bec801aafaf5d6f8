"""The arguments of `tune`, checked before any work starts."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.cache import entry_in
from autotune.errors import TuneError
from autotune.loaders.describe import name_of
from autotune.loaders.source import Source
from autotune.machine.clock import Clock
from autotune.machine.device import DeviceName
from autotune.machine.fingerprint import take_fingerprint
from autotune.schema.files import PathLike
from autotune.search.policy import SearchPolicy
from autotune.step.calibration import Step
from autotune.step.state import TrainingState, has_state_dict
from search_spaces import SearchSpace
from search_spaces.text import unknown_name

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

RUN_STEPS = ("auto", "child", "here")


@dataclass(frozen=True)
class Request:
    source: Source
    step: Step | None
    step_time: float | None
    state: TrainingState
    contexts: tuple[AbstractContextManager[object], ...]  # from `preserve`
    space: SearchSpace
    budget: float
    memory_limit: int | None
    device: DeviceName
    run_step: str
    ranks_per_node: int | None
    sampler: BaseSampler | None
    seed: int
    policy: SearchPolicy
    clock: Clock
    started: float

    def __post_init__(self) -> None:
        if self.step is not None and self.step_time is not None:
            raise TuneError("Give step or step_time, not both.")
        if self.step is not None:
            _check_step(self.step)
        if self.run_step not in RUN_STEPS:
            raise TuneError(unknown_name("run_step", self.run_step, RUN_STEPS))
        ranks = self.ranks_per_node
        if ranks is not None and (type(ranks) is not int or ranks < 1):
            raise TuneError(f"ranks_per_node={ranks!r} is not a whole number from 1.")
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise TuneError(f"seed={self.seed!r} is not a whole number from 0.")

    def cache_entry(self, folder: PathLike, key: str | None, ranks: int) -> Path:
        source = self.source
        weights = sum(p.numel() for m in self.state.modules for p in m.parameters(False))
        return entry_in(
            folder,
            key,
            take_fingerprint(source.loader, ranks),
            (source.given, source.has_batch_size, sorted(source.fixed)),
            name_of(source.inner.collate_fn),
            (self.space, self.memory_limit, str(self.device)),
            (self.step is not None and name_of(self.step), weights, self.step_time),
        )


def _check_step(step: object) -> None:
    if not callable(step):
        raise TuneError(f"step must be a function that takes a batch, not {type(step).__name__}.")
    if inspect.iscoroutinefunction(step) or inspect.isgeneratorfunction(step):
        raise TuneError("step must do its work when it is called: it cannot be async or yield.")
    try:
        inspect.signature(step).bind("batch")
    except TypeError as error:
        raise TuneError(
            f"step must take one argument, the batch ({error}). If this function makes the step,"
            ' call it first: make_step(), or "file.py:make_step()" on the command line.'
        ) from None
    except ValueError:  # a builtin has no signature
        pass


def read_preserve(preserve: Any) -> tuple[Any, ...]:
    alone = has_state_dict(preserve) or not isinstance(preserve, Iterable)
    items = () if preserve is None else (preserve,) if alone else tuple(preserve)
    for item in items:
        if not has_state_dict(item) and not hasattr(item, "__exit__"):
            raise TuneError(
                "preserve takes objects with state_dict and load_state_dict, or context managers,"
                f" not {type(item).__name__}."
            )
    return items
