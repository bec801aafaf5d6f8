"""Turns errors into typed failures. No other module reads the text of torch's or the system's."""

import errno
import pickle
import re

import torch

from autotune.errors import UnguardedScriptError, user_traceback
from autotune.schema.records import Cause, Failure, State

_BY_MESSAGE: tuple[tuple[State, str], ...] = (
    ("open-files", r"Too many open files|received 0 items of ancdata"),
    ("shared-memory", r"Bus error|shared memory\b|/torch_\w+.*No space left"),
    ("memory", r"DefaultCPUAllocator|\bMemoryError|Cannot allocate memory"),
    ("crashed", r"DataLoader worker \(pid"),
    ("timeout", r"DataLoader timed out"),
    ("unpicklable", r"(?i)(can't|cannot|could not) (pickle|get local|get attribute)|be pickled"),
)
_DEVICE_FULL = (
    r"(?i)out of memory|OUT_OF_(DEVICE_MEMORY|RESOURCES)|_ALLOC(ATION)?_FAILED"
    r"|can't allocate memory"
    r"|Invalid buffer size"  # MPS
    r"|unable to find (an engine|a valid cuDNN algorithm)"  # none has room for its workspace
)
_CAUSES: tuple[tuple[Cause, str], ...] = (
    ("device-in-fork", r"(?i)re-initialize \w+ in forked|CUDA error: initialization error"),
    ("fork", r"(?i)fork"),
    ("pinning", r"\bpin(ned|ning|[ _]memory)|cannot pin"),
)
_ONLY_IN_FORKS = ("device-in-fork", "deadlock", "inherited")
MAX_REASON, MAX_TRACEBACK = 300, 4000  # characters


class StepFailed(Exception):
    """Raised from the error of the user's step."""


class EmptyLoader(Exception):
    def __str__(self) -> str:
        return "the loader gave no batch"


def failure_of(error: BaseException, in_step: bool = False) -> Failure:
    if isinstance(error, StepFailed) and error.__cause__:
        return failure_of(error.__cause__, in_step=True)
    if isinstance(error, EmptyLoader):
        return Failure("error", str(error), cause="empty")
    lines = f"{type(error).__name__}: {error}".strip().splitlines()
    relayed = re.search("in (DataLoader worker process|pin memory thread)", lines[0])
    reason = (lines[-1] if relayed else lines[0])[:MAX_REASON]
    evidence = f"{lines[0]} {reason}"
    cause = next((cause for cause, pattern in _CAUSES if re.search(pattern, evidence)), None)
    traceback = user_traceback(error)[-MAX_TRACEBACK:]
    return Failure(_state(error, reason, in_step), reason, traceback, cause)


def _state(cause: BaseException, reason: str, in_step: bool) -> State:
    if in_step and (isinstance(cause, torch.OutOfMemoryError | MemoryError)):
        return "out-of-memory"
    if in_step and "DataLoader worker (pid" not in reason:  # torch raises that wherever it is
        return "out-of-memory" if re.search(_DEVICE_FULL, reason) else "step-error"
    if isinstance(cause, pickle.PicklingError):
        return "unpicklable"
    if isinstance(cause, OSError) and cause.errno == errno.EMFILE:
        return "open-files"
    return _state_from_text(reason) or "error"


def _state_from_text(text: str) -> State | None:
    return next((state for state, pattern in _BY_MESSAGE if re.search(pattern, text)), None)


def explained_by_output(failure: Failure, output: str) -> Failure:
    """A worker that cannot send its batch, or cannot start, only prints why."""
    if failure.state not in ("timeout", "crashed") or not output:
        return failure
    for line in reversed(output.splitlines()):
        kind, _, text = line.partition(": ")
        if kind.endswith(UnguardedScriptError.__name__):
            return Failure("error", text[:MAX_REASON], output)
        state = _state_from_text(line) if "Error" in line else None
        if state and state not in ("timeout", "crashed"):
            return Failure(state, line.strip()[:MAX_REASON], output)
    return Failure(failure.state, failure.reason, output)


def tells_of_full_memory(output: str) -> bool:
    return bool(re.search(rf"{_DEVICE_FULL}|OutOfMemory|\bMemoryError", output))


def failure_of_program(code: int, output: str) -> Failure:
    """Of a program that ended in a trial. A framework may have caught and printed the error."""
    lines = [line.strip()[:MAX_REASON] for line in output.splitlines()]
    if full := next(filter(tells_of_full_memory, reversed(lines)), None):
        return Failure("out-of-memory", full)
    if code in (-9, 128 + 9) or "SIGKILL" in output:
        return Failure("out-of-memory", "the program was killed, as it is when memory runs out")
    if not code:
        return Failure("error", "the program ended before it had taken enough batches for a trial")
    errors = (line for line in reversed(lines) if re.search(r"\w(Error|Exception)\b", line))
    reason = next(errors, f"the program ended with code {code}")
    return Failure(_state_from_text(reason) or "step-error", reason, output[-MAX_TRACEBACK:])


def needs_caller(failure: Failure) -> bool:
    """Whether the loader failed because it was moved to a child process at all."""
    return failure.state == "unpicklable" or failure.cause in _ONLY_IN_FORKS
