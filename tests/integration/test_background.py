import os
import signal
import time

import pytest

from autotune.platform import system
from autotune.process.background import Background, leave_if_unwanted
from kit import wait_for

pytestmark = pytest.mark.skipif(not system.FORKS, reason="it needs a fork")


def test_the_task_sees_the_program_as_it_was(tmp_path):
    values, gate = [1], tmp_path / "gate"

    def task(tell):
        tell()
        wait_for(gate.exists)
        return bytes(2**20), values

    running = Background(task, 90)
    values.append(2)
    assert not running.is_done(90) and running.has_signalled
    gate.touch()
    assert running.result() == (bytes(2**20), [1])


@pytest.mark.parametrize(
    ("task", "words"),
    [(lambda tell: 1 / 0, "ZeroDivision"), (lambda tell: signal.raise_signal(9), "killed")],
)
def test_a_failure_is_raised_here(task, words):
    with pytest.raises(ChildProcessError, match=words):
        Background(task, 90).result()


def test_a_task_that_is_dropped_cleans_up_and_leaves_no_zombie(tmp_path):
    def task(tell):
        try:
            tell()
            while True:
                leave_if_unwanted()
                time.sleep(0.01)
        finally:
            (tmp_path / "pid").write_text(str(os.getpid()))

    running = Background(task, 90)
    running.is_done(90)
    del running
    with pytest.raises(ChildProcessError):
        os.waitpid(int((tmp_path / "pid").read_text()), os.WNOHANG)
