"""The one interface to the accelerator."""

from typing import TypeVar

import torch

from autotune.errors import TuneError
from autotune.loaders.torch_internals import pin_batch
from autotune.machine.nvml import read_card
from autotune.schema.records import Card

Batch = TypeVar("Batch")
DeviceName = str | int | torch.device | None


class Device:
    """The CPU: nothing is queued, pinned or capped. Accelerators override what they have."""

    asynchronous = False
    why_no_pinning: str | None = "batches go to no accelerator"

    def synchronize(self) -> None:
        """Wait for queued work."""

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def holds(self, tensor: torch.Tensor) -> bool:
        return False

    def pin(self, batch: Batch) -> Batch:
        return batch

    def release(self) -> None:
        """Give cached memory back, and start a new peak."""

    def peak_bytes(self) -> int | None:
        return None

    def capacity_bytes(self) -> int | None:
        """The most that this process could reserve."""
        return None

    def card(self) -> Card | None:
        return None


class Accelerator(Device):
    """CUDA, MPS, XPU and whatever else `torch.accelerator` drives."""

    asynchronous = True

    def __init__(self, target: torch.device) -> None:
        self.target = target
        self.backend = torch.get_device_module(target.type)
        self.why_no_pinning = "MPS does not use pinned memory" if target.type == "mps" else None
        self.synchronize()  # its memory statistics exist only once it has started

    def _bytes(self, statistic: str) -> int | None:
        """Backends differ in what they offer."""
        function = getattr(self.backend, statistic, None)
        return function(self.target) if function else None

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.target)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.target, non_blocking=True)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.target.type

    def pin(self, batch: Batch) -> Batch:
        return pin_batch(batch)

    def release(self) -> None:
        if hasattr(self.backend, "empty_cache"):
            self.backend.empty_cache()
        if hasattr(self.backend, "reset_peak_memory_stats"):
            self.backend.reset_peak_memory_stats(self.target)

    def peak_bytes(self) -> int | None:
        return self._bytes("max_memory_reserved")

    def capacity_bytes(self) -> int | None:
        try:
            free, _ = self.backend.mem_get_info(self.target)
        except (AttributeError, RuntimeError):
            return None
        return free + (self._bytes("memory_reserved") or 0)

    def card(self) -> Card | None:
        if self.target.type != "cuda":
            name = getattr(self.backend, "get_device_name", None)
            return Card(name(self.target) if name else self.target.type)
        properties = torch.cuda.get_device_properties(self.target)
        return read_card(properties.name, str(properties.uuid))


def accelerator_visible() -> bool:
    return torch.accelerator.is_available()


def device_in_use() -> Device:
    """The current accelerator if this process has started it, else the CPU."""
    backends = (getattr(torch, name, None) for name in ("cuda", "xpu", "mtia"))
    return open_device(None if any(b and b.is_initialized() for b in backends) else "cpu")


def open_device(wanted: DeviceName) -> Device:
    """The named device, or by default the current accelerator, else the CPU."""
    present = torch.accelerator.current_accelerator() if accelerator_visible() else None
    try:
        target = torch.device(wanted) if wanted is not None else present
    except (RuntimeError, TypeError) as error:
        raise TuneError(f'device={wanted!r} is not a device, like "cuda:0": {error}') from None
    if target is None or target.type == "cpu":
        return Device()
    if present is None or present.type != target.type:
        raise TuneError(f"device={wanted!r} is not available here. Leave it out to use what is.")
    if target.index is None:
        target = torch.device(target.type, torch.accelerator.current_device_index())
    if (target.index or 0) >= torch.accelerator.device_count():
        raise TuneError(f"device={wanted!r} is not among the visible ones. Use a lower index.")
    return Accelerator(target)
