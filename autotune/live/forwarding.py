"""What the iterators of a tuned loader have in common."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autotune.live.announce import say
from autotune.live.tuner import LiveTuner
from autotune.live.watch import Diverged
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.process.failures import failure_of


class Forwarding(Iterator[object]):
    """Frameworks look into a loader's iterator."""

    _batches: Any  # torch's, or whatever the user's loader returns

    def __init__(self, tuner: LiveTuner) -> None:
        self._tuner, self._pid = tuner, os.getpid()

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def __next__(self) -> object:
        if self.is_inherited:
            return self._next_in_a_fork()
        tuner = self._tuner
        began = tuner.clock.now()
        try:
            return self._next()
        finally:
            tuner.time.add_call(tuner.clock.now() - began)

    def _next(self) -> object:
        raise NotImplementedError

    def _next_in_a_fork(self) -> object:
        """As in the worker of a dataset that holds this iterator. Nothing is tuned there."""
        return next(self._batches)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "_batches":
            raise AttributeError(name)
        return getattr(self._batches, name)


@contextmanager
def guarded(tuner: LiveTuner) -> Iterator[None]:
    """A fault of ours must not end the training."""
    try:
        with tuner.time.tuning():
            yield
    except Exception as error:
        raise_if_from_a_handler()
        give_up(tuner, error)
        tuner.stop_measuring()


def give_up(tuner: LiveTuner, error: Exception) -> None:
    reason = str(error) if isinstance(error, Diverged) else failure_of(error).reason
    say(f"going back to your loader's own settings: {reason}")
    if isinstance(error, Diverged):
        tuner.checks.clearance.add(error.clearance)
        if error.has_a_known_cause:
            tuner.keep_the_general_knobs()
        tuner.stop_tuning(reason, for_safety=True)
    else:
        tuner.stop_tuning(f"tuning was given up ({reason})")
