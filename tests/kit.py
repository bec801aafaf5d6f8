"""Datasets, steps and helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import autotune
from autotune.machine.clock import Clock
from autotune.schema.records import Effort
from autotune.search.policy import SearchPolicy

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
FEW = {"num_workers": [0, 2], "prefetch_factor": 2}
# Tests check behaviour, so they need less precision than users do.
QUICK = SearchPolicy(
    quick=Effort(0.08, 0.2, 0.1), careful=Effort(0.12, 0.25, 0.1), min_rounds=2, student_t=(1.0,)
)
QUICK_LIVE = SearchPolicy(
    live=Effort(0.02, 0.05, 1.0, min_cycles=1),
    live_baseline=Effort(0.02, 0.05, 1.0, min_batches=4),
    head_start=0,  # so that the batch at which workers come does not depend on the machine's load
    lost_to_stream_checks=float("inf"),  # nor whether a stream is checked again
)


class FakeTime:
    """Passes only when something sleeps."""

    def __init__(self):
        self.seconds = 1.0
        self.clock = Clock(lambda: self.seconds, lambda: 0.0, self.sleep)

    def sleep(self, seconds):
        self.seconds += seconds


class Slow(Dataset):
    """Waits for each sample, so that workers help even on a busy machine."""

    def __init__(self, length=2000, seconds=0.005):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((4,), float(index)), index


class FailsInWorkers(Slow):
    def __init__(self, action, workers_from=1, **options):
        super().__init__(**options)
        self.action, self.workers_from = action, workers_from

    def __getitem__(self, index):
        if (info := get_worker_info()) and info.num_workers >= self.workers_from:
            self.action()
        return super().__getitem__(index)


class Stream(IterableDataset):
    """With no `shards`, it ignores its workers."""

    def __init__(self, length=120, shards=None):
        self.data, self.shards = Slow(length, 0.003), shards

    def __iter__(self):
        info = get_worker_info()
        for index in range(len(self.data)):
            if not (info and self.shards) or index % self.shards % info.num_workers == info.id:
                yield self.data[index]


def slow_loader(**options):
    return DataLoader(Slow(), **{"batch_size": 8, "shuffle": True, **options})


def wait(batch):
    time.sleep(0.002)


class Training:
    def __init__(self, device="cpu"):
        torch.manual_seed(1)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3)
        self.device = device

    def step(self, batch):
        self.model.train()
        self.optimizer.zero_grad()
        loss = self.model(batch[0].to(self.device, non_blocking=True)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss.detach()


def tune(source, step=wait, **options):
    return autotune.tune(
        source, step, **{"space": FEW, "progress": False, "_policy": QUICK, **options}
    )


def adaptive(loader, **options):
    return autotune.adaptive(loader, **{"_policy": QUICK_LIVE, **options})


class Rows(Dataset):
    def __init__(self, length, read=None):
        self.length, self.read = length, read or slow

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def slow(value, seconds=0.003):
    time.sleep(seconds)
    return value


def codes(result):
    return {finding.code for finding in result.findings}


def message(result, code):
    assert code in codes(result), str(result)
    return "\n".join(finding.message for finding in result.findings if finding.code == code)


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def environment(**variables):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests", ROOT / "tests" / "quiet"))),
        "GLOO_SOCKET_IFNAME": "lo",
        **variables,
    }


def python(*arguments, cwd=None, code=0, stdin=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), input=stdin, capture_output=True, text=True
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def cli(*arguments, **options):
    return python("-m", "autotune", *arguments, **options)


def torchrun(ranks=2):
    """Arguments for Python."""
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address]


def free_port():
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
