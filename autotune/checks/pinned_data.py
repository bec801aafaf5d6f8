"""Pinned memory is missing from a fork: a read there crashes, or gets what took its place."""

from torch.utils.data import DataLoader

from autotune.checks.crossing import listed
from autotune.loaders.describe import start_method
from autotune.machine.device import has_started_a_device
from autotune.platform import system
from autotune.schema.records import Failure
from autotune.state.values import is_pinned
from autotune.state.walk import ReadWalk


def pinned_data(loader: DataLoader) -> Failure | None:
    """What a child would fail with. Looked for in this process, before there is one."""
    is_forked_already = loader.num_workers and start_method(loader) == "fork"
    if not system.FORKS or is_forked_already or not has_started_a_device():
        return None
    buffers = ReadWalk(loader).buffers
    if not (paths := [path for path, buffer in buffers.items() if is_pinned(buffer)]):
        return None
    reason = f"{listed(paths)} is in pinned memory, which a fork does not have"
    return Failure("error", reason, cause="device-in-fork")
