"""Inside a disposable program whose batch size, threads or persistence is being searched.

It takes the place of `hook`. The training loader serves trials; the others run as given.
"""

import atexit
import functools
from collections.abc import Callable, Iterator
from contextlib import suppress

from torch.utils.data import DataLoader, get_worker_info

from autotune.launcher.ordered_trials import OrderedTrials
from autotune.live.identity import identity_of, note_site
from autotune.live.run_directory import RunDirectory, RunOptions
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.ranks import is_lead_rank

_searched = RunOptions.of_this_program().searched_loader


def built(loader: DataLoader) -> None:
    with suppress(Exception):
        note_site(loader)


def iterate(
    loader: DataLoader, plain: Callable[[DataLoader], Iterator[object]], is_custom: bool
) -> Iterator[object]:
    is_searched = False
    with suppress(Exception):
        is_searched = not get_worker_info() and identity_of(loader) in _searched
    return _trials().begin_pass(loader) if is_searched else plain(loader)


@functools.cache
def _trials() -> OrderedTrials:
    directory = RunDirectory.of_this_program()
    assert directory
    trials = OrderedTrials(directory, is_lead_rank(), SYSTEM_CLOCK)
    atexit.register(trials.answer_with_what_there_is)
    return trials
