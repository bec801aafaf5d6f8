"""Measurements that could lie."""

import functools
import os
import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from autotune.platform import allocator
from kit import FEW, Slow, codes, message, python, slow_loader, tune

pytestmark = pytest.mark.slow


class Cached(Slow):
    """Like a system's cache, it is outside any process. Each file has a byte for every read."""

    def __init__(self, length, folder):
        super().__init__(length)
        self.folder = str(folder)

    def __getitem__(self, index):
        with open(f"{self.folder}/{index}", "ab") as file:
            is_cached = file.tell() > 0
            file.write(b".")
        return (torch.full((4,), float(index)), index) if is_cached else super().__getitem__(index)


def test_trials_do_not_profit_from_each_others_reads(run_step, tmp_path):
    data = Cached(50_000, tmp_path)
    result = tune(DataLoader(data, 8, shuffle=True), run_step=run_step)
    assert "first read" in message(result, "cold-cache")
    reads = [file.stat().st_size for file in tmp_path.iterdir()]
    assert len(reads) > 200 and sum(count > 1 for count in reads) <= 12 + 16  # those of the checks


def test_a_small_dataset_is_timed_warm_throughout(tmp_path):
    result = tune(DataLoader(Cached(160, tmp_path), 8, shuffle=True))
    assert "cached ones" in message(result, "cold-cache")


@pytest.mark.measured
def test_worker_start_up_counts_in_a_short_epoch(run_step):
    loader = DataLoader(Slow(80), 8, num_workers=2, worker_init_fn=lambda _: time.sleep(1))
    result = tune(loader, run_step=run_step)
    assert result.config.num_workers == 0 and "too-many-workers" in codes(result)


@pytest.mark.measured
def test_workers_that_take_turns_to_start_are_not_given_up_after_too_many():
    loader = DataLoader(Slow(640), 8, worker_init_fn=lambda worker: time.sleep(0.3 * worker))
    result = tune(loader, space={"num_workers": [0, 2, 16], "prefetch_factor": 2})
    assert result.config.num_workers < 16 and 2 in {t.settings.num_workers for t in result.trials}


@pytest.mark.measured
def test_start_up_every_epoch_is_reported_with_the_knob_that_ends_it():
    loader = DataLoader(Slow(80, 0.01), 8, worker_init_fn=lambda _: time.sleep(1))
    result = tune(loader, space={**FEW, "num_workers": 2})
    assert "persistent_workers=True" in message(result, "worker-startup")
    assert "persistent_workers" in message(result, "closed-knob")


@pytest.mark.measured
def test_a_small_tensor_dataset_gets_no_workers(run_step):
    loader = DataLoader(TensorDataset(torch.rand(256, 8), torch.rand(256)), 32)
    result = tune(loader, lambda batch: None, space=None, run_step=run_step)
    assert result.config.num_workers == 0 and "Keep your settings" in str(result)


def test_threads_inside_a_read_are_reported():
    class Products(Slow):
        matrix = np.ones((400, 400))

        def __getitem__(self, index):
            return (self.matrix @ self.matrix).sum()

    with threadpoolctl.threadpool_limits(2):
        result = tune(DataLoader(Products(), 2), space={"num_workers": 0})
    assert "_NUM_THREADS=1" in message(result, "oversubscribed-threads")


glibc = pytest.mark.skipif(not allocator.may_return_memory(), reason="another allocator")


class Cubes(Slow):
    cube = torch.ones(128, 128, 128)

    def __getitem__(self, index):
        return self.cube


@glibc
def test_large_batches_get_allocator_settings_that_end_the_page_faults():
    torch.set_num_threads(1)  # beside other tests, two would wait for each other most of a batch
    result = tune(DataLoader(Cubes(), 2), space={"num_workers": 0})
    advised = dict(re.findall(r"(MALLOC_\w+)=(\d+)", message(result, "heap-trimming")))
    script = """
import resource, torch
from autotune.platform.allocator import may_return_memory
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(30):
        batch = torch.ones(2**22)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(min(faults() for _ in range(4)), may_return_memory())
"""
    faults, still_advised = python("-c", script, **advised).stdout.split()
    assert len(advised) == 2 and int(faults) < 100 and still_advised == "False"


@glibc
@pytest.mark.parametrize(
    ("loader", "step_time"),
    [(DataLoader(Cubes(), 2), 0.2), (DataLoader(Slow(seconds=0), 8), 0.0001)],
    ids=["slow step", "small batches"],
)
def test_the_allocator_is_not_mentioned_where_it_cannot_matter(loader, step_time):
    result = tune(loader, None, step_time=step_time, space={"num_workers": 0})
    assert "heap-trimming" not in codes(result)


def test_a_busy_machine_is_reported():
    spin = [sys.executable, "-c", "while True: pass"]
    burners = [subprocess.Popen(spin) for _ in range(1 + len(os.sched_getaffinity(0)) // 2)]
    try:
        result = tune(slow_loader(batch_size=16))
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    assert "busy-machine" in codes(result)


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_time_that_a_host_withholds_is_reported(monkeypatch, run_step, share):
    real = psutil.cpu_times

    def on_a_shared_host(percpu):
        return [core._replace(steal=share * time.perf_counter()) for core in real(percpu)]

    monkeypatch.setattr(psutil, "cpu_times", on_a_shared_host)
    result = tune(slow_loader(batch_size=64), space={"num_workers": 0}, run_step=run_step)
    said = re.findall(r"withheld up to (\d+)%", " ".join(f.message for f in result.findings))
    assert [int(percent) for percent in said] == ([pytest.approx(30, abs=10)] if share else [])


class Blur:
    def __call__(self, sample):
        time.sleep(0.02)
        return sample


class Pipeline:
    def __init__(self, *stages):
        self.stages = list(stages)

    def __call__(self, sample):
        for stage in self.stages:
            sample = stage(sample)
        return sample


def test_a_costly_transform_is_named_through_wrappers():
    class Transformed(Slow):
        def __getitem__(self, index):
            return self.transform(torch.ones(4))

    data = Transformed()
    data.transform = Pipeline(Blur(), torch.nn.Dropout())
    result = tune(DataLoader(ConcatDataset([Subset(data, range(1000))]), 2))
    assert "Blur" in message(result, "costly-transform") and "precompute" in str(result)
    assert isinstance(data.transform.stages[0], Blur)


def test_a_slow_collate_fn_is_named():
    def collate(samples):
        time.sleep(0.05)
        return len(samples)

    assert "slow-collate" in codes(tune(DataLoader(Slow(seconds=0), 8, collate_fn=collate)))


@pytest.mark.parametrize(("room", "workers"), [(None, 0), (2000, 0), (500, 2)])
def test_workers_are_not_added_where_they_would_lose_the_datasets_cache(room, workers, run_step):
    data = type("Caching", (Slow,), {"__getitem__": functools.lru_cache(room)(Slow.__getitem__)})()
    result = tune(DataLoader(data, 8), run_step=run_step)
    assert result.config.num_workers == workers
    assert ("none were added" in message(result, "dataset-cache")) == (workers == 0)


def test_a_cache_does_not_rule_out_workers_that_also_collate():
    data = type("Caching", (Slow,), {"__getitem__": functools.cache(Slow.__getitem__)})()
    loader = DataLoader(data, 8, collate_fn=lambda samples: time.sleep(0.1) or len(samples))
    assert tune(loader).config.num_workers == 2
