"""The search against a simulated 64-core host, with noise and contention that its model lacks.

python benchmarks/simulated.py [SEEDS]
"""

from __future__ import annotations

import math
import random
import statistics
import sys
from dataclasses import dataclass, replace

from autotune.schema.records import (
    Effort,
    Footprint,
    Limits,
    Settings,
    Stage,
    Timing,
    Trial,
    Workload,
)
from autotune.search.grid import Grid, lay_out
from autotune.search.policy import DEFAULT_POLICY
from autotune.search.search import Search
from search_spaces import SearchSpace

MIB = 2**20


@dataclass(frozen=True)
class Host:
    """Times are seconds for a batch of 64."""

    cpu: float
    blocked: float
    step: float
    cores: int = 64
    bandwidth_workers: float = math.inf  # beyond this many, workers slow each other's CPU work
    readers: float = math.inf  # beyond this many, storage slows down
    thrash: float = 1.0  # 1: it only saturates
    main_tax: float = 0.0  # each worker slows the training process by this share
    noise: float = 0.02

    def costs(self, settings: Settings) -> tuple[float, float, float]:
        workers, size = max(1, settings.num_workers), (settings.batch_size or 64) / 64
        cpu = self.cpu * size * (1 + (workers / self.bandwidth_workers) ** 2)
        blocked = self.blocked * size * max(1.0, workers / self.readers) ** self.thrash
        return cpu, blocked, self.step * (0.3 + 0.7 * size) * (1 + self.main_tax * workers)

    def speed(self, settings: Settings) -> float:
        cpu, blocked, step = self.costs(settings)
        if not settings.num_workers:
            return (settings.batch_size or 64) / (cpu + blocked + step)
        supply = max((cpu + blocked) / settings.num_workers, cpu / (self.cores - 1))
        supply *= 1.08 if settings.prefetch_factor == 1 else 1.0
        return (settings.batch_size or 64) / (supply**12 + (step + 3e-4) ** 12) ** (1 / 12)


HOSTS = {
    "step-bound": Host(cpu=0.30, blocked=0.02, step=0.05),
    "core-bound": Host(cpu=0.60, blocked=0.0, step=0.004),
    "latency": Host(cpu=0.01, blocked=0.50, step=0.006),
    "memory-bandwidth": Host(cpu=0.30, blocked=0.0, step=0.005, bandwidth_workers=24),
    "saturating-storage": Host(cpu=0.02, blocked=0.20, step=0.003, readers=20),
    "shared-lock": Host(cpu=0.001, blocked=0.04, step=0.002, readers=3.5),
    "thrashing-storage": Host(cpu=0.01, blocked=0.20, step=0.003, readers=11, thrash=2.5),
    "busy-main-process": Host(cpu=0.25, blocked=0.0, step=0.008, main_tax=0.02),
}


class SimulatedRunner:
    def __init__(self, host: Host, seed: int, budget: float = 120) -> None:
        self.host, self._random, self._left = host, random.Random(seed), budget
        self.workload = Workload(samples=1_280_000, batches=20_000, worker_bytes=30 * MIB)
        self.history: list[Trial] = []

    def remaining(self) -> float:
        return self._left

    def permits(self, settings: Settings) -> bool:
        return True

    def check_data(self, workers: int) -> list[Trial]:
        return []

    def warm_cache_if_due(self, settings: Settings) -> bool:
        return False

    def run(self, settings: Settings, effort: Effort, stage: Stage) -> Trial:
        cpu, blocked, step = self.host.costs(settings)
        size, workers, gauss = settings.batch_size or 64, settings.num_workers, self._random.gauss
        speed = self.host.speed(settings) * math.exp(gauss(0, self.host.noise))
        period = size / speed
        timing = Timing(
            speed,
            error=self.host.noise,
            samples_per_batch=size,
            batches=settings.queued + round(effort.min_seconds / period) + 3,
            period=period,
            wait=max(0.0, period - step),
            step=step * gauss(1, 0.01),
            receive=3e-4 if workers else 0.0,
            receive_cpu=3e-4 if workers else 0.0,
            reads=tuple((cpu * gauss(1, 0.05), blocked * gauss(1, 0.05)) for _ in range(40)),
            startup_seconds=0.01 * workers,
            active_workers=workers,
        )
        batch = size * MIB // 8
        host = workers * 40 * MIB + (settings.queued + 2) * batch
        footprint = Footprint(host, 40 * MIB, 2 * batch, batch, batch, tensors=2)
        seconds = timing.batches * period + timing.startup_seconds
        self._left -= seconds
        self.history.append(Trial(settings, stage, seconds, "real", timing, footprint))
        return self.history[-1]


def search_on(runner, space=None, memory: int = 2**38, sampler=None) -> tuple[Search, Grid]:
    limits = Limits(cores=runner.host.cores, memory=memory)
    searched = SearchSpace.of({"pin_memory": "keep", **(space or {})})
    grid = lay_out(searched, Settings(batch_size=64), {}, runner.workload, limits)
    search = Search(runner, grid, limits, DEFAULT_POLICY, sampler)
    search.run()
    return search, grid


def score(host: Host, seed: int) -> tuple[float, int, int]:
    """The pick's epoch time over the best of all worker counts, its trials, and its workers."""
    runner = SimulatedRunner(host, seed)
    pick = search_on(runner)[0].ranking.standings()[0].settings
    every = (replace(pick, num_workers=count, prefetch_factor=2) for count in range(1, 129))
    return max(map(host.speed, every)) / host.speed(pick), len(runner.history), pick.num_workers


def main() -> None:
    seeds = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    print(f"{'host':20} {'median':>6} {'worst':>6} {'most trials':>11} {'workers':>9}")
    for name, host in HOSTS.items():
        scores, trials, workers = zip(*(score(host, seed) for seed in range(seeds)), strict=True)
        middle, counts = statistics.median(scores), f"{min(workers)}-{max(workers)}"
        print(f"{name:20} {middle:6.3f} {max(scores):6.3f} {max(trials):11} {counts:>9}")


if __name__ == "__main__":
    main()
