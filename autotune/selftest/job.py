"""A small training job, and a stopwatch that shares no code with the tuner."""

import time
from collections.abc import Callable, Iterable
from statistics import median

import torch
from torch import nn
from torch.utils.data import Dataset

Batch = list[torch.Tensor]
Step = Callable[[Batch], object]
FEATURES, CLASSES = 256, 10
ROUNDS = 3


class Samples(Dataset):
    """Each takes `seconds` to read, as from remote storage."""

    def __init__(self, length: int, seconds: float, features: int = FEATURES) -> None:
        self._length, self._seconds = length, seconds
        self._row = torch.rand(features, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self._seconds)
        return self._row.roll(index), index


class Training:
    """Two of them start alike."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        hidden = nn.Linear(FEATURES, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2)
        self.model = nn.Sequential(*hidden, nn.Linear(32, CLASSES)).to(device)
        self.optimizer, self.device = torch.optim.Adam(self.model.parameters()), device

    def step(self, batch: Batch) -> torch.Tensor:
        inputs, indices = (tensor.to(self.device, non_blocking=True) for tensor in batch)
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(inputs[:, :FEATURES]), indices % CLASSES)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Until the device has finished it too."""

    def wait() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def epoch_seconds(loaders: list[Iterable[Batch]], step: Step, device: torch.device) -> list[float]:
    """The median of each, from rounds in which they take turns."""

    def epoch(loader: Iterable[Batch]) -> float:
        return seconds_of(lambda: [None for _ in map(step, loader)], device)

    rounds = [list(map(epoch, loaders)) for _ in range(ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


def queued_work(seconds: float, device: torch.device) -> Callable[[], None]:
    """A few matrix products that keep the device busy for about that long."""
    size = 64
    while True:
        matrix = torch.full((size, size), 1 / size, device=device)
        each = min(seconds_of(lambda: matrix @ matrix, device) for _ in range(3))  # noqa: B023
        if each > seconds / 8 or size >= 8192:
            break
        size *= 2

    def work() -> None:
        for _ in range(max(1, round(seconds / each))):
            matrix @ matrix

    return work
