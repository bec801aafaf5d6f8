"""The cores, memory, shared memory and open files that one process of this job may use."""

import logging
import os
import shutil

import psutil

from autotune.machine.ranks import launcher, number_in_environment, ranks_on_node, srun_tasks
from autotune.platform import cgroups, system
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.schema.records import WHOLE_MACHINE, Limits
from autotune.schema.units import MIB

log = logging.getLogger(__name__)

HEADROOM = 0.2  # of free memory, left for the rest of the job


def read_limits(memory_limit: int | None = None, ranks: int | None = None) -> Limits:
    ranks = ranks or ranks_on_node()
    cores, cores_source = usable_cores(ranks)
    free, memory_source = free_memory()
    memory = int(free * (1 - HEADROOM)) // ranks
    if memory_limit is not None and memory_limit <= free // ranks:
        memory, memory_source = memory_limit, "memory_limit"
    shared = free_shared_memory()
    limits = Limits(
        cores=cores,
        cores_source=cores_source,
        memory=memory,
        memory_source=memory_source,
        shared_memory=None if shared is None else shared // ranks,
        open_files=system.unused_descriptors(),
        ranks=ranks,
    )
    log.debug("%s", limits)
    return limits


def usable_cores(ranks: int) -> tuple[float, str]:
    """One rank's share. A limit that is already per rank is not divided again."""
    machine = os.cpu_count() or 1
    shares = {WHOLE_MACHINE: machine / ranks}
    if own := len(system.allowed_cores()):
        # A rank bound to fewer cores than the node's ranks have together has its share already.
        launched = ranks > 1 and ranks == ranks_on_node()
        shares["CPU affinity"] = min(own, max(own, _cores_of_all() if launched else 0) / ranks)
    if quota := cgroups.cpu_quota():
        shares["the cgroup CPU quota"] = quota / ranks
    if per_task := number_in_environment("SLURM_CPUS_PER_TASK"):
        shares["SLURM_CPUS_PER_TASK"] = per_task / max(1, ranks // srun_tasks())
    elif on_node := number_in_environment("SLURM_CPUS_ON_NODE"):
        shares["SLURM_CPUS_ON_NODE"] = on_node / ranks
    source = min(shares, key=shares.__getitem__)
    return round(float(shares[source]), 2), source


def _cores_of_all() -> int:
    """What SLURM gave this node's tasks, else what their launcher may use."""
    if (tasks := srun_tasks()) > 1:
        each = number_in_environment("SLURM_CPUS_PER_TASK") or 0
        if granted := each * tasks or number_in_environment("SLURM_CPUS_ON_NODE"):
            return granted
    try:
        return len(launcher().cpu_affinity())
    except psutil.Error:
        return 0


def free_memory() -> tuple[int, str]:
    """For all ranks on the node together."""
    free = {"free memory": psutil.virtual_memory().available}
    if group := cgroups.memory():
        free["the cgroup memory limit"] = group[1]
    if allocation := _slurm_memory():
        info = psutil.Process().memory_info()
        # Mapped files are resident too, but the kernel drops them under pressure.
        used = (info.rss - getattr(info, "shared", 0)) * ranks_on_node()
        free["the SLURM allocation"] = max(0, allocation - used)
    source = min(free, key=free.__getitem__)
    return free[source], source


def total_memory() -> int:
    group = cgroups.memory()
    totals = (psutil.virtual_memory().total, group and group[0], _slurm_memory())
    return min(total for total in totals if total)


def _slurm_memory() -> int:
    per_cpu = number_in_environment("SLURM_MEM_PER_CPU") or 0
    cpus = number_in_environment("SLURM_CPUS_ON_NODE") or 0
    return (number_in_environment("SLURM_MEM_PER_NODE") or per_cpu * cpus) * MIB


def free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        raise_if_from_a_handler()
        return None
