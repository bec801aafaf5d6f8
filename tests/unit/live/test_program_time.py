from autotune.live.program_time import ProgramTime
from kit import FakeTime


def test_the_recent_stretch_forgets_an_earlier_pace():
    time = ProgramTime(FakeTime().clock)
    for waited in [0.25] * 40 + [0.0] * 8:
        time.add_batch(waited, 0.25)
        recent = time.recent()
    assert recent == time.recent() == (1.0, 0.0, 4) and time.waiting > 0.8


def test_the_later_part_is_at_least_half():
    time = ProgramTime(FakeTime().clock)
    for count in range(1, 200):
        time.add_batch(0.0, 1.0)
        assert count / 2 <= time.later_part().batches <= max(1, 0.75 * count)


def test_a_loader_does_not_count_itself_among_the_others():
    one, other = ProgramTime(FakeTime().clock), ProgramTime(FakeTime().clock)
    before = one.in_other_loaders()
    one.add_call(5.0)
    other.add_call(2.0)
    assert round(one.in_other_loaders() - before, 6) == 2.0
