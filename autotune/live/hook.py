"""Inside a program under `autotune run`: what happens as a DataLoader is built and iterated."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from autotune.config import LoaderConfig
from autotune.fingerprint import differences, take_fingerprint
from autotune.live import epochs
from autotune.live.mailbox import Mailbox, Orders
from autotune.live.pilot import Pilot
from autotune.live.record import say
from autotune.loaders.describe import describe, is_shuffled, length_of
from autotune.loaders.reach import is_users
from autotune.loaders.rebuild import rebuild, settings_of
from autotune.machine.ranks import is_lead_rank
from autotune.report.wording import describe_settings
from autotune.trials.failures import failure_of

_configured: list[str] = []
_pilots: dict[tuple[Any, ...], Pilot] = {}


@functools.cache
def _orders() -> Orders:
    mailbox = Mailbox.of_this_program()
    return mailbox.orders() if mailbox else Orders(None, {})


@functools.cache
def _say_once(message: str) -> None:
    if is_lead_rank():
        say(message)


def built(loader: Any) -> None:
    try:
        vars(loader)["_autotune_site"] = _site()
        if (configs := _orders().configs) and not get_worker_info():
            _configure(loader, list(configs.values()))
    except Exception as error:
        _say_once(f"a loader runs as given: {failure_of(error).reason}")


def iterate(loader: Any, plain: Callable[[Any], Any], is_custom: bool) -> Any:
    pilot = None
    try:
        if _orders().configs is None and not hasattr(type(loader), "_autotune_base"):
            pilot = _pilot_for(loader)
    except Exception as error:
        _say_once(f"a loader runs as given: {failure_of(error).reason}")
    return epochs.iterate(loader, pilot, plain, is_custom) if pilot else plain(loader)


def _site() -> tuple[str, int] | None:
    """The innermost line of the user's own code."""
    frame: Any = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("autotune.", "sitecustomize")) and is_users(module):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def _pilot_for(loader: Any) -> Pilot:
    """A loader that is built anew each epoch keeps its pilot. One line may build several."""
    size = (length_of(loader.dataset) or 0).bit_length()
    site = vars(loader).get("_autotune_site")
    key = (site, type(loader), type(loader.dataset), size, is_shuffled(loader), settings_of(loader))
    if key not in _pilots:
        _pilots[key] = Pilot(None, _orders().memory_limit)
    return _pilots[key]


def _configure(loader: Any, configs: list[LoaderConfig]) -> None:
    """With the config that was tuned for the most similar data; by default, the first."""
    facts = describe(loader)

    def likeness(config: LoaderConfig) -> list[bool]:
        names = ("dataset", "dataset_length", "transforms", "batch_size")
        return [getattr(config.tuned_for, name, facts[name]) == facts[name] for name in names]

    config = max(configs, key=likeness)
    same_kind, same_length, *_ = likeness(config)
    # Data of another kind was never checked with workers. Only the training loader is trusted.
    may_be_training = is_shuffled(loader) or not _configured
    if not same_kind and (isinstance(loader.dataset, IterableDataset) or not may_be_training):
        _say_once(f"no config was tuned for {facts['dataset']}, so it runs as given")
        return
    _configured.append(facts["dataset"])
    knobs = config.kwargs()
    is_its_own = (config.tuned_for and same_kind and same_length) or is_shuffled(loader)
    if loader.batch_size is None or not is_its_own:
        knobs.pop("batch_size", None)
    settings = settings_of(loader).change(**knobs)
    vars(loader).update(vars(rebuild(loader, settings)))
    if config.threads:
        torch.set_num_threads(config.threads)
    _say_once(f"{facts['dataset']} gets {describe_settings(settings)}")
    if config.tuned_for and is_its_own:
        if changed := differences(config.tuned_for, take_fingerprint(loader)):
            _say_once(f"this config was tuned for another job: {'; '.join(changed)}")
