"""Whether a figure changed by more than the noise and the tolerance."""

import math
from dataclasses import dataclass
from typing import Literal

from autotune.comparison.figures import Figure
from autotune.schema.units import MIB

# A run cannot show how the next one will differ from it, so these stand in. Each is a ratio.
CORE_DRIFT = 1.25  # of CPU time between two runs on one quiet machine
BUSY_DRIFT = 4.0  # of the time that CPU work takes while other programs want the cores
MEMORY_DRIFT = 1.2  # of the memory forecast, which is also only right to within:
MEMORY_BYTES = 50 * MIB

Outcome = Literal["worse", "better", "same", "unclear"]  # unclear: past the tolerance alone


@dataclass(frozen=True)
class Change:
    old: float
    new: float
    noise: float  # the ratio, above 1, by which two runs of the same code may differ
    outcome: Outcome

    @property
    def ratio(self) -> float:
        return self.new / self.old


def change_of(
    old: Figure, new: Figure, tolerance: float, drift: float, more_is_better: bool = False
) -> Change:
    """`drift` is how far the pace of the cores may have moved."""
    within = 2 * min(1.0, math.hypot(old.error, new.error))
    between = math.log(1 + (drift - 1) * min(old.cpu_share, new.cpu_share))
    noise = math.exp(math.hypot(within, between))
    return _judged(old.value, new.value, noise, tolerance, more_is_better)


def memory_change(old: int, new: int, tolerance: float) -> Change:
    old, new = max(1, old), max(1, new)
    noise = max(MEMORY_DRIFT, 1 + MEMORY_BYTES / min(old, new))
    return _judged(old, new, noise, tolerance, more_is_better=False)


def _judged(old: float, new: float, noise: float, tolerance: float, more_is_better: bool) -> Change:
    ratio = new / old
    outcome: Outcome = "better" if (ratio > 1) == more_is_better else "worse"
    if abs(ratio - 1) <= tolerance:
        outcome = "same"
    elif max(ratio, 1 / ratio) <= noise:
        outcome = "unclear"
    return Change(old, new, noise, outcome)
