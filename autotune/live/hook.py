"""Inside a program under `autotune run`: what happens as a DataLoader is built and iterated."""

import functools
import logging
import math
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.config import LoaderConfig, apply_shortcuts, stock_arguments
from autotune.live import dispatch
from autotune.live.announce import say
from autotune.live.batch_size import batch_size_of, resized
from autotune.live.identity import identity_of, note_site, site_of
from autotune.live.run_directory import RunOptions
from autotune.live.tuner import LiveTuner
from autotune.loaders.describe import describe, is_shuffled
from autotune.loaders.rebuild import ORIGINAL, settings_of
from autotune.loaders.torch_internals import set_worker_context
from autotune.machine.fingerprint import differences, take_fingerprint
from autotune.machine.ranks import is_lead_rank
from autotune.process import child
from autotune.process.failures import failure_of
from autotune.process.quiet_context import QuietContext
from autotune.report.log import log_to_stderr
from autotune.schema.wording import describe_settings
from autotune.search.policy import SearchPolicy
from search_spaces.knobs import READ_KNOBS

log = logging.getLogger(__name__)

import_seconds = 0.0  # set by sitecustomize: part of what tuning costs the program
_configured: list[str] = []
_tuners: dict[str, LiveTuner] = {}


@functools.cache
def _options() -> RunOptions:
    options = RunOptions.of_this_program()
    if options.verbose:
        log_to_stderr()
    return options


@functools.cache
def _say_once(message: str) -> None:
    if is_lead_rank():
        say(message)


def built(loader: DataLoader) -> None:
    try:
        note_site(loader)
        if (configs := _options().configs) and not get_worker_info():
            _configure(loader, list(configs.values()))
    except Exception as error:
        _say_once(f"a loader runs as given: {failure_of(error).reason}")


def iterate(loader: DataLoader, plain: dispatch.PlainIter, is_custom: bool) -> Iterator[object]:
    tuner = None
    try:
        if _options().configs is None and not hasattr(type(loader), "_autotune_base"):
            tuner = _tuner_for(loader)
    except Exception as error:
        _say_once(f"a loader runs as given: {failure_of(error).reason}")
    return dispatch.iterate(loader, tuner, plain, is_custom) if tuner else plain(loader)


def _tuner_for(loader: DataLoader) -> LiveTuner:
    """A loader that is built anew each epoch keeps its tuner."""
    key = identity_of(loader)
    if key not in _tuners:
        log.debug(
            "found a loader of %s, built at %s", type(loader.dataset).__name__, site_of(loader)
        )
        policy = SearchPolicy(confirm_cost=math.inf) if _options().is_disposable else SearchPolicy()
        _tuners[key] = LiveTuner(None, _options().memory_limit, policy, space=_options().space)
        _tuners[key].time.own_seconds = import_seconds
    return _tuners[key]


def _configure(loader: DataLoader, configs: list[LoaderConfig]) -> None:
    """With the config that was tuned for the most similar data; by default, the first."""
    facts = vars(describe(loader))

    def likeness(config: LoaderConfig) -> list[bool]:
        names = ("dataset", "dataset_length", "transforms", "batch_size")
        *same, size = (getattr(config.tuned_for, n, facts[n]) == facts[n] for n in names)
        if config.batch_size:  # it records the new size, so only the shuffling is left to go by
            return [*same, is_shuffled(loader) or not _configured]
        return [*same, size]

    config = max(configs, key=likeness)
    same_kind, same_length, *_ = likeness(config)
    # Data of another kind was never checked with workers. Only the training loader is trusted.
    may_be_training = is_shuffled(loader) or not _configured
    if not same_kind and (isinstance(loader.dataset, IterableDataset) or not may_be_training):
        _say_once(f"no config was tuned for {facts['dataset']}, so it runs as given")
        return
    _configured.append(facts["dataset"])
    knobs = stock_arguments(config)
    is_its_own = (config.tuned_for and same_kind and same_length) or is_shuffled(loader)
    own_size = batch_size_of(loader)
    if own_size is None or not is_its_own:
        knobs.pop("batch_size", None)
    settings = settings_of(loader).change(**{"batch_size": own_size, **knobs})
    adds_workers = settings.num_workers and not loader.num_workers
    vars(loader).update(vars(resized(loader, settings)))
    vars(loader).pop(ORIGINAL, None)
    if adds_workers and child.FORKS:
        set_worker_context(loader, QuietContext())
    apply_shortcuts(config, loader)
    in_use = settings.change(**config.model_dump(include=set(READ_KNOBS), exclude_none=True))
    if config.threads:
        torch.set_num_threads(config.threads)
    _say_once(f"{facts['dataset']} gets {describe_settings(in_use)}")
    if config.batch_size:
        _say_what_became_of(config.batch_size, own_size, loader, facts["dataset"])
    if config.tuned_for and is_its_own:
        if changed := differences(config.tuned_for, take_fingerprint(loader)):
            _say_once(f"this config was tuned for another job: {'; '.join(changed)}")


def _say_what_became_of(size: int, own: int | None, loader: DataLoader, dataset: str) -> None:
    now = getattr(loader.batch_sampler, "batch_size", None)
    if now != size:
        why = "it does not look like the training loader"
        if own is None:
            why = "its batch_sampler or its dataset makes the batches"
        _say_once(f"batch_size={size} is not applied to a loader of {dataset}: {why}")
    elif own not in (None, size):
        _say_once(
            f"learning-rate: the batch size of {dataset} is {size}, not {own}. The learning rate"
            f" and its schedule may need to follow. The script's own variables still say {own}."
        )
