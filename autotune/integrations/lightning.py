"""For Lightning's Trainer, under either of its names."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from autotune.errors import TuneError
from autotune.live.metrics import metrics, tuner_of

__all__ = ["LoaderMetrics"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _callback_classes() -> list[type]:
    """A trainer takes only callbacks of its own package."""
    if imported := [import_module(name).Callback for name in _PACKAGES if name in sys.modules]:
        return imported
    for name in _PACKAGES:
        with suppress(ImportError):
            return [import_module(name).Callback]
    raise ImportError("autotune.integrations.lightning needs Lightning: pip install lightning")


class LoaderMetrics(*_callback_classes()):  # type: ignore[misc]
    """Sends `autotune.metrics` of the training loader to the trainer's loggers, every
    `log_every_n_steps`. Of several adaptive loaders, the second's names end in `_1`, and so on."""

    _logged_step = 0

    def on_train_batch_end(self, trainer: Any, *arguments: object, **options: object) -> None:
        # A step takes several batches under gradient accumulation, and a batch may take several.
        step, every = trainer.global_step, trainer.log_every_n_steps
        if not every or step // every == self._logged_step // every:
            return
        self._logged_step = step
        values = {
            f"{name}_{number}" if number else name: value
            for number, loader in enumerate(_adaptive_among(trainer.train_dataloader))
            for name, value in metrics(loader).items()
        }
        for logger in trainer.loggers if values else ():
            logger.log_metrics(values, step=step - 1)


def _adaptive_among(loaders: object) -> Iterator[object]:
    if isinstance(loaders, dict | list | tuple):
        for member in loaders.values() if isinstance(loaders, dict) else loaders:
            yield from _adaptive_among(member)
        return
    with suppress(TuneError):  # a wrapper around several
        if tuner_of(loaders):
            yield loaders
