"""Seeded tunings with a random fault each: all must end cleanly, and within the budget.

python benchmarks/faults.py [FIRST_SEED LAST_SEED]
"""

from __future__ import annotations

import ctypes
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from autotune import TuneError, tune

BUDGET = 4.0
FAULTS = ("raise", "segfault", "exit", "kill", "hang", "deaf", "hog", "orphan", "stop")


@dataclass
class Fault:
    kind: str
    place: str  # "read", "collate", "init" or "step"
    workers_from: int  # strikes at this worker count and above
    after: int  # calls in one process
    calls: int = 0

    def strike(self, place: str) -> None:
        info = get_worker_info()
        self.calls += place == self.place
        enough = place == "step" or (info.num_workers if info else 0) >= self.workers_from
        if place != self.place or not enough or self.calls <= self.after:
            return
        if self.kind == "raise":
            raise ValueError("injected")
        if self.kind == "segfault":
            ctypes.string_at(0)
        if self.kind == "exit":
            os._exit(3)
        if self.kind in ("kill", "stop"):
            os.kill(os.getpid(), signal.SIGKILL if self.kind == "kill" else signal.SIGSTOP)
        if self.kind == "deaf" and info:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.kind == "orphan" and os.fork():
            os._exit(0)
        held = []
        while self.kind == "hog" and len(held) < 60:
            held.append(torch.ones(2**22))
            time.sleep(0.01)
        time.sleep(1000)


class Faulty(Dataset):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault

    def __len__(self) -> int:
        return 5000

    def __getitem__(self, index: int) -> torch.Tensor:
        self.fault.strike("read")
        time.sleep(0.002)
        return torch.full((64,), index)


class FaultyStream(IterableDataset):
    def __init__(self, fault: Fault) -> None:
        self.data = Faulty(fault)

    def __iter__(self) -> Iterator[torch.Tensor]:
        info = get_worker_info()
        first, stride = (info.id, info.num_workers) if info else (0, 1)
        return map(self.data.__getitem__, range(first, len(self.data), stride))


def processes_marked(mark: str) -> list[psutil.Process]:
    """Those that started in a folder of this name: forks and new programs alike."""
    marked = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            named = mark in process.cwd() or mark in " ".join(process.cmdline())
            if named and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                marked.append(process)
    return marked


@contextmanager
def leaving_nothing() -> Iterator[Path]:
    """Runs in a new folder, which is also the temporary one. Asserts that nothing is left."""
    home, temporary, shared = os.getcwd(), tempfile.tempdir, set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory(prefix="left-") as folder:
        os.chdir(folder)
        tempfile.tempdir = folder
        try:
            yield Path(folder)
        finally:
            os.chdir(home)
            tempfile.tempdir = temporary
        deadline, files = time.monotonic() + 30, set(os.listdir("/dev/shm")) - shared
        while True:
            files &= set(os.listdir("/dev/shm"))  # other programs' files go by themselves
            scratch = [name for name in os.listdir(folder) if name.startswith(("at-", "autotune-"))]
            left = [*processes_marked(folder), *files, *scratch]
            if not left or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        assert not left, f"left behind: {left}"


def run(seed: int) -> tuple[str, float]:
    """The outcome, and the seconds that tuning took."""
    draw = random.Random(seed)
    run_step = draw.choice(["child", "here"])
    place = draw.choice(["read", "read", "read", "collate", "init", "step"])
    # Nothing can contain a step that kills the caller.
    kind = "raise" if (place, run_step) == ("step", "here") else draw.choice(FAULTS)
    fault = Fault(
        kind, place, draw.choice([0, 1, 2, 4]), 0 if place == "init" else draw.choice([0, 5, 60])
    )

    def collate(samples: Any) -> torch.Tensor:
        fault.strike("collate")
        return torch.stack(samples)

    def step(batch: Any) -> None:
        fault.strike("step")
        time.sleep(0.004)

    data = draw.choice([Faulty, Faulty, FaultyStream])(fault)
    loader = DataLoader(data, 8, collate_fn=collate, worker_init_fn=lambda _: fault.strike("init"))
    options: Any = {"run_step": run_step, "time_budget": BUDGET, "memory_limit": "600MiB"}
    with leaving_nothing():
        start = time.perf_counter()
        try:
            result = tune(loader, step, progress=False, **options)
        except TuneError:
            return "TuneError", time.perf_counter() - start
        seconds = time.perf_counter() - start
        own = [t for t in result.trials if t.settings.num_workers == result.config.num_workers]
        assert result.samples_per_second > 0 and any(trial.state == "ok" for trial in own)
        assert all(trial.state in ("ok", "out-of-time", "step-error") for trial in own) or (
            kind == "hog"
        ), own
        DataLoader(data, **result.config.kwargs())
        return "result", seconds


def main() -> None:
    first, last = map(int, sys.argv[1:]) if len(sys.argv) > 1 else (0, 199)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    outcomes: Counter[str] = Counter()
    longest = 0.0
    for seed in range(first, last + 1):
        try:
            outcome, seconds = run(seed)
        except Exception as error:
            outcome, seconds = "FAILED", 0.0
            print(f"seed {seed}: {error!r}", flush=True)
        if seconds > BUDGET:
            outcome = "LATE"
            print(f"seed {seed}: {seconds:.2f} s", flush=True)
        outcomes[outcome] += 1
        longest = max(longest, seconds)
    print(f"{dict(outcomes)}; the longest took {longest:.2f} s of a budget of {BUDGET} s")
    sys.exit(bool(outcomes["FAILED"] or outcomes["LATE"]))


if __name__ == "__main__":
    main()
