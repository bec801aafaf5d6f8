"""The one interface to the accelerator."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from autotune.errors import TuneError
from autotune.machine.nvml import read_card
from autotune.records import Card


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

    def pin(self, batch: Any) -> Any:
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

    def _call(self, name: str, *arguments: Any) -> Any:
        """Backends differ in what they offer."""
        function = getattr(self.backend, name, None)
        return function(*arguments) if function else None

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.target)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.target, non_blocking=True)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.target.type

    def pin(self, batch: Any) -> Any:
        return pin_memory(batch)

    def release(self) -> None:
        self._call("empty_cache")
        self._call("reset_peak_memory_stats", self.target)

    def peak_bytes(self) -> int | None:
        return self._call("max_memory_reserved", self.target)

    def capacity_bytes(self) -> int | None:
        try:
            free_and_total = self._call("mem_get_info", self.target)
        except RuntimeError:
            return None
        return free_and_total and free_and_total[0] + self._call("memory_reserved", self.target)

    def card(self) -> Card | None:
        if self.target.type != "cuda":
            return Card(self._call("get_device_name", self.target) or self.target.type)
        properties = torch.cuda.get_device_properties(self.target)
        return read_card(properties.name, str(properties.uuid))


def accelerator_visible() -> bool:
    return torch.accelerator.is_available()


def device_in_use() -> Device:
    """The current accelerator if this process has started it, else the CPU."""
    backends = (getattr(torch, name, None) for name in ("cuda", "xpu", "mtia"))
    return open_device(None if any(b and b.is_initialized() for b in backends) else "cpu")


def open_device(wanted: str | int | torch.device | None) -> Device:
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
