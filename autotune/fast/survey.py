"""Finds out, by running a dataset's reads in a child, which shortcuts are safe and of use."""

from __future__ import annotations

import logging
import sys
from dataclasses import replace
from functools import partial

import torch
from torch.utils.data import DataLoader

from autotune.engine.passes import can_share_slots
from autotune.engine.starting_point import StartingPoint
from autotune.fast import library_survey
from autotune.fast.capacity import beside_all_workers, cache_capacity
from autotune.fast.comparison import SEEDS
from autotune.fast.kernels import build
from autotune.fast.library_stage import LibraryStage
from autotune.fast.options import FastOptions
from autotune.fast.sample_survey import AS_GOOD, WORTH_CACHING, none_because, survey_samples
from autotune.loaders import torch_internals
from autotune.loaders.describe import length_of
from autotune.loaders.rebuild import stock_copy
from autotune.platform import system
from autotune.platform.signal_errors import suppress
from autotune.process.messages import MessageFile
from autotune.process.supervisor import Supervisor
from autotune.schema.records import Failure, Limits, Shortcuts
from autotune.state.file_events import before_any_write
from autotune.state.trace import Stopped
from search_spaces.knobs import SAMPLE_KNOBS

log = logging.getLogger(__name__)

WORTH_REFILLING = 2  # times as fast, that the sample cache must be to replace a full call cache
WORTH_COLD_STARTS = 3  # and to be filled in every run, beside a kept one
FAILED = "trying it failed"
TOO_LARGE = (
    "under a tenth of the data would fit. A larger memory_limit or sample_cache_dir makes room"
)
MOST_LOST = 10.0  # seconds of CPU time, by which two passes may be slower with the sample cache
TOO_QUICK = "its reads are so quick that storing them all would take many passes to repay"
HELD_BACK = "the checks of this loader hold workers back, and the same causes apply"


def prepare_kernels(waits: bool) -> str:
    """Says why there are none, for a program that could use them."""
    return build.prepare(waits) if "PIL.Image" in sys.modules else ""


def survey(
    loader: DataLoader,
    supervisor: Supervisor,
    fast_options: FastOptions,
    patience: float,
    why_no_samples: str = "",
    waits: bool = True,
) -> Shortcuts:
    """With `why_no_samples`, only the knobs that are right for any dataset are looked at."""
    why_no_kernels = prepare_kernels(waits) if "fast_transforms" in fast_options.knobs else ""
    task = partial(_survey, stock_copy(loader), supervisor.limits, fast_options, why_no_samples)
    found = supervisor.run(task, patience)
    if supervisor.used:
        found = none_because("reads use a connection or a pipe of the program's")
    elif isinstance(found, Failure):
        found = none_because(f"{FAILED} ({found.reason})")
    if why_no_kernels and found.kernels:
        found = replace(found, kernels=(), why_no_kernels=why_no_kernels)
    log.debug("%s", found)
    return replace(
        found,
        can_share=can_share_slots() and not found.can_batch,
        can_reuse=found.can_reuse and not found.can_batch,
    )


def _survey(
    loader: DataLoader,
    limits: Limits,
    fast_options: FastOptions,
    why_no_samples: str,
    messages: MessageFile,
) -> Shortcuts:
    torch.set_num_threads(1)
    before_any_write(_stop)
    is_asked = "reuse_workers" in fast_options.knobs
    start = StartingPoint(loader, loader.worker_init_fn, in_a_fork=True) if is_asked else None
    _pose_as_a_worker(loader)
    found = _try_reads(loader, limits, fast_options, why_no_samples, messages)
    return replace(found, can_reuse=bool(start and _can_start_again(start, loader)))


def _can_start_again(start: StartingPoint, loader: DataLoader) -> bool:
    """As a worker that is reused would."""
    with suppress(Exception, Stopped):
        if start.go_back(were_tried=True):
            _pose_as_a_worker(loader)
            next(library_survey.samples_of(loader))
            return True
    return False


