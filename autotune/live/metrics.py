"""`metrics`: how an adaptive loader is doing, as numbers for a logger."""

from autotune.errors import TuneError
from autotune.live.tuner import LiveTuner
from autotune.loaders.rebuild import holds_dataloader, inner_loader


def metrics(loader: object) -> dict[str, float]:
    """A flat dict of plain numbers, for `wandb.log`, TensorBoard or Lightning's `self.log_dict`.

    The waiting and the speed cover the loop since an earlier call, and at least a second of it.
    They are left out until a batch has been timed.

    Args:
        loader: What `autotune.adaptive` returned, or a framework's wrapper around it.
    """
    if (tuner := tuner_of(loader)) is None:
        raise TuneError(
            f"This {type(loader).__name__} is not adaptive, so nothing measures it. Pass the loader"
            " that autotune.adaptive(loader) returns."
        )
    settings = tuner.passes.in_use or inner_loader(loader)
    values: dict[str, float] = {
        "loader/workers": settings.num_workers,
        "loader/prefetch_factor": settings.prefetch_factor or 0,
        "loader/memory_bytes": tuner.reserved,
        "loader/settled": int(tuner.settled),
    }
    if (hits := tuner.shortcuts.hit_share) is not None:
        values["loader/cache_hits"] = hits
    recent = tuner.time.recent()
    if recent.batches and recent.seconds:
        values["loader/waiting"] = recent.waited / recent.seconds
        if samples := _samples_per_batch(tuner):
            values["loader/samples_per_second"] = samples * recent.batches / recent.seconds
    return values


def tuner_of(loader: object) -> LiveTuner | None:
    """None for anything that is not an adaptive loader."""
    if not holds_dataloader(loader):
        return None
    return getattr(type(inner_loader(loader)), "_autotune_tuner", None)


def _samples_per_batch(tuner: LiveTuner) -> float | None:
    if tuner.workload.samples and tuner.workload.batches:
        return tuner.workload.samples / tuner.workload.batches
    timed = (trial.timing.samples_per_batch for trial in tuner.trials[::-1] if trial.timing)
    return next(timed, tuner.given.batch_size)
