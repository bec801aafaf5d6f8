"""How many ranks share this node, and which one speaks for them."""

import functools
import multiprocessing
import os
import re
import socket
import sys
from contextlib import suppress
from types import ModuleType

import psutil

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def process_group() -> ModuleType | None:
    """`torch.distributed` if this process has joined a group, else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def this_rank() -> int:
    dist = process_group()
    return dist.get_rank() if dist else number_in_environment("RANK") or 0


def is_lead_rank() -> bool:
    return this_rank() == 0


def node_name() -> str:
    """Two nodes of a job may share a host name, as containers do."""
    number = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK")
    return socket.gethostname() + (f"/{number}" if number else "")


def launcher() -> psutil.Process:
    """The nearest ancestor that is no part of this rank: a rank may be a script around Python."""
    own = {(name, os.environ[name]) for name in _LOCAL_RANKS if name in os.environ}
    process = psutil.Process(os.getppid())
    while own and own <= _environment(process).items() and (above := process.parent()):
        process = above
    return process


def _environment(process: psutil.Process) -> dict[str, str]:
    """As it was when the process started."""
    with suppress(psutil.Error):
        return process.environ()
    return {}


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
    if "LOCAL_RANK" in os.environ:
        return min(dist.get_world_size(), _numbered_relatives(os.getpid()))
    on_one_node = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1")
    return dist.get_world_size() if on_one_node else 1


@functools.cache
def _numbered_relatives(pid: int) -> int:
    """Lightning and others number a node's ranks, and do not say how many there are. Those are
    children of one launcher, which may be the first of them."""
    job = [(name, os.environ.get(name)) for name in ("MASTER_PORT", "NODE_RANK", "GROUP_RANK")]
    relatives = []
    with suppress(psutil.Error):
        relatives = [*psutil.Process(pid).children(), *launcher().children()]
    numbers = (
        variables.get("LOCAL_RANK", "")
        for variables in (dict(os.environ), *map(_environment, relatives))
        if all(variables.get(name) == value for name, value in job)
    )
    return 1 + max((int(number) for number in numbers if number.isdecimal()), default=0)


def _siblings() -> int:
    """mp.spawn sets no variable, but its ranks share a parent."""
    try:
        parent = psutil.Process(os.getppid())
        return sum("resource_tracker" not in " ".join(p.cmdline()) for p in parent.children()) or 1
    except psutil.Error:
        return 1
