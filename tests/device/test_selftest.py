"""`autotune selftest` on an accelerator."""

from pathlib import Path

from kit import python

START = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import simdev"


def selftest(fault, *arguments, code=0):
    program = f"{START}\n{fault}\nfrom autotune.cli import main; main()"
    return python("-c", program, "selftest", *arguments, code=code).stdout


def test_it_passes_and_skips_nothing():
    printed = selftest("")
    assert "Simulated device" in printed and "skipped" not in printed
    assert printed.count("| ok ") == 6


def test_it_fails_where_the_memory_statistics_are_ignored():
    fault = (
        "from autotune.machine.device import Accelerator; Accelerator.peak_bytes = lambda self: 1"
    )
    assert "MISMATCH" in selftest(fault, "--only", "batch-size", code=1)


def test_it_fails_where_the_device_is_not_waited_for():
    fault = "from autotune.machine.device import Accelerator; Accelerator.asynchronous = False"
    assert "MISMATCH" in selftest(fault, "--only", "overlap", code=1)
