"""How many ranks share this node, and which one speaks for them."""

import multiprocessing
import os
import re
import sys
from types import ModuleType

import psutil


def process_group() -> ModuleType | None:
    """`torch.distributed` if this process has joined a group, else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def is_lead_rank() -> bool:
    dist = process_group()
    return dist.get_rank() == 0 if dist else os.environ.get("RANK", "0") == "0"


def number_in_environment(name: str) -> int | None:
    """The leading number of a variable; SLURM writes counts such as "4(x2),3"."""
    found = re.match(r"\d+", os.environ.get(name, ""))
    return int(found[0]) if found else None


def launcher_ranks() -> int | None:
    """The ranks on this node, where the launcher says so."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if count := number_in_environment(name):
            return count
    tasks = srun_tasks()
    return tasks if tasks > 1 else None


def srun_tasks() -> int:
    """The tasks that srun started on this node."""
    counts: list[int] = []
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        counts += [int(count)] * int(nodes or 1)
    node = number_in_environment("SLURM_NODEID") or 0
    if node < len(counts):
        return counts[node]
    in_step = "SLURM_LOCALID" in os.environ
    return (in_step and number_in_environment("SLURM_NTASKS_PER_NODE")) or 1


def ranks_on_node() -> int:
    """Without asking the other ranks."""
    if count := launcher_ranks():
        return count
    dist = process_group()
    if dist is None:
        return 1
    if multiprocessing.parent_process():
        return min(dist.get_world_size(), _siblings())
    on_one_node = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1")
    return dist.get_world_size() if on_one_node else 1


def _siblings() -> int:
    """mp.spawn sets no variable, but its ranks share a parent."""
    try:
        parent = psutil.Process(os.getppid())
        return sum("resource_tracker" not in " ".join(p.cmdline()) for p in parent.children()) or 1
    except psutil.Error:
        return 1