def _pose_as_a_worker(loader: DataLoader) -> None:
    if loader.num_workers and loader.worker_init_fn:
        torch_internals.pose_as_worker(0, loader.num_workers, SEEDS[0], loader.dataset)
        loader.worker_init_fn(0)


def _try_reads(
    loader: DataLoader,
    limits: Limits,
    fast_options: FastOptions,
    why_no_samples: str,
    messages: MessageFile,
) -> Shortcuts:
    found, knobs = none_because(why_no_samples), fast_options.knobs
    try:
        if not why_no_samples and knobs.intersection(SAMPLE_KNOBS):
            with LibraryStage(None, "fast_transforms" in knobs).opened(loader):
                found = survey_samples(loader, limits, fast_options, messages)
        if found.can_batch or knobs <= set(SAMPLE_KNOBS):
            return found
        knobs -= set() if system.FORKS else {"call_cache"}
        costs = library_survey.measure(loader, knobs, partial(messages.expect, "batch"))
    except Stopped as why:
        return none_because(str(why))
    if found.read_cpu:
        times = "read_cpu", "hit_cpu", "fill_cpu"
        found = replace(found, **{name: getattr(found, name) + costs.collate_cpu for name in times})
    batch_bytes = (loader.batch_size or 1) * costs.output_bytes
    room = cache_capacity(limits, None, batch_bytes)
    rows = length_of(loader.dataset) or 0
    calls = replace(
        costs.found, rows=rows, ranks=limits.ranks, room=min(room, fast_options.most_bytes or room)
    )
    calls = replace(calls, hit_cpu=fast_options.hit_cpu or calls.hit_cpu)
    found = found if "sample_cache" in knobs else replace(found, cut="")
    samples, calls = (beside_all_workers(one, limits, batch_bytes) for one in (found, calls))
    return _joined(samples, calls, fast_options)


def _stop(path: str) -> None:
    raise Stopped("reads write to a file")


def _lost_in_two_passes(found: Shortcuts) -> float:
    each = found.fill_cpu + found.hit_cpu - 2 * found.read_cpu - found.read_blocked
    return each * found.share * found.rows / found.ranks


def _joined(samples: Shortcuts, calls: Shortcuts, fast_options: FastOptions) -> Shortcuts:
    """With the cache that makes later epochs faster. A tie goes to the one that skips no code."""
    found = replace(samples, kernels=calls.kernels, slowest_stage=calls.slowest_stage)
    found = replace(found, rows=calls.rows, source_bytes=calls.source_bytes)
    read = calls.read_cpu, calls.read_blocked
    if samples.read_cpu and not calls.kernels:  # which has had more reads
        read = samples.read_cpu, samples.read_blocked
    found = replace(
        found, read_cpu=read[0], read_blocked=read[1], kernel_cpu=min(read[0], calls.kernel_cpu)
    )
    whole = calls.kernel_cpu + read[1]
    by_calls = calls.share * calls.hit_cpu + (1 - calls.share) * calls.kernel_cpu + read[1]
    by_cut = samples.share * samples.hit_cpu + (1 - samples.share) * whole if samples.cut else whole
    if samples.cut and samples.share < 1 - WORTH_CACHING:
        found = replace(found, cut="", why_no_cache=TOO_LARGE)
    elif samples.cut and _lost_in_two_passes(samples) > MOST_LOST:
        found = replace(found, cut="", why_no_cache=TOO_QUICK)
    is_there = fast_options.keep_dir or fast_options.hit_cpu
    if not calls.calls or (by_calls > WORTH_CACHING * whole and not is_there):
        return found
    margin = WORTH_REFILLING if fast_options.hit_cpu else AS_GOOD
    if found.cut and by_calls > (WORTH_COLD_STARTS if fast_options.keep_dir else margin) * by_cut:
        return replace(found, calls=calls.calls) if fast_options.keep_dir else found
    names = "calls", "hit_cpu", "fill_cpu", "sample_bytes", "room", "ranks"
    costs = {name: getattr(calls, name) for name in names}
    return replace(found, cut="", is_in_memory=not fast_options.keep_dir, **costs)
