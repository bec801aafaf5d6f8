"""From a meter's marks and the workers' reads to the time of a whole epoch. No clocks here."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median

from autotune.measure.meter import BatchTimes, Meter
from autotune.measure.read_log import Read
from autotune.model.statistics import UNKNOWN_ERROR, relative_error
from autotune.model.step_pattern import SlowCalls, pattern_of, slow_calls
from autotune.schema.records import Effort, Settings, Timing, Workload

MAX_READS = 256  # kept for the model
PIECED_ERROR = 0.08  # of one that is put together from its parts
WHOLE_EPOCH_ERROR = 0.05  # at most, of an epoch that was timed from start to end
WARM_UP_STEPS = 3
FEW_QUEUES = 3  # a window that is shorter may have been served from the queue
ONCE_AMONG = 64  # batches: a single slow call among more is taken to be paid once
PATIENCE = 3  # times an effort's longest, to learn whether a slow call of the step recurs


def steady_period(marks: Sequence[BatchTimes], cycle: int) -> tuple[float, float]:
    """Seconds a batch over whole worker cycles, and the relative standard error of that."""
    cycles = len(marks) // cycle
    if cycles == 0:
        return (marks[-1].done - marks[0].asked) / len(marks), UNKNOWN_ERROR
    blocks = min(cycles, 8)
    edges = [cycle * (cycles * block // blocks) for block in range(blocks + 1)]
    periods = [
        (marks[end - 1].done - marks[start].asked) / (end - start) for start, end in pairwise(edges)
    ]
    period = (marks[edges[-1] - 1].done - marks[0].asked) / edges[-1]
    return period, relative_error(periods)


def look_interval(batches: int) -> float:
    """Seconds between two calls of `is_long_enough`, which goes through all the batches."""
    return max(0.03, 5e-5 * batches)


def _slow_calls(window: Sequence[BatchTimes]) -> SlowCalls:
    return slow_calls([mark.step for mark in window], window[-1].done - window[0].asked)


def is_long_enough(window: Sequence[BatchTimes], cycle: int, effort: Effort) -> bool:
    """Whether this much of the steady state gives as good a figure as `effort` asks for."""
    seconds, count = window[-1].done - window[0].asked, len(window)
    if count < effort.min_batches or seconds < effort.min_seconds:
        return False
    slow = _slow_calls(window)
    if slow.is_unclear and seconds < PATIENCE * effort.max_seconds:
        return False
    if seconds >= effort.max_seconds and count >= effort.min_batches_if_uneven:
        return True
    if count < max(effort.min_cycles * cycle, effort.wanted_batches):
        return False
    return steady_period(window, slow.every or cycle)[1] <= effort.precision


@dataclass(frozen=True)
class Observation:
    settings: Settings
    workload: Workload
    passes: Sequence[Meter]  # all but the first ran to their end
    ramp: int  # batches of the first pass before its steady state
    reads: Sequence[Read]
    samples_per_batch: float
    stop_seconds: float = 0.0  # shutting the workers down
    crowding: float = 0.0  # the loop's wait for a core, for each second of its CPU time
    cores: float = math.inf  # that the loop and its workers can have


def estimate(seen: Observation) -> Timing:
    if not seen.settings.num_workers:  # workers would load on while the trial measures
        seen = replace(seen, passes=[meter.without_own_time() for meter in seen.passes])
    settings, first = seen.settings, seen.passes[0]
    workers, marks = settings.num_workers, first.marks
    reads = _in_delivery_order([read for read in seen.reads if read.end], settings)
    ended = {read.worker for read in seen.reads if not read.end}
    active = workers - len(ended - {read.worker for read in reads})
    usual_reads = _without_first(reads)

    ramp = min(seen.ramp, len(marks) // 2 if first.ended else len(marks) - 1)
    window = marks[ramp:]
    slow = _slow_calls(window)
    if slow.every:
        window = window[len(window) % slow.every :]
    elif len(slow.places) == 1 and len(window) > ONCE_AMONG and not first.ended:
        window = _with_usual_step(window, slow.places[0])
    period, error = steady_period(window, slow.every or max(1, active))
    step = fmean(mark.step for mark in window)
    if reads and len(window) < 2 * active and not first.ended:
        # Too few cycles to time whole. Single reads and steps still tell the pace.
        period = period if ramp and len(window) >= active else step
        if len(reads) > 2 and len(marks) > 2:
            spreads = [r.end - r.start for r in reads], [mark.step + 1e-9 for mark in marks[1:]]
            error = min(error, math.hypot(PIECED_ERROR, *map(relative_error, spreads)))
    if usual_reads and not first.ended:
        # However full the queue still is, batches cannot keep coming faster than they are made.
        period = max(period, fmean(read.end - read.start for read in usual_reads) / active)
        if len(window) < FEW_QUEUES * settings.queued:
            period = max(period, fmean(read.cpu for read in usual_reads) / seen.cores)

    if workers:
        costs = [(read.cpu, read.blocked) for read in usual_reads]
        read_seconds = median([r.end - r.start for r in usual_reads] or [period * active])
        receive = _receive_seconds(marks, reads, ramp)
    else:
        usual = marks[1:] or marks
        pace = 1 + seen.crowding
        over = [m.wait - pace * m.wait_cpu for m in usual]
        # Only some batches wait for a core, and the others make up for those.
        share = max(0.0, sum(over)) / (sum(max(0.0, one) for one in over) or 1)
        pairs = zip(usual, over, strict=True)
        costs = [(min(m.wait_cpu, m.wait), share * max(0.0, one)) for m, one in pairs]
        read_seconds, receive = median(mark.wait for mark in usual), 0.0

    timing = Timing(
        samples_per_second=seen.samples_per_batch / period,
        error=error,
        samples_per_batch=seen.samples_per_batch,
        batches=sum(len(meter.marks) for meter in seen.passes),
        period=period,
        wait=max(0.0, period - step),
        step=step,
        step_cpu=fmean(mark.step_cpu for mark in window),
        receive=receive,
        receive_cpu=fmean(mark.wait_cpu for mark in window) if workers else 0.0,
        send_cpu=median([read.cpu_before for read in usual_reads] or [0.0]),
        reads=tuple(costs[:: math.ceil(len(costs) / MAX_READS) or 1]),
        startup_seconds=max(0.0, marks[0].wait - read_seconds) + seen.stop_seconds,
        active_workers=active,
        step_pattern=pattern_of([mark.step for mark in window], slow.every),
    )
    return _over_an_epoch(timing, seen, ramp, read_seconds)


def _with_usual_step(window: Sequence[BatchTimes], place: int) -> list[BatchTimes]:
    """As if that one step, such as a compilation or a validation pass, had been like the others."""
    slow = window[place]
    extra = slow.step - median(mark.step for mark in window)
    usual = slow._replace(done=slow.done - extra, step_cpu=median(m.step_cpu for m in window))
    later = window[place + 1 :]
    moved = [
        m._replace(asked=m.asked - extra, got=m.got - extra, done=m.done - extra) for m in later
    ]
    return [*window[:place], usual, *moved]


def _over_an_epoch(timing: Timing, seen: Observation, ramp: int, read_seconds: float) -> Timing:
    settings, workload, (first, *later) = seen.settings, seen.workload, seen.passes
    workers, marks = settings.num_workers, first.marks
    batches = len(marks) if first.ended else workload.epoch_batches(settings.batch_size)
    if batches is None:
        return timing
    samples = workload.samples or batches * seen.samples_per_batch
    restarts = (workers > 0 and not settings.keeps_workers) or (workload.stream and not workers)
    # A step's first calls are slow once in a job, not once an epoch.
    slowest = timing.step * max(timing.step_pattern, default=1.0)
    warm_up = sum(max(0.0, mark.step - slowest) for mark in marks[: min(ramp, WARM_UP_STEPS)])

    whole = [meter.ended - meter.started for meter in later if meter.ended]
    if first.ended and not whole:
        once = warm_up + (0.0 if restarts else timing.startup_seconds)
        whole = [max(first.ended - first.started - once, len(marks) * timing.step)]
    if whole:
        seconds = fmean(whole)
        error = relative_error(whole) if len(whole) > 1 else min(timing.error, WHOLE_EPOCH_ERROR)
    else:
        seconds = batches * timing.period
        if workers:
            # The first batch's reading, or the last cycle's steps, overlap with nothing.
            seconds += min(read_seconds, timing.active_workers * (timing.step + timing.receive))
            since = 1 if restarts else max(1, timing.active_workers)
            if ramp > since and not timing.step_pattern:
                stalled = marks[ramp].asked - marks[since].asked - (ramp - since) * timing.period
                seconds += max(0.0, stalled - warm_up)
        error = timing.error * batches * timing.period
        seconds += timing.startup_seconds if restarts else 0.0
        error /= seconds
    return replace(
        timing, samples_per_second=samples / (seconds + workload.sampler_seconds), error=error
    )


def _in_delivery_order(reads: list[Read], settings: Settings) -> list[Read]:
    if not settings.in_order:
        return sorted(reads, key=lambda read: read.end)
    counts: Counter[int] = Counter()

    def turn(read: Read) -> tuple[int, int]:
        counts[read.worker] += 1
        return counts[read.worker], read.worker

    return sorted(reads, key=turn)


def _without_first(reads: list[Read]) -> list[Read]:
    """A worker's first read opens files and connections; it serves only if there is no other."""
    firsts = {read.worker: read for read in reversed(reads)}
    return [read for read in reads if read is not firsts[read.worker]] or reads


def _receive_seconds(marks: Sequence[BatchTimes], reads: Sequence[Read], ramp: int) -> float:
    """From a batch being both ready and wanted, to its arrival."""
    pairs = list(zip(marks, reads, strict=False))
    delays = [mark.got - max(mark.asked, read.end) for mark, read in pairs[ramp:] or pairs]
    return max(0.0, fmean(delays)) if delays else min(mark.wait for mark in marks)
