"""Reads the card's utilisation between steps: the driver reports only the last moments."""

from autotune.machine.clock import Clock
from autotune.machine.nvml import CardReader
from autotune.schema.records import Card
from autotune.step.calibration import Step

INTERVAL_SECONDS = 0.1


class CardWatch:
    """Stands in for the step. `card` is the last reading."""

    def __init__(self, step: Step, read: CardReader, clock: Clock) -> None:
        self._step, self._read, self._clock, self._due = step, read, clock, 0.0
        self.card: Card | None = None

    def __call__(self, batch: object) -> None:
        self._step(batch)
        if (now := self._clock.now()) >= self._due:
            self.card, self._due = self._read(), now + INTERVAL_SECONDS
