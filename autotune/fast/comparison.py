"""Reads a few samples in the stock way and in each other way, and compares. For a child."""

from __future__ import annotations

import hashlib
import os
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from time import perf_counter, process_time
from typing import Any, NamedTuple, TypeVar

from autotune.fast import codec
from autotune.fast.cut import Cut, are_alike, read_one
from autotune.fast.deferred import NeedsTheResult, WroteToAnArgument
from autotune.fast.handover import overwritten_by
from autotune.fast.helper_cache import HelperCache
from autotune.fast.helpers import Helper, helpers_of
from autotune.fast.pipelines import standing_in
from autotune.fast.randomness import Draws, entropy_from
from autotune.fast.state import DatasetAlone, DatasetState
from autotune.fast.store import Field, SampleStore
from autotune.fast.traces import why_not_skippable
from autotune.loaders import rng
from autotune.loaders.batches import exact_digest
from autotune.platform import system
from autotune.platform.procfs import run_queue_clock
from autotune.platform.signal_errors import suppress
from autotune.process.failures import failure_of
from autotune.schema.records import Shortcuts
from autotune.state.snapshot import Snapshot
from autotune.state.trace import MAX_HELD, Inputs, Stopped, Tracer
from autotune.state.unseen_opens import why_opens_go_unseen
from autotune.state.walk import ReadWalk

SEEDS = (11, 12)
COPY_SECONDS = 1e-9  # for each byte that is written to the store
Answer = TypeVar("Answer")


SPLIT = "Move the costly part that repeats, such as the decoding, into a method of its own"


class Unfit(Exception):
    """Says why a way of reading cannot be used."""


class Cost(NamedTuple):
    cpu: float
    blocked: float


class Option(NamedTuple):
    """A cut that gives the stock samples. Times are for one sample."""

    words: str
    depth: int | None
    helper: str
    hit_cpu: float
    fill_cpu: float
    sample_bytes: int
    records: Sequence[bytes] = ()
    outside: str = ""  # what its reads use that cannot be checked
    is_in_place: bool = False


