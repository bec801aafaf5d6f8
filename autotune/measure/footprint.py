"""From the sizes of a trial's batches to its figures for samples and memory."""

from statistics import fmean

from autotune.loaders.batches import BatchSize
from autotune.schema.records import Footprint, Settings, Workload


def samples_per_batch(settings: Settings, workload: Workload, sizes: list[BatchSize]) -> float:
    count = workload.epoch_batches(settings.batch_size)
    if workload.samples and count:
        return workload.samples / count
    return settings.batch_size or fmean(batch.samples for batch in sizes)


def footprint_of(
    sizes: list[BatchSize], settings: Settings, main: int, workers: int, shared: int
) -> Footprint:
    total = sum(size.bytes for size in sizes)
    return Footprint(
        host=main + workers + shared,
        per_worker=workers // max(1, settings.num_workers),
        main=main,
        batch=total // len(sizes),
        largest_batch=max(size.bytes for size in sizes),
        shared_fraction=sum(size.tensor_bytes for size in sizes) / max(1, total),
        tensors=max(size.tensors for size in sizes),
    )
