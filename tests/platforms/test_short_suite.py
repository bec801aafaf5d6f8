"""For other Pythons, the lowest dependencies and Windows. Timing decides nothing here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune.platform import system

JOB, TOTAL = Path(__file__).with_name("job.py"), sum(index**2 for index in range(96))
AUTOTUNE = ("-m", "autotune")


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        variables = {**os.environ, "PYTHONPATH": str(JOB.parents[2])}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, input="", capture_output=True, text=True
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        assert "runs as given" not in done.stderr and "given up" not in done.stderr, done.stderr
        return done.stdout.split(), " ".join(done.stderr.split())

    return run


def totals(*scales):
    return [str(scale * TOTAL) for scale in scales]


def test_every_public_name_imports_and_help_is_shown(python):
    assert all(getattr(autotune, name) for name in autotune.__all__)
    assert "Usage:" in python(*AUTOTUNE, "run", "--help")[0]


def test_tune_and_its_saved_config(python):
    printed, report = python(JOB, "tune", "fast", 1)
    assert printed == totals(1, 1) and "samples/s" in report
    assert system.FORKS or "it needs Linux" in report


def test_adaptive(python):
    assert python(JOB, "adaptive", "fast", 1)[0] == totals(1, 1)


def test_run(python):
    printed, report = python(*AUTOTUNE, "run", "--space", "fast", JOB, "plain", "-", 0)
    assert printed == totals(1, 2) and "== train: Squares" in report
    assert "fork-unsafe" not in report


def test_observe_under_a_config_whose_workers_must_see_the_scripts_globals(python, tmp_path):
    autotune.LoaderConfig(num_workers=1).save(tmp_path / "one.json")
    printed, report = python(
        *AUTOTUNE, "run", "--observe", "--config", "one.json", JOB, "plain", "-", 0
    )
    assert printed == totals(1, 2) and "48 batches" in report
    assert ("a spawned worker has another SCALE" in report) == (not system.FORKS)
    assert ("going back" in report) == (not system.FORKS) and "after all" not in report
