"""`autotune selftest` with no accelerator."""

import pytest
import torch

from kit import cli, python

pytestmark = pytest.mark.programs


def test_it_passes_and_says_what_it_skipped():
    printed = cli("selftest", "--device", "cpu").stdout
    assert printed.count("| ok ") == 3 and printed.count("| skipped ") == 3
    assert f"torch {torch.__version__}" in printed


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (
            "state",
            "from autotune.step.snapshot import Snapshot as S; S.restore = lambda self: None",
        ),
        ("gain", "from autotune.schema.records import Run; Run.speedup = 40.0"),
        ("gain", "from autotune.tuning.session import Search; Search.run = lambda self: 1 / 0"),
    ],
)
def test_it_fails_with_a_fault(check, fault):
    program = f"{fault}; from autotune.cli import main; main()"
    assert "MISMATCH" in python("-c", program, "selftest", "--only", check, code=1).stdout


def test_an_unknown_check_is_named():
    assert "gain" in cli("selftest", "--only", "gian", code=2).stderr
