"""The one interface to the accelerator."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeVar

import torch

from autotune.errors import TuneError
from autotune.loaders.torch_internals import custom_backend_name, pin_batch
from autotune.machine.nvml import CardReader, card_reader
from autotune.schema.records import Card

Batch = TypeVar("Batch")
DeviceName = str | int | torch.device | None
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Device:
    """The CPU: nothing is queued, pinned or capped. Accelerators override what they have."""

    target = torch.device("cpu")
    asynchronous = False
    why_no_pinning: str | None = "batches go to no accelerator"

    def synchronize(self) -> None:
        """Wait for queued work."""

    def synchronize_stream(self) -> None:
        """Wait for what `tensor.item()` would wait for, and not for other ranks' messages."""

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

    def card_reader(self) -> AbstractContextManager[CardReader]:
        """Gives a function that is quick enough to call between two steps."""
        return nullcontext(lambda: None)


class Accelerator(Device):
    """CUDA, MPS, XPU and whatever else `torch.accelerator` drives."""

    asynchronous = True

    def __init__(self, target: torch.device) -> None:
        self.target = target
        self.backend = torch.get_device_module(target.type)
        self.why_no_pinning = "MPS does not use pinned memory" if target.type == "mps" else None

    def _bytes(self, statistic: str) -> int | None:
        """Backends differ in what they offer."""
        function = getattr(self.backend, statistic, None)
        return function(self.target) if function else None

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.target)

    def synchronize_stream(self) -> None:
        try:
            torch.accelerator.current_stream(self.target).synchronize()
        except (RuntimeError, AttributeError):  # MPS has one stream, which cannot be asked
            self.synchronize()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the device has no type for is narrowed as a step would, or left on the host."""
        with suppress(TypeError, NotImplementedError):
            return tensor.to(self.target, non_blocking=True)
        narrower = _NARROWER.get(tensor.dtype)
        return self.copy(tensor.to(narrower)) if narrower else tensor

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.target.type

    def pin(self, batch: Batch) -> Batch:
        return pin_batch(batch)

    def release(self) -> None:
        torch.empty(0, device=self.target)  # its statistics exist only once it has started
        if hasattr(self.backend, "empty_cache"):
            self.backend.empty_cache()
        if hasattr(self.backend, "reset_peak_memory_stats"):
            self.backend.reset_peak_memory_stats(self.target)

    def peak_bytes(self) -> int | None:
        return self._bytes("max_memory_reserved")

    def capacity_bytes(self) -> int | None:
        try:
            free, total = self.backend.mem_get_info(self.target)
        except (AttributeError, RuntimeError):
            return None
        share = getattr(self.backend, "get_per_process_memory_fraction", lambda device: 1.0)
        allowed = int(total * share(self.target))
        return min(allowed, free + (self._bytes("memory_reserved") or 0))

    def card_reader(self) -> AbstractContextManager[CardReader]:
        if self.target.type != "cuda":
            name = getattr(self.backend, "get_device_name", None)
            return nullcontext(lambda: Card(name(self.target) if name else self.target.type))
        properties = torch.cuda.get_device_properties(self.target)
        return card_reader(properties.name, str(properties.uuid))


def accelerator_visible() -> bool:
    """`is_available` would start CUDA's driver, after which no fork could use it. Counting the
    devices asks NVML instead."""
    is_cuda = torch.backends.cuda.is_built() and not hasattr(torch, custom_backend_name())
    return torch.cuda.device_count() > 0 if is_cuda else torch.accelerator.is_available()


def has_started_a_device() -> bool:
    """Asking this starts none: a process that has cannot fork one that uses it."""
    names = ("cuda", "xpu", "mtia", custom_backend_name())
    started = (getattr(getattr(torch, name, None), "is_initialized", bool) for name in names)
    return any(is_started() for is_started in started) or (
        torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0
    )


def device_in_use() -> Device:
    """The current accelerator if this process has started it, else the CPU."""
    return open_device(None if has_started_a_device() else "cpu")


def open_device(wanted: DeviceName) -> Device:
    """The named device, or by default the current accelerator, else the CPU."""
    is_cpu = str(wanted) == "cpu"
    present = (
        torch.accelerator.current_accelerator() if not is_cpu and accelerator_visible() else None
    )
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
