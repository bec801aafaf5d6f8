from autotune.live.program_time import ProgramTime
from kit import FakeTime


def test_the_recent_stretch_forgets_an_earlier_pace():
    time = ProgramTime(FakeTime().clock)
    for waited in [0.25] * 40 + [0.0] * 8:
        time.add_batch(waited, 0.25)
        recent = time.recent()
    assert recent == time.recent() == (1.0, 0.0, 4) and time.waiting > 0.8
