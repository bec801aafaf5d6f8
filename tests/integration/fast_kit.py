"""Datasets and helpers for the tests of the shortcuts."""

import copy
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from autotune import LoaderConfig

ALL = {"sample_cache": True, "read_threads": 4, "batched_reads": True}
# A process's first read may set a library up, with reads of files that keep it from being cached.
HALF = pytest.approx(0.5, abs=0.05)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


def decode(index):
    time.sleep(0.001)
    return torch.arange(8.0) + index


def noise(sample):
    return sample.add_(torch.rand(()))


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, sample):
        return sample * self.factor


class Data(Dataset):
    def __init__(self, *transforms, read=decode, length=48):
        self.read, self.transform = read, Compose(*transforms)
        self.labels = list(range(length))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.read(index)), self.labels[index]


def fast(loader, **knobs):
    return LoaderConfig(**(knobs or {"sample_cache": True})).apply(loader)


def reads_of(loader):
    return type(loader)._autotune_reads


def epochs(loader, between=None, during=None, count=3):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    seen = []
    for epoch in range(count):
        if between:
            between(epoch, loader.dataset)
        for number, batch in enumerate(loader):
            seen.append(copy.deepcopy(batch))
            if isinstance(batch, list) and torch.is_tensor(batch[0]):
                batch[0].zero_()  # steps write in place
            if during:
                during(epoch, number, loader.dataset)
    return seen, torch.rand(()), random.random(), np.random.rand()


def as_stock(make, between=None, during=None, knobs=None, count=3, **options):
    """Asserts that the batches are a stock loader's, and returns the shortcuts' keeper."""
    options = {"batch_size": 8, "shuffle": True, **options}
    ours = fast(DataLoader(make(), **options), **knobs or {})
    found = epochs(ours, between, during, count)
    expected = epochs(DataLoader(make(), **options), between, during, count)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return reads_of(ours)
