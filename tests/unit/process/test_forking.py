import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from autotune.platform import threads
from autotune.process import forking
from autotune.process.forking import quiet_fork


def test_a_fork_neither_warns_of_threads_nor_repeats_the_programs_warnings():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(3):
            warnings.warn("once only", stacklevel=1)
            with quiet_fork():
                warnings.warn("use of fork() may lead to deadlocks", DeprecationWarning, 1)
        assert warnings.filters == filters
    assert [str(warning.message) for warning in shown] == ["once only"]


def test_no_other_thread_starts_a_child_during_a_fork():
    def is_free():
        turn = threads._turn.here()
        return turn.acquire(blocking=False) and not turn.release()

    with ThreadPoolExecutor(1) as other:
        with quiet_fork():
            assert not other.submit(is_free).result()
        assert other.submit(is_free).result()


def test_a_thread_changes_nothing_while_it_waits_for_its_turn(monkeypatch):
    collected = []

    @contextmanager
    def turn():
        collected.append(gc.isenabled())
        yield
        collected.append(gc.isenabled())

    monkeypatch.setattr(forking, "turn_to_fork", turn)
    with quiet_fork():
        assert not gc.isenabled()
    assert collected == [True, True]
