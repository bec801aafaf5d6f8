"""Inside a program under `autotune run`: what happens as a DataLoader is built and iterated."""

import functools
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator

from torch.utils.data import DataLoader, get_worker_info

from autotune.engine.passes import MakeIterator
from autotune.engine.stages import WorkerStart
from autotune.launcher import configured
from autotune.launcher.configured import say_once
from autotune.live import dispatch
from autotune.live.identity import identity_of, note_site, place_of, site_of
from autotune.live.run_directory import VARIABLE, RunOptions
from autotune.live.tuner import LiveTuner
from autotune.loaders.describe import is_shuffled, length_of
from autotune.loaders.rebuild import PLAIN_CLASS, settings_of
from autotune.loaders.torch_internals import hook_all_iterators, is_intercepted, torchdatas_class_of
from autotune.platform.per_process import PerProcess
from autotune.process.failures import failure_of
from autotune.report.log import log_to_stderr
from autotune.search.policy import SearchPolicy

log = logging.getLogger(__name__)

MOST_ALIKE = 8  # loaders from one line that run side by side, with a tuner each. More get none.
import_seconds = 0.0  # set by sitecustomize: part of what tuning costs the program


class _Known:
    def __init__(self) -> None:
        self.tuners: dict[str, LiveTuner] = {}
        self.first_loaders: dict[str, object] = {}  # what each was made of
        self.by_place: dict[object, list[LiveTuner]] = defaultdict(list)


_known = PerProcess(_Known)


@functools.cache
def _options() -> RunOptions:
    options = RunOptions.of_this_program()
    if options.verbose:
        log_to_stderr()
    return options


def built(loader: DataLoader) -> None:
    try:
        note_site(loader)
        if _options().configs and not get_worker_info():
            configured.configure(loader, _options())
    except Exception as error:
        say_once(f"a loader runs as given: {failure_of(error).reason}")


def iterate(loader: DataLoader, plain: dispatch.PlainIter, is_custom: bool) -> Iterator[object]:
    if is_custom and (kind := torchdatas_class_of(loader)):
        _hook_iterators_of(kind)
    tuner = _tuner_if_any(loader)
    return dispatch.iterate(loader, tuner, plain, is_custom) if tuner else plain(loader)


def _make_iterator(loader: DataLoader, make: MakeIterator) -> Iterator[object]:
    is_ours = hasattr(type(loader), PLAIN_CLASS) or isinstance(loader.worker_init_fn, WorkerStart)
    is_private = (
        is_ours or get_worker_info() or is_intercepted(loader) or VARIABLE not in os.environ
    )
    tuner = None if is_private else _tuner_if_any(loader)
    return dispatch.own_iterator(loader, tuner, make) if tuner else make(loader)


@functools.cache
def _hook_iterators_of(kind: type) -> None:
    hook_all_iterators(kind, _make_iterator)


def _tuner_if_any(loader: DataLoader) -> LiveTuner | None:
    try:
        is_tuned = _options().configs is None or configured.is_watched(loader)
        if is_tuned and not hasattr(type(loader), "_autotune_base"):
            return _tuner_for(loader)
    except Exception as error:
        say_once(f"a loader runs as given: {failure_of(error).reason}")
    return None


def _tuner_for(loader: DataLoader) -> LiveTuner | None:
    """A loader that is built anew each epoch keeps its tuner."""
    identity, known = identity_of(loader), _known.here()
    tuners = known.tuners
    keys = [f"{identity}{number}" for number in range(MOST_ALIKE)]
    keys.sort(key=lambda k: not (k in tuners and tuners[k].rebuilds.is_the_last(loader)))
    is_free = (k for k in keys if k not in tuners or not tuners[k].rebuilds.is_busy_without(loader))
    if (key := next(is_free, None)) is None:
        return None
    if key not in tuners and (twin := _tuner_of_a_twin(loader)):
        tuners[key] = twin
    if key not in tuners:
        log.debug(
            "found a loader of %s, built at %s", type(loader.dataset).__name__, site_of(loader)
        )
        policy = SearchPolicy(confirm_cost=math.inf) if _options().is_disposable else SearchPolicy()
        tuners[key] = configured.tuner_for(loader) or LiveTuner(
            None, _options().memory_limit, policy, space=_options().space, exact=_options().exact
        )
        tuners[key].time.own_seconds = import_seconds if len(tuners) == 1 else 0.0
        known.first_loaders[key] = _makings(loader)
        _release_earlier(place := place_of(loader))
        known.by_place[place].append(tuners[key])
    return tuners[key]


def _release_earlier(place: object) -> None:
    """As in a sweep over batch sizes, each of which gets a tuner."""
    for tuner in _known.here().by_place[place]:
        if tuner.rebuilds.is_dropped:
            tuner.release()


def _makings(loader: DataLoader) -> object:
    parts = id(loader.dataset), id(loader.collate_fn), id(loader.worker_init_fn)
    return parts, type(loader), type(loader.dataset), settings_of(loader), length_of(loader)


def _tuner_of_a_twin(loader: DataLoader) -> LiveTuner | None:
    """Another line may build the same loader again, as for a last evaluation."""
    if _options().configs or is_shuffled(loader):
        return None
    own, known = _makings(loader), _known.here()
    twins = (known.tuners[key] for key, other in known.first_loaders.items() if other == own)
    return next((twin for twin in twins if not twin.rebuilds.is_busy_without(loader)), None)


_hook_iterators_of(DataLoader)
