"""An accelerator that is not there: queued work, a memory cap, and faster pinned copies."""

import os
import time

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.loaders.batches import tensors_in
from autotune.machine import device as devices
from autotune.schema.records import Card


class FakeDevice(devices.Device):
    """Its tensors are meta tensors."""

    asynchronous = True
    why_no_pinning = None
    queue_seconds = 0.03  # the host blocks once it is this far ahead

    def __init__(self):
        self.capacity, self.reserved, self.peak = 2**30, 0, 0
        self.unpinned_copy_seconds = 0.0
        self.synchronizations = self.launches = 0
        self._free_at, self._pid = 0.0, os.getpid()

    def install(self, monkeypatch):
        def open_device(wanted):
            return devices.Device() if wanted == "cpu" else self

        monkeypatch.setattr(devices, "open_device", open_device)
        monkeypatch.setattr(devices, "device_in_use", lambda: self)
        begin, take = _BaseDataLoaderIter.__init__, _BaseDataLoaderIter.__next__

        # torch pins only for real hardware.
        def begin_pinning(iterator, loader):
            iterator.fake_pinning, loader.pin_memory = loader.pin_memory, False
            begin(iterator, loader)
            loader.pin_memory = iterator.fake_pinning

        def take_pinned(iterator):
            return self.pin(take(iterator)) if iterator.fake_pinning else take(iterator)

        monkeypatch.setattr(_BaseDataLoaderIter, "__init__", begin_pinning)
        monkeypatch.setattr(_BaseDataLoaderIter, "__next__", take_pinned)
        return self

    def use(self):
        if os.getpid() != self._pid:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def launch(self, seconds):
        self.use()
        self.launches += 1
        time.sleep(max(0.0, self._free_at - self.queue_seconds - time.perf_counter()))
        self._free_at = max(self._free_at, time.perf_counter()) + seconds

    def allocate(self, count):
        """Stays reserved, as in torch's cache."""
        if count > self.capacity:
            self.reserved = self.capacity
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.reserved = max(self.reserved, count)
        self.peak = max(self.peak, self.reserved)

    def synchronize(self):
        self.use()
        self.synchronizations += 1
        time.sleep(max(0.0, self._free_at - time.perf_counter()))

    def copy(self, tensor):
        self.use()
        if not getattr(tensor, "fake_pinned", False):
            time.sleep(self.unpinned_copy_seconds)
        return tensor.to("meta", non_blocking=True)

    def holds(self, tensor):
        return tensor.is_meta

    def pin(self, batch):
        self.use()
        for tensor in tensors_in(batch):
            tensor.fake_pinned = True
        return batch

    def release(self):
        self.reserved = self.peak = 0

    def peak_bytes(self):
        return self.peak

    def capacity_bytes(self):
        return self.capacity

    def card(self):
        return Card("Fake GPU", self.capacity, 0, 0.5)
