"""For a loader whose wrapper works only in the caller, as when it moves batches to the device.

Children time the bare loader, and what the wrapper does counts as part of the step.
"""

import copy
from collections.abc import Iterator

from autotune.loaders.rebuild import inner_loader
from autotune.loaders.torch_internals import intercept_iterators
from autotune.measure.child_tasks import TrialSetup
from autotune.process.failures import EmptyLoader
from autotune.step.calibration import Step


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
        self._feed.put(batch)
        for _ in range(2):  # a wrapper may end its epoch by counting
            for wrapped in self._batches:
                return self._step(wrapped)
            self._batches = iter(self._loader)
        raise EmptyLoader


class _Feed(Iterator[object]):
    """A wrapper that reads ahead gets copies of the last batch."""

    def put(self, batch: object) -> None:
        self._batch, self._is_new = batch, True

    def __next__(self) -> object:
        is_new, self._is_new = self._is_new, False
        return self._batch if is_new else copy.deepcopy(self._batch)
