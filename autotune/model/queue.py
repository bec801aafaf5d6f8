"""The time of an epoch under settings that were not run. Pure functions of measured costs.

A DataLoader is a small queueing system: batch i goes to worker i % W, is requested when batch
i - W*P is taken, and is delivered in order. All CPU time must also fit the cores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import exp, log

import numpy as np

from autotune.schema.records import Settings

NOMINAL_BATCHES = 10_000  # an epoch of unknown length counts as a long one
REQUEST_SECONDS = 3e-4  # for an index to reach a waiting worker
_SIMULATED_BATCHES = 600
_OPTIMISTIC_STEEPNESS = 2.0  # readers that get in each other's way do so in pairs
_OPTIMISTIC_STEEPENING = 1.35  # or at least this much more steeply than the mean between two trials
_QUEUEING = 0.2  # how near to 1 the power of the crowding then is
_RARE_READ = 3  # times the median: with such reads, one replay is not enough
_REPLAYS = 12
_YIELDING = 0.09  # of one core's time, lost when no worker is spare


@dataclass(frozen=True)
class Costs:
    """Seconds for one batch, at one batch size."""

    reads: tuple[tuple[float, float], ...]  # in a worker: CPU time, time blocked
    inline_read: float  # without workers
    step: float
    step_cpu: float = 0.0
    device: float = 0.0
    receive: float = 0.0
    receive_cpu: float = 0.0
    send_cpu: float = 0.0
    startups: tuple[tuple[int, float], ...] = ()  # by workers; once an epoch, unless they persist
    startup_per_worker: float = 0.0  # the least that one more adds
    crowding: tuple[tuple[int, float], ...] = ()  # by workers: how many times longer a read takes
    step_pattern: tuple[float, ...] = ()  # each call of a periodic step, over the mean one


def crowding_at(seen: Sequence[tuple[int, float]], workers: int) -> float:
    """How many times longer a read takes with this many workers, interpolated optimistically."""
    points = [(0.0, 0.0), *((log(count), log(factor)) for count, factor in seen if count > 1)]
    at = log(max(1, workers))
    slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in pairwise(points)]
    for index, ((_, low), (x, high)) in enumerate(pairwise(points)):
        if at <= x:
            following = slopes[index + 1] if index + 1 < len(slopes) else _OPTIMISTIC_STEEPNESS
            steepest = max(_OPTIMISTIC_STEEPENING * slopes[index], following)
            # Reads that slow down in step with their number are queueing: no count between gains.
            is_queue = low > 0 and abs(slopes[index] - 1) < _QUEUEING
            return exp(
                max(min(low, high), high - (slopes[index] if is_queue else steepest) * (x - at))
            )
    return exp(points[-1][1] + max([0.0, *slopes[-1:]]) * (at - points[-1][0]))


def startup_at(costs: Costs, workers: int) -> float:
    """Seconds to start this many workers, interpolated optimistically."""
    counts, seconds = zip((0, 0.0), *costs.startups, strict=True)
    slope = (seconds[-1] - seconds[1]) / (counts[-1] - counts[1]) if len(counts) > 2 else 0.0
    beyond = max(0, workers - counts[-1]) * max(slope, costs.startup_per_worker)
    least = workers * costs.startup_per_worker
    return max(least, float(np.interp(workers, counts, seconds)) + beyond)


def epoch_seconds(
    costs: Costs, settings: Sequence[Settings], batches: int | None, cores: float
) -> np.ndarray:
    """One figure for each of `settings`."""
    batches = batches or NOMINAL_BATCHES
    queues = sorted({(s.num_workers, s.queued) for s in settings if s.num_workers and s.in_order})
    cpu, blocked = np.mean(costs.reads, axis=0)
    calm_read, slowest_read = cpu + blocked + costs.send_cpu, np.sum(costs.reads, axis=1).max()
    crowding = {w: crowding_at(costs.crowding, w) for w in {s.num_workers for s in settings}}
    stretch = np.array([crowding[workers] for workers, _ in queues])
    ordered = dict(zip(queues, _replay_queue(costs, queues, stretch, batches), strict=True))
    consume = max(costs.step + costs.receive, costs.device)
    other_cpu = costs.send_cpu + costs.receive_cpu + costs.step_cpu

    def one(settings: Settings) -> float:
        workers = settings.num_workers
        if workers == 0:
            return batches * max(costs.inline_read + costs.step, costs.device)
        read = calm_read * crowding[workers]
        all_cpu = (cpu * (crowding[workers] if cpu > blocked else 1) + other_cpu) / cores
        edge = min(read, workers * consume)
        if settings.in_order:
            seconds = ordered[workers, settings.queued]
        else:
            seconds = batches * max(read / workers, consume) + edge + (slowest_read - calm_read) / 3
        seconds = _soft_maximum(seconds, batches * all_cpu + edge, cores)
        if not settings.keeps_workers:
            seconds += startup_at(costs, workers)
        return float(seconds)

    return np.array([one(s) for s in settings])


def _soft_maximum(queue: float, cpu: float, cores: float) -> float:
    """Where the queue's limit and the cores' are close, an epoch takes longer than either: a
    worker that yields its core to the loop holds the queue up, and no spare one covers for it."""
    longer = max(queue, cpu, 1e-12)
    return longer * (1 + _YIELDING / max(2, cores) * (min(queue, cpu) / longer) ** 8)


def _replay_queue(
    costs: Costs, queues: list[tuple[int, int]], stretch: np.ndarray, batches: int
) -> np.ndarray:
    """Runs the recurrence for all (workers, batches ahead) at once, on the same drawn reads."""
    if not queues:
        return np.empty(0)
    reads = np.sum(costs.reads, axis=1) + costs.send_cpu
    count = min(batches, _SIMULATED_BATCHES)
    repeats = _REPLAYS if reads.max() > _RARE_READ * np.median(reads) else 1
    # Every read is drawn equally often, so that a rare slow one has its true weight.
    drawn = np.resize(reads, count * repeats * 2)
    drawn = np.random.default_rng(0).permutation(drawn)[: count * repeats].reshape(count, repeats)
    drawn *= reads.mean() / max(drawn.mean(), 1e-12)

    workers, ahead = np.array(queues).T
    rows = np.arange(len(queues))
    # Row 0 stands for the time before the epoch.
    made, taken = np.zeros((2, count + 1, len(queues), repeats), dtype=np.float32)
    step = max(costs.step, costs.device - costs.receive)
    steps = step * np.resize(costs.step_pattern or (1.0,), count + 1)
    extends_by_periods = count < batches and 0 < len(costs.step_pattern) <= count // 2
    if count > 1 and not extends_by_periods:  # a part of a period must not skew the mean
        steps *= step / max(steps[2:].mean(), 1e-12)
    for i in range(1, count + 1):
        requested = taken[np.maximum(i - ahead, 0), rows] + REQUEST_SECONDS
        made[i] = (
            np.maximum(requested, made[np.maximum(i - workers, 0), rows])
            + drawn[i - 1] * stretch[:, None]
        )
        taken[i] = np.maximum(made[i], taken[i - 1] + (steps[i] if i > 1 else 0)) + costs.receive
    finished = taken.mean(axis=2, dtype=np.float64)
    if count == batches:
        return finished[count] + step
    span = np.minimum(count - 1, np.maximum(1, count // 2 // workers) * workers)
    if extends_by_periods:
        span[:] = count // 2 // len(costs.step_pattern) * len(costs.step_pattern)
    period = (finished[count] - finished[count - span, rows]) / span
    period = np.maximum(period, np.maximum(reads.mean() * stretch / workers, step + costs.receive))
    return finished[count] + step + (batches - count) * period
