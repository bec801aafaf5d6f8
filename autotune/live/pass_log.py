"""What the passes over one loader have done. Only their iterators write it."""

import math
from collections import deque

from autotune.platform.threads import on_the_main_thread
from autotune.schema.records import Settings

BRIEF_PASSES = 2  # in a row that were left at once, after which the next is expected to be


class PassLog:
    def __init__(self) -> None:
        self.is_on_the_main_thread = True  # the last one
        self.count = 0
        self.laps = 0  # through the data, that have begun: an endless pass makes many
        self.in_use: Settings | None = None  # which may lag behind what the tuner wants
        self.reads_are_random = False
        self._first_whole = math.inf  # the number of the first lap that gave all its batches
        self._lengths: deque[int] = deque(maxlen=BRIEF_PASSES + 1)  # the last is open

    def begin(self) -> None:
        self.is_on_the_main_thread = on_the_main_thread()
        self._lengths.append(0)
        self.count, self.laps = self.count + 1, self.laps + 1

    def begin_another_lap(self) -> None:
        self.note_whole()
        self.laps += 1

    def note_delivered(self, batches: int) -> None:
        self._lengths[-1] = batches

    def note_whole(self) -> None:
        self._first_whole = min(self._first_whole, self.laps)

    @property
    def follows_a_whole_one(self) -> bool:
        return self.laps > self._first_whole

    def were_brief(self, most_batches: int) -> bool:
        """Those before the one that has just begun."""
        *earlier, _ = self._lengths
        return len(earlier) == BRIEF_PASSES and max(earlier) <= most_batches
