"""`autotune selftest`, with an accelerator and without."""

from pathlib import Path

import pytest
import torch

from kit import cli, python

ON_DEVICE = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import simdev"
DEVICE = f"{ON_DEVICE}; from autotune.machine.device import Accelerator as Device"
# How closely two timings agree is for a quiet machine to show.
LENIENT = "from autotune.selftest import checks; checks._close.__defaults__ = (3.0,)"


def selftest(before, *arguments, code=0):
    program = f"{before}\nfrom autotune.cli import main; main()"
    return python("-c", program, "selftest", *arguments, code=code).stdout


@pytest.mark.alone
def test_it_passes_on_the_device_and_skips_nothing():
    printed = selftest(f"{ON_DEVICE}; {LENIENT}")
    assert "Simulated device" in printed and printed.count("| ok ") == 6


@pytest.mark.alone
def test_it_passes_on_the_cpu_and_says_what_it_skipped():
    printed = selftest(LENIENT, "--device", "cpu")
    assert printed.count("| ok ") == 3 and printed.count("| skipped ") == 3
    assert f"torch {torch.__version__}" in printed


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        ("state", "from autotune.step.snapshot import Snapshot; Snapshot.restore = lambda s: 0"),
        ("gain", "from autotune.schema.records import Run; Run.speedup = 40.0"),
        ("batch-size", f"{DEVICE}; Device.peak_bytes = lambda self: 1"),
        ("overlap", f"{DEVICE}; Device.asynchronous = False"),
    ],
)
def test_it_fails_with_a_fault(check, fault):
    printed = selftest(fault, "--only", check, code=1)
    assert "MISMATCH" in printed and "raised" not in printed


def test_an_error_is_a_mismatch():
    assert "raised" in selftest(
        "import autotune.api; autotune.api.tune = int", "--only", "state", code=1
    )


def test_an_unknown_check_is_named():
    assert "gain" in cli("selftest", "--only", "gian", code=2).stderr
