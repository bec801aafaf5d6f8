"""Where the time of a read goes: the dataset, each transform, and the collate_fn.

Runs in a child, and changes that child's copy of the dataset.
"""

import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from time import perf_counter, process_time, thread_time
from typing import Any

import threadpoolctl
from torch import nn
from torch.utils.data import DataLoader

from autotune.loaders import rng
from autotune.loaders.batches import Digest, digest, size_of
from autotune.loaders.describe import all_transforms_of, name_of
from autotune.measure.read_functions import time_by_function
from autotune.platform.procfs import run_queue_clock
from autotune.process.failures import failure_of, needs_caller
from autotune.schema.records import Part

NOTABLE_THREADS = 0.2  # cores
PAUSE = 3  # times the next slowest read
SLOW_PHASES = 10  # that slow reads may take, to tell a pause from their usual time


@dataclass
class ReadProfile:
    parts: tuple[Part, ...] = ()  # seconds a sample
    deterministic: tuple[str, ...] = ()  # the leading transforms that use no randomness
    extra_threads: float = 0.0  # CPU time on other threads, for each second on the reading one
    thread_setting: str = ""  # the variables that would end those threads


class _Ledger:
    """What the clocks around the transforms have seen."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # without the transforms inside each
        self.total = 0.0
        self.drew: dict[str, bool] = {}  # random numbers, in its first call


class _Clocked(nn.Module):
    """A transform with a clock around it. A module, so that nn.Sequential accepts it."""

    def __init__(self, transform: object, ledger: _Ledger) -> None:
        super().__init__()
        vars(self).update(_autotune_clock=(transform, name_of(transform), ledger))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_autotune_clock"][0], name)

    def _timed_transform(self, *args: object, **kwargs: object) -> object:
        transform, name, ledger = vars(self)["_autotune_clock"]
        before = None if name in ledger.drew else _randomness(transform)
        counted, began = ledger.total, perf_counter()
        result = transform(*args, **kwargs)
        own = perf_counter() - began - (ledger.total - counted)
        ledger.seconds[name] += own
        ledger.total += own
        if before is not None:
            ledger.drew[name] = before != _randomness(transform)
        return result

    __call__ = _timed_transform


def _randomness(transform: object) -> list[Digest]:
    owned = rng.owned_generators(transform, depth=3)
    states = map(rng.state_of, [*rng.global_generators(), *owned])
    return [digest(state) for state in states]


def profile_reads(loader: DataLoader, chunks: Iterator[Any], phase: float) -> ReadProfile | None:
    """Reads for about twice `phase` seconds. A chunk is what the collate_fn would get. None where
    the transforms cannot be timed one by one."""
    found, ledger = ReadProfile(), _Ledger()
    slots = all_transforms_of(loader.dataset)
    for transform, put in slots:
        put(_Clocked(transform, ledger))
    try:
        next(chunks)  # the pass that looks for randomness is slower
        queued = run_queue_clock()
        began, own_cpu, all_cpu, without_core = (
            perf_counter(),
            thread_time(),
            process_time(),
            queued(),
        )
        held, costs = _read_chunks(loader, chunks, ledger, phase)
        # Waiting for a core is no part of the cost.
        elapsed = perf_counter() - began
        running = max(0.01, 1 - (queued() - without_core) / elapsed)
        other_cpu = process_time() - all_cpu - (thread_time() - own_cpu)
        read_again = partial(_read_chunks, loader, chunks, ledger, phase / 2, at_least=1)
        functions = time_by_function(read_again, left_out=_Clocked._timed_transform.__name__)
    except Exception:  # a pipeline may insist on the types of its stages
        return None
    finally:
        for transform, put in slots:
            put(transform)
    if not costs:
        return None
    found.extra_threads = other_cpu / (elapsed * running)
    found.thread_setting = _thread_setting() if found.extra_threads > NOTABLE_THREADS else ""
    found.deterministic = tuple(itertools.takewhile(lambda n: not ledger.drew[n], ledger.drew))
    seconds = {
        name: running * _usual([c.get(name, 0.0) for c in costs])
        for name in (None, *ledger.seconds)
    }
    reading, sampled = seconds.pop(None), sum(functions.values())
    shares = {name: time / sampled for name, time in functions.items()} if sampled else {None: 1.0}
    parts = [Part(name or "reading", "read", reading * share) for name, share in shares.items()]
    parts += [Part(str(name), "transform", each) for name, each in seconds.items()]
    try:
        count = size_of(held[0]).samples if loader.batch_sampler is None else len(held)
        parts.append(Part("collate", "collate", _collate_seconds(loader, held, phase) / count))
    except Exception as error:  # it may need a full batch
        if needs_caller(failure_of(error)):
            raise
    found.parts = tuple(parts)
    return found


def _read_chunks(
    loader: DataLoader, chunks: Iterator[Any], ledger: _Ledger, phase: float, at_least: int = 3
) -> tuple[list[Any], list[dict[str | None, float]]]:
    """Up to a batch of samples, and for each chunk the seconds a sample took in each transform.
    None stands for the rest of the read."""
    held: list[Any] = []
    costs: list[dict[str | None, float]] = []
    ledger.seconds.clear()
    started = began = perf_counter()
    for chunk in chunks:
        seconds, batched = perf_counter() - began, loader.batch_sampler is not None
        samples = chunk if batched and isinstance(chunk, list) else [chunk]
        count = len(samples) if samples is chunk else size_of(chunk).samples
        spent = [(None, max(0.0, seconds - sum(ledger.seconds.values()))), *ledger.seconds.items()]
        costs.append({name: each / count for name, each in spent})
        ledger.seconds.update(dict.fromkeys(ledger.seconds, 0.0))
        held += samples[: (loader.batch_size or 1) - len(held)]
        elapsed = perf_counter() - started
        if elapsed > phase and (len(costs) >= at_least or elapsed > SLOW_PHASES * phase):
            break
        began = perf_counter()
    return held, costs


def _usual(costs: list[float]) -> float:
    """The mean, in which a cost that recurs has its share, less a single pause."""
    *others, most = sorted(costs)
    return fmean(others if others and most > PAUSE * max(others) else costs)


def _collate_seconds(loader: DataLoader, held: list[Any], phase: float) -> float:
    """The quickest of a few calls: the first ones pay for fresh memory."""
    times: list[float] = []
    in_hand: deque[object] = deque(maxlen=1)  # as in a loop, which changes how memory is reused
    while len(times) < 12 and (sum(times) < phase or (len(times) < 6 and sum(times) < 5 * phase)):
        data = held[0] if loader.batch_sampler is None else list(held)
        began = perf_counter()
        in_hand.append(loader.collate_fn(data))
        times.append(perf_counter() - began)
    return min(times)


def _thread_setting() -> str:
    variables = {"openblas": "OPENBLAS_NUM_THREADS=1", "mkl": "MKL_NUM_THREADS=1"}
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["num_threads"] > 1]
    settings = {variables.get(pool["internal_api"], "OMP_NUM_THREADS=1") for pool in pools}
    if "cv2" in sys.modules:
        settings.add("OPENCV_FOR_THREADS_NUM=1")
    return " and ".join(sorted(settings))
