"""Cores, memory, shared memory and open files, as the job really has them."""

import os
import resource
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from autotune.machine import limits
from autotune.process.memory import private_bytes
from kit import FailsInWorkers, Slow, codes, message, slow_loader, tune

pytestmark = pytest.mark.slow


@pytest.mark.skipif(os.cpu_count() == 1, reason="needs a core to give up")
def test_affinity_is_named():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        result = tune(slow_loader())
    finally:
        os.sched_setaffinity(0, cores)
    assert "1 core, set by CPU affinity" in message(result, "limited-cores")


class Large(Slow):
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.zeros(2**21)


def test_a_small_dev_shm(run_step, monkeypatch):
    monkeypatch.setattr(limits, "free_shared_memory", lambda: 64_000_000)
    result = tune(DataLoader(Large(), 4, num_workers=2), space=None, run_step=run_step)
    assert {trial.settings.num_workers for trial in result.trials} == {0}
    assert "--shm-size" in message(result, "shared-memory")


def test_a_full_queue_is_held_to_the_memory_limit(run_step):
    """The user's own settings are named however fast they might be, which timings would decide."""
    loader = DataLoader(Large(), 2, num_workers=8)
    space = {"num_workers": [0, 1, 8], "prefetch_factor": 2}
    result = tune(loader, space=space, memory_limit="220MiB", run_step=run_step)
    assert result.host_memory_bytes <= 220 * 2**20
    assert "Your settings (8 workers" in message(result, "memory-limit")
    assert max(trial.settings.num_workers for trial in result.trials) <= 1


def test_the_watchdog_ends_a_trial_that_outgrows_the_limit():
    def hog():
        held = torch.ones(2**25)
        time.sleep(100)
        return held

    loader = DataLoader(FailsInWorkers(hog, workers_from=3), 8)
    result = tune(loader, space={"num_workers": [0, 3]}, memory_limit="200MiB")
    assert result.config.num_workers == 0 and "over the limit" in message(result, "memory-limit")


def test_few_open_files(run_step):
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    loader = slow_loader(collate_fn=lambda samples: [torch.ones(2) for _ in range(150)])
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, allowed[1]))
    try:
        result = tune(loader, run_step=run_step)
        assert len(next(iter(result.loader))) == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, allowed)
    assert "ulimit -n" in message(result, "open-files")


class Strings(Slow):
    def __init__(self):
        super().__init__(2_000_000, 0.0005)
        self.names = [f"images/train/{i:040}.jpg" for i in range(self.length)]

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return len(self.names[index])


def test_copy_on_write_is_forecast_for_a_whole_epoch(run_step):
    loader = DataLoader(Strings(), 32, shuffle=True)
    space = {"num_workers": [1, 4], "prefetch_factor": 2}
    result = tune(loader, space=space, memory_limit="400MiB", run_step=run_step)
    assert result.config.num_workers == 1 and "memory-growth" in codes(result)

    loader.dataset.seconds = 0
    whole = DataLoader(range(1), None, collate_fn=lambda _: read_all(loader.dataset), num_workers=1)
    assert result.host_memory_bytes == pytest.approx(next(iter(whole)), rel=0.25)


def read_all(data):
    assert sum(map(len, data.names))
    return private_bytes(psutil.Process())


def test_out_of_memory_leaves_headroom_and_frees_the_failed_step(run_step):
    held = weakref.WeakSet()

    def step(batch):
        activations = torch.ones(1)
        held.add(activations)
        if len(batch[1]) > 64:
            raise torch.OutOfMemoryError("CUDA out of memory")
        time.sleep(0.02)

    loader = DataLoader(Slow(50_000, 0), 8)
    result = tune(loader, step, space={"batch_size": "auto", "num_workers": 0}, run_step=run_step)
    assert result.config.batch_size == 32 and not held
    assert {"out-of-memory", "learning-rate", "small-batch"} <= codes(result)


def test_a_few_long_sequences_are_left_room_for(run_step):
    class Sequences(Slow):
        def __getitem__(self, index):
            return torch.ones(500 if index % 150 == 149 else 10)

    def pad(samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)

    def step(batch):
        if batch.numel() > 40 * 500:
            raise torch.OutOfMemoryError("CUDA out of memory")
        time.sleep(0.01)

    loader = DataLoader(Sequences(50_000), 8, collate_fn=pad)
    result = tune(loader, step, space={"batch_size": "auto", "num_workers": 0}, run_step=run_step)
    assert result.config.batch_size <= 32
    assert "does not fit" in message(result, "uneven-batches")
