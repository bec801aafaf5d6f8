"""How many workers a loader starts with, before its step has been timed."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from autotune.model.costs import costs_for
from autotune.model.queue import epoch_seconds
from autotune.schema.records import Trial, Workload
from autotune.search.policy import SearchPolicy

SHORT_STEP = 0.25  # of the time to load a batch


def workers_to_fill(cores: float, reads: Sequence[tuple[float, float]]) -> int:
    """Each read is its CPU time and its time blocked."""
    cpu, blocked = (fmean(column) for column in zip(*reads, strict=True))
    return round(cores * (1 + blocked / max(cpu, 1e-6)))


def first_workers(
    probe: Trial, inline: float, workload: Workload, cores: float, policy: SearchPolicy
) -> int:
    """`probe` timed one worker, and `inline` is the time to load a batch with none. Workers must
    gain with a step as long as that, and not lose with a short one."""
    costs = costs_for(probe.settings, [probe], workload, cores)
    # The other children competed with this one, so CPU time says more than the clock.
    costs = replace(costs, inline_read=inline, step=inline, receive=costs.receive_cpu, startups=())
    batches = workload.epoch_batches(probe.settings.batch_size)
    busy = workers_to_fill(cores, costs.reads)
    most = max(1, min(policy.first_workers, batches or busy, busy))
    given = probe.settings.change(prefetch_factor=None)
    options = [given.change(num_workers=count) for count in range(most + 1)]
    alone, *others = epoch_seconds(costs, options, batches, cores)
    short = replace(costs, step=SHORT_STEP * inline)
    hurried, *crowded = epoch_seconds(short, options, batches, cores)
    gains = alone > (1 + policy.first_workers_gain) * min(others)
    return most if gains and hurried > min(crowded) else 0
