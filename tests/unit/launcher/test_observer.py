"""What an observed loop adds up, and the bottleneck that follows from it."""

from dataclasses import replace

import pytest

from autotune.diagnosis.observed import bottleneck_of
from autotune.launcher.observer import ObservedPass, Observer
from autotune.report.observed import closing_text, loader_text
from autotune.schema.observed import Observed
from autotune.schema.records import Settings
from kit import FakeTime


def observed(workers=0, **sums):
    settings = Settings(8).change(num_workers=workers)
    return replace(Observed("Rows", ("/a/train.py", 3), settings, 0, "node", 4.0), **sums)


def test_waits_and_steps_are_added_up_but_not_the_time_between_passes():
    time, saved = FakeTime(), []
    observer = Observer(observed(2), lambda seen: saved.append(seen.batches), time.clock)
    for _ in range(2):
        asked = time.seconds
        time.sleep(0.5)  # the workers start
        one = ObservedPass(observer, asked, [1, 2], lambda pids: time.seconds / 2, float)
        for _ in range(100):
            one.take(lambda: time.sleep(0.03))
            time.sleep(0.01)
        with pytest.raises(StopIteration):
            one.take(iter(()).__next__)
        time.sleep(60)
    seen = observer.seen
    assert (seen.passes, seen.batches) == (2, 200)
    assert (seen.loop, seen.waited, seen.first_waits) == pytest.approx((9, 7, 1.06))
    assert 7 < seen.watched < 8 and seen.worker_cpu == pytest.approx(seen.watched / 2)
    assert saved[0] == 1 and len(saved) < 100


@pytest.mark.parametrize(
    ("workers", "sums", "expected"),
    [
        (0, {"waited": 0.5}, "step"),
        (0, {"loop": 0.01, "waited": 0.005}, "unknown"),
        (2, {"first_waits": 4}, "start-up"),
        (0, {"wait_cpu": 4}, "computing"),
        (0, {"wait_cpu": 1}, "blocked"),
        (2, {"watched": 0}, "unknown"),
        (2, {"worker_cpu": 18, "main_cpu": 18}, "cores"),
        (8, {"worker_cpu": 30}, "cores"),
        (2, {"worker_cpu": 18}, "few-workers"),
        (2, {"worker_cpu": 2, "wait_cpu": 4}, "transfer"),
        (2, {"worker_cpu": 2}, "blocked-workers"),
    ],
)
def test_the_bottleneck(workers, sums, expected):
    seen = observed(workers, **{"loop": 10, "waited": 5, "watched": 10, "batches": 9, **sums})
    assert bottleneck_of(seen) == expected
    assert "The bottleneck is" in loader_text("train", [seen], expected, [])


def test_the_next_command_follows_from_the_waiting_and_stays_text():
    starved, fed = (observed(loop=10, waited=waited, batches=9) for waited in (5, 0.1))
    text = closing_text({"train": [starved]}, 20, ["torchrun", "my train.py", "\x1b[2J"])
    assert "25%" in text and "run -o loader.json -- torchrun 'my train.py'" in text
    assert "\x1b" not in text + loader_text("train", [replace(fed, dataset="\x1b")], "step", [])
    assert "batch_size=auto -o loader.json t.py" in closing_text({"train": [fed]}, 20, ["t.py"])


def test_a_wait_beside_a_device_or_on_a_thread_is_qualified():
    seen = observed(loop=10, waited=5, batches=9, has_device=True, on_main_thread=False)
    text = loader_text("train", [seen], "blocked", [])
    assert "queued work" in text and "A thread" in text
