"""What bounds the job, and what its limits kept from being tried."""

from statistics import fmean

from autotune.model.predictor import Predictor
from autotune.schema.records import Bound, OverLimit, PooledResult, Settings, Verdict
from autotune.schema.units import MIB
from autotune.search.decision import Ranking

NEAR_CEILING = 0.85
MOSTLY, MAINLY = 0.7, 0.6
NOTABLE_GAIN = 0.05


def judge(
    ranking: Ranking,
    recommended: PooledResult,
    yours: PooledResult | None,
    extra_threads: float = 0.0,
) -> Verdict:
    """`extra_threads` are the cores that a read keeps busy on other threads."""
    predictor = ranking.predictor
    size = recommended.settings.batch_size
    paces = [
        fmean(t.step_pace / t.samples_per_batch for t in timings)
        for settings, timings in predictor.timings.items()
        if settings.batch_size == size
    ]
    has_step = any(trial.step != "none" for trial in predictor.trials)
    ceiling = max(1 / min(paces), recommended.samples_per_second) if has_step else None
    bound = _bound(predictor, recommended, is_best=True)
    if bound != "step" and any(
        b.gain > NOTABLE_GAIN for b in over_limits(ranking, recommended.settings)
    ):
        bound = "memory"
    alike = yours and yours.settings.queued == recommended.settings.queued
    before = yours and (bound if alike else _bound(predictor, yours, is_best=False))
    if extra_threads > MOSTLY:  # those are what it waits for
        bound = "cores" if bound == "storage" else bound
        before = "cores" if before == "storage" else before
    return Verdict(bound, before or None, ceiling)


def _bound(predictor: Predictor, result: PooledResult, is_best: bool) -> Bound:
    settings, cores = result.settings, predictor.limits.cores
    timings = predictor.timings[settings]
    costs = predictor.costs(settings)
    period = timings[-1].samples_per_batch / result.samples_per_second
    step = fmean(t.step_pace for t in timings)
    step_cpu = fmean(t.step_cpu for t in timings)
    reads = [read for timing in timings for read in timing.reads] or costs.reads
    cpu, blocked = (fmean(column) for column in zip(*reads, strict=True))
    moving = costs.send_cpu + costs.receive_cpu
    bulky = max(t.footprint.batch for t in predictor.trials if t.settings == settings) > MIB

    is_idle = step < MOSTLY * period and step_cpu < step / 2  # the step leaves the cores free
    if not settings.num_workers:
        if step >= NEAR_CEILING * period:
            return "step"
        if blocked > cpu:
            return "storage"
        if is_best and cores > 1 and any(s.num_workers for s in predictor.timings):
            # Workers were tried and did not pay: the cores are taken, or moving batches costs more.
            in_worker = fmean(read[0] for read in costs.reads) + moving
            if in_worker > 1.5 * cpu:
                if bulky or step < cpu or is_idle:
                    return "transfer"
                return "step" if step >= MAINLY * period else "cores"
        return "cores"

    busy = (cpu + moving + step_cpu) / period / cores
    if busy > MOSTLY and step_cpu > step / 2 and cpu > step_cpu / 3:
        return "cores"  # the step and the workers take them from each other
    # On full cores, the wait to receive a batch is a wait for a core.
    are_full = busy + fmean(t.other_cores for t in timings) / cores > MOSTLY
    receive = fmean(t.receive_cpu if are_full else t.receive for t in timings)
    all_reading = cpu + blocked + moving > MOSTLY * period * settings.num_workers
    out_of_shards = settings.num_workers == predictor.workload.shards and all_reading
    if step >= NEAR_CEILING * period:
        return "step"
    if busy > NEAR_CEILING and cpu > moving:
        return "cores"
    if step + receive >= NEAR_CEILING * period and not out_of_shards:  # the workers keep up
        return "step" if step > receive and not is_idle else "transfer"
    if moving > cpu + blocked:
        return "transfer"
    return "cores" if cpu > blocked or busy > NEAR_CEILING else "storage"


def over_limits(ranking: Ranking, chosen: Settings) -> list[OverLimit]:
    """For each limit, the first of these that it rules out: the user's own settings, the fastest
    by the model, and a customary choice."""
    predictor = ranking.predictor
    forecast, kin = predictor.forecast, _same_step(predictor, chosen)
    speeds = predictor.speeds([*kin, chosen, predictor.given])
    customary = [s for s in kin if s.num_workers == 2 and s.prefetch_factor == 2]
    needs = {
        "memory": forecast.host_bytes,
        "shared-memory": forecast.shared_bytes,
        "open-files": forecast.open_files,
    }
    found: dict[str, OverLimit] = {}
    for settings in (predictor.given, ranking.best_of({s: speeds[s] for s in kin}), *customary):
        if (limit := forecast.exceeded(settings)) and limit not in found:
            gain = speeds[settings] / speeds[chosen] - 1
            found[limit] = OverLimit(settings, limit, needs[limit](settings), gain)
    return list(found.values())


def _same_step(predictor: Predictor, chosen: Settings) -> list[Settings]:
    def kind(settings: Settings) -> object:
        return settings.step_knobs, settings.in_order, settings.read_knobs

    return [s for s in predictor.candidates if kind(s) == kind(chosen)] or [chosen]


def curve(predictor: Predictor, chosen: Settings) -> tuple[tuple[int, float], ...]:
    """The model's samples a second at each worker count, up to a little past those tried."""
    most = max(4, round(1.25 * max(settings.num_workers for settings in predictor.timings)))
    most = min(most, predictor.workload.shards or most)
    counts = sorted({*range(0, most, 1 + most // 48), most})
    speeds = predictor.modelled([chosen.change(num_workers=count) for count in counts])
    return tuple(zip(counts, speeds, strict=True))
