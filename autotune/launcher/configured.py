"""`autotune run --config`: which config a loader gets, and how."""

from __future__ import annotations

import functools
import weakref

import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.config import LoaderConfig, apply_shortcuts, space_of, stock_arguments
from autotune.fast.fast_reads import FastReads
from autotune.launcher.configured_tuner import ConfiguredTuner
from autotune.live.announce import say
from autotune.live.batch_size import batch_size_of, resized
from autotune.live.dispatch import why_untunable
from autotune.live.identity import identity_of
from autotune.live.run_directory import RunOptions
from autotune.live.stream_tuning import UNTIL_AN_EPOCH_ENDS
from autotune.loaders.describe import describe, is_shuffled
from autotune.loaders.rebuild import ORIGINAL, settings_of
from autotune.machine.fingerprint import differences, take_fingerprint
from autotune.machine.ranks import is_lead_rank
from autotune.schema.records import Settings
from autotune.schema.wording import describe_settings
from search_spaces.knobs import READ_KNOBS, SAMPLE_KNOBS

_PLAN = "_autotune_config"  # on a loader whose reads the config moves: its tuner's arguments
_configured: list[str] = []
_shortcuts: dict[object, list[tuple[weakref.ref[DataLoader], FastReads]]] = {}


@functools.cache
def say_once(message: str) -> None:
    if is_lead_rank():
        say(message)


def tuner_for(loader: DataLoader) -> ConfiguredTuner | None:
    plan = vars(loader).get(_PLAN)
    return ConfiguredTuner(*plan) if plan else None


def is_watched(loader: DataLoader) -> bool:
    return _PLAN in vars(loader)


def configure(loader: DataLoader, options: RunOptions) -> None:
    """As it is built."""
    facts = describe(loader)
    if (config := _config_for(loader, list((options.configs or {}).values()))) is None:
        say_once(f"no config was tuned for {facts.dataset}, so it runs as given")
        return
    words = {name: getattr(options.space, name, None) for name in ("static_data", "keep_dir")}
    config = config.model_copy(update={name: value for name, value in words.items() if value})
    _configured.append(str(facts.dataset))
    knobs, own_size = stock_arguments(config), batch_size_of(loader)
    same_length = config.tuned_for and config.tuned_for.dataset_length in (
        None,
        facts.dataset_length,
    )
    if own_size is None or not (same_length or is_shuffled(loader)):
        knobs.pop("batch_size", None)
    if options.exact:
        knobs = {
            name: v
            for name, v in knobs.items()
            if name in ("num_workers", "prefetch_factor", "pin_memory")
        }
    in_use = _apply(
        loader,
        config,
        settings_of(loader).change(**{"batch_size": own_size, **knobs}),
        options.exact,
    )
    if config.threads and not options.exact:
        torch.set_num_threads(config.threads)
    fit = set(READ_KNOBS) - set(SAMPLE_KNOBS if isinstance(loader.dataset, IterableDataset) else ())
    in_use = in_use.change(**config.model_dump(include=fit, exclude_none=True))
    say_once(f"{facts.dataset} gets {describe_settings(in_use)}")
    if config.batch_size:
        _say_what_became_of(config.batch_size, own_size, loader, str(facts.dataset))
    if config.tuned_for and (changed := differences(config.tuned_for, take_fingerprint(loader))):
        say_once(f"this config was tuned for another job: {'; '.join(changed)}")


def _config_for(loader: DataLoader, configs: list[LoaderConfig]) -> LoaderConfig | None:
    """Of those for its dataset classes, the one for the most similar data, or else the first."""
    facts = vars(describe(loader))

    def likeness(config: LoaderConfig) -> list[bool]:
        names = ("dataset", "dataset_length", "transforms", "batch_size")
        *same, size = (getattr(config.tuned_for, n, None) in (None, facts[n]) for n in names)
        if config.batch_size:  # it records the new size, so only the shuffling is left to go by
            return [*same, is_shuffled(loader) or not _configured]
        return [*same, size]

    config = max(configs, key=likeness)
    return config if likeness(config)[0] else None


def _apply(loader: DataLoader, config: LoaderConfig, wanted: Settings, exact: bool) -> Settings:
    """Changes the loader at once in all that moves no read. Returns the settings that will run."""
    given = settings_of(loader)
    if given.num_workers and not wanted.num_workers:
        # Its workers hide the loop's changes until the next epoch. Reads here would not.
        wanted = wanted.change(num_workers=1, persistent_workers=given.persistent_workers)
    adds_persistence = wanted.persistent_workers and not given.persistent_workers
    moves = wanted.num_workers != given.num_workers or adds_persistence
    is_custom = type(loader).__iter__ is not DataLoader.__iter__
    can_watch = why_untunable(loader, is_custom) in (None, UNTIL_AN_EPOCH_ENDS)
    if not moves or (given.num_workers and not (can_watch or exact)):
        _set(loader, wanted)
        _apply_shortcuts(config, loader)
        return wanted
    wanted = wanted.change(in_order=given.in_order)
    own = {"num_workers": given.num_workers, "prefetch_factor": given.prefetch_factor}
    _set(loader, wanted.change(**own))
    space = space_of(config)
    vars(loader)[_PLAN] = (space, wanted, exact, adds_persistence and given.num_workers > 0)
    return wanted.change(persistent_workers=loader.persistent_workers)


def _apply_shortcuts(config: LoaderConfig, loader: DataLoader) -> None:
    """One that is built for each pass takes over the cache and the workers of one that is gone."""
    earlier = _shortcuts.setdefault((identity_of(loader), id(config.tuned_for)), [])
    gone = next((one for one in earlier if one[0]() is None), None)
    if gone:
        earlier.remove(gone)
    apply_shortcuts(config, loader, gone[1] if gone else None)
    if reads := getattr(type(loader), "_autotune_reads", None):
        earlier.append((weakref.ref(loader), reads))


def _set(loader: DataLoader, settings: Settings) -> None:
    vars(loader).update(vars(resized(loader, settings)))
    vars(loader).pop(ORIGINAL, None)


def _say_what_became_of(size: int, own: int | None, loader: DataLoader, dataset: str) -> None:
    now = getattr(loader.batch_sampler, "batch_size", None)
    if now != size:
        why = "it does not look like the training loader"
        if own is None:
            why = "its batch_sampler or its dataset makes the batches"
        say_once(f"batch_size={size} is not applied to a loader of {dataset}: {why}")
    elif own not in (None, size):
        say_once(
            f"learning-rate: the batch size of {dataset} is {size}, not {own}. The learning rate"
            f" and its schedule may need to follow. The script's own variables still say {own}."
        )
