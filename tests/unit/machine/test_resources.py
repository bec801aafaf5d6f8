"""Limits from cgroups, SLURM and launchers."""

import os
from unittest import mock

import psutil
import pytest

from autotune.machine import limits
from autotune.machine.limits import read_limits
from autotune.platform import cgroups

GIB = 2**30


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sixteen cores, and whatever cgroup files a test writes."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    return write


V2 = {
    "proc/self/cgroup": "0::/job/task",
    "sys/fs/cgroup/job/cpu.max": "250000 100000",
    "sys/fs/cgroup/job/task/cpu.max": "max 100000",
    "sys/fs/cgroup/job/memory.max": str(2 * GIB),
    "sys/fs/cgroup/job/memory.current": str(GIB + GIB // 2),
    "sys/fs/cgroup/job/memory.stat": f"inactive_file {GIB // 2}",
    "sys/fs/cgroup/job/task/memory.max": "max",
}


V1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/job/task\n3:memory:/hidden",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/job/task/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu,cpuacct/job/task/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2 * GIB),
    "sys/fs/cgroup/memory/memory.usage_in_bytes": str(GIB),
}


@pytest.mark.parametrize("files", [V1, V2])
def test_nested_cgroups(host, files):
    host(files)
    found = read_limits()
    assert (found.cores, found.cores_source) == (2.5, "the cgroup CPU quota")
    assert (found.memory, found.memory_source) == (int(0.8 * GIB), "the cgroup memory limit")


@pytest.mark.parametrize(
    ("variables", "cores", "ranks"),
    [
        ({}, 16, 1),
        ({"LOCAL_WORLD_SIZE": "2"}, 8, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),1", "SLURM_CPUS_PER_TASK": "3"}, 3, 4),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_CPUS_PER_TASK": "8"}, 2, 4),
        (
            {"SLURM_STEP_TASKS_PER_NODE": "4,2", "SLURM_NODEID": "1", "SLURM_CPUS_ON_NODE": "6"},
            3,
            2,
        ),
    ],
)
def test_ranks_divide_the_node_once(host, monkeypatch, variables, cores, ranks):
    host({name: text for name, text in V2.items() if "cpu" not in name})
    monkeypatch.setattr(limits, "free_shared_memory", lambda: GIB)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = read_limits()
    assert (found.cores, found.ranks) == (cores, ranks)
    assert (found.memory, found.shared_memory) == (int(0.8 * GIB) // ranks, GIB // ranks)


@pytest.mark.parametrize("granted", [{"SLURM_CPUS_PER_TASK": "2"}, {"SLURM_CPUS_ON_NODE": "16"}])
def test_a_task_that_srun_has_bound_has_its_share_whatever_started_python(
    host, monkeypatch, granted
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    for name, value in {"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_LOCALID": "0", **granted}.items():
        monkeypatch.setenv(name, value)
    assert read_limits().cores == 2


def test_the_launcher_is_found_above_a_ranks_wrapper_script(host, monkeypatch):
    launcher = mock.Mock(environ=dict, cpu_affinity=lambda: range(16))
    wrapper = mock.Mock(environ=lambda: {"LOCAL_RANK": "3"}, **{"parent.return_value": launcher})
    monkeypatch.setattr(psutil, "Process", lambda pid: wrapper)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {6, 7})
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert limits.usable_cores(8)[0] == 2
