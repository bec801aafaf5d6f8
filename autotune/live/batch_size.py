"""The batch size of a loader that is already built, whichever way the script gave it."""

import copy

from torch.utils.data import BatchSampler, DataLoader

from autotune.loaders.rebuild import rebuild, settings_of
from autotune.schema.records import Settings


def batch_size_of(loader: DataLoader) -> int | None:
    """None where it cannot be changed. accelerate passes a loader's stock batch sampler on."""
    sampler = loader.batch_sampler
    return sampler.batch_size if type(sampler) is BatchSampler else loader.batch_size


def resized(loader: DataLoader, settings: Settings) -> DataLoader:
    """As `rebuild`, but `settings.batch_size` is what `batch_size_of` will give."""
    if loader.batch_size is not None or batch_size_of(loader) is None:
        return rebuild(loader, settings)
    twin = rebuild(loader, settings.change(batch_size=settings_of(loader).batch_size))
    if settings.batch_size != batch_size_of(loader):
        vars(twin)["batch_sampler"] = sampler = copy.copy(loader.batch_sampler)
        vars(sampler)["batch_size"] = settings.batch_size
    return twin
