"""What to ask a scheduler for."""

import math
from dataclasses import dataclass

from autotune.planning.forecast import Forecast
from autotune.schema.units import GIB, MIB

BASE_MEMORY = 4 * GIB  # allowed for a process without its loading, which no run measures
MARGIN = 0.25  # over the memory forecast, which the arena finds right to within a fifth
_STEP = 64 * MIB  # also Docker's default /dev/shm


@dataclass(frozen=True)
class NodeRequest:
    """For all ranks of one node. Shared memory counts towards the memory too."""

    cores: int
    memory_bytes: int
    shared_memory_bytes: int
    base_memory_bytes: int  # of each rank


def request_for(forecast: Forecast, base_memory: int) -> NodeRequest:
    ranks = forecast.scenario.ranks
    return NodeRequest(
        cores=math.ceil(forecast.scenario.cores),
        memory_bytes=_rounded_up(ranks * (base_memory + (1 + MARGIN) * forecast.host_memory_bytes)),
        shared_memory_bytes=_rounded_up(ranks * (1 + MARGIN) * forecast.shared_memory_bytes),
        base_memory_bytes=base_memory,
    )


def _rounded_up(size: float) -> int:
    return max(1, math.ceil(size / _STEP)) * _STEP
