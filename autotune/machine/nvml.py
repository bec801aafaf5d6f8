"""What NVIDIA's driver says about a card. Whatever it withholds is None, never an error."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import pynvml

from autotune.schema.records import Card

Answer = TypeVar("Answer")
CardReader = Callable[[], Card | None]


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


@contextmanager
def card_reader(name: str, uuid: str) -> Iterator[CardReader]:
    """By UUID, since NVML's indices need not be CUDA's. The utilisation is that of the last
    fraction of a second, so read it while the work goes on."""
    with _driver() as loaded:
        handles = (_ask(pynvml.nvmlDeviceGetHandleByUUID, kind + uuid) for kind in ("GPU-", "MIG-"))
        handle = next((h for h in handles if h is not None), None) if loaded else None
        if handle is None:
            yield lambda: Card(name)
            return
        card = Card(name, *_memory(handle))

        def read() -> Card:
            rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
            return replace(card, utilisation=rates.gpu / 100 if rates else None)

        yield read


def _memory(handle: object) -> tuple[int | None, int | None]:
    """All that the card has, and what other processes hold."""
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    # In a container our own entry has the host's id, and cannot be told from the others.
    used = {process.pid: process.usedGpuMemory for process in processes}
    known = bool(used.get(os.getpid())) and None not in used.values()
    others = sum(used.values()) - used[os.getpid()] if known else None
    return memory.total if memory else None, others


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
