"""A training process that maps large files, or is slow to fork."""

import mmap
import os
import time
from contextlib import closing

import numpy as np
import psutil

from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.limits import free_memory, read_limits
from autotune.process import memory
from autotune.process.supervisor import Supervisor
from kit import FakeTime

MIB = 2**20


def test_a_mapped_file_is_not_used_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4096")
    process = psutil.Process()
    free, private = free_memory(), memory.private_bytes(process)
    with (tmp_path / "data").open("w+b") as file:
        file.truncate(600 * MIB)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        mapped[:: mmap.PAGESIZE] = 1
        assert free[1] == "the SLURM allocation" and free_memory()[0] > free[0] - 100 * MIB
        assert memory.private_bytes(process) < private + 300 * MIB
    del mapped
    (tmp_path / "data").unlink()


def test_slow_forks_are_not_a_hang(monkeypatch):
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: time.sleep(0.4) or fork())

    def start_workers(messages):
        for _ in range(6):
            if not os.fork():
                time.sleep(60)
        return "started"

    with closing(Supervisor(read_limits(), SYSTEM_CLOCK.now() + 100, SYSTEM_CLOCK)) as supervisor:
        assert supervisor.run(start_workers, patience=0.2) == "started"
        assert supervisor.run(lambda messages: time.sleep(60), patience=0.2).state == "timeout"


def test_a_few_workers_stand_for_all_where_counting_is_slow(monkeypatch):
    clock = FakeTime()
    monkeypatch.setattr(memory, "private_bytes", lambda process: clock.sleep(2.4) or 10)
    assert memory.total_private_bytes(range(16), clock=clock.clock) == 160
    assert clock.seconds < 4
