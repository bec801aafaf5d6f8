"""What NVIDIA's driver says about a card. Whatever it withholds is None, never an error."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import pynvml

from autotune.schema.records import Card

Answer = TypeVar("Answer")


def _ask(function: Callable[..., Answer], *arguments: object) -> Answer | None:
    try:
        return function(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # WSL drivers have returned undecodable names
        return None


@contextmanager
def _driver() -> Iterator[bool]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        _ask(pynvml.nvmlShutdown)


def read_card(name: str, uuid: str) -> Card:
    """By UUID, since NVML's indices need not be CUDA's."""
    with _driver() as loaded:
        handles = (_ask(pynvml.nvmlDeviceGetHandleByUUID, kind + uuid) for kind in ("GPU-", "MIG-"))
        handle = next((h for h in handles if h is not None), None) if loaded else None
        if handle is None:
            return Card(name)
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    # In a container our own entry has the host's id, and cannot be told from the others.
    used = {process.pid: process.usedGpuMemory for process in processes}
    known = bool(used.get(os.getpid())) and None not in used.values()
    return Card(
        name,
        total_bytes=memory.total if memory else None,
        others_bytes=sum(used.values()) - used[os.getpid()] if known else None,
        utilisation=rates.gpu / 100 if rates else None,
    )


def visible_gpu_name() -> str | None:
    """The first visible card's name, without initialising CUDA."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    with _driver() as loaded:
        if not loaded or first in ("", "-1"):
            return None
        if first.isdecimal():
            handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, int(first))
        else:
            handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, first)
        return None if handle is None else _ask(pynvml.nvmlDeviceGetName, handle)
