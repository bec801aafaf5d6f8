"""Saved runs of made-up jobs, whose costs the test chooses."""

from dataclasses import replace

from autotune.model.statistics import pool
from autotune.schema.records import (
    Finding,
    Fingerprint,
    Footprint,
    Limits,
    Part,
    Run,
    Settings,
    Timing,
    Trial,
    Workload,
)
from autotune.schema.units import GIB, MIB

BATCH = 32


def made_up_run(
    cpu=0.0,
    blocked=0.0,
    step=0.01,
    step_cpu=0.0,
    *,
    workers=(0, 2),
    cores=2,
    readers=10**6,
    transform=0.0,
    batch_bytes=8 * MIB,
    error=0.01,
    codes=(),
    **fields,
):
    """Times are seconds for a batch, and `transform` is a part of `cpu`. The last of `workers` is
    recommended. Storage serves `readers` at once, and further ones queue."""

    def trial(count):
        settings = Settings(BATCH).change(num_workers=count)
        waited = blocked * max(1, count / readers)
        period = cpu + waited + step
        if count:
            period = max(step, (cpu + waited) / count, (cpu + step_cpu) / cores)
        timing = Timing(
            *(BATCH / period, error, BATCH, 40, period, period - step, step, step_cpu),
            reads=((cpu, waited),) * 40,
            active_workers=count,
        )
        footprint = Footprint(0, 20 * MIB, 2 * batch_bytes, batch_bytes, batch_bytes, tensors=2)
        return Trial(settings, "confirm", 1.0, "real", timing, footprint)

    trials = tuple(trial(count) for _ in range(3) for count in workers)
    run = Run(
        given=trials[0].settings,
        tuned=("num_workers", "prefetch_factor"),
        recommended=pool(trials[-1].settings, trials, 100 * MIB),
        yours=pool(trials[0].settings, trials, 20 * MIB),
        limits=Limits(cores, 16 * GIB, shared_memory=8 * GIB),
        workload=Workload(samples=BATCH * 10_000, batches=10_000, worker_bytes=10 * MIB),
        fingerprint=Fingerprint(cores, 20 * GIB, "none", 1, "fork", BATCH, "Made", 320_000, ()),
        seconds=10.0,
        step="child",
        trials=trials,
        breakdown=(
            Part("reading", "read", cpu + blocked - transform),
            Part("Resize", "transform", transform),
            Part("step", "step", step),
        ),
        findings=tuple(Finding(code, "") for code in codes),
    )
    return replace(run, **fields)


def with_timings(run, **fields):
    trials = (replace(t, timing=replace(t.timing, **fields)) for t in run.trials)
    return replace(run, trials=tuple(trials))
