"""For a loader whose wrapper works only in the caller, as when it moves batches to the device.

Children time the bare loader, and what the wrapper does counts as part of the step.
"""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from autotune.loaders.rebuild import inner_loader
from autotune.loaders.torch_internals import intercept_iterators
from autotune.measure.child_tasks import TrialSetup
from autotune.process.failures import EmptyLoader
from autotune.step.calibration import Step

READ_AHEAD = 16  # batches: a wrapper that asks for more is told that the epoch has ended


class WrappedStep:
    """Takes a batch of the bare loader, and gives the step what the wrapper makes of it."""

    def __init__(self, setup: TrialSetup, step: Step) -> None:
        """`setup` has no workers."""
        self._step, (self._loader, sampler) = step, setup.build()
        inner = inner_loader(self._loader)
        if sampler:
            sampler.install(inner)
        self._feed = feed = _Feed()
        intercept_iterators(inner, lambda usual: feed)
        self._batches: Iterator[object] = iter(())

    def __call__(self, batch: object) -> object:
        self._feed.batch, self._feed.is_new = batch, True
        self._feed.left += 1
        for _ in range(2):  # a wrapper may end its epoch by counting
            for wrapped in self._batches:
                return self._step(wrapped)
            self._feed.left = 1 + READ_AHEAD
            self._batches = iter(self._loader)
        raise EmptyLoader

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *error: object) -> None:
        """Ends the wrapper's epoch, and with it any thread of its own."""
        self._feed.left = 0
        with suppress(Exception):
            deque(itertools.islice(self._batches, 2 * READ_AHEAD), maxlen=0)


class _Feed(Iterator[object]):
    """A wrapper that reads ahead gets copies of the last batch."""

    batch: object = None
    is_new, left = False, 0

    def __next__(self) -> object:
        if self.left <= 0:
            raise StopIteration
        is_new, self.is_new, self.left = self.is_new, False, self.left - 1
        return self.batch if is_new else copy.deepcopy(self.batch)