class ReadComparison:
    def __init__(
        self, dataset: Any, indices: list[int], on_read: Callable[[], None], tracer: Tracer
    ) -> None:
        self._tracer = tracer
        self.dataset, self.indices, self._on_read = dataset, indices, on_read
        self._queued, self.owned = run_queue_clock(), ReadWalk(DatasetAlone(dataset)).generators
        self._expected: dict[int, object] = {}  # by seed

    def timed(self, function: Callable[[], Answer]) -> tuple[Answer, Cost]:
        queued, began, cpu = self._queued(), perf_counter(), process_time()
        answer = function()
        cpu, seconds = process_time() - cpu, perf_counter() - began - (self._queued() - queued)
        self._on_read()
        return answer, Cost(min(cpu, max(seconds, 0.0)), max(0.0, seconds - cpu))

    def outcome(self, seed: int, read: Callable[[], Sequence[object]]) -> tuple[object, Cost]:
        """The samples and the generators afterwards, with even unseeded ones made repeatable."""
        rng.seed_globals(seed, self.owned)
        with entropy_from(random.Random(seed).randbytes):
            samples, (cpu, blocked) = self.timed(read)
        states = list(map(rng.raw_state_of, [*rng.global_generators(), *self.owned]))
        return (exact_digest(samples), states), Cost(
            cpu / len(self.indices), blocked / len(self.indices)
        )

    def read_as_stock(self) -> list[object]:
        many = getattr(self.dataset, "__getitems__", None)
        samples = many(self.indices) if many else [self.dataset[index] for index in self.indices]
        if type(samples) is not list:
            raise Unfit("its __getitems__ makes whole batches")
        return samples

    def set_expectation(self, seed: int) -> Cost:
        self._expected[seed], cost = self.outcome(seed, self.read_as_stock)
        return cost

    def _compare(self, read: Callable[[], Sequence[object]]) -> float:
        """Returns the seconds for a sample."""
        seconds = []
        for seed, expected in self._expected.items():
            found, cost = self.outcome(seed, read)
            if found != expected:
                raise Unfit("two reads of one sample differ")
            seconds.append(sum(cost))
        return min(seconds)

    def try_cut(self, depth: int | None) -> Option:
        try:
            with suppress(WroteToAnArgument):
                return self._try_cut(Cut(self.dataset, depth), depth)
            return self._try_cut(Cut(self.dataset, depth, is_in_place=True), depth)
        except NeedsTheResult:
            raise Unfit(
                f"the read goes on with the result of its random transforms. {SPLIT}"
            ) from None
        except Stopped as why:
            raise Unfit(str(why)) from None
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(f"a sample cannot be stored ({failure_of(error).reason})") from None

    def _try_cut(self, cut: Cut, depth: int | None) -> Option:
        records: list[bytes] = []
        costs, draws = [], Draws(self.owned)

        traced: list[Inputs] = []

        def start(index: int) -> None:
            traced.append(Inputs(stops="effects", waits=True))
            with self._tracer.tracing(traced[-1], notes_errors=True):
                records.insert(0, b"".join(cut.start(index)))

        later = Snapshot(ReadWalk(DatasetAlone(cut.rests))) if cut.defers else None
        with cut.opened(), self._tracer.opened(), draws.watching():
            # Backwards, in case a sample depends on the one before it.
            why_not = why_not_skippable(lambda: start(self.indices[-1]))
            for index in self.indices[-2::-1]:
                if draws.happened or why_not:
                    break
                costs.append(self.timed(lambda: start(index))[1].cpu)  # noqa: B023
        if draws.happened or why_not:
            raise Unfit(why_not or f"the read is random before any transform. {SPLIT}")
        written = later.changes() if later else []
        if later and not (written or depth):  # a later cut leaves out some of the same stages
            with cut.opened():
                written = overwritten_by(partial(cut.start, self.indices[0]), later.walk.probes)
        if written:
            raise Unfit(f"the read sets {written[0].rpartition('.')[2]} for its transforms")
        if depth is not None and not cut.first_deferred:
            raise Unfit(f"the read is random, and has no transform pipeline. {SPLIT}")
        hit = self._compare(lambda: list(map(cut.finish, records)))
        if reasons := [why for inputs in traced if (why := _why_not_stored(inputs))][1:]:
            if len(reasons) == len(traced) - 1:
                raise Unfit(reasons[0])

        def repeats() -> bool:
            with cut.opened():
                return are_alike(b"".join(cut.start(self.indices[0])), records[0])

        outside = self._outside(traced, repeats)
        size = sum(map(len, records)) // len(records)
        words = f"as it is before {cut.first_deferred}" if cut.first_deferred else "whole"
        fill = median(costs) + hit + COPY_SECONDS * size
        return Option(words, depth, "", hit, fill, size, records, outside, cut.is_in_place)

    def _outside(self, traced: Sequence[Inputs], repeats: Callable[[], bool]) -> str:
        if self._tracer.static_data or not system.FORKS:
            return ""
        reasons = [inputs.outside for inputs in traced if inputs.outside]
        if 2 * len(reasons) > len(traced) or self._tracer.holds_too_many:
            return "".join(reasons[-1:]) or f"reads keep over {MAX_HELD} files open"
        return why_opens_go_unseen(self._tracer, repeats)

    def slowest_helpers(self, least_seconds: float) -> list[Helper]:
        """Those that take this long in a read, the slowest first."""
        helpers, seconds = helpers_of(self.dataset), dict[int, float]()

        def clocked(
            site: int, usual: Any, values: tuple[Any, ...], named: dict[str, Any]
        ) -> object:
            began = perf_counter()
            result = usual(*values, **named)
            seconds[site] = seconds.get(site, 0.0) + perf_counter() - began
            return result

        with suppress(Exception), standing_in([one.site for one in helpers], clocked):
            read_one(self.dataset, self.indices[0])
        slow = [site for site in seconds if seconds[site] > least_seconds]
        return [helpers[site] for site in sorted(slow, key=lambda site: -seconds[site])]

    def try_helper(self, helper: Helper, found: Shortcuts) -> Option:
        count, (site, name, title) = len(self.indices), helper
        store = SampleStore.open(str(os.getpid()), found.rows, 2**36)
        state = DatasetState(self.dataset, found, static_data=True)  # so that all are stored
        cache, start = HelperCache(self.dataset, name, store, state), store.header[Field.END]
        reasons, inputs, repeats = [], Inputs(waits=True), list[Callable[[], bool]]()

        def read() -> list[object]:
            return cache.read(self.indices)

        def traced(_: int, usual: Any, values: tuple[Any, ...], named: dict[str, Any]) -> object:
            results: list[object] = []
            with self._tracer.opened(), self._tracer.tracing(inputs):
                reasons.append(why_not_skippable(lambda: results.append(usual(*values, **named))))
            expected = exact_digest(results[0])
            own = (probe for probe in state.walk.probes if probe.place.is_users)
            reasons.extend(overwritten_by(partial(usual, *values, **named), own))
            repeats.append(lambda: exact_digest(usual(*values, **named)) == expected)
            return results[0]

        with standing_in([site], traced):
            read_one(self.dataset, self.indices[0])
        fill = self.timed(read)[1].cpu / count
        cache.checked.put(cache.new)
        hit = self._compare(read)
        if any(reasons) or cache.hits < count:
            raise Unfit(f"{name} is random too")
        size = (store.header[Field.END] - start) // count
        words = f"as {title} returns it"
        return Option(
            words,
            None,
            name,
            hit,
            fill + COPY_SECONDS * size,
            size,
            (),
            self._outside([inputs], repeats[0]),
        )

    def check_side_by_side(self, option: Option, indices: list[int]) -> None:
        """`indices` begin with those of its records. Each is read three times, all at once."""
        cut, state = Cut(self.dataset, option.depth), Snapshot(ReadWalk(DatasetAlone(self.dataset)))
        if handles := state.walk.handles:
            raise Unfit(f"reads share {next(iter(handles))}")
        with cut.opened():
            if why_not := why_not_skippable(lambda: cut.start(self.indices[-1]), side_by_side=True):
                raise Unfit(why_not)
            if written := state.changes(only_users=True):
                raise Unfit(f"reads write to {written[0]}")
            with ThreadPoolExecutor(3 * len(indices)) as pool:
                try:
                    records = list(pool.map(lambda i: b"".join(cut.start(i)), 3 * indices))
                except Exception as error:
                    raise Unfit(f"a read fails on a thread ({failure_of(error).reason})") from None
        expected = [*option.records, *records[len(option.records) : len(indices)]]
        if not all(map(are_alike, records, 3 * expected)):
            raise Unfit("reads side by side give other samples")

    def identity(self, option: Option, rows: int) -> str:
        """Equal on ranks whose datasets seem to be the same."""
        seen: list[object] = [rows, option.words]
        cut = Cut(self.dataset, option.depth)
        for index in (0, rows // 2, rows - 1):
            rng.seed_globals(SEEDS[0], self.owned)
            with suppress(Exception, NeedsTheResult), cut.opened():
                seen.append(exact_digest(codec.decode(b"".join(cut.start(index)))))
        return hashlib.sha256(repr(seen).encode()).hexdigest()


def _why_not_stored(inputs: Inputs) -> str:
    if written := inputs.written_tables():
        return f"reads write to {written[0]}"
    return (
        f"reads use {inputs.unchecked} in a way that cannot be checked"
        if inputs.unchecked
        else inputs.effect
    )
