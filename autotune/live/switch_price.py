"""Whether moving to other workers in mid-training repays their start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.model.memory import MemoryForecast
from autotune.model.predictor import Predictor
from autotune.schema.records import Settings, Trial


def fit_side_by_side(forecast: MemoryForecast, *both: Settings) -> bool:
    limits = forecast.limits
    room = min(limits.memory, limits.shared_memory or limits.memory)
    return sum(map(forecast.host_bytes, both)) < room


@dataclass(frozen=True)
class SwitchPrice:
    """By default, that of a move which must be made."""

    seconds: float = 0.0
    gain: float = 0.0  # as a share of the time
    period: float = 0.0  # of a batch, before the move
    may_overlap: bool = False  # whether old and new workers fit side by side

    @classmethod
    def of(
        cls, predictor: Predictor, trials: Sequence[Trial], current: Settings, wanted: Settings
    ) -> SwitchPrice:
        speeds = predictor.speeds([current, wanted])
        startup = max(trial.timing.startup_seconds for trial in trials if trial.timing)
        growth = max(1.0, wanted.num_workers / max(1, current.num_workers))
        return cls(
            startup * growth**0.5 if predictor.is_safe(current) else 0.0,
            1 - speeds[current] / speeds[wanted],
            predictor.timings[current][-1].period,
            fit_side_by_side(predictor.forecast, current, wanted),
        )

    def is_repaid(self, trained: float, batches_left: int | None, next_epoch: int | None) -> bool:
        """`trained` are the seconds so far. `next_epoch` has that many batches, if the workers
        persist: otherwise its start is free."""
        ahead = trained if batches_left is None else batches_left * self.period
        if next_epoch is not None:
            ahead += max(trained, next_epoch * self.period)
        return self.gain * ahead > self.seconds
