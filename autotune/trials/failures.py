"""Naming why a trial failed."""

from __future__ import annotations

import errno
import pickle
import re

import torch

from autotune.errors import user_traceback
from autotune.records import Failure, State

_BY_MESSAGE: tuple[tuple[State, str], ...] = (
    ("open-files", r"Too many open files|received 0 items of ancdata"),
    ("shared-memory", r"Bus error|shared memory\b|/torch_\w+.*No space left"),
    ("memory", r"DefaultCPUAllocator|\bMemoryError|Cannot allocate memory"),
    ("crashed", r"DataLoader worker \(pid"),
    ("timeout", r"DataLoader timed out"),
    ("unpicklable", r"(?i)(can't|cannot|could not) (pickle|get local|get attribute)|be pickled"),
)
_DEVICE_FULL = r"(?i)out of memory|_ALLOC_FAILED|can't allocate memory"
_NEEDS_CALLER = r"(?i)re-initialize \w+ in forked|CUDA error: initialization error"


class StepFailed(Exception):
    """Raised from the error of the user's step."""


class EmptyLoader(Exception):
    def __str__(self) -> str:
        return "the loader gave no batch"


def failure_of(error: BaseException) -> Failure:
    in_step = isinstance(error, StepFailed)
    cause = (error.__cause__ or error) if in_step else error
    lines = f"{type(cause).__name__}: {cause}".strip().splitlines()
    from_worker = "in DataLoader worker process" in lines[0]
    reason = (lines[-1] if from_worker else lines[0])[:300]
    if isinstance(cause, EmptyLoader):
        return Failure("error", str(cause))
    return Failure(_state(cause, reason, in_step), reason, user_traceback(cause)[-4000:])


def _state(cause: BaseException, reason: str, in_step: bool) -> State:
    if in_step and (isinstance(cause, torch.OutOfMemoryError | MemoryError)):
        return "out-of-memory"
    if in_step and "DataLoader worker (pid" not in reason:  # torch raises that wherever it is
        return "out-of-memory" if re.search(_DEVICE_FULL, reason) else "step-error"
    if isinstance(cause, pickle.PicklingError):
        return "unpicklable"
    if isinstance(cause, OSError) and cause.errno == errno.EMFILE:
        return "open-files"
    return state_from_text(reason) or "error"


def state_from_text(text: str) -> State | None:
    return next((state for state, pattern in _BY_MESSAGE if re.search(pattern, text)), None)


def needs_caller(failure: Failure) -> bool:
    """Whether the loader failed because it was moved to a child process at all."""
    return failure.state == "unpicklable" or bool(re.search(_NEEDS_CALLER, failure.reason))
