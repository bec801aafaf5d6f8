"""Tells a step's recurring slow calls, such as an optimizer's every 32nd, from a single one."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

SLOW_CALL = 3  # times the median step
NOTABLE_SHARE = 0.05  # of the time watched: a shorter delay is averaged out like any noise


class SlowCalls(NamedTuple):
    places: list[int]
    every: int | None  # steps, once three or more have come at equal distances

    @property
    def is_unclear(self) -> bool:
        """Whether only watching for longer can tell how often they come."""
        return 0 < len(self.places) < 3


def slow_calls(steps: Sequence[float], seconds: float) -> SlowCalls:
    """`steps` are the times of successive calls, over `seconds` that include any waiting."""
    usual = median(steps)
    least = max(SLOW_CALL * usual, usual + NOTABLE_SHARE * seconds)
    places = [place for place, step in enumerate(steps) if step > least]
    gaps = {later - earlier for earlier, later in pairwise(places)}
    every = gaps.pop() if len(places) >= 3 and len(gaps) == 1 else 1
    return SlowCalls(places, every if every > 1 else None)


def pattern_of(steps: Sequence[float], every: int | None) -> tuple[float, ...]:
    """Each call of one period, as a multiple of the mean step. Empty for an even step."""
    if every is None:
        return ()
    means = [fmean(steps[place::every]) for place in range(every)]
    overall = fmean(means)
    return tuple(mean / overall for mean in means)
