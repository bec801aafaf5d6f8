"""The text of torch's and the system's errors becomes a type in one place."""

import errno

import pytest
import torch

from autotune.errors import UnguardedScriptError
from autotune.process.failures import (
    EmptyLoader,
    explained_by_output,
    failure_of,
    failure_of_program,
)
from autotune.schema.records import Failure

PIN_THREAD = "Caught RuntimeError in pin memory thread for device 0.\nRuntimeError: sparse"


@pytest.mark.parametrize(
    ("error", "state", "cause"),
    [
        (EmptyLoader(), "error", "empty"),
        (OSError(errno.EMFILE, "no more"), "open-files", None),
        (
            RuntimeError("DataLoader worker (pid 4) is killed by signal: Bus error."),
            "shared-memory",
            None,
        ),
        (RuntimeError("DataLoader timed out after 3 seconds"), "timeout", None),
        (
            RuntimeError("Cannot re-initialize CUDA in forked subprocess."),
            "error",
            "device-in-fork",
        ),
        (RuntimeError(PIN_THREAD), "error", "pinning"),
        (RuntimeError("This class is not fork-safe"), "error", "fork"),
        (FileNotFoundError("trees/pine/1.jpg"), "error", None),
    ],
)
def test_an_error_of_the_loader(error, state, cause):
    failure = failure_of(error)
    assert (failure.state, failure.cause) == (state, cause)


def test_an_error_of_the_step():
    assert failure_of(torch.OutOfMemoryError("full"), in_step=True).state == "out-of-memory"
    assert failure_of(KeyError("label"), in_step=True).state == "step-error"


def test_a_worker_that_ran_the_script_again_is_known_by_the_errors_type():
    line = f"autotune.errors.{UnguardedScriptError.__name__}: any wording"
    failure = explained_by_output(Failure("crashed", "it exited"), f"Traceback\n{line}")
    assert (failure.state, failure.reason) == ("error", "any wording")


@pytest.mark.parametrize(
    "text",
    [
        "GET was unable to find an engine to execute this computation",
        "FIND was unable to find an engine to execute this computation after trying 0 plans.",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Invalid buffer size: 20.25 GB",
    ],
)
def test_the_ways_in_which_a_device_says_that_it_is_full(text):
    assert failure_of(RuntimeError(text), in_step=True).state == "out-of-memory"


@pytest.mark.parametrize(
    ("code", "output", "state"),
    [
        (1, "torch.OutOfMemoryError: CUDA out of memory.\nSet HYDRA_FULL_ERROR=1", "out-of-memory"),
        (1, "MemoryError", "out-of-memory"),
        (-9, "", "out-of-memory"),
        (
            1,
            "RuntimeError: DataLoader worker (pid 3) is killed by signal: Bus error",
            "shared-memory",
        ),
        (1, "ValueError: bad shape\nbye", "step-error"),
        (0, "done", "error"),
    ],
)
def test_a_program_that_ends_in_a_trial(code, output, state):
    assert failure_of_program(code, output).state == state
